"""The mark on a thread that does the kernel's own work, which no guard judges."""

import threading


class Exemption(threading.local):
    active = 0

    def __enter__(self) -> None:
        self.active += 1

    def __exit__(self, *error: object) -> None:
        self.active -= 1

"""A flag that is active in one thread, for the length of a `with` block. Blocks may nest."""

import threading


class ThreadFlag(threading.local):
    active = 0

    def __enter__(self) -> None:
        self.active += 1

    def __exit__(self, *error: object) -> None:
        self.active -= 1

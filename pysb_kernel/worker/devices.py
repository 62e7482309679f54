"""Whether this process holds a device. A GPU's context does not survive a fork."""

import os
from contextlib import suppress

#: Any worker may have these, and a copy of it can use them too.
_ORDINARY = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts", "shm")


def held_device() -> str | None:
    for fd in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            path = os.readlink(f"/proc/self/fd/{fd}")
            if path.startswith("/dev/") and path.split("/")[2] not in _ORDINARY:
                return path
    return None

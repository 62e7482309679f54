"""The devices that a worker may open: the harmless ones, and the ptys that it made itself."""

import errno
import os
import struct
from fcntl import ioctl

from pysb_kernel.broker import procfs
from pysb_kernel.broker.paths import Place
from pysb_kernel.broker.rules import error
from pysb_providers.linux.notify import Call

MAX_TERMINALS = 128

_TIOCGPTN = 0x80045430


class Terminals:
    def __init__(self) -> None:
        # A pty's number is reused, perhaps by the user's own shell. A pin on its inode is not.
        self._pins: list[int] = []

    def open(self, call: Call, place: Place, flags: int) -> int | None:
        """None if this is not a terminal of the worker's."""
        if place.path in ("/dev/ptmx", "/dev/pts/ptmx"):
            return self._open_master(flags)
        if place.path == "/dev/tty":
            caller = procfs.stat(call.tid)
            if caller is None or (fd := self._open_own(caller.terminal, flags)) is None:
                raise error(errno.ENXIO)
            return fd
        if place.path.startswith("/dev/pts/"):
            return self._open_own(place.status().st_rdev, flags)
        return None

    def _open_master(self, flags: int) -> int:
        self._forget_closed()
        if len(self._pins) >= MAX_TERMINALS:
            raise error(errno.ENOSPC)
        master = os.open("/dev/ptmx", flags)
        number = struct.unpack("I", ioctl(master, _TIOCGPTN, bytes(4)))[0]
        self._pins.append(os.open(f"/dev/pts/{number}", os.O_PATH))
        return master

    def _open_own(self, device: int, flags: int) -> int | None:
        self._forget_closed()
        for pinned in self._pins:
            if os.fstat(pinned).st_rdev == device:
                return os.open(f"/proc/self/fd/{pinned}", flags)
        return None

    def _forget_closed(self) -> None:
        for pinned in [pinned for pinned in self._pins if not os.fstat(pinned).st_nlink]:
            self._pins.remove(pinned)
            os.close(pinned)

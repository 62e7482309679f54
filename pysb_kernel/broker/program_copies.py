"""Sealed copies of programs, in memory. Landlock lets a worker run these, but not the originals."""

import errno
import fcntl
import os
import time
from collections.abc import Callable

from pysb_providers.linux.libc import syscall

MAX_PROGRAM_BYTES = 2**30
#: A copy's name holds its original's path, and Linux allows a name 249 bytes.
MAX_PATH_BYTES = 244

_MARK = "pysb:"
_KEPT, _KEPT_BYTES = 32, 2**28
_SETTLED_SECONDS = 2  # Until then, a further change might leave the file's times as they are.
_CLOEXEC_AND_SEALABLE, _EXECUTABLE = 3, 0x10
_ADD_SEALS, _EVERY_SEAL = 1033, 0xF


class ProgramCopies:
    def __init__(self) -> None:
        #: Whether any process may be running a copy.
        self.used = False
        self._kept: dict[tuple[object, ...], tuple[int, int]] = {}  # descriptor and size

    def open(self, path: str, source: int) -> int:
        """Return a new descriptor of a copy of `source`, which is the file at `path`."""
        self.used, status = True, os.fstat(source)
        key = (path, status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        size = min(status.st_size, MAX_PROGRAM_BYTES)

        def fill(copy: int) -> None:
            done = 0
            while done < size and (sent := os.sendfile(copy, source, done, size - done)):
                done += sent

        kept = self._kept.pop(key, None) or (sealed(_MARK + path, fill), size)
        if time.time() < status.st_ctime + _SETTLED_SECONDS or size > _KEPT_BYTES:
            return kept[0]
        self._kept[key] = kept
        while len(self._kept) > _KEPT or sum(one[1] for one in self._kept.values()) > _KEPT_BYTES:
            os.close(self._kept.pop(next(iter(self._kept)))[0])
        return os.dup(kept[0])


def sealed(name: str, fill: Callable[[int], object]) -> int:
    """Make a file in memory that can be read and run, but never changed again."""
    try:
        fd = syscall("memfd_create", os.fsencode(name), _CLOEXEC_AND_SEALABLE | _EXECUTABLE)
    except OSError as failure:
        if failure.errno != errno.EINVAL:  # Before Linux 6.3, each one is executable.
            raise
        fd = syscall("memfd_create", os.fsencode(name), _CLOEXEC_AND_SEALABLE)
    try:
        fill(fd)
        fcntl.fcntl(fd, _ADD_SEALS, _EVERY_SEAL)
        return os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
    finally:
        os.close(fd)


def original_of(link: str) -> str | None:
    """The path that the text of a link in /proc stands for, if it leads to a copy.

    A worker can give its own files such a name, so the path must be judged like any other.
    """
    path = link.removeprefix(f"/memfd:{_MARK}")
    return path.removesuffix(" (deleted)") if path != link and path.startswith("/") else None

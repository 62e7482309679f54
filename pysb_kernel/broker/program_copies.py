"""Sealed copies of programs, in memory. Landlock lets a worker run these, but not the originals."""

import errno
import fcntl
import os
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pysb_providers.linux.libc import syscall

MAX_PROGRAM_BYTES, MAX_TOTAL_BYTES = 2**30, 2**32
#: A copy's name holds its original's path, and Linux allows a name 249 bytes.
MAX_PATH_BYTES = 244

_MARK = "pysb:"
_KEPT, _KEPT_BYTES = 32, 2**28
_SETTLED_SECONDS = 2  # Until then, a further change might leave the file's times as they are.
_CLOEXEC_AND_SEALABLE, _EXECUTABLE = 3, 0x10
_ADD_SEALS, _EVERY_SEAL = 1033, 0xF
_IN_DELETE_SELF = 0x400
_LEAST_BYTES = 2**20  # What a copy counts as, so that their number is bounded too.
#: By the errno with which Linux refuses to watch a copy, or to make one.
_CURES = {
    errno.EMFILE: "Raise the sysctl fs.inotify.max_user_instances",
    errno.ENOSPC: "Raise the sysctl fs.inotify.max_user_watches",
    errno.EACCES: "Set the sysctl vm.memfd_noexec to 1 or 0",
}


class NoCopy(Exception):
    """Its text says why, and what helps."""


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        cure = _CURES.get(failure.errno or 0, "Try again")
        cause = f"It is run from memory, which failed ({failure.strerror})"
        raise NoCopy(f"{cause}. {cure}, or run a copy in $TMPDIR") from None


class ProgramCopies:
    """A copy is the broker's memory, and lasts while any process runs it or has it open."""

    def __init__(self) -> None:
        self._kept: dict[tuple[object, ...], tuple[int, int]] = {}  # descriptor and size
        self._inotify = 0
        #: The size of each copy that may still exist, by the watch that will tell of its end.
        self.alive: dict[int, int] = {}

    @_explained()
    def open(self, path: str, source: int, most: int) -> int | None:
        """Return a new descriptor of a copy of `source`, which is the file at `path`.

        None if all copies together would then have more than `most` bytes.
        """
        status = os.fstat(source)
        key = (path, status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        size = max(status.st_size, _LEAST_BYTES)
        while key not in self._kept and self._total() + size > most:
            if not self._kept:
                return None
            self._drop_oldest()
        kept = self._kept.pop(key, None) or (self._copy(path, source, size), size)
        if time.time() < status.st_ctime + _SETTLED_SECONDS:
            return kept[0]
        while self._kept and (
            len(self._kept) >= _KEPT or sum(n for _, n in self._kept.values()) + size > _KEPT_BYTES
        ):
            self._drop_oldest()
        self._kept[key] = kept
        return os.dup(kept[0])

    def _copy(self, path: str, source: int, size: int) -> int:
        def fill(copy: int) -> None:
            handle, done = b"/proc/self/fd/%d" % copy, 0
            self.alive[syscall("inotify_add_watch", self._inotify, handle, _IN_DELETE_SELF)] = size
            while done < size and (sent := os.sendfile(copy, source, done, size - done)):
                done += sent

        return sealed(_MARK + path, fill)

    def _total(self) -> int:
        self._inotify = self._inotify or syscall("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        with suppress(BlockingIOError):
            for watch, _ in struct.iter_unpack("i12s", os.read(self._inotify, 2**18)):
                self.alive.pop(watch, None)
        return sum(self.alive.values())

    def _drop_oldest(self) -> None:
        os.close(self._kept.pop(next(iter(self._kept)))[0])


@_explained()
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

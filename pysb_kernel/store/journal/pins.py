"""Reaches the files that cells could write, without following any link that one has planted."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from pysb_providers.linux.libc import AT_FDCWD
from pysb_providers.linux.mounts import NO_SYMLINKS, open_below


@contextmanager
def pinned(path: str) -> Iterator[int]:
    """A symlink at the end is pinned itself, and one on the way is ELOOP."""
    fd = open_below(AT_FDCWD, path, os.O_PATH | os.O_NOFOLLOW, NO_SYMLINKS)
    try:
        yield fd
    finally:
        os.close(fd)


class Entry:
    """A name in a pinned folder and, if there is a file of that name, a pin on it."""

    def __init__(self, path: str) -> None:
        self.path = path
        folder, self.name = os.path.split(path)
        self.folder = open_below(AT_FDCWD, folder, os.O_PATH | os.O_DIRECTORY, NO_SYMLINKS)
        self.fd: int | None = None
        try:
            self.pin()
        except FileNotFoundError:
            pass
        except OSError:
            os.close(self.folder)
            raise

    def __enter__(self) -> "Entry":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.folder)
        if self.fd is not None:
            os.close(self.fd)

    def pin(self) -> None:
        self.fd = os.open(self.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.folder)

    @property
    def handle(self) -> str:
        return f"/proc/self/fd/{self.fd}"

    def status(self) -> os.stat_result:
        assert self.fd is not None
        return os.fstat(self.fd)

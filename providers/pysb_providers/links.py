"""Finds the folders and symlinks that a path leads through."""

import os
import stat
from collections.abc import Iterable, Iterator

#: What is at a path: a symlink's text, or a file's device and inode.
Shape = str | tuple[int, int]

_MAX_LINKS = 40


def shape_of(path: str, folder: int | None = None) -> Shape | None:
    try:
        status = os.lstat(path, dir_fd=folder)
        if stat.S_ISLNK(status.st_mode):
            return os.readlink(path, dir_fd=folder)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def with_parents(path: str) -> Iterator[str]:
    """This absolute path and each folder above it, but for the root."""
    while path not in ("", "/"):
        yield path
        path = path.rpartition("/")[0]


def links_on_the_way(paths: Iterable[str]) -> set[str]:
    """The real path of each symlink that is met while these absolute paths are resolved."""
    found = set()
    for path in paths:
        pending, real, followed = path.split("/")[::-1], "/", 0
        while pending and followed < _MAX_LINKS:
            here = os.path.normpath(os.path.join(real, pending.pop()))
            if here == "/proc":
                break  # Its links differ from process to process.
            try:
                target = os.readlink(here)
            except OSError:
                real = here
                continue
            found.add(here)
            followed += 1
            real = "/" if target.startswith("/") else real
            pending += target.split("/")[::-1]
    return found

"""Finds the folders and symlinks that a path leads through."""

import os
from collections.abc import Iterable, Iterator

_MAX_LINKS = 40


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

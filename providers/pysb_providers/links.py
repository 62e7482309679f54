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


def real_path(path: str | os.PathLike[str]) -> str:
    """As `os.path.realpath`, which before Python 3.13 raises for symlinks that a cell can make.

    Those are a long chain, and a link that goes meanwhile. A link that Linux gives up on is kept.
    """
    real = "/" if os.path.isabs(path) else os.getcwd()
    for name in filter(None, os.fspath(path).split("/")):
        end, links = _follow(real, name)
        real = end if len(links) <= _MAX_LINKS else links[0]
    return real


def links_of(path: str | os.PathLike[str]) -> set[str]:
    """The real path of each symlink that is met while this process resolves the path."""
    return set(_follow("/" if os.path.isabs(path) else os.getcwd(), os.fspath(path))[1])


def links_on_the_way(paths: Iterable[str]) -> set[str]:
    """The real path of each symlink that is met while these absolute paths are resolved."""
    # The links in /proc differ from process to process.
    return {link for path in paths for link in _follow("/", path, stop="/proc")[1]}


def _follow(real: str, path: str, stop: str = "") -> tuple[str, list[str]]:
    """Where a path leads from a real folder, and through which links."""
    pending = path.split("/")[::-1]
    links: list[str] = []
    while pending and len(links) <= _MAX_LINKS:
        here = os.path.normpath(os.path.join(real, pending.pop()))
        if here == stop:
            break
        try:
            target = os.readlink(here)
        except OSError:
            real = here
            continue
        links.append(here)
        real = "/" if target.startswith("/") else real
        pending += target.split("/")[::-1]
    return real, links

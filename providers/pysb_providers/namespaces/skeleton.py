"""A private worker's root: empty folders on a tmpfs, with the host's files mounted in place.

No lookup here crosses a mount or a symlink, so nothing is ever made in a folder of the host's.
"""

import errno
import os
import stat
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import closing, suppress

from pysb_providers.links import Shape, shape_of
from pysb_providers.linux import mounts

#: A folder of the skeleton, which shows nothing of the host's.
EMPTY_FOLDER = (0, 0)

_PLAIN_LOOKUP = mounts.SAME_MOUNT | mounts.NO_SYMLINKS
#: The path lies in a mount already, or the host has changed it or keeps it closed.
_CANNOT_BE_SHOWN = (errno.EXDEV, errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EACCES)


def shapes_of(paths: Iterable[str]) -> dict[str, Shape]:
    return {path: shape for path in paths if (shape := shape_of(path))}


class _Descriptor(int):
    def close(self) -> None:
        os.close(self)


class Skeleton:
    def __init__(self, root: int, clone: Callable[[str], int]) -> None:
        """`clone` makes a loose mount of a path of the host's."""
        self._root, self._clone = root, clone

    def make_folder(self, path: str) -> None:
        with suppress(OSError):
            self._folder(path).close()

    def show(self, path: str, shape: Shape) -> None:
        if shape == EMPTY_FOLDER:
            self.make_folder(path)
            return
        parent, name = os.path.split(path)
        try:
            with closing(self._folder(parent)) as folder:
                if shape_of(name, folder) != shape:
                    self._place(folder, name, path, shape)
        except OSError as error:
            if error.errno not in _CANNOT_BE_SHOWN:
                raise

    def prune(
        self, wanted: Mapping[str, Shape], fixed: Container[str], lasting: Container[str]
    ) -> None:
        """Remove each link and mount that is neither fixed, nor wanted as it is, nor in use.

        The `lasting` folders stay, if only as empty ones.
        """
        pending = ["/"]
        while pending:
            pending += self._prune_folder(pending.pop(), wanted, fixed, lasting)

    def _prune_folder(
        self,
        parent: str,
        wanted: Mapping[str, Shape],
        fixed: Container[str],
        lasting: Container[str],
    ) -> Iterator[str]:
        with closing(self._folder(parent)) as folder:
            for name in os.listdir(folder):
                path = os.path.join(parent, name)
                if path in fixed or (path in wanted and wanted[path] == shape_of(name, folder)):
                    continue
                with suppress(OSError):
                    if _uncover(folder, name, may_go=path not in lasting):
                        yield path

    def _place(self, folder: int, name: str, path: str, shape: Shape) -> None:
        if isinstance(shape, str):
            with suppress(FileExistsError):
                os.symlink(shape, name, dir_fd=folder)
            return
        with closing(_Descriptor(self._clone(path))) as tree:
            is_folder = stat.S_ISDIR(os.fstat(tree).st_mode)
            with suppress(FileExistsError):
                if is_folder:
                    os.mkdir(name, dir_fd=folder)
                else:
                    os.mknod(name, stat.S_IFREG, dir_fd=folder)
            if _is_folder(folder, name) == is_folder:
                mounts.attach(tree, folder, name)

    def _folder(self, path: str) -> _Descriptor:
        """Open it, and make what is missing on the way."""
        with suppress(FileNotFoundError):
            return _open_folder(self._root, f".{path}")
        parent, name = os.path.split(path)
        with closing(self._folder(parent)) as outer:
            os.mkdir(name, dir_fd=outer)
            return _open_folder(outer, name)


def _open_folder(folder: int, path: str) -> _Descriptor:
    return _Descriptor(mounts.open_below(folder, path, os.O_DIRECTORY, _PLAIN_LOOKUP))


def _uncover(folder: int, name: str, *, may_go: bool) -> bool:
    """Take away what is shown here. Is a folder of the skeleton left?"""
    was_mounted = _is_mounted(folder, name)
    while _is_mounted(folder, name):
        mounts.unmount(folder, name)
    if not _is_folder(folder, name):
        os.unlink(name, dir_fd=folder)
        return False
    # One that only leads to others stays, since a process may work in it.
    if was_mounted and may_go:
        with suppress(OSError):
            os.rmdir(name, dir_fd=folder)
            return False
    return True


def _is_folder(folder: int, name: str) -> bool:
    return stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode)


def _is_mounted(folder: int, name: str) -> bool:
    try:
        os.close(mounts.open_below(folder, name, os.O_PATH | os.O_NOFOLLOW, _PLAIN_LOOKUP))
    except OSError as error:
        return error.errno == errno.EXDEV
    return False

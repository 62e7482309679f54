"""How the file service reaches the host's files. Nothing here judges a request.

The guest's kernel follows symlinks by itself, so every path here is a real one. It is opened in
one step that refuses symlinks, and all further work is done on that descriptor: its pin.
"""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pysb_kernel.vm.supervisor import fuse
from pysb_kernel.vm.supervisor.fuse import Change, failure
from pysb_kernel.vm.supervisor.nodes import Node, identity_of
from pysb_kernel.vm.supervisor.view import View
from pysb_providers.linux.libc import AT_FDCWD
from pysb_providers.linux.mounts import open_below

FILE_MODES, FOLDER_MODES = 0o1777, 0o3777  # no program is made to run as its owner

_RESOLVE_NO_SYMLINKS = 4


class Pins:
    """Each method gives a descriptor for the length of a `with` block."""

    def __init__(self, view: View) -> None:
        self._view = view

    @contextmanager
    def path(self, path: str) -> Iterator[int]:
        name, flags = self._view.host_path(path), os.O_PATH | os.O_NOFOLLOW
        try:
            pin = open_below(AT_FDCWD, name, flags, _RESOLVE_NO_SYMLINKS)
        except OSError as error:
            raise failure(errno.ESTALE) if error.errno == errno.ELOOP else error from None
        try:
            yield pin
        finally:
            os.close(pin)

    @contextmanager
    def node(self, node: Node) -> Iterator[int]:
        for handle in node.handles:
            if os.fstat(handle.descriptor).st_nlink == 0:
                yield handle.descriptor
                return
        with self.path(node.path) as pin:
            if identity_of(node.path, os.fstat(pin)) != node.identity:
                raise failure(errno.ESTALE)
            yield pin

    @contextmanager
    def parent(self, path: str) -> Iterator[tuple[int, str]]:
        folder, name = self._view.split(path)
        with self.path(folder) as pin:
            yield pin, name


def by_name(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def bare(status: os.stat_result) -> os.stat_result:
    """Keep only the kind of file, and which one it is."""
    mode = stat.S_IFMT(status.st_mode) | 0o755
    times = {f"st_{name}time_ns": 0 for name in "amc"}
    return os.stat_result((mode, status.st_ino, 0, 1, 0, 0, 0, 0, 0, 0), times)


def list_folder(descriptor: int) -> list[bytes]:
    inode = os.fstat(descriptor).st_ino
    found = [(".", inode, stat.S_IFDIR), ("..", inode, stat.S_IFDIR)]
    with os.scandir(descriptor) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                found.append((entry.name, entry.inode(), _kind(entry)))
    return [fuse.folder_entry(position, *entry) for position, entry in enumerate(found, 1)]


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0


def change_status(
    pin: int, changes: Change, mode: int, owner: tuple[int, int], times: list[int]
) -> None:
    status = os.fstat(pin)
    if changes & (Change.UID | Change.GID):
        uid, gid = owner
        os.chown(
            by_name(pin),
            uid if Change.UID in changes else -1,
            gid if Change.GID in changes else -1,
        )
    if Change.MODE in changes:
        allowed = FOLDER_MODES if stat.S_ISDIR(status.st_mode) else FILE_MODES
        os.chmod(by_name(pin), mode & allowed)
    if Change.ATIME_NOW in changes and Change.MTIME_NOW in changes:
        os.utime(by_name(pin))
    elif changes & (Change.ATIME | Change.MTIME):
        atime, mtime, atime_ns, mtime_ns = times
        accessed = atime * 10**9 + atime_ns if Change.ATIME in changes else status.st_atime_ns
        modified = mtime * 10**9 + mtime_ns if Change.MTIME in changes else status.st_mtime_ns
        os.utime(by_name(pin), ns=(accessed, modified))

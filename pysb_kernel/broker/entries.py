"""The calls that make, remove and move names. The broker performs each, and continues none."""

import errno
import os
import stat

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.disk import DiskUsage
from pysb_kernel.broker.opening import PLAIN_MODE, Handlers, adopt_umask
from pysb_kernel.broker.paths import Paths, Place, is_folder
from pysb_kernel.broker.rules import error
from pysb_providers.linux.libc import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, syscall
from pysb_providers.linux.notify import Call, as_int

_AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = 0x200, 0x400
_NO_REPLACE, _EXCHANGE = 1, 2


class Entries:
    """Each first fails as the kernel would, so that a call bound to fail shows no denial."""

    def __init__(self, paths: Paths, access: Access, disk_usage: DiskUsage) -> None:
        self._paths, self._access, self._disk_usage = paths, access, disk_usage

    def handlers(self) -> Handlers:
        here = AT_FDCWD
        return {
            "mkdirat": self._make_folder,
            "mkdir": lambda call, *args: self._make_folder(call, here, *args),
            "mknodat": self._make_node,
            "mknod": lambda call, *args: self._make_node(call, here, *args),
            "symlinkat": self._make_symlink,
            "symlink": lambda call, target, path, *_: self._make_symlink(call, target, here, path),
            "unlinkat": self._remove,
            "unlink": lambda call, path, *_: self._remove(call, here, path, 0),
            "rmdir": lambda call, path, *_: self._remove(call, here, path, _AT_REMOVEDIR),
            "linkat": lambda call, *args: self._link(call, *args[:5]),
            "link": lambda call, old, new, *_: self._link(call, here, old, here, new, 0),
            "renameat2": lambda call, *args: self._rename(call, *args[:5]),
            "renameat": lambda call, *args: self._rename(call, *(*args[:4], 0)),
            "rename": lambda call, old, new, *_: self._rename(call, here, old, here, new, 0),
        }

    def _make_folder(self, call: Call, folder: int, address: int, mode: int, *_: int) -> None:
        with self._paths.entry(call, folder, address) as place:
            place.vacant()
            self._access.require(call, "create", place.path)
            adopt_umask(call)
            os.mkdir(place.name, mode & PLAIN_MODE, dir_fd=place.parent())
            self._made(call, place)

    def _make_node(self, call: Call, folder: int, address: int, mode: int, *_: int) -> None:
        kind = stat.S_IFMT(mode & 0xFFFF)
        if kind not in (0, stat.S_IFREG, stat.S_IFIFO):
            raise error(errno.EPERM)
        with self._paths.entry(call, folder, address) as place:
            self._require_new_file(call, "create", place)
            adopt_umask(call)
            os.mknod(place.name, kind | mode & PLAIN_MODE, dir_fd=place.parent())
            self._made(call, place)

    def _make_symlink(self, call: Call, target: int, folder: int, address: int, *_: int) -> None:
        text = self._access.visible.home.respell(call.read_text(target))
        with self._paths.entry(call, folder, address) as place:
            self._require_new_file(call, "symlink", place)
            os.symlink(text, place.name, dir_fd=place.parent())
            self._made(call, place)

    def _remove(self, call: Call, folder: int, address: int, flags: int, *_: int) -> None:
        if as_int(flags) & ~_AT_REMOVEDIR:
            raise error(errno.EINVAL)
        with self._paths.entry(call, folder, address) as place:
            wants_folder = bool(flags & _AT_REMOVEDIR)
            if is_folder(place.existing()) != wants_folder:
                raise error(errno.ENOTDIR if wants_folder else errno.EISDIR)
            if place.final_dots:
                raise error(errno.EINVAL if place.final_dots == "." else errno.ENOTEMPTY)
            self._access.require(call, "delete", place.path)
            (os.rmdir if wants_folder else os.unlink)(place.name, dir_fd=place.parent())
            self._access.note_removed(place.path)
            self._disk_usage.removed(place.path)
        call.succeed()

    def _link(
        self, call: Call, old_folder: int, old: int, new_folder: int, new: int, flags: int
    ) -> None:
        if as_int(flags) & ~(_AT_SYMLINK_FOLLOW | AT_EMPTY_PATH):
            raise error(errno.EINVAL)
        nofollow = 0 if flags & _AT_SYMLINK_FOLLOW else AT_SYMLINK_NOFOLLOW
        with (
            self._paths.at(call, old_folder, old, flags & AT_EMPTY_PATH | nofollow) as source,
            self._paths.entry(call, new_folder, new) as destination,
        ):
            status = os.fstat(source.existing())
            self._require_new_file(call, _making(source), destination)
            # A new name gives every right to the file, so the worker must have them already.
            if source.held_mode is None:
                self._access.require(call, "rename", source.path)
                self._access.require_same_side(source.path, destination.path)
            elif source.held_mode == os.O_RDONLY or status.st_nlink:
                raise error(errno.ENOENT)
            os.link(source.handle, destination.name, dst_dir_fd=destination.parent())
            self._made(call, destination)

    def _rename(
        self, call: Call, old_folder: int, old: int, new_folder: int, new: int, flags: int
    ) -> None:
        flags &= 0xFFFFFFFF
        if flags not in (0, _NO_REPLACE, _EXCHANGE):
            raise error(errno.EINVAL)
        with (
            self._paths.entry(call, old_folder, old) as source,
            self._paths.entry(call, new_folder, new) as destination,
        ):
            moves = [(source, destination), (destination, source)][: 2 if flags == _EXCHANGE else 1]
            if flags == _NO_REPLACE:
                source.existing()
                destination.vacant()
            for origin, target in moves:
                self._require_move(call, origin, target)
            ends = [(end.parent(), os.fsencode(end.name)) for end in (source, destination)]
            # Between two names of one file, a rename does nothing. Ask first: on NFS and FUSE
            # a replaced file's descriptor is stale afterwards.
            replaced = destination.fd
            is_same = replaced is not None and os.path.sameopenfile(source.existing(), replaced)
            syscall("renameat2", *ends[0], *ends[1], flags)
            if not is_same:
                self._note_moves(moves)
        call.succeed()

    def _require_move(self, call: Call, source: Place, destination: Place) -> None:
        if not is_folder(source.existing()) and destination.wants_folder:
            raise error(errno.ENOTDIR)
        if source.final_dots or destination.final_dots:
            raise error(errno.EBUSY)
        destination.parent()
        self._access.require(call, "rename", source.path)
        if destination.fd is not None:
            self._access.require(call, "delete", destination.path)
        self._access.require(call, _making(source), destination.path)
        self._access.require_move(source.path, destination.path)

    def _note_moves(self, moves: list[tuple[Place, Place]]) -> None:
        paths = [(old.path, new.path, is_folder(old.existing())) for old, new in moves]
        self._disk_usage.moved(paths)
        self._access.note_removed(paths[0][0])
        for source, destination, moved_folder in paths:
            self._access.note_created(destination)
            if moved_folder:
                self._access.note_folder_moved(source, destination)

    def _require_new_file(self, call: Call, action: str, place: Place) -> None:
        place.vacant()
        if place.wants_folder:
            raise error(errno.ENOENT)
        self._access.require(call, action, place.path)

    def _made(self, call: Call, place: Place) -> None:
        self._access.note_created(place.path)
        self._disk_usage.note(place.path, None, is_new=True)
        call.succeed()


def _making(source: Place) -> str:
    """The action of giving this file another name."""
    return "symlink" if stat.S_ISLNK(os.fstat(source.existing()).st_mode) else "create"

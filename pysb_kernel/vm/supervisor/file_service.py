"""Answers the guest's file requests, as far as the view allows."""

import errno
import os
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pysb_kernel.vm.supervisor import fuse
from pysb_kernel.vm.supervisor.fuse import Change, FuseRequest, Op, failure
from pysb_kernel.vm.supervisor.host_files import (
    FILE_MODES,
    FOLDER_MODES,
    Pins,
    bare,
    by_name,
    change_status,
    list_folder,
)
from pysb_kernel.vm.supervisor.nodes import Node, Nodes, OpenFile
from pysb_kernel.vm.supervisor.view import View
from pysb_providers.qemu.guest_init import MAX_TRANSFER

_OPEN_FLAGS = os.O_ACCMODE | os.O_TRUNC
_NAME_BYTES = 4096  # what even an empty file counts towards max-disk


class FileService:
    """Bytes in, bytes out. The process's umask must be 0: the guest has applied its own."""

    def __init__(self, view: View, nodes: Nodes) -> None:
        self._view, self._nodes, self._pins = view, nodes, Pins(view)
        self._handlers: dict[int, Callable[[FuseRequest], bytes]] = {
            op: getattr(self, f"_{op.name.lower()}") for op in Op
        }

    def answer(self, request: FuseRequest) -> bytes:
        try:
            if request.opcode not in self._handlers:
                raise failure(errno.ENOSYS)
            answer = fuse.reply(request, self._handlers[request.opcode](request))
        except OSError as error:
            answer = fuse.reply(request, error=error.errno or errno.EIO)
        except OverflowError:
            answer = fuse.reply(request, error=errno.EINVAL)
        return b"" if request.opcode in fuse.UNANSWERED else answer

    def reopen(self, node: Node, number: int) -> None:
        """Give a restored guest back a file that it had open for reading."""
        with self._pins.node(node) as pin:
            self._nodes.open(node, os.open(by_name(pin), os.O_RDONLY), number)

    # Looking

    def _init(self, request: FuseRequest) -> bytes:
        return fuse.greeting()

    def _interrupt(self, request: FuseRequest) -> bytes:
        return b""  # Requests are answered in order, so that one already has been.

    def _lookup(self, request: FuseRequest) -> bytes:
        path = self._child(request.node, *request.texts(0, 1))
        self._view.note_lookup(request, path)
        # A name that is in use must stay, or the guest would take it for deleted.
        known = self._nodes.at(path)
        in_use = known is not None and (known.is_folder or bool(known.handles))
        seen = self._view.shows(path)
        if not (seen or in_use or self._view.is_broker(request)):
            raise failure(errno.ENOENT)
        with self._pins.path(path) as pin:
            return self._entry(path, os.fstat(pin) if seen else bare(os.fstat(pin)))

    def _forget(self, request: FuseRequest) -> bytes:
        self._nodes.forget(request.node, *request.fields("Q"))
        return b""

    def _batch_forget(self, request: FuseRequest) -> bytes:
        pairs = request.body[8:]
        for number, lookups in struct.iter_unpack("<QQ", pairs[: len(pairs) // 16 * 16]):
            self._nodes.forget(number, lookups)
        return b""

    def _getattr(self, request: FuseRequest) -> bytes:
        node = self._nodes[request.node]
        if node.handles and not node.is_folder:
            status = os.fstat(next(iter(node.handles)).descriptor)
        else:
            seen = self._require_sight(request, node)
            with self._pins.node(node) as pin:
                status = os.fstat(pin) if seen else bare(os.fstat(pin))
        return fuse.attributes(status, self._view.lifetimes(node)[1])

    def _access(self, request: FuseRequest) -> bytes:
        node, (mode,) = self._nodes[request.node], request.fields("I")
        if not self._require_sight(request, node):
            return b""
        with self._pins.node(node) as pin:
            if not os.access(by_name(pin), mode & 7):
                raise failure(errno.EACCES)
        return b""

    def _readlink(self, request: FuseRequest) -> bytes:
        node = self._nodes[request.node]
        self._require_sight(request, node)
        with self._pins.node(node) as pin:
            return os.readlink(b"", dir_fd=pin)

    def _statfs(self, request: FuseRequest) -> bytes:
        node = self._nodes[request.node]
        shown = node if self._require_sight(request, node) else self._nodes[fuse.ROOT_ID]
        with self._pins.node(shown) as pin:
            return fuse.disk_status(os.fstatvfs(pin))

    # Open files and folders

    def _open(self, request: FuseRequest) -> bytes:
        node, (flags,) = self._nodes[request.node], request.fields("I")
        self._view.require("write" if flags & _OPEN_FLAGS else "read", node.path)
        if node.identity[0] != stat.S_IFREG:
            raise failure(errno.EACCES)
        with self._pins.node(node) as pin, self._counting(pin):
            descriptor = os.open(by_name(pin), flags & _OPEN_FLAGS | os.O_NONBLOCK)
        handle = self._nodes.open(node, descriptor)
        return fuse.opened(handle.number, fuse.KEEP_CACHE if self._view.is_floor(node.path) else 0)

    def _read(self, request: FuseRequest) -> bytes:
        number, offset, size = request.fields("QqI")
        return os.pread(self._nodes.handle(number).descriptor, min(size, MAX_TRANSFER), offset)

    def _write(self, request: FuseRequest) -> bytes:
        number, offset, size, flags = request.fields("QqI12xI4x")
        descriptor = self._nodes.handle(number).descriptor
        self._view.require_room()
        before = os.fstat(descriptor)
        # Not a flag of the descriptor's, through which the pages of a map are written too.
        offset = before.st_size if flags & os.O_APPEND else offset
        count = os.pwrite(descriptor, request.body[40 : 40 + size], offset)
        self._view.count_growth(512 * (os.fstat(descriptor).st_blocks - before.st_blocks))
        return fuse.written(count)

    def _fsync(self, request: FuseRequest) -> bytes:
        os.fsync(self._handle(request).descriptor)
        return b""

    def _release(self, request: FuseRequest) -> bytes:
        handle = self._handle(request)
        status = os.fstat(handle.descriptor)
        self._nodes.release(handle)
        self._count_freed(status, status.st_nlink)
        return b""

    _fsyncdir, _releasedir = _fsync, _release

    def _opendir(self, request: FuseRequest) -> bytes:
        node = self._nodes[request.node]
        self._view.require("list", node.path)
        with self._pins.node(node) as pin:
            descriptor = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=pin)
        return fuse.opened(self._nodes.open(node, descriptor).number)

    def _readdir(self, request: FuseRequest) -> bytes:
        number, position, size = request.fields("QQI")
        handle = self._nodes.handle(number)
        if not handle.node.is_folder:
            raise failure(errno.ENOTDIR)
        records = self._nodes.listing(handle, list_folder, afresh=position == 0)
        answer = bytearray()
        for index in range(position, len(records)):
            if len(answer) + len(records[index]) > min(size, MAX_TRANSFER):
                break
            answer += records[index]
        return bytes(answer)

    # Changing

    def _setattr(self, request: FuseRequest) -> bytes:
        node = self._nodes[request.node]
        valid, number, size, *times, mode, uid, gid = request.fields("I4xQq8xqq8xII4xI4xII")
        changes = Change(valid & sum(Change))  # The class keeps each value that it is given.
        if Change.SIZE in changes:
            self._truncate(node, size, number if Change.HANDLE in changes else None)
        elif changes & (Change.MODE | Change.UID | Change.GID | Change.ATIME | Change.MTIME):
            self._view.require("metadata", node.path)
            with self._pins.node(node) as pin:
                change_status(pin, changes, mode, (uid, gid), times)
        return self._getattr(request)

    def _truncate(self, node: Node, size: int, handle: int | None) -> None:
        if handle is not None:
            descriptor = self._nodes.handle(handle).descriptor
            with self._counting(descriptor):
                os.ftruncate(descriptor, size)
            return
        self._view.require("write", node.path)
        with self._pins.node(node) as pin, self._counting(pin):
            os.truncate(by_name(pin), size)

    def _create(self, request: FuseRequest) -> bytes:
        flags, mode = request.fields("II8x")
        path = self._child(request.node, *request.texts(16, 1))
        try:
            with self._creating("create", path) as (folder, name):
                new = flags & _OPEN_FLAGS | os.O_CREAT | os.O_EXCL
                descriptor = os.open(name, new, mode & FILE_MODES, dir_fd=folder)
        except FileExistsError:
            # If the host made it just now, the guest looks again and opens it as what it is.
            raise failure(errno.EEXIST if flags & os.O_EXCL else errno.ESTALE) from None
        try:
            entry = self._entry(path, os.fstat(descriptor))
        except OSError:
            os.close(descriptor)
            raise
        node = self._nodes.at(path)
        assert node is not None
        return entry + fuse.opened(self._nodes.open(node, descriptor).number)

    def _mknod(self, request: FuseRequest) -> bytes:
        (mode,) = request.fields("I12x")
        path = self._child(request.node, *request.texts(16, 1))
        if not stat.S_ISREG(mode):
            raise failure(errno.EPERM)
        with self._creating("create", path) as (folder, name):
            os.mknod(name, stat.S_IFREG | mode & FILE_MODES, dir_fd=folder)
            return self._entry(path, os.lstat(name, dir_fd=folder))

    def _mkdir(self, request: FuseRequest) -> bytes:
        (mode,) = request.fields("I4x")
        path = self._child(request.node, *request.texts(8, 1))
        with self._creating("create", path) as (folder, name):
            os.mkdir(name, mode & FOLDER_MODES, dir_fd=folder)
            return self._entry(path, os.lstat(name, dir_fd=folder))

    def _symlink(self, request: FuseRequest) -> bytes:
        link, target = request.texts(0, 2)
        path = self._child(request.node, link)
        with self._creating("symlink", path) as (folder, name):
            os.symlink(target, name, dir_fd=folder)
            return self._entry(path, os.lstat(name, dir_fd=folder))

    def _link(self, request: FuseRequest) -> bytes:
        source = self._nodes[request.fields("Q")[0]]
        path = self._child(request.node, *request.texts(8, 1))
        self._view.require_move(source.path, path, replacing=False)
        with self._pins.node(source) as pin, self._creating("create", path) as (folder, name):
            os.link(by_name(pin), name, dst_dir_fd=folder, follow_symlinks=True)
            return self._entry(path, os.fstat(pin))

    def _unlink(self, request: FuseRequest) -> bytes:
        return self._remove(request, os.unlink)

    def _rmdir(self, request: FuseRequest) -> bytes:
        return self._remove(request, os.rmdir)

    def _remove(self, request: FuseRequest, remove: Callable[..., None]) -> bytes:
        path = self._child(request.node, *request.texts(0, 1))
        self._view.require("delete", path)
        with self._pins.parent(path) as (folder, name):
            status = os.lstat(name, dir_fd=folder)
            remove(name, dir_fd=folder)
        self._count_unlinked(status)
        self._nodes.unlink(path)
        self._view.note_removed(path)
        return b""

    def _rename(self, request: FuseRequest) -> bytes:
        return self._move(request, request.fields("Q")[0], 0, request.texts(8, 2))

    def _rename2(self, request: FuseRequest) -> bytes:
        folder, flags = request.fields("QI4x")
        if flags & ~fuse.RENAME_NOREPLACE:
            raise failure(errno.EINVAL)
        return self._move(request, folder, flags, request.texts(16, 2))

    def _move(self, request: FuseRequest, to_folder: int, flags: int, names: list[str]) -> bytes:
        source, destination = self._child(request.node, names[0]), self._child(to_folder, names[1])
        with (
            self._pins.parent(source) as (old_folder, old_name),
            self._pins.parent(destination) as (new_folder, new_name),
        ):
            replacing = os.access(new_name, os.F_OK, dir_fd=new_folder, follow_symlinks=False)
            self._view.require_move(source, destination, replacing=replacing)
            if replacing and flags:
                raise failure(errno.EEXIST)
            moved = os.lstat(old_name, dir_fd=old_folder)
            replaced = os.lstat(new_name, dir_fd=new_folder) if replacing else None
            os.rename(old_name, new_name, src_dir_fd=old_folder, dst_dir_fd=new_folder)
        if replaced and not os.path.samestat(moved, replaced):
            self._count_unlinked(replaced)
        if source != destination:
            self._nodes.move(source, destination, is_folder=stat.S_ISDIR(moved.st_mode))
            self._view.note_moved(source, destination, replacing=replacing)
        return b""

    # Counting towards max-disk

    @contextmanager
    def _counting(self, descriptor: int) -> Iterator[None]:
        before = os.fstat(descriptor).st_blocks
        yield
        self._view.count_growth(512 * (os.fstat(descriptor).st_blocks - before))

    def _count_unlinked(self, before: os.stat_result) -> None:
        self._view.count_growth(-_NAME_BYTES)
        self._count_freed(before, before.st_nlink - 1)

    def _count_freed(self, status: os.stat_result, links: int) -> None:
        """A file's blocks come free when it has no name left and is open under none."""
        if stat.S_ISREG(status.st_mode) and not links and not self._nodes.is_open(status):
            self._view.count_growth(-512 * status.st_blocks)

    # From numbers to files

    def _child(self, folder: int, name: str) -> str:
        return self._nodes[folder].child(name)

    def _handle(self, request: FuseRequest) -> OpenFile:
        return self._nodes.handle(*request.fields("Q"))

    def _entry(self, path: str, status: os.stat_result) -> bytes:
        node = self._nodes.look_up(path, status)
        return fuse.entry(node.number, status, *self._view.lifetimes(node))

    def _require_sight(self, request: FuseRequest, node: Node) -> bool:
        """False: the guest's broker may learn only what kind of file it is."""
        if self._view.shows(node.path) or node.handles:
            return True
        if not self._view.is_broker(request):
            raise failure(errno.ENOENT)
        return False

    @contextmanager
    def _creating(self, action: str, path: str) -> Iterator[tuple[int, str]]:
        self._view.require(action, path)
        self._view.require_room()
        with self._pins.parent(path) as place:
            yield place
        self._view.note_created(path)
        self._view.count_growth(_NAME_BYTES)

"""Answers the guest's file requests, as far as the view allows."""

import errno
import os
import stat
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pysb_kernel.broker.apply import RENAME_NOREPLACE
from pysb_kernel.broker.file_access import Postponed
from pysb_kernel.broker.paths import Place
from pysb_kernel.policy.operations import Operation
from pysb_kernel.vm.supervisor import fuse
from pysb_kernel.vm.supervisor.fuse import Change, FuseRequest, Op, failure
from pysb_kernel.vm.supervisor.host_files import at_name, at_path, bare, list_folder, of_node
from pysb_kernel.vm.supervisor.nodes import Node, Nodes, OpenFile
from pysb_kernel.vm.supervisor.view import View
from pysb_providers.linux.notify import as_int
from pysb_providers.qemu.guest_init import MAX_TRANSFER

_OPEN_FLAGS = os.O_ACCMODE | os.O_TRUNC
_UTIME_NOW, _UTIME_OMIT = 2**30 - 1, 2**30 - 2
_NAME_BYTES = 4096  # what even an empty file counts towards max-disk


class FileService:
    """Bytes in, bytes out. The process's umask must be 0: the guest has applied its own."""

    def __init__(self, view: View, nodes: Nodes) -> None:
        self._view, self._nodes = view, nodes
        #: Gets each request that had to wait, once it can be answered.
        self.on_ready: Callable[[FuseRequest], None] = lambda request: None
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
        except Postponed as later:
            later.then(lambda: self.on_ready(request))
            return b""
        except OverflowError:
            answer = fuse.reply(request, error=errno.EINVAL)
        return b"" if request.opcode in fuse.UNANSWERED else answer

    def reopen(self, node: Node, number: int) -> None:
        """Give a restored guest back a file that it had open for reading."""
        with of_node(self._view, node) as place:
            self._nodes.open(node, os.open(place.handle, os.O_RDONLY), number)

    # Looking

    def _init(self, request: FuseRequest) -> bytes:
        return fuse.greeting()

    def _interrupt(self, request: FuseRequest) -> bytes:
        return b""  # That one has been answered, or waits only for the journal's copy.

    def _lookup(self, request: FuseRequest) -> bytes:
        path = self._child(request.node, *request.texts(0, 1))
        self._view.note_lookup(request, path)
        # A name that is in use must stay, or the guest would take it for deleted.
        known = self._nodes.at(path)
        in_use = known is not None and (known.is_folder or bool(known.handles))
        seen = self._view.shows(path)
        if not (seen or in_use or self._view.is_broker(request)):
            raise failure(errno.ENOENT)
        with at_path(self._view, path) as place:
            return self._entry(path, place.status() if seen else bare(place.status()))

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
            seen = self._require_visible(request, node)
            with of_node(self._view, node) as place:
                status = place.status() if seen else bare(place.status())
        return fuse.attributes(status, self._view.lifetimes(node)[1])

    def _access(self, request: FuseRequest) -> bytes:
        node, (mode,) = self._nodes[request.node], request.fields("I")
        if not self._require_visible(request, node):
            return b""
        with of_node(self._view, node) as place:
            if not os.access(place.handle, mode & 7):
                raise failure(errno.EACCES)
        return b""

    def _readlink(self, request: FuseRequest) -> bytes:
        node = self._nodes[request.node]
        self._require_visible(request, node)
        with of_node(self._view, node) as place:
            return os.readlink(b"", dir_fd=place.existing())

    def _statfs(self, request: FuseRequest) -> bytes:
        node = self._nodes[request.node]
        shown = node if self._require_visible(request, node) else self._nodes[fuse.ROOT_ID]
        with of_node(self._view, shown) as place:
            return fuse.disk_status(os.fstatvfs(place.existing()))

    # Open files and folders

    def _open(self, request: FuseRequest) -> bytes:
        node, flags = self._nodes[request.node], request.fields("I")[0] & _OPEN_FLAGS
        if node.identity[0] != stat.S_IFREG:
            raise failure(errno.EACCES)
        asked = Operation("write" if flags else "read", flags | os.O_NONBLOCK)
        with of_node(self._view, node) as place, self._counting(place.existing()):
            descriptor = self._run(asked, place)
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
        with of_node(self._view, node) as place:
            descriptor = self._run(Operation("list", os.O_RDONLY | os.O_DIRECTORY), place)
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
        if Change.SIZE in changes and Change.HANDLE in changes:
            descriptor = self._nodes.handle(number).descriptor
            with self._counting(descriptor):
                os.ftruncate(descriptor, size)
        else:
            for asked in _status_changes(changes, size, mode, (uid, gid), times):
                with of_node(self._view, node) as place, self._counting(place.existing()):
                    self._run(asked, place)
        return self._getattr(request)

    def _create(self, request: FuseRequest) -> bytes:
        flags, mode = request.fields("II8x")
        path = self._child(request.node, *request.texts(16, 1))
        try:
            descriptor = self._make(Operation("create", flags & _OPEN_FLAGS, mode), path)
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
        if not stat.S_ISREG(mode):
            raise failure(errno.EPERM)
        return self._make_entry(request, Operation("mknod", mode=mode), request.texts(16, 1)[0])

    def _mkdir(self, request: FuseRequest) -> bytes:
        (mode,) = request.fields("I4x")
        return self._make_entry(request, Operation("mkdir", mode=mode), request.texts(8, 1)[0])

    def _symlink(self, request: FuseRequest) -> bytes:
        name, target = request.texts(0, 2)
        return self._make_entry(request, Operation("symlink", text=target), name)

    def _link(self, request: FuseRequest) -> bytes:
        (name,) = request.texts(8, 1)
        with of_node(self._view, self._nodes[request.fields("Q")[0]]) as source:
            return self._make_entry(request, Operation("link"), name, source)

    def _unlink(self, request: FuseRequest) -> bytes:
        return self._remove(request, Operation("unlink"))

    def _rmdir(self, request: FuseRequest) -> bytes:
        return self._remove(request, Operation("rmdir"))

    def _remove(self, request: FuseRequest, asked: Operation) -> bytes:
        path = self._child(request.node, *request.texts(0, 1))
        with at_name(self._view, path) as place:
            status = place.status()
            self._run(asked, place)
        self._count_unlinked(status)
        self._nodes.unlink(path)
        return b""

    def _rename(self, request: FuseRequest) -> bytes:
        return self._move(request, request.fields("Q")[0], 0, request.texts(8, 2))

    def _rename2(self, request: FuseRequest) -> bytes:
        folder, flags = request.fields("QI4x")
        if flags & ~RENAME_NOREPLACE:
            raise failure(errno.EINVAL)
        return self._move(request, folder, flags, request.texts(16, 2))

    def _move(self, request: FuseRequest, to_folder: int, flags: int, names: list[str]) -> bytes:
        source, destination = self._child(request.node, names[0]), self._child(to_folder, names[1])
        with at_name(self._view, source) as old, at_name(self._view, destination) as new:
            moved, replaced = old.status(), None if new.fd is None else new.status()
            self._run(Operation("rename", flags), old, new)
        if replaced and not os.path.samestat(moved, replaced):
            self._count_unlinked(replaced)
        if source != destination:
            self._nodes.move(source, destination, is_folder=stat.S_ISDIR(moved.st_mode))
        return b""

    def _make_entry(
        self, request: FuseRequest, asked: Operation, name: str, *source: Place
    ) -> bytes:
        path = self._child(request.node, name)
        self._make(asked, path, *source)
        with at_path(self._view, path) as made:
            return self._entry(path, made.status())

    def _make(self, asked: Operation, path: str, *source: Place) -> int:
        self._view.require_room()
        with at_name(self._view, path) as place:
            result = self._run(asked, *source, place)
        self._view.count_growth(_NAME_BYTES)
        return result

    def _run(self, asked: Operation, *places: Place) -> int:
        return self._view.perform(self._view.permit(asked, *places), *places)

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

    def _require_visible(self, request: FuseRequest, node: Node) -> bool:
        """False: the guest's broker may learn only what kind of file it is."""
        if self._view.shows(node.path) or node.handles:
            return True
        if not self._view.is_broker(request):
            raise failure(errno.ENOENT)
        return False


def _status_changes(
    changes: Change, size: int, mode: int, owner: tuple[int, int], times: list[int]
) -> Iterator[Operation]:
    if Change.SIZE in changes:
        yield Operation("truncate", size=size)
        return
    if changes & (Change.UID | Change.GID):
        uid = as_int(owner[0]) if Change.UID in changes else -1
        gid = as_int(owner[1]) if Change.GID in changes else -1
        yield Operation("chown", owner=(uid, gid))
    if Change.MODE in changes:
        yield Operation("chmod", mode=mode)
    if changes & (Change.ATIME | Change.MTIME):
        atime, mtime, atime_ns, mtime_ns = times
        if Change.ATIME not in changes or Change.ATIME_NOW in changes:
            atime_ns = _UTIME_NOW if Change.ATIME in changes else _UTIME_OMIT
        if Change.MTIME not in changes or Change.MTIME_NOW in changes:
            mtime_ns = _UTIME_NOW if Change.MTIME in changes else _UTIME_OMIT
        yield Operation("utime", times=(atime, atime_ns, mtime, mtime_ns))

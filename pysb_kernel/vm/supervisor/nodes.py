"""The files that the guest knows by number, and those that it holds open."""

import errno
import itertools
import os
import stat
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from pysb_kernel.vm.supervisor.fuse import ROOT_ID, failure

MAX_NODES = 500_000
MAX_PATH_TEXT = 64_000_000  # of all nodes together
MAX_HANDLES = 16_384
_KEPT_LISTINGS = 64

Identity = tuple[int, int]


def identity_of(path: str, status: os.stat_result) -> Identity:
    """A folder or a system setting is whichever stands at its path, since the guest's mounts and
    Landlock rules hang on their nodes."""
    kind = stat.S_IFMT(status.st_mode)
    return kind, 0 if kind == stat.S_IFDIR or is_setting(path, status) else status.st_ino


def is_setting(path: str, status: os.stat_result) -> bool:
    return path.startswith("/etc/") and stat.S_ISREG(status.st_mode)


@dataclass(eq=False)
class Node:
    number: int
    #: As the guest sees it, with no symlink on the way. The last one, if the name is gone.
    path: str
    identity: Identity
    lookups: int = 0
    handles: set["OpenFile"] = field(default_factory=set)

    @property
    def is_folder(self) -> bool:
        return self.identity[0] == stat.S_IFDIR

    @property
    def is_link(self) -> bool:
        return self.identity[0] == stat.S_IFLNK

    def child(self, name: str) -> str:
        if name in ("", ".", "..") or "/" in name:
            raise failure(errno.EINVAL)
        return f"{self.path.rstrip('/')}/{name}"


@dataclass(eq=False)
class OpenFile:
    number: int
    node: Node
    descriptor: int
    file: tuple[int, int]  # its device and inode


class Nodes:
    """Numbers are never used twice, so an old one cannot come to mean another file."""

    def __init__(self, first_number: int = ROOT_ID + 1) -> None:
        self._numbers = itertools.count(first_number)
        self._nodes: dict[int, Node] = {}
        self._at: dict[str, Node] = {}
        self._handles: dict[int, OpenFile] = {}
        self._listings: dict[OpenFile, list[bytes]] = {}
        self._open_files: Counter[tuple[int, int]] = Counter()
        self._path_text = 0
        self.add(Node(ROOT_ID, "/", (stat.S_IFDIR, 0)))

    def __iter__(self) -> Iterator[Node]:
        return iter(self._nodes.values())

    def __getitem__(self, number: int) -> Node:
        if number not in self._nodes:
            raise failure(errno.ESTALE)
        return self._nodes[number]

    def at(self, path: str) -> Node | None:
        return self._at.get(path)

    def next_number(self) -> int:
        return next(self._numbers)

    def add(self, node: Node) -> Node:
        if len(self._nodes) >= MAX_NODES or self._path_text + len(node.path) > MAX_PATH_TEXT:
            raise failure(errno.ENFILE)
        self._path_text += len(node.path)
        self._nodes[node.number] = self._at[node.path] = node
        return node

    def look_up(self, path: str, status: os.stat_result) -> Node:
        identity = identity_of(path, status)
        node = self._at.get(path)
        if node is None or node.identity != identity:
            node = self.add(Node(self.next_number(), path, identity))
        node.lookups += 1
        return node

    def forget(self, number: int, lookups: int) -> None:
        if number == ROOT_ID or (node := self._nodes.get(number)) is None:
            return
        node.lookups -= lookups
        if node.lookups <= 0:
            del self._nodes[number]
            self._path_text -= len(node.path)
            if self._at.get(node.path) is node:
                del self._at[node.path]

    def unlink(self, path: str) -> None:
        self._at.pop(path, None)

    def move(self, source: str, destination: str, *, is_folder: bool) -> None:
        below = [path for path in self._at if path.startswith(source + "/")] if is_folder else []
        self.unlink(destination)
        longer = len(destination) - len(source)
        for path in (source, *below):
            # One that there is no room for goes stale, and the guest looks it up again.
            if (node := self._at.pop(path, None)) and self._path_text + longer <= MAX_PATH_TEXT:
                self._path_text += longer
                node.path = destination + path[len(source) :]
                self._at[node.path] = node

    def open(self, node: Node, descriptor: int, number: int | None = None) -> OpenFile:
        """Take over `descriptor`."""
        if len(self._handles) >= MAX_HANDLES:
            os.close(descriptor)
            raise failure(errno.ENFILE)
        status = os.fstat(descriptor)
        file = status.st_dev, status.st_ino
        handle = OpenFile(number or self.next_number(), node, descriptor, file)
        self._open_files[file] += 1
        self._handles[handle.number] = handle
        node.handles.add(handle)
        return handle

    def is_open(self, status: os.stat_result) -> bool:
        return (status.st_dev, status.st_ino) in self._open_files

    def handle(self, number: int) -> OpenFile:
        if number not in self._handles:
            raise failure(errno.EBADF)
        return self._handles[number]

    def listing(
        self, handle: OpenFile, read: Callable[[int], list[bytes]], *, afresh: bool
    ) -> list[bytes]:
        """A folder's records as they were when the guest began to read it, for recent folders."""
        kept = self._listings.pop(handle, None)
        if len(self._listings) >= _KEPT_LISTINGS:
            del self._listings[next(iter(self._listings))]
        self._listings[handle] = read(handle.descriptor) if afresh or kept is None else kept
        return self._listings[handle]

    def release(self, handle: OpenFile) -> None:
        self._listings.pop(handle, None)
        del self._handles[handle.number]
        handle.node.handles.remove(handle)
        self._open_files[handle.file] -= 1
        if not self._open_files[handle.file]:
            del self._open_files[handle.file]
        os.close(handle.descriptor)

    def close(self) -> None:
        for handle in list(self._handles.values()):
            self.release(handle)

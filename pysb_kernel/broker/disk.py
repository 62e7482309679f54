"""Counts the disk space that a worker takes: its private folders, and what this cell wrote.

The broker opens every file that is written, so it needs to walk no folder. A full count is made
only if the free space has fallen by enough to pass the limit, or while counting is cheap. While
no name changes, only the files that can still grow are looked at again.
"""

import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from pysb_kernel.broker import procfs
from pysb_kernel.broker.folders import SHARED_MEMORY
from pysb_kernel.broker.paths import Place
from pysb_kernel.policy.operations import File, Operation
from pysb_providers.linux.libc import memfd_create

#: Even an empty file uses up an inode, so each new name counts as this much at least.
NAME_BYTES = 4096

_SHARE_OF_TIME = 0.05
_ENTRY_BYTES = 168
_OUT_OF_SIGHT = (errno.EACCES, errno.ENAMETOOLONG)


class _Entry:
    __slots__ = ("cell", "inode", "is_new", "start")

    def __init__(self, start: int, cell: int, is_new: bool, inode: int = 0) -> None:
        self.start, self.cell, self.is_new = start, cell, is_new
        #: That of the file that was last opened there. 0: not known.
        self.inode = inode


class DiskUsage:
    def __init__(self, is_private: Callable[[str], bool], cell: Callable[[], int]) -> None:
        self._is_private, self._cell = is_private, cell
        self._entries: dict[str, _Entry] = {}
        self._volumes: dict[int, str] = {}  # device -> a folder on it
        self._counted = self._free_then = self._names_since = 0
        self._next_count = 0.0
        #: The part of the last count that lies in /dev/shm or in memfds.
        self.in_memory = 0
        self._bookkeeping = (0, 0)  # a cell, and the bytes that its entries take
        self._memory_devices = _memory_devices()
        #: Since the last full count: its cell, the paths that can grow, and the others' size.
        self._settled: tuple[int, list[str], int] | None = None

    def watch_volume(self, folder: str) -> None:
        with suppress(OSError):
            if (device := os.stat(folder).st_dev) not in self._volumes:
                while os.stat(parent := os.path.dirname(folder)).st_dev == device and folder != "/":
                    folder = parent
                self._volumes[device] = folder
                self._free_then += _free_bytes([folder])

    def watch_file(self, path: str) -> None:
        """The undo journal has kept a removed file there, which the worker still has open."""
        self._entries[path] = _Entry(_size(os.lstat(path)), self._cell(), is_new=False)
        self._settled = None

    def follow(self, operation: Operation, fd: int | None) -> None:
        """The operation has been performed. `fd` is the file that it opened for writing."""
        file, last = operation.files[0], operation.files[-1]
        self._settled = None
        if operation.action == "delete":
            self._entries.pop(file.path, None)
        elif operation.verb not in ("rename", "exchange"):
            self._note(last.path, fd, is_new=not last.kind)
        elif file.identity != last.identity:
            arrivals: dict[str, _Entry] = {}
            for source, destination in operation.moves:
                take, new, cut = self._entries.pop, destination.path, len(source.path)
                paths = (source.path, *self._below(source, destination))
                arrivals |= {new + path[cut:]: e for path in paths if (e := take(path, None))}
            self._entries |= arrivals

    def _below(self, source: File, destination: File) -> list[str]:
        """The former paths of what a folder has taken along, by the shorter way to them."""
        if not source.is_folder:
            return []
        with suppress(OSError):
            found = islice(_names_below(destination.path), len(self._entries) // 8 + 1)
            if len(names := list(found)) <= len(self._entries) // 8:
                return [source.path + name for name in names]
        below = f"{source.path}/"
        return [path for path in self._entries if path.startswith(below)]

    def _note(self, path: str, fd: int | None, *, is_new: bool) -> None:
        size = inode = 0
        if fd is not None:
            status = os.fstat(fd)
            size, inode = _size(status), status.st_ino
            if status.st_dev not in self._volumes:
                self.watch_volume(os.path.dirname(path))
        self._names_since += is_new
        known = None if is_new else self._entries.get(path)
        if known and (known.cell == self._cell() or self._is_private(path)):
            known.start, known.inode = min(known.start, size), inode
        else:
            self._entries[path] = _Entry(0 if is_new else size, self._cell(), is_new, inode)

    def used(self, pids: Iterable[int], limit: float) -> int:
        """Return the count, or an estimate if that is within the limit."""
        free = _free_bytes(self._volumes.values())
        estimate = self._counted + max(self._free_then - free, self._names_since * NAME_BYTES)
        started = time.monotonic()
        if estimate <= max(limit, self._counted) and started < self._next_count:
            return estimate
        # A map can fill a file that nobody has open, so the estimate stands until a full count.
        if estimate > max(limit, self._counted) or (self._settled or [-1])[0] != self._cell():
            self._settled = None
        is_full, cpu = self._settled is None, time.thread_time()
        count = self._count(pids, self._counted + self._free_then - free)
        if is_full:
            self._counted, self._free_then, self._names_since = count, free, 0
        spent = time.thread_time() - cpu
        self._next_count = started + spent / _SHARE_OF_TIME
        return count if is_full else max(count, estimate)

    def bookkeeping(self) -> int:
        """The broker's own memory that this cell's names took at the last count."""
        cell, size = self._bookkeeping
        return size if cell == self._cell() else 0

    def remove_private_files_of(self, cell: int, below: str) -> None:
        """Free what a killed cell filled the private folders with."""
        for path, entry in reversed(list(self._entries.items())):
            is_chosen = entry.is_new and entry.cell == cell and path.startswith(below)
            if is_chosen and self._is_private(path):
                with suppress(OSError), Place(path, None) as place:
                    is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
                    (os.rmdir if is_folder else os.unlink)(place.name, dir_fd=place.parent())
                    del self._entries[path]
        self._next_count, self._settled = 0.0, None

    def _count(self, pids: Iterable[int], by_free_space: int) -> int:
        """`by_free_space` stands in if a closed folder or too long a path hides a file."""
        open_files = {(s.st_dev, s.st_ino): s for pid in pids for s in _files_open_to_write(pid)}
        sizes = {key: _size(status) for key, status in open_files.items() if not status.st_nlink}
        cell, hidden, growing = self._cell(), [], {}
        settled, open_inodes = self._settled, {inode for _, inode in open_files}
        for path in settled[1] if settled else list(self._entries):
            if not (entry := self._entries.get(path)):
                continue
            is_closed = entry.inode and entry.inode not in open_inodes
            if is_closed and entry.cell != cell and not self._is_private(path):
                del self._entries[path]
                continue
            try:
                status = os.lstat(path)
            except OSError as failure:
                if failure.errno in _OUT_OF_SIGHT and (
                    entry.cell == cell or self._is_private(path)
                ):
                    hidden.append(path)
                else:
                    del self._entries[path]
                continue
            key = (status.st_dev, status.st_ino)
            if key in open_files or key[0] in self._memory_devices:
                growing[path] = key
            if entry.cell != cell and not self._is_private(path):
                # An earlier cell's file counts only for what is added to it from now on.
                if key in open_files:
                    self._entries[path] = _Entry(_size(status), cell, is_new=False)
                else:
                    del self._entries[path]
                continue
            grown = max(_size(status) - entry.start, NAME_BYTES * entry.is_new)
            sizes[key] = max(sizes.get(key, 0), grown)
        self.in_memory = sum(
            n for (device, _), n in sizes.items() if device in self._memory_devices
        )
        if settled:
            return sum(sizes.values()) + settled[2]
        paths = [path for path, entry in self._entries.items() if entry.cell == cell]
        self._bookkeeping = (cell, sum(map(sys.getsizeof, paths)) + _ENTRY_BYTES * len(paths))
        seen = sum(sizes.values())
        if not hidden:
            keys = set(growing.values()) | open_files.keys()
            self._settled = cell, list(growing), seen - sum(sizes.get(key, 0) for key in keys)
        unseen = max(by_free_space - seen, NAME_BYTES * len(hidden)) if hidden else 0
        if any(path.startswith(f"{SHARED_MEMORY}/") for path in hidden):
            self.in_memory += unseen
        return seen + unseen


def _names_below(folder: str) -> Iterator[str]:
    pending = [""]
    for inner in pending:
        with os.scandir(folder + inner) as entries:
            for entry in entries:
                yield (name := f"{inner}/{entry.name}")
                if entry.is_dir(follow_symlinks=False):
                    pending.append(name)


def _memory_devices() -> set[int]:
    with open(memfd_create("probe"), "rb") as file:
        devices = {os.fstat(file.fileno()).st_dev}
    with suppress(OSError):
        devices.add(os.stat(SHARED_MEMORY).st_dev)
    return devices


def _size(status: os.stat_result) -> int:
    return status.st_blocks * 512


def _free_bytes(folders: Iterable[str]) -> int:
    free = 0
    for folder in folders:
        with suppress(OSError):
            volume = os.statvfs(folder)
            free += volume.f_bfree * volume.f_frsize
    return free


def _files_open_to_write(pid: int) -> Iterator[os.stat_result]:
    tid = procfs.live_thread(pid)
    for fd in procfs.numbered(f"{tid}/fd"):
        with suppress(OSError):
            link = f"/proc/{tid}/fd/{fd}"
            # The link's own mode says how the file is open.
            if os.lstat(link).st_mode & stat.S_IWUSR and stat.S_ISREG((s := os.stat(link)).st_mode):
                yield s

"""Puts a file's old content in the journal's folder: by a hard link, a reflink or a copy."""

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from fcntl import ioctl

from pysb_kernel.broker.file_access import Postponed
from pysb_kernel.wire.file_state import SMALL_BYTES, free_bytes, has_room, must_give_way
from pysb_providers.linux.libc import AT_FDCWD, syscall

MAX_FILE_BYTES = 2 * 2**30
#: A file that stays open is copied again after each cell that changes it.
MAX_HELD_BYTES = 256 * 2**20
MAX_STEP_BYTES = 4 * 2**30
NO_ROOM = "the disk is nearly full"

_SLICE_BYTES = 2 * 2**20
_MAX_WAITERS, _MAX_SPARES = 1024, 4
_FICLONE, _AT_SYMLINK_FOLLOW = 0x40049409, 0x400

CallLater = Callable[[float, Callable[[], object]], object]


class NotKept(Exception):
    """Says why, in words that follow "because"."""


class Keeper:
    """Each method that keeps something raises NotKept or OSError if it cannot."""

    def __init__(self, folder: str, call_later: CallLater) -> None:
        self.folder, self._call_later = folder, call_later
        #: The size of each file that this step has put in the folder.
        self._sizes: dict[str, int] = {}
        self._kept = self._copied = 0
        self._copies: dict[tuple[int, int], _Copy] = {}
        #: Copies of files that turned out only to be read: a name, a size and a time of change.
        self._spares: dict[tuple[int, int], tuple[str, int, int]] = {}

    def link(self, handle: str, status: os.stat_result, name: str) -> bool:
        """Return False if the file is on another volume, or may not be linked."""
        # A link takes no space, but a cell may delete a file in order to get some.
        free = free_bytes(self.folder)
        if not has_room(free, 0, self._kept + status.st_size):
            raise NotKept(NO_ROOM)
        try:
            path = os.fsencode(f"{self.folder}/{name}")
            syscall("linkat", AT_FDCWD, handle.encode(), AT_FDCWD, path, _AT_SYMLINK_FOLLOW)
        except OSError:
            return False
        self._count(name, status.st_size)
        return True

    def store(self, content: bytes, name: str) -> None:
        self._reserve(len(content), SMALL_BYTES + 1)
        self._count(name, len(content))
        try:
            with open(_create(f"{self.folder}/{name}"), "wb") as file:
                file.write(content)
        except OSError:
            self.discard(name)
            raise

    def prepare(self, handle: str, status: os.stat_result, limit: int = MAX_FILE_BYTES) -> None:
        """Raise Postponed until a copy of this large file is ready for `claim`."""
        identity = status.st_dev, status.st_ino
        if spare := self._spares.get(identity):
            if spare[2] == status.st_ctime_ns:
                return
            self.discard(self._spares.pop(identity)[0])
        copy = self._copies.get(identity)
        if copy and copy.is_stale(status):
            self._copies.pop(identity).remove()
            copy = None
        if not copy:
            path = f"{self.folder}/{os.urandom(8).hex()}.part"
            copy = _Copy(handle, status, path, lambda: self._reserve(status.st_size, limit))
            self._copies[identity] = copy
            copy.start(self._call_later)
        if not copy.is_over:
            running = [each for each in self._copies.values() if not each.is_over]
            if sum(len(each.waiters) for each in running) >= _MAX_WAITERS:
                raise NotKept("too many calls were waiting for copies")
            raise Postponed(copy.waiters.append)

    def claim(self, status: os.stat_result, name: str) -> None:
        if spare := self._spares.pop(identity := (status.st_dev, status.st_ino), None):
            path = f"{self.folder}/{spare[0]}"
        elif (copy := self._copies.pop(identity)).failure:
            raise copy.failure
        else:
            path = copy.path
        os.rename(path, f"{self.folder}/{name}")
        self._count(name, status.st_size)

    def spare(self, status: os.stat_result, name: str) -> None:
        """SQLite opens a database for writing even to read it, and may do so in every cell."""
        with suppress(OSError):
            os.rename(f"{self.folder}/{name}", f"{self.folder}/{name}.part")
            spare = f"{name}.part", status.st_size, status.st_ctime_ns
            self._spares[status.st_dev, status.st_ino] = spare
        self.discard(name)
        self._drop_spares(leaving=_MAX_SPARES)

    def _drop_spares(self, leaving: int) -> None:
        while len(self._spares) > leaving:
            self.discard(self._spares.pop(next(iter(self._spares)))[0])

    def discard(self, name: str) -> None:
        self._kept -= self._sizes.pop(name, 0)
        with suppress(OSError):
            os.unlink(f"{self.folder}/{name}")

    def give_way(self) -> bool:
        """Remove all that this step has kept, if the disk is running short."""
        with suppress(OSError):
            spared = sum(size for _, size, _ in self._spares.values())
            if spared and must_give_way(free_bytes(self.folder), spared):
                self._drop_spares(leaving=0)
            if self._sizes and must_give_way(free_bytes(self.folder), self._kept):
                for name in list(self._sizes):
                    self.discard(name)
                return True
        return False

    def end_step(self, carried: set[str]) -> None:
        """The host now owns all but the `carried` files."""
        self._sizes = {name: size for name, size in self._sizes.items() if name in carried}
        self._kept = self._copied = sum(self._sizes.values())
        for identity in [key for key, copy in self._copies.items() if copy.is_over]:
            self._copies.pop(identity).remove()

    def _reserve(self, size: int, limit: int) -> None:
        if size > limit:
            raise NotKept(f"it has more than {limit // 2**20:,} MiB")
        if self._copied + size > MAX_STEP_BYTES:
            raise NotKept(f"the cell overwrote more than {MAX_STEP_BYTES // 2**30} GiB")
        copying = sum(copy.left for copy in self._copies.values())
        if not has_room(free_bytes(self.folder) - copying, size, self._kept):
            raise NotKept(NO_ROOM)
        self._copied += size

    def _count(self, name: str, size: int) -> None:
        self._sizes[name] = size
        self._kept += size


class _Copy:
    """It goes in slices, between which the broker answers other calls."""

    def __init__(
        self, handle: str, status: os.stat_result, path: str, reserve: Callable[[], None]
    ) -> None:
        self.path, self._changed, self.left = path, status.st_ctime_ns, 0
        self.waiters: list[Callable[[], object]] = []
        self.failure: Exception | None = None
        self.is_over = self._is_fresh = False
        self._files = ExitStack()
        try:
            self._source = self._own(os.open(handle, os.O_RDONLY))
            self._target = self._own(_create(path))
            if not has_room(free_bytes(path), 0, status.st_size) or not self._clone():
                reserve()
                self.left = status.st_size
        except (NotKept, OSError) as failure:
            self.failure = failure

    def start(self, call_later: CallLater) -> None:
        self._call_later = call_later
        if self.left:
            call_later(0, self._proceed)
        else:
            self._finish()

    def is_stale(self, status: os.stat_result) -> bool:
        """Those who waited for it take it even so, or a busy writer would hold them for ever."""
        return self.is_over and not self._is_fresh and status.st_ctime_ns != self._changed

    def remove(self) -> None:
        with suppress(OSError):
            os.unlink(self.path)

    def _own(self, fd: int) -> int:
        self._files.callback(os.close, fd)
        return fd

    def _clone(self) -> bool:
        with suppress(OSError):
            ioctl(self._target, _FICLONE, self._source)
            return True
        return False

    def _proceed(self) -> None:
        try:
            sent = os.sendfile(self._target, self._source, None, min(self.left, _SLICE_BYTES))
            self.left = self.left - sent if sent else 0
        except OSError as failure:
            self.failure, self.left = failure, 0
        self.start(self._call_later)

    def _finish(self) -> None:
        with suppress(OSError):
            self._files.close()
        if self.failure:
            self.remove()
        self.is_over = self._is_fresh = True
        for waiter in self.waiters:
            waiter()
        self._is_fresh = False


def reason_for(failure: Exception) -> str:
    if not isinstance(failure, OSError):
        return str(failure)
    if failure.errno in (errno.ENOSPC, errno.EDQUOT):
        return NO_ROOM
    return f"it could not be copied ({os.strerror(failure.errno or errno.EIO)})"


def _create(path: str) -> int:
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with suppress(OSError):
        os.fchmod(fd, 0o600)  # The umask is the cell's.
    return fd

"""Lets SQLite read a database without the right to write it, and asks for that at the first write.

SQLite opens for writing even to run a SELECT. It is given a descriptor that can only read, at a
number whose locks come to the broker. A write begins with a write lock, which is judged as an
open for writing.

Replacing a descriptor drops the process's locks on the file, and SQLite counts on its read lock.
So the broker holds one in its place, until SQLite next sets or clears its own.
"""

import errno
import fcntl
import os
import stat
import struct
from contextlib import suppress

from pysb_kernel.broker import procfs
from pysb_kernel.broker.access import Access
from pysb_kernel.broker.opening import OnChange
from pysb_kernel.broker.paths import Paths, Place
from pysb_kernel.broker.revocation import Revocation
from pysb_kernel.broker.rules import Refused, error
from pysb_kernel.broker.waiting import Waiting
from pysb_kernel.policy.operations import Operation
from pysb_providers.linux.notify import Call, as_int
from pysb_providers.syscall_rules import DATABASE_DESCRIPTORS

_FLAGS = os.O_RDWR | os.O_NOFOLLOW | os.O_CLOEXEC
_TELLING = _FLAGS | os.O_ACCMODE | os.O_TRUNC | os.O_EXCL | os.O_APPEND
_MAGIC = b"SQLite format 3\0"
#: At offset 18. With a write-ahead log instead, reading changes files too.
_ROLLBACK_JOURNAL = b"\1\1"
_LOCK = struct.Struct("hhqqi4x")
#: The start and length of what SQLite's readers lock. A writer first locks the two bytes before.
_READERS = (2**30 + 2, 510)


def looks_like_sqlite(flags: int) -> bool:
    return flags & _TELLING == _FLAGS


class Databases:
    def __init__(
        self,
        paths: Paths,
        access: Access,
        revocation: Revocation,
        waiting: Waiting,
        on_change: OnChange,
    ) -> None:
        self._paths, self._access, self._on_change = paths, access, on_change
        self._revocation, self._waiting = revocation, waiting
        #: The descriptors by which the broker holds a read lock, by the process and its number.
        self._held: dict[tuple[str, int], int] = {}
        #: The inode and device of each database. Other files may come to be at such a number.
        self._known: set[tuple[int, ...]] = set()

    def open_for_reading(self, call: Call, refused: Refused) -> None:
        """Answer an `openat` that was refused its writing. Raise `refused` if it is no database."""
        folder, address = call.args[:2]
        with self._paths.named(call, folder, address, follow=False) as place:
            number = _free_number(call)
            if number is None or not stat.S_ISREG(place.status().st_mode):
                raise refused
            asked = Operation("read", os.O_RDONLY)
            fd = self._access.perform(self._access.permit(asked, place, waived=call.waived), place)
        try:
            header = os.pread(fd, 20, 0)
            if not (header.startswith(_MAGIC) and header[18:] == _ROLLBACK_JOURNAL):
                raise refused
            self._known.add(os.fstat(fd)[1:3])
            try:
                call.succeed(call.install(fd, close_on_exec=True, at=number))
            except OSError:  # The process may not have so many descriptors.
                raise refused from None
        finally:
            os.close(fd)

    def lock(self, call: Call, fd: int, _command: int, address: int, *_: int) -> None:
        fd, wanted = as_int(fd), _LOCK.unpack(call.read(address, _LOCK.size))
        is_before_readers = 0 < wanted[3] <= _READERS[0] - wanted[2]
        if self._held and not is_before_readers:
            pid = call.status("Tgid")
            for key in [key for key in self._held if key[0] == pid and self._is_at(key, fd)]:
                self._let_go(key)
        if wanted[0] != fcntl.F_UNLCK and (withheld := self._revocation.withheld_at(call, fd)):
            self._read_again(call, fd, withheld.path, os.fstat(withheld.fd))
        if wanted[0] == fcntl.F_WRLCK:
            flags = int(procfs.fields(f"{call.tid}/fdinfo/{fd}").get("flags", "2"), 8)
            if flags & (os.O_ACCMODE | os.O_PATH) == os.O_RDONLY:
                self._make_writable(call, fd, _LOCK.pack(*wanted[:4], 0), is_before_readers)
        call.proceed()

    def _read_again(self, call: Call, fd: int, path: str, status: os.stat_result) -> None:
        """A connection outlives a rule that was accepted once, and goes back to reading."""
        if status[1:3] not in self._known:
            return
        with self._paths.find(call, path, follow=False) as place:
            if not os.path.samestat(place.status(), status):
                return
            operation = self._permit(call, Operation("read", os.O_RDONLY), place)
            readable = self._access.perform(operation, place)
        try:
            call.install(readable, close_on_exec=True, at=fd)
        finally:
            os.close(readable)

    def _permit(self, call: Call, asked: Operation, place: Place) -> Operation:
        try:
            return self._access.permit(asked, place, waived=call.waived)
        except Refused as refused:  # SQLite would take EACCES for another's lock, and wait.
            raise Refused(refused.refusal, errno.EPERM) from None

    def _make_writable(self, call: Call, fd: int, wanted: bytes, keeps_reading: bool) -> None:
        with self._paths.of_descriptor(call, fd) as place:
            if place.held_mode is not None or place.status()[1:3] not in self._known:
                return
            operation = self._permit(call, Operation("write", os.O_RDWR), place)
            writable = self._access.perform(operation, place)
        try:
            if _LOCK.unpack(fcntl.fcntl(writable, fcntl.F_OFD_GETLK, wanted))[0] != fcntl.F_UNLCK:
                raise error(errno.EAGAIN)
            self._on_change(operation, writable)
            if keeps_reading:
                self._hold((call.status("Tgid"), fd), writable)
            call.install(writable, close_on_exec=True, at=fd)
        finally:
            os.close(writable)

    def _hold(self, key: tuple[str, int], writable: int) -> None:
        self._let_go(key)
        fcntl.fcntl(writable, fcntl.F_OFD_SETLK, _LOCK.pack(fcntl.F_RDLCK, 0, *_READERS, 0))
        self._held[key] = held = os.dup(writable)

        def is_still_held() -> bool:
            if not self._is_at(key, key[1]):  # It was closed, or the process has ended.
                self._let_go(key)
            return self._held.get(key) == held

        self._waiting.repeat_while(is_still_held)

    def _is_at(self, key: tuple[str, int], fd: int) -> bool:
        """Whether the process has, at `fd`, the file that is locked for it."""
        with suppress(OSError, KeyError):
            return os.path.samestat(os.stat(f"/proc/{key[0]}/fd/{fd}"), os.fstat(self._held[key]))
        return False

    def _let_go(self, key: tuple[str, int]) -> None:
        if (held := self._held.pop(key, None)) is not None:
            # The worker shares this open file, so closing would not end the lock.
            fcntl.fcntl(held, fcntl.F_OFD_SETLK, _LOCK.pack(fcntl.F_UNLCK, 0, *_READERS, 0))
            os.close(held)


def _free_number(call: Call) -> int | None:
    """None if the process has so many descriptors that another thread could take it."""
    taken = set(procfs.numbered(f"{call.tid}/fd"))
    if DATABASE_DESCRIPTORS.start - 1 in taken:
        return None
    return max(set(DATABASE_DESCRIPTORS) - taken, default=None)

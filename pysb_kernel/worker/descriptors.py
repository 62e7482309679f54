"""Keeps a parked copy's descriptors from holding open what the running worker has closed.

Else a child would never see the end of its input, a port would stay bound, and a lock would stay
taken, for as long as the cell that opened it could be undone.
"""

import _socket
import fcntl
import functools
import os
import socket
import stat
import struct
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from pysb_kernel.wire.messages import DOOR_FD
from pysb_kernel.worker.machine_code import libc, words

_MEMORY_DEVICES = 1  # the major number of /dev/null, /dev/urandom and their like
_BUFFERED_BYTES = 2**20
_PAIR_TRIES = 4
_SET_LOCK = {"POSIX": fcntl.F_SETLK, "OFDLCK": fcntl.F_OFD_SETLK}


def host_inodes() -> frozenset[int]:
    """Call this before any cell has run: the pipes and the door that lead to the host."""
    return frozenset(os.fstat(fd).st_ino for fd in (0, 1, 2, DOOR_FD))


def keep_pairs_in_sequence() -> None:
    """Only their inode numbers show which ends make a pair. Linux hands those out in batches, for
    each processor, so about one pair in a thousand has a gap and is made again."""
    make = _socket.socketpair

    @functools.wraps(make)
    def socketpair(*arguments: int) -> tuple[_socket.socket, _socket.socket]:
        for _ in range(_PAIR_TRIES):
            one, other = make(*arguments)
            if os.fstat(one.fileno()).st_ino + 1 == os.fstat(other.fileno()).st_ino:
                return one, other
            one.close()
            other.close()
        return make(*arguments)

    _socket.socketpair = socketpair


@dataclass
class _File:
    fd: int
    inode: int
    path: str
    flags: int
    offset: int
    locks: list[list[str]]  # the words of each line in /proc/self/fdinfo

    @classmethod
    def at(cls, fd: int, status: os.stat_result) -> "_File":
        with open(f"/proc/self/fdinfo/{fd}", "rb", buffering=0) as info:
            lines = [line.split() for line in info.readall().decode().splitlines()]
        path = os.readlink(f"/proc/self/fd/{fd}") if status.st_nlink else ""
        locks = [line[2:] for line in lines if line[:1] == ["lock:"]]
        flags, offset = fcntl.fcntl(fd, fcntl.F_GETFL), os.lseek(fd, 0, os.SEEK_CUR)
        return cls(fd, status.st_ino, path, flags, offset, locks)

    @property
    def shares_a_lock(self) -> bool:
        """Such a lock lasts until the last process has closed the descriptor."""
        return bool(self.path) and any(lock[0] != "POSIX" for lock in self.locks)

    def reopen(self, *, may_be_new: bool) -> None:
        is_same = os.stat(self.path).st_ino == self.inode
        is_stale = not is_same and os.fstat(self.fd).st_ino == self.inode
        if (self.shares_a_lock and (is_same or may_be_new)) or (is_stale and may_be_new):
            _put(os.open(self.path, self.flags & ~os.O_NOFOLLOW), [self.fd])

    def resume(self) -> None:
        os.lseek(self.fd, self.offset, os.SEEK_SET)
        for kind, _, mode, *_, first, last in self.locks:
            writes = mode == "WRITE"
            if kind == "FLOCK":
                fcntl.flock(self.fd, fcntl.LOCK_NB | (fcntl.LOCK_EX if writes else fcntl.LOCK_SH))
            elif kind in _SET_LOCK:
                length = 0 if last == "EOF" else int(last) - int(first) + 1
                how = fcntl.F_WRLCK if writes else fcntl.F_RDLCK
                lock = struct.pack("hhqqi4x", how, os.SEEK_SET, int(first), length, 0)
                fcntl.fcntl(self.fd, _SET_LOCK[kind], lock)


class Descriptors:
    """What is open at the moment of a fork. `detach` and `resume` are for the copy."""

    def __init__(self, left_alone: Container[int]) -> None:
        """`left_alone` has the inodes of what stays shared."""
        self._files: list[_File] = []
        self._pipes: dict[int, list[int]] = defaultdict(list)  # by inode
        self._sockets: dict[int, list[int]] = defaultdict(list)
        self._terminals: list[int] = []
        self._inodes: dict[int, int] = {}  # by descriptor
        self.device: str | None = None  # such as a GPU, whose state no fork carries
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):  # It was the listing's own, or another thread has closed it.
                if (status := os.fstat(fd)).st_ino not in left_alone:
                    self._note(fd, status)
        self._pairs = self._take_pairs()
        self._folder = ""
        with suppress(OSError):
            self._folder = os.getcwd()

    @property
    def connections(self) -> int:
        """How many sockets a copy will find closed."""
        return len(self._sockets)

    def _note(self, fd: int, status: os.stat_result) -> None:
        kind = stat.S_IFMT(status.st_mode)
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_PATH:
            return
        self._inodes[fd] = status.st_ino
        if kind == stat.S_IFREG:
            self._files.append(_File.at(fd, status))
        elif kind == stat.S_IFIFO:
            self._pipes[status.st_ino].append(fd)
        elif kind == stat.S_IFSOCK:
            self._sockets[status.st_ino].append(fd)
        elif kind == stat.S_IFCHR and os.major(status.st_rdev) != _MEMORY_DEVICES:
            if os.isatty(fd):
                self._terminals.append(fd)
            else:
                self.device = os.readlink(f"/proc/self/fd/{fd}")

    def _take_pairs(self) -> list[tuple[list[int], list[int]]]:
        """Linux numbers the two ends of a socket pair one after the other."""
        unnamed = {inode for inode, fds in self._sockets.items() if _is_half_of_a_pair(fds[0])}
        pairs = []
        for inode in sorted(unnamed):
            if inode in self._sockets and inode + 1 in unnamed:
                pairs.append((self._sockets.pop(inode), self._sockets.pop(inode + 1)))
        return pairs

    def forget_closed(self) -> None:
        """A hook of `os.register_at_fork` may have closed some, and their numbers get reused."""
        kept = set()
        for fd, inode in self._inodes.items():
            with suppress(OSError):
                if os.fstat(fd).st_ino == inode:
                    kept.add(fd)
        self._files = [file for file in self._files if file.fd in kept]
        ends = [end for pair in self._pairs for end in pair]
        for fds in (*self._pipes.values(), *self._sockets.values(), *ends, self._terminals):
            fds[:] = [fd for fd in fds if fd in kept]
        self._sockets = {inode: fds for inode, fds in self._sockets.items() if fds}

    def detach(self, *, keeps_connections: bool) -> None:
        """Pipes and pairs that never block are an event loop's own, and its epoll set has them."""
        for fds in self._pipes.values():
            reading = [fd for fd in fds if not fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_WRONLY]
            writing = [fd for fd in fds if fd not in reading]
            if not (reading and writing) or any(map(os.get_blocking, fds)):
                _renew_pipe(reading, writing)
        for one, other in self._pairs:
            if any(map(os.get_blocking, one + other)):
                _renew_pair(one, other)
        if not keeps_connections:
            self._hang_up()
        if unusable := [file.fd for file in self._files if file.shares_a_lock] + self._terminals:
            _put(os.open("/", os.O_PATH), unusable)

    def _hang_up(self) -> None:
        while self._sockets:  # A copy of this copy can share what takes their place.
            _hang_up(self._sockets.popitem()[1])

    def resume(self, *, files_were_restored: bool) -> None:
        """Put back offsets, which all copies share, and locks, which none inherits."""
        if files_were_restored:
            with suppress(OSError):  # A folder that was removed comes back as a new one.
                if not os.stat(".").st_nlink:
                    os.chdir(self._folder)
        for file in self._files:  # These come first, since closing a file drops its locks.
            with suppress(OSError):
                file.reopen(may_be_new=files_were_restored)
        for file in self._files:
            with suppress(OSError):
                file.resume()


@contextmanager
def _as_socket(fd: int) -> Iterator[socket.socket]:
    """Without SOCK_NONBLOCK here, a cell's default timeout would change the descriptor's flags."""
    borrowed = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, fd)
    try:
        yield borrowed
    finally:
        borrowed.detach()


def _option(fd: int, name: int) -> int:
    with _as_socket(fd) as borrowed:
        return borrowed.getsockopt(socket.SOL_SOCKET, name)


def _is_half_of_a_pair(fd: int) -> bool:
    with suppress(OSError), _as_socket(fd) as end:
        is_local = _option(fd, socket.SO_DOMAIN) == socket.AF_UNIX
        return is_local and not (end.getsockname() or end.getpeername())
    return False


def _put(new: int, fds: Iterable[int]) -> None:
    for fd in fds:
        with suppress(OSError):  # An O_PATH descriptor has no such flag.
            os.set_blocking(new, os.get_blocking(fd))
        os.dup2(new, fd, inheritable=os.get_inheritable(fd))
    os.close(new)


def _renew_pipe(reading: list[int], writing: list[int]) -> None:
    source, sink = os.pipe()
    if reading:  # What waits in it is copied, and not taken.
        libc.tee(*words(reading[0], sink, _BUFFERED_BYTES, os.SPLICE_F_NONBLOCK))
    _put(source, reading)
    _put(sink, writing)


def _renew_pair(*ends: list[int]) -> None:
    """An end that has been closed has no descriptors."""
    fresh = socket.socketpair(type=_option((ends[0] or ends[1])[0], socket.SO_TYPE))
    for fds, peer in zip(ends, reversed(fresh), strict=True):
        with suppress(OSError, IndexError), _as_socket(fds[0]) as end:
            waiting = end.recv(_BUFFERED_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
            peer.send(waiting, socket.MSG_DONTWAIT)
    for fds, new in zip(ends, fresh, strict=True):
        _put(new.detach(), fds)


def _hang_up(fds: list[int]) -> None:
    """A connection finds that its peer has gone. An event loop would spin on such a listener."""
    if not _option(fds[0], socket.SO_ACCEPTCONN) and (
        _option(fds[0], socket.SO_TYPE) == socket.SOCK_STREAM
    ):
        ours, theirs = socket.socketpair()
        theirs.close()
        _put(ours.detach(), fds)
    else:
        _put(os.eventfd(0), fds)

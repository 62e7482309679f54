"""The part of the FUSE protocol (linux/fuse.h, version 7.31) that the file service speaks."""

import errno
import os
import struct
from collections.abc import Iterator
from enum import IntEnum, IntFlag
from typing import NamedTuple

from pysb_providers.qemu.guest_init import MAX_TRANSFER

ROOT_ID = 1
KEEP_CACHE = 2

_IN_HEADER = struct.Struct("<IIQQIII4x")
_OUT_HEADER = struct.Struct("<IiQ")
_MAX_REQUEST = MAX_TRANSFER + 4096
_PAGE = 4096
_NS = 10**9
_ATTRIBUTES = struct.Struct("<QQQqqqIIIIIIIII4x")
_ASYNC_READ, _ATOMIC_O_TRUNC, _BIG_WRITES, _AUTO_INVAL_DATA = 1, 1 << 3, 1 << 5, 1 << 12
_PARALLEL_DIROPS, _MAX_PAGES, _CACHE_SYMLINKS = 1 << 18, 1 << 22, 1 << 23
_FEATURES = (
    _ASYNC_READ
    | _ATOMIC_O_TRUNC
    | _BIG_WRITES
    | _AUTO_INVAL_DATA
    | _PARALLEL_DIROPS
    | _MAX_PAGES
    | _CACHE_SYMLINKS
)


class Op(IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    SETATTR = 4
    READLINK = 5
    SYMLINK = 6
    MKNOD = 8
    MKDIR = 9
    UNLINK = 10
    RMDIR = 11
    RENAME = 12
    LINK = 13
    OPEN = 14
    READ = 15
    WRITE = 16
    STATFS = 17
    RELEASE = 18
    FSYNC = 20
    INIT = 26
    OPENDIR = 27
    READDIR = 28
    RELEASEDIR = 29
    FSYNCDIR = 30
    ACCESS = 34
    CREATE = 35
    INTERRUPT = 36
    BATCH_FORGET = 42
    RENAME2 = 45


UNANSWERED = frozenset({Op.FORGET, Op.BATCH_FORGET, Op.INTERRUPT})


class Change(IntFlag):
    """Which fields of a SETATTR request count."""

    MODE = 1
    UID = 2
    GID = 4
    SIZE = 8
    ATIME = 16
    MTIME = 32
    HANDLE = 64
    ATIME_NOW = 128
    MTIME_NOW = 256


class ProtocolError(ValueError):
    """The stream has lost its framing, so nothing more can be answered."""


def failure(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class FuseRequest(NamedTuple):
    opcode: int
    unique: int
    node: int
    uid: int
    gid: int
    pid: int
    body: bytes

    def fields(self, layout: str) -> tuple[int, ...]:
        try:
            return struct.unpack_from("<" + layout, self.body)
        except struct.error:
            raise failure(errno.EINVAL) from None

    def texts(self, offset: int, count: int) -> list[str]:
        *texts, rest = self.body[offset:].split(b"\0", count)
        if len(texts) != count or rest:
            raise failure(errno.EINVAL)
        return [os.fsdecode(text) for text in texts]


class RequestReader:
    """Turns a byte stream into requests. A length is checked before its bytes are awaited."""

    def __init__(self) -> None:
        self._pending = bytearray()

    @property
    def idle(self) -> bool:
        return not self._pending

    def feed(self, data: bytes) -> Iterator[FuseRequest]:
        self._pending += data
        return iter(self._take, None)

    def _take(self) -> FuseRequest | None:
        if len(self._pending) < _IN_HEADER.size:
            return None
        size, opcode, unique, node, uid, gid, pid = _IN_HEADER.unpack_from(self._pending)
        if not _IN_HEADER.size <= size <= _MAX_REQUEST:
            raise ProtocolError(f"a file request claims to have {size:,} bytes")
        if len(self._pending) < size:
            return None
        body = bytes(self._pending[_IN_HEADER.size : size])
        del self._pending[:size]
        return FuseRequest(opcode, unique, node, uid, gid, pid, body)


def reply(request: FuseRequest, body: bytes = b"", error: int = 0) -> bytes:
    return _OUT_HEADER.pack(_OUT_HEADER.size + len(body), -error, request.unique) + body


def greeting() -> bytes:
    pages = MAX_TRANSFER // _PAGE
    return struct.pack(
        "<IIIIHHIIH34x", 7, 31, MAX_TRANSFER, _FEATURES, 16, 12, MAX_TRANSFER, 1, pages
    )


def entry(node: int, status: os.stat_result, name_seconds: int, status_seconds: int) -> bytes:
    """The guest may rely on the name and on the status for that long."""
    return struct.pack("<Q8xQQ8x", node, name_seconds, status_seconds) + _attributes(status)


def attributes(status: os.stat_result, seconds: int) -> bytes:
    return struct.pack("<Q8x", seconds) + _attributes(status)


def opened(handle: int, flags: int = 0) -> bytes:
    return struct.pack("<QI4x", handle, flags)


def written(count: int) -> bytes:
    return struct.pack("<I4x", count)


def folder_entry(position: int, name: str, inode: int, mode: int) -> bytes:
    text = os.fsencode(name)
    record = struct.pack("<QQII", inode, position, len(text), mode >> 12) + text
    return record + bytes(-len(record) % 8)


def disk_status(disk: os.statvfs_result) -> bytes:
    counts = (disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree)
    return struct.pack("<5QIII28x", *counts, disk.f_bsize, disk.f_namemax, disk.f_frsize)


def _attributes(status: os.stat_result) -> bytes:
    times = (status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns)
    return _ATTRIBUTES.pack(
        *(status.st_ino, status.st_size, status.st_blocks or 0),
        *(time // _NS for time in times),
        *(time % _NS for time in times),
        *(status.st_mode, status.st_nlink, status.st_uid, status.st_gid, 0, _PAGE),
    )

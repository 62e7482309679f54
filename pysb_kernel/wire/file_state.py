"""The state of one file, as a broker's recorder and the host's undo journal both describe it."""

import os
import stat
from contextlib import suppress
from typing import Any, NamedTuple

#: A file up to this size is copied at once, compared by checksum, and shown in a diff.
SMALL_BYTES = 2**20
#: A cell's diffs hold the text of this many files, and this much of it, on each side.
MAX_TEXTS, MAX_TEXT_BYTES = 200, 4 * 2**20
#: The journal leaves this much of its volume to cells.
RESERVE_BYTES = 2**30
#: Undo sets only the mode bits that a cell may set.
PLAIN_MODE = 0o1777
#: The name of a private worker's working folder, the one private folder that undo covers.
WORK_FOLDER = "work"

_ATTRIBUTES = ("user.", "system.posix_acl_")

Record = dict[str, Any]


class State(NamedTuple):
    mode: int
    size: int
    modified: int
    user: int
    group: int
    #: A symlink's target.
    target: str = ""
    #: Extended attributes, with their values in hexadecimal.
    attributes: dict[str, str] | None = None

    @classmethod
    def of(cls, status: os.stat_result) -> "State":
        return cls(status.st_mode, status.st_size, status.st_mtime_ns, status.st_uid, status.st_gid)

    @classmethod
    def read(cls, pinned: int, status: os.stat_result) -> "State":
        if stat.S_ISLNK(status.st_mode):
            return cls.of(status)._replace(target=os.readlink("", dir_fd=pinned))
        handle, attributes = f"/proc/self/fd/{pinned}", {}
        with suppress(OSError):
            for name in os.listxattr(handle):
                if name.startswith(_ATTRIBUTES):
                    attributes[name] = os.getxattr(handle, name).hex()
        return cls.of(status)._replace(attributes=attributes) if attributes else cls.of(status)

    @property
    def kind(self) -> int:
        return stat.S_IFMT(self.mode)

    def looks_like(self, other: "State") -> bool:
        """Whether nobody seems to have changed it. Inodes say nothing: a copy has another."""
        if self.kind != other.kind or self.target != other.target:
            return False
        return self.kind != stat.S_IFREG or (
            (self.size, self.modified) == (other.size, other.modified)
            and not (self.mode ^ other.mode) & PLAIN_MODE
        )


def checksum(content: bytes) -> str:
    """No cell must be able to forge it. hashlib would load OpenSSL for the same function."""
    from _blake2 import blake2b

    return blake2b(content, digest_size=16).hexdigest()


def shape(pinned: int) -> list[str]:
    """All that a rename is judged by: each name below, its kind, and where a symlink leads."""
    handle, kind = f"/proc/self/fd/{pinned}", stat.S_IFMT(os.fstat(pinned).st_mode)
    found = [("", kind, os.readlink("", dir_fd=pinned) if kind == stat.S_IFLNK else "")]
    for inner, kind, _ in found:
        for entry in list(os.scandir(handle + inner)) if kind == stat.S_IFDIR else ():
            is_file = entry.is_file(follow_symlinks=False)  # The listing says so, with no `stat`.
            mode = stat.S_IFREG if is_file else entry.stat(follow_symlinks=False).st_mode
            target = os.readlink(entry.path) if stat.S_ISLNK(mode) else ""
            found.append((f"{inner}/{entry.name}", stat.S_IFMT(mode), target))
    return [f"{kind >> 12:x}{inner}//{target}" for inner, kind, target in found]


def as_text(content: bytes) -> str | None:
    try:
        return None if b"\0" in content else content.decode()
    except UnicodeDecodeError:
        return None


def free_bytes(folder: str) -> int:
    volume = os.statvfs(folder)
    return volume.f_bavail * volume.f_frsize


def has_room(free: int, size: int, kept: int) -> bool:
    """Whether `size` more bytes may be kept. On a volume that is nearly full, a hundredth may."""
    return free - size >= RESERVE_BYTES or 100 * (kept + size) <= free


def must_give_way(free: int, kept: int) -> bool:
    return free < RESERVE_BYTES // 2 and 50 * kept > free

"""Files in and out for the session's owner.

The worker opens them, so the broker judges each path and each link as it does a cell's.
"""

import errno
import os
import stat
import tempfile
from typing import Any

MAX_BYTES = 500 * 10**6
MAX_LISTED = 100_000

_KINDS = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


def _place(path: str, in_tmp: bool) -> str:
    return os.path.join(tempfile.gettempdir(), path) if in_tmp else os.path.expanduser(path)


def _open_regular(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)  # Or a FIFO would wait for ever.
    if _KINDS.get(stat.S_IFMT(os.fstat(descriptor).st_mode)) not in ("file", "folder"):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "It is not a regular file", path)
    return descriptor


def put(path: str, content: bytes, in_tmp: bool) -> str:
    path = _place(path, in_tmp)
    if (folder := os.path.dirname(path)) and not os.path.isdir(folder):
        os.makedirs(folder)
    with open(path, "wb", opener=_open_regular) as file:
        file.write(content)
    return os.path.abspath(path)


def get(path: str, limit: int = MAX_BYTES, *, in_tmp: bool) -> bytes:
    with open(_place(path, in_tmp), "rb", opener=_open_regular) as file:
        if (size := os.fstat(file.fileno()).st_size) > limit:
            raise OSError(errno.EFBIG, f"It has {size:,} bytes, and the limit is {limit:,}", path)
        return file.read(limit) if size == 0 else file.read(size)


def listing(path: str, in_tmp: bool) -> list[tuple[Any, ...]]:
    entries: list[tuple[Any, ...]] = []
    with os.scandir(_place(path, in_tmp)) as found:
        for entry in found:
            if len(entries) == MAX_LISTED:
                raise OSError(errno.EFBIG, f"It has more than {MAX_LISTED:,} entries", path)
            status = entry.stat(follow_symlinks=os.path.exists(entry.path))
            kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
            entries.append((entry.name, kind, status.st_size if kind == "file" else None))
    return sorted(entries)

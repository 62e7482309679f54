"""Makes `close` release a `flock` on a file that was already open when a copy was made.

Such a lock belongs to the open file, which the copies share. So that is first opened anew.
"""

import fcntl
import functools
import os
import stat
from contextlib import suppress
from typing import Any

_flock = fcntl.flock
#: The device and inode behind each descriptor that a copy may share.
_shared: dict[int, tuple[int, int]] = {}
os.register_at_fork(after_in_child=_shared.clear)


def note_sharing() -> None:
    """Call it in a worker that has been copied, and in a copy that wakes."""
    _shared.clear()
    _shared.update(_open_files())
    if fcntl.flock is _flock:
        fcntl.flock = _flock_alone


@functools.wraps(_flock)
def _flock_alone(file: Any, operation: int, /) -> None:
    with suppress(OSError, AttributeError, ValueError):
        fd = file if isinstance(file, int) else file.fileno()
        if (identity := _shared.pop(fd, None)) and _is_only_ours(fd, identity):
            _open_anew(fd)
    _flock(file, operation)


def _open_files() -> dict[int, tuple[int, int]]:
    found = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_ISREG((status := os.fstat(fd)).st_mode) and status.st_nlink:
                found[fd] = status.st_dev, status.st_ino
    return found


def _is_only_ours(fd: int, identity: tuple[int, int]) -> bool:
    """A duplicate or a child must go on sharing its position, and closing it would drop a lock."""
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return False
    if [each for each, found in _open_files().items() if found == identity] != [fd]:
        return False
    with open(f"/proc/self/fdinfo/{fd}", "rb") as info:
        return b"\nlock:" not in info.read()


def _open_anew(fd: int) -> None:
    new = os.open(f"/proc/self/fd/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_NOFOLLOW)
    try:
        os.lseek(new, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
        os.dup2(new, fd, inheritable=os.get_inheritable(fd))
    finally:
        os.close(new)

"""Takes open files away from a process while the profile would not give them, and returns them.

The broker can replace a descriptor only while a call of that process waits, so this happens at
the next call that it mediates.
"""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from pysb_kernel.broker import procfs
from pysb_kernel.broker.access import Access
from pysb_kernel.broker.paths import Place, is_at
from pysb_kernel.broker.processes import Processes
from pysb_providers.linux import libc
from pysb_providers.linux.notify import Call

MAX_WITHHELD = 512

_NO_ACCESS = 3  # Linux's access mode with which every read and write fails


class _Withheld(NamedTuple):
    fd: int
    action: str
    path: str


class Revocation:
    def __init__(self, access: Access, processes: Processes) -> None:
        self._access, self._processes = access, processes
        #: The processes whose descriptors have not been looked at since the profile changed.
        self.due: set[int] = set()
        self._seen_threads: set[int] = set()
        #: Those that have made no call since it last narrowed, though it may have widened since.
        self._narrowed: set[int] = set()
        self._revoking = False
        self._withheld: dict[int, _Withheld] = {}  # by the inode of the placeholder

    def profile_changed(self, *, revoke: bool) -> None:
        everyone = set(self._processes.everyone()) if revoke or self._withheld else set()
        self._narrowed = everyone if revoke else self._narrowed
        self.due = everyone | self._narrowed
        self._seen_threads.clear()

    def apply(self, call: Call) -> None:
        if call.tid in self._seen_threads:
            return
        pid = int(call.status("Tgid"))
        if pid not in self.due:
            self._seen_threads.add(call.tid)
            return
        call.hold()
        self.due.remove(pid)
        self._revoking = pid in self._narrowed
        self._narrowed.discard(pid)
        self._drop_closed()
        locked = cache(lambda: _locked_inodes(call))
        for fd in procfs.numbered(f"{call.tid}/fd"):
            link = f"/proc/{call.tid}/fd/{fd}"
            # Another thread may put another file there, so one pin is both judged and reopened.
            with suppress(OSError, KeyError), Place(link, os.open(link, os.O_PATH)) as file:
                self._review(call, fd, file, locked)

    def withheld_at(self, call: Call, fd: int) -> _Withheld | None:
        """The file that was taken from this descriptor, if any."""
        if self._withheld and os.readlink(link := f"/proc/{call.tid}/fd/{fd}").startswith(
            "/memfd:"
        ):
            return self._withheld.get(os.stat(link).st_ino)
        return None

    def _review(self, call: Call, fd: int, file: Place, locked: Callable[[], set[int]]) -> None:
        status = file.status()
        if not stat.S_ISREG(status.st_mode):
            return
        info = procfs.fields(f"{call.tid}/fdinfo/{fd}")
        flags = int(info["flags"], 8)
        close_on_exec = bool(flags & os.O_CLOEXEC)
        if flags & os.O_ACCMODE == _NO_ACCESS:
            withheld = self._withheld[status.st_ino]
            if self._access.allows(withheld.action, withheld.path):
                call.install(withheld.fd, close_on_exec=close_on_exec, at=fd)
            return
        if not self._revoking or not status.st_nlink or flags & os.O_PATH:
            return
        action, path = "write" if flags & os.O_ACCMODE else "read", os.readlink(file.handle)
        if not is_at(path, status):  # An undo has brought it back, or the journal has kept it.
            path = path.removesuffix(" (deleted)")
        if self._access.allows(action, path) or len(self._withheld) >= MAX_WITHHELD:
            return
        if status.st_ino in locked():
            return
        try:
            kept = call.borrow(fd)
        except PermissionError:
            if not is_at(path, file.status()):
                raise
            kept = os.open(file.handle, flags & ~os.O_NOFOLLOW)
            os.lseek(kept, int(info["pos"]), os.SEEK_SET)
            if action == "write":
                self._access.on_reopened(status)
        placeholder = _placeholder()
        self._withheld[os.fstat(placeholder).st_ino] = _Withheld(kept, action, path)
        try:
            call.install(placeholder, close_on_exec=close_on_exec, at=fd)
        finally:
            os.close(placeholder)

    def _drop_closed(self) -> None:
        """Let go of each file whose placeholder no process has any more."""
        if not self._withheld:
            return
        closed = set(self._withheld)
        for pid in self._processes.everyone():
            for fd in procfs.numbered(f"{pid}/fd"):
                with suppress(OSError):
                    closed.discard(os.stat(f"/proc/{pid}/fd/{fd}").st_ino)
        for inode in closed:
            os.close(self._withheld.pop(inode).fd)


def _locked_inodes(call: Call) -> set[int]:
    """Closing any descriptor of a file drops its locks, which would endanger a database."""
    infos = (procfs.fields(f"{call.tid}/fdinfo/{fd}") for fd in procfs.numbered(f"{call.tid}/fd"))
    return {int(info["ino"]) for info in infos if "lock" in info}


def _placeholder() -> int:
    with open(libc.memfd_create("revoked"), "rb") as empty:
        return os.open(f"/proc/self/fd/{empty.fileno()}", _NO_ACCESS)

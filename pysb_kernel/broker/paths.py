"""Turns a path argument into the real path that it names, and pins the file there.

Finding the real path may race with the worker. What counts is that the pin is then made by that
very text, with symlinks refused: so the file that is judged is the file that is used.
"""

import ctypes
import errno
import os
import stat
import struct
import sys

from pysb_kernel.broker import procfs
from pysb_kernel.broker.home import Home
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.program_copies import original_of
from pysb_kernel.broker.rules import error
from pysb_providers.linux.libc import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, last_error
from pysb_providers.linux.notify import Call, as_int
from pysb_providers.linux.numbers import native

_MAX_LINKS = 40
_RESOLVE_NO_SYMLINKS, _OPENAT2_REGULAR = 4, 1 << 32
_EFTYPE = 134
_HOW = {
    follow: struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC | flag, 0, _RESOLVE_NO_SYMLINKS)
    for follow, flag in ((True, 0), (False, os.O_NOFOLLOW))
}
_HOW_SIZE = ctypes.c_size_t(24)
_ENCODING = sys.getfilesystemencoding()
_OPENAT2 = native().numbers["openat2"]
_syscall = ctypes.PyDLL(None, use_errno=True).syscall


def pin(real_path: str, follow: bool = True) -> int | None:
    """Open with O_PATH; None if it is missing. With `follow`, a symlink at the end is ELOOP too."""
    name = real_path.encode(_ENCODING, "surrogateescape")
    fd: int = _syscall(_OPENAT2, AT_FDCWD, name, _HOW[follow], _HOW_SIZE)
    if fd >= 0:
        return fd
    if ctypes.get_errno() == errno.ENOENT:
        return None
    raise last_error()


def open_if_regular(real_path: str, flags: int) -> int:
    """Pin, check the kind and open in one step. Negative if that fails."""
    how = struct.pack("QQQ", flags | os.O_CLOEXEC | _OPENAT2_REGULAR, 0, _RESOLVE_NO_SYMLINKS)
    name = real_path.encode(_ENCODING, "surrogateescape")
    fd: int = _syscall(_OPENAT2, AT_FDCWD, name, how, _HOW_SIZE)
    return fd


def can_open_if_regular() -> bool:
    """Only a recent Linux has the flag."""
    return open_if_regular("/", 0) < 0 and ctypes.get_errno() == _EFTYPE


class Place:
    """A real path and, if there is a file, a pin on it. Use it in a `with`."""

    __slots__ = ("_parent", "fd", "final_dots", "held_mode", "known_as", "path", "wants_folder")

    def __init__(self, path: str, fd: int | None) -> None:
        self.path, self.fd = path, fd
        #: The path as the sandbox knows it. It differs only for a virtual machine's own folders.
        self.known_as = path
        self.wants_folder = False
        #: "." or "..", if the path as given ended so.
        self.final_dots = ""
        #: For a pipe or a deleted file, which has no path: how the worker has it open.
        self.held_mode: int | None = None
        self._parent: int | None = None

    def __enter__(self) -> "Place":
        return self

    def __exit__(self, *_: object) -> None:
        if self.fd is not None:
            os.close(self.fd)
        if self._parent is not None:
            os.close(self._parent)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def handle(self) -> str:
        """A path by which the broker reaches the pinned file itself, even if it is a symlink."""
        return f"/proc/self/fd/{self.existing()}"

    def existing(self) -> int:
        if self.fd is None:
            raise error(errno.ENOENT)
        if self.wants_folder and not is_folder(self.fd):
            raise error(errno.ENOTDIR)
        return self.fd

    def status(self) -> os.stat_result:
        return os.fstat(self.existing())

    def parent(self) -> int:
        if self._parent is None:
            self._parent = pin(os.path.dirname(self.path))
        if self._parent is None:
            raise error(errno.ENOENT)
        return self._parent

    def vacant(self, *, for_folder: bool = False) -> None:
        """Fail as the kernel would, unless a file can be made here."""
        if self.fd is not None:
            raise error(errno.EEXIST)
        self.parent()
        if self.wants_folder and not for_folder:
            raise error(errno.ENOENT)


class Paths:
    def __init__(self, processes: Processes, home: Home) -> None:
        self._processes, self._home = processes, home
        self._indirect = ("/proc/", home.private)

    def absolute(self, call: Call, folder_fd: int, text: str) -> str:
        if text.startswith("/"):
            return text
        if not text:
            raise error(errno.ENOENT)
        folder_fd = as_int(folder_fd)
        link = "cwd" if folder_fd == AT_FDCWD else f"fd/{folder_fd}"
        try:
            base = os.readlink(f"/proc/{call.tid}/{link}")
        except FileNotFoundError:
            raise error(errno.EBADF) from None
        if not base.startswith("/"):
            raise error(errno.ENOTDIR)
        return f"{base}/{text}"

    def named(self, call: Call, folder_fd: int, address: int, *, follow: bool) -> Place:
        """Find the file that a path argument names. A final slash always follows a symlink."""
        path = self._argument(call, folder_fd, address)
        return self.find(call, path, follow=follow or path.endswith("/"))

    def at(self, call: Call, folder_fd: int, address: int, flags: int) -> Place:
        """The same, for a call with the flags AT_SYMLINK_NOFOLLOW and AT_EMPTY_PATH."""
        if as_int(flags) & ~(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH):
            raise error(errno.EINVAL)
        if flags & AT_EMPTY_PATH and not call.read_text(address):
            return self.of_descriptor(call, folder_fd)
        return self.named(call, folder_fd, address, follow=not flags & AT_SYMLINK_NOFOLLOW)

    def entry(self, call: Call, folder_fd: int, address: int) -> Place:
        """Find the name in a folder that a call makes, removes or moves."""
        return self.find(call, self._argument(call, folder_fd, address), follow=False)

    def find(self, call: Call, path: str, *, follow: bool) -> Place:
        is_plain = not ("/./" in path or "/../" in path or "//" in path)
        if (
            is_plain
            and not path.endswith(("/", "/.", "/.."))
            and not path.startswith(self._indirect)
        ):
            try:
                return Place(path, pin(path, follow))
            except OSError as failure:
                if failure.errno != errno.ELOOP:
                    raise
        place = self._walk(call, path, follow)
        last = path.rstrip("/").rpartition("/")[2]
        place.final_dots = last if last in (".", "..") else ""
        place.wants_folder |= path.endswith("/")
        return place

    def of_descriptor(self, call: Call, fd: int) -> Place:
        fd = as_int(fd)
        try:
            return _behind_link(f"/proc/{call.tid}/{'cwd' if fd == AT_FDCWD else f'fd/{fd}'}")
        except FileNotFoundError:
            raise error(errno.EBADF) from None

    def _argument(self, call: Call, folder_fd: int, address: int) -> str:
        path = self.absolute(call, folder_fd, call.read_text(address))
        if not call.is_waiting():  # Then the path may have come from a new owner of the pid.
            raise error(errno.ESRCH)
        return path

    def _walk(self, call: Call, path: str, follow: bool) -> Place:
        """Resolve one name at a time, as the kernel would for the caller."""
        pending = [name for name in reversed(path.split("/")) if name]
        real, links, wants_folder = "", 0, False
        while pending:
            name = pending.pop()
            if name in (".", ".."):
                real = real if name == "." else self._unless_home(real).rpartition("/")[0]
                continue
            if persons := self._home.resolve(real, name):
                real = ""
                pending += [name for name in reversed(persons.split("/")) if name]
                continue
            here = f"{real}/{self._process_folder(call, real, name)}"
            try:
                mode = os.lstat(here).st_mode
            except FileNotFoundError:
                if pending:
                    raise
                mode = 0
            if not stat.S_ISLNK(mode) or not (pending or follow):
                if pending and not stat.S_ISDIR(mode):
                    raise error(errno.ENOTDIR)
                real = here
                continue
            if (links := links + 1) > _MAX_LINKS:
                raise error(errno.ELOOP)
            owner = process_in(here)
            if owner and not self._processes.is_running(owner):
                raise error(errno.EACCES)
            target = os.readlink(here)
            if owner and name == "exe" and (original := original_of(target)):
                target = original
            elif owner and not pending:
                return _behind_link(here)
            wants_folder |= not pending and target.endswith("/")
            real = "" if target.startswith("/") else real
            pending += [name for name in reversed(target.split("/")) if name]
        real = self._unless_home(real) or "/"
        place = Place(real, pin(real, follow=False))
        place.wants_folder = wants_folder
        return place

    def _unless_home(self, real: str) -> str:
        return (real == self._home.private and self._home.real) or real

    def _process_folder(self, call: Call, parent: str, name: str) -> str:
        """In /proc, "self" must be the caller, and its numbers may not be the broker's."""
        if parent == "/proc" and name in ("self", "thread-self"):
            pid = call.status("Tgid")
            return pid if name == "self" else f"{pid}/task/{call.tid}"
        if _is_number(name) and (
            parent == "/proc" or (process_in(parent) and parent.endswith("/task"))
        ):
            return str(self._processes.outer_id(int(name)))
        return name


def process_in(real_path: str) -> int:
    """The pid in a path that begins /proc/PID, or 0."""
    name = real_path[6:].partition("/")[0] if real_path.startswith("/proc/") else ""
    return int(name) if _is_number(name) else 0


def is_folder(fd: int) -> bool:
    return stat.S_ISDIR(os.fstat(fd).st_mode)


def _is_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and len(name) < 10


def _behind_link(link: str) -> Place:
    """Pin the file that a link in /proc stands for, and only then ask for its path."""
    with Place(link, os.open(link, os.O_PATH)) as pinned:
        status = pinned.status()
        path = os.readlink(pinned.handle)
        # A deleted file is not at its path, and nor is one on a mount that has been detached.
        for name in (path, path.removesuffix(" (deleted)")):  # An undo may have brought it back.
            if name.startswith("/") and is_at(name, status):
                return Place(name, os.dup(pinned.existing()))
        if "/fd/" not in link:
            raise error(errno.ENOENT)
        info = procfs.fields(link.removeprefix("/proc/").replace("/fd/", "/fdinfo/"))
        flags = int(info.get("flags", "0"), 8)
        ours = procfs.fields(f"self/fdinfo/{pinned.fd}")
        if flags & os.O_PATH or any(info.get(key) != ours[key] for key in ("ino", "mnt_id")):
            raise error(errno.EACCES)
        place = Place(path, os.dup(pinned.existing()))
        place.held_mode = flags & os.O_ACCMODE
        return place


def is_at(path: str, status: os.stat_result) -> bool:
    try:
        with Place(path, pin(path, follow=False)) as place:
            return os.path.samestat(place.status(), status)
    except OSError:
        return False

"""Turns `open` and its kin into operations, and hands the worker the descriptor."""

import errno
import os
import stat
from collections.abc import Callable, Mapping

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.apply import apply
from pysb_kernel.broker.paths import (
    Paths,
    Place,
    can_open_if_regular,
    open_if_regular,
    pin,
    process_in,
)
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.rules import Refused, error
from pysb_kernel.broker.terminals import Terminals
from pysb_kernel.broker.waiting import Waiting
from pysb_kernel.policy.operations import Operation
from pysb_providers.floor import DEVICES
from pysb_providers.links import real_path
from pysb_providers.linux import libc
from pysb_providers.linux.libc import AT_FDCWD, syscall
from pysb_providers.linux.notify import Call, as_int

Handlers = dict[str, Callable[..., object]]
#: Told of an operation that has changed a file, with the descriptor that it opened for writing.
OnChange = Callable[[Operation, int | None], None]

_UNNAMED = os.O_TMPFILE & ~os.O_DIRECTORY
_CHANGES = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC | _UNNAMED
_NOT_A_PLAIN_READ = ~(os.O_CLOEXEC | os.O_NONBLOCK | os.O_NOCTTY)
_EXCLUSIVE = os.O_CREAT | os.O_EXCL
_NOT_FOR_REOPENING = os.O_NOFOLLOW | _EXCLUSIVE


def adopt_umask(call: Call) -> None:
    os.umask(int(call.status("Umask"), 8))


class OpenCalls:
    def __init__(
        self,
        paths: Paths,
        access: Access,
        processes: Processes,
        waiting: Waiting,
        on_change: OnChange,
        made_up: Mapping[str, bytes],
    ) -> None:
        """`made_up` gives the content of files that the worker reads in place of the real ones."""
        self._paths, self._access, self._processes = paths, access, processes
        self._waiting, self._on_change, self._made_up = waiting, on_change, made_up
        self._terminals = Terminals()
        self._own_descriptors = os.open("/proc/self/fd", os.O_PATH)
        self._opens_at_once = can_open_if_regular()

    def handlers(self) -> Handlers:
        replace = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
        return {
            "openat": self._open,
            "open": lambda call, *args: self._open(call, AT_FDCWD, *args),
            "creat": lambda call, path, mode, *_: self._open(call, AT_FDCWD, path, replace, mode),
        }

    def _open(self, call: Call, folder: int, address: int, flags: int, mode: int, *_: int) -> None:
        path = self._paths.absolute(call, folder, call.read_text(address))
        if flags & _NOT_A_PLAIN_READ or not self._read_quickly(call, path, flags):
            self._open_any(call, path, as_int(flags), mode)

    def _read_quickly(self, call: Call, path: str, flags: int) -> bool:
        """Serve the usual case, a regular file in a folder that is readable throughout.

        The folder was decided once for all its files, which halves the cost of each.
        """
        folder, _, name = path.rpartition("/")
        in_floor = self._access.open_folder(folder)
        if in_floor is None or not name or name[0] == ".":
            return False
        if not in_floor and self._opens_at_once and (fd := open_if_regular(path, flags)) >= 0:
            _give(call, fd, flags)
            return True
        try:
            pinned = pin(path)
        except OSError:
            return False
        if pinned is None:
            call.fail(errno.ENOENT)
            return True
        try:
            if in_floor and not self._processes.parked and self._access.landlock_knows(folder):
                call.proceed()
            elif stat.S_ISREG(os.fstat(pinned).st_mode):
                _give(call, os.open(b"%d" % pinned, flags, dir_fd=self._own_descriptors), flags)
            else:
                return False
        finally:
            os.close(pinned)
        return True

    def _open_any(self, call: Call, path: str, flags: int, mode: int) -> None:
        changes = flags & _CHANGES
        if changes and not call.is_waiting():
            return
        if not changes and path in self._made_up:
            _give(call, _file_of(self._made_up[path]), flags)
            return
        follow = not (flags & os.O_NOFOLLOW or flags & _EXCLUSIVE == _EXCLUSIVE)
        if path.endswith("/"):
            follow = not flags & os.O_CREAT
        self._access.devices.offer_gpu(call, self._access.rules, path)
        if not changes:
            self._offer_settings(path)
        with self._paths.find(call, path, follow=follow) as place:
            if flags & os.O_CREAT and place.wants_folder and not place.final_dots:
                raise error(errno.EISDIR)
            # The kernel would follow another spelling through paths that the worker cannot see.
            visible = self._access.visible
            is_astray = place.path != path and (
                visible.hides or path.startswith(visible.home.private)
            )
            if visible.may_lack_links(path, place.path) and self._access.allows("read", place.path):
                visible.show_links_in(path)
            if place.fd is None:
                self._create(call, place, flags, mode)
            elif not (changes or is_astray or self._processes.parked) and (
                place.path in self._access.areas.floor and self._access.landlock_knows(place.path)
            ):
                # Landlock refuses whatever else the path is changed to, but for a pipe by its
                # link in /proc. That matters only while the pipe may be a parked process's.
                call.proceed()
            else:
                self._open_existing(call, place, flags, mode)

    def _offer_settings(self, path: str) -> None:
        home = self._access.visible.home
        if persons := home.settings_behind(path):
            real = real_path(persons)
            refusal = self._access.judge("list" if os.path.isdir(real) else "read", real)
            if refusal and refusal.rule and home.is_news(path):
                raise Refused(refusal.as_notice(), final=True)

    def _create(self, call: Call, place: Place, flags: int, mode: int) -> None:
        if not flags & os.O_CREAT:
            raise error(errno.ENOENT)
        asked = Operation("create", flags, mode)
        operation = self._access.permit(asked, place, waived=call.waived)
        adopt_umask(call)
        try:
            fd = self._access.perform(operation, place)
        except FileExistsError:
            if flags & os.O_EXCL:
                raise
            self._retry(call, place, flags)
            return
        self._on_change(operation, fd)
        _give(call, fd, flags)

    def _retry(self, call: Call, place: Place, flags: int) -> None:
        """Another program has made the file in the meantime."""
        with self._paths.find(call, place.path, follow=False) as found:
            self._open_existing(call, found, flags, 0)

    def _open_existing(self, call: Call, place: Place, flags: int, mode: int) -> None:
        kind = stat.S_IFMT(place.status().st_mode)
        writes = flags & (os.O_ACCMODE | os.O_TRUNC)
        _check_kind(kind, flags)
        if flags & _UNNAMED:
            self._create_unnamed(call, place, flags, mode)
            return
        own_flags = flags & ~_NOT_FOR_REOPENING | os.O_NOCTTY
        if kind in (stat.S_IFCHR, stat.S_IFBLK):
            self._open_device(call, place, flags, own_flags)
            return
        verb = "write" if writes else "list" if kind == stat.S_IFDIR else "read"
        operation = self._access.permit(Operation(verb, own_flags), place, waived=call.waived)
        if kind == stat.S_IFIFO and not flags & os.O_NONBLOCK:
            self._open_slowly(call, os.dup(place.existing()), own_flags)
            return
        visible = self._access.visible
        if visible.hides:
            visible.notice(place.path)
        if (
            visible.has_own_mounts
            and place.held_mode is None
            and (kind == stat.S_IFDIR or process_in(place.path))
        ):
            fd = visible.open(place, own_flags)
        else:
            fd = self._access.perform(operation, place)
        if writes and kind == stat.S_IFREG and place.held_mode is None:
            self._on_change(operation, fd)
        _give(call, fd, flags)

    def _create_unnamed(self, call: Call, folder: Place, flags: int, mode: int) -> None:
        if not self._access.allows("create", f"{folder.path}/unnamed"):
            self._access.require(call, "write", folder.path)
        adopt_umask(call)
        _give(call, apply(Operation("tmpfile", flags, mode), folder), flags)

    def _open_device(self, call: Call, place: Place, flags: int, own_flags: int) -> None:
        if place.path in DEVICES:
            _give(call, os.open(place.handle, own_flags), flags)
        elif (fd := self._terminals.open(call, place, own_flags)) is not None:
            _give(call, fd, flags)
        elif self._access.devices.permit(call, self._access.rules, place, flags):
            self._open_slowly(call, os.dup(place.existing()), own_flags)

    def _open_slowly(self, call: Call, pinned: int, flags: int) -> None:
        """A device may take long. A FIFO waits for its other end, whose open needs the broker."""
        name = str(pinned).encode()
        self._waiting.in_thread(
            call,
            lambda: _give(call, syscall("openat", self._own_descriptors, name, flags), flags),
            finish=lambda: os.close(pinned),
        )


def _check_kind(kind: int, flags: int) -> None:
    """Fail as the kernel would before it checks permissions."""
    if flags & _EXCLUSIVE == _EXCLUSIVE:
        raise error(errno.EEXIST)
    if kind != stat.S_IFDIR and flags & os.O_DIRECTORY:
        raise error(errno.ENOTDIR)
    if kind == stat.S_IFLNK:
        raise error(errno.ELOOP)
    if kind == stat.S_IFDIR and flags & _CHANGES and not flags & _UNNAMED:
        raise error(errno.EISDIR)


def _file_of(content: bytes) -> int:
    with open(libc.memfd_create("file"), "wb", buffering=0) as file:
        file.write(content)
        return os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)


def _give(call: Call, fd: int, flags: int) -> None:
    try:
        call.succeed_with(fd, close_on_exec=bool(flags & os.O_CLOEXEC))
    finally:
        os.close(fd)

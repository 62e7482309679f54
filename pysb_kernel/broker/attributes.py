"""The calls on a file's size, mode, owner, times and extended attributes, and watching a file.

Landlock covers none of these on every kernel, so the broker performs each and continues none.
"""

import errno
import os
import stat
import struct
from collections.abc import Callable

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.opening import PLAIN_MODE, Handlers
from pysb_kernel.broker.paths import Paths, Place, is_folder
from pysb_kernel.broker.rules import error
from pysb_providers.linux.libc import AT_EMPTY_PATH, AT_FDCWD, syscall
from pysb_providers.linux.notify import Call, as_int

_IN_DONT_FOLLOW = 0x02000000
_MAX_ATTRIBUTE_BYTES = 65536
_SETTABLE_ATTRIBUTES = ("user.", "system.posix_acl_")

Operation = Callable[..., int | None]


class AttributeCalls:
    """An operation gets the call, the file, and the arguments that follow those that name it."""

    def __init__(self, paths: Paths, access: Access) -> None:
        self._paths, self._access = paths, access

    def handlers(self) -> Handlers:
        table: Handlers = {
            "truncate": self._by_path(self._truncate),
            "chmod": self._by_path(self._change_mode),
            "fchmod": self._by_descriptor(self._change_mode),
            "fchmodat": self._in_folder(self._change_mode),
            "fchownat": self._in_folder(self._change_owner, flags_at=2),
            "utime": self._by_path(self._times("qq", lambda a, m: (a, 0, m, 0))),
            "utimes": self._by_path(self._times("qqqq", _from_microseconds)),
            "futimesat": self._times_at(self._times("qqqq", _from_microseconds)),
            "utimensat": self._times_at(self._times("qqqq", lambda *all: all), flags_at=1),
            "inotify_add_watch": self._watch,
        }
        for name, operation in (
            ("chown", self._change_owner),
            ("setxattr", self._set_attribute),
            ("removexattr", self._remove_attribute),
            ("getxattr", self._get_attribute),
            ("listxattr", self._list_attributes),
        ):
            table[name] = self._by_path(operation)
            table[f"l{name}"] = self._by_path(operation, follow=False)
            table[f"f{name}"] = self._by_descriptor(operation)
        return table

    def _by_path(self, operation: Operation, *, follow: bool = True) -> Callable[..., None]:
        def handle(call: Call, address: int, *rest: int) -> None:
            _perform(
                call, self._paths.named(call, AT_FDCWD, address, follow=follow), operation, rest
            )

        return handle

    def _by_descriptor(self, operation: Operation) -> Callable[..., None]:
        def handle(call: Call, fd: int, *rest: int) -> None:
            if as_int(fd) < 0:
                raise error(errno.EBADF)
            _perform(call, self._paths.of_descriptor(call, fd), operation, rest)

        return handle

    def _in_folder(self, operation: Operation, flags_at: int | None = None) -> Callable[..., None]:
        def handle(call: Call, folder: int, address: int, *rest: int) -> None:
            flags = 0 if flags_at is None else rest[flags_at]
            _perform(call, self._paths.at(call, folder, address, flags), operation, rest)

        return handle

    def _times_at(self, operation: Operation, flags_at: int | None = None) -> Callable[..., None]:
        """With no path, these two calls act on the descriptor."""
        named, held = self._in_folder(operation, flags_at), self._by_descriptor(operation)

        def handle(call: Call, folder: int, address: int, *rest: int) -> None:
            if address or as_int(folder) == AT_FDCWD:
                named(call, folder, address, *rest)
            else:
                held(call, folder, *rest)

        return handle

    def _require_change(self, call: Call, place: Place, action: str = "metadata") -> None:
        if place.held_mode is None:
            self._access.require(call, action, place.path)
        elif place.held_mode == os.O_RDONLY or (
            # A file that has lost this name may still have another.
            place.path.startswith("/") and os.fstat(place.existing()).st_nlink
        ):
            raise error(errno.EACCES)

    def _truncate(self, call: Call, place: Place, length: int, *_: int) -> None:
        if is_folder(place.existing()):
            raise error(errno.EISDIR)
        self._require_change(call, place, "write")
        syscall("truncate", place.handle.encode(), length)

    def _change_mode(self, call: Call, place: Place, mode: int, *_: int) -> None:
        self._require_change(call, place)
        allowed = PLAIN_MODE | (stat.S_ISGID if is_folder(place.existing()) else 0)
        os.chmod(place.handle, mode & allowed)

    def _change_owner(self, call: Call, place: Place, user: int, group: int, *_: int) -> None:
        self._require_change(call, place)
        syscall("fchownat", place.existing(), b"", as_int(user), as_int(group), AT_EMPTY_PATH)

    def _times(self, layout: str, convert: Callable[..., tuple[int, ...]]) -> Operation:
        def change(call: Call, place: Place, address: int, *_: int) -> None:
            times = None
            if address:
                given = struct.unpack(layout, call.read(address, struct.calcsize(layout)))
                times = struct.pack("qqqq", *convert(*given))
            self._require_change(call, place)
            syscall("utimensat", AT_FDCWD, place.handle.encode(), times, 0)

        return change

    def _set_attribute(
        self, call: Call, place: Place, name: int, value: int, size: int, flags: int, *_: int
    ) -> None:
        if size > _MAX_ATTRIBUTE_BYTES:
            raise error(errno.E2BIG)
        settable = _settable(call.read_text(name))
        self._require_change(call, place)
        os.setxattr(place.handle, settable, call.read(value, size), as_int(flags))

    def _remove_attribute(self, call: Call, place: Place, name: int, *_: int) -> None:
        settable = _settable(call.read_text(name))
        self._require_change(call, place)
        os.removexattr(place.handle, settable)

    def _get_attribute(
        self, call: Call, place: Place, name: int, buffer: int, size: int, *_: int
    ) -> int:
        if not self._is_readable(place):
            raise error(errno.ENODATA)
        return _copy_out(call, os.getxattr(place.handle, call.read_text(name)), buffer, size)

    def _list_attributes(self, call: Call, place: Place, buffer: int, size: int, *_: int) -> int:
        names = os.listxattr(place.handle) if self._is_readable(place) else []
        return _copy_out(call, b"".join(os.fsencode(name) + b"\0" for name in names), buffer, size)

    def _is_readable(self, place: Place) -> bool:
        """`ls -l` asks about every file, so a closed one just seems to have no attributes."""
        return place.held_mode is not None or self._access.allows("read", place.path)

    def _watch(self, call: Call, inotify: int, address: int, mask: int, *_: int) -> None:
        follow = not mask & _IN_DONT_FOLLOW
        with self._paths.named(call, AT_FDCWD, address, follow=follow) as place:
            action = "list" if is_folder(place.existing()) else "read"
            self._access.require(call, action, place.path)
            borrowed = call.borrow(as_int(inotify))
            try:
                name, mask = place.handle.encode(), mask & ~_IN_DONT_FOLLOW
                call.succeed(syscall("inotify_add_watch", borrowed, name, mask))
            finally:
                os.close(borrowed)


def _perform(call: Call, place: Place, operation: Operation, rest: tuple[int, ...]) -> None:
    with place:
        place.existing()
        call.succeed(operation(call, place, *rest) or 0)


def _from_microseconds(read: int, read_part: int, changed: int, part: int) -> tuple[int, ...]:
    if not (0 <= read_part < 10**6 and 0 <= part < 10**6):
        raise error(errno.EINVAL)
    return read, read_part * 1000, changed, part * 1000


def _settable(name: str) -> str:
    if not name.startswith(_SETTABLE_ATTRIBUTES):
        raise error(errno.EOPNOTSUPP)
    return name


def _copy_out(call: Call, data: bytes, buffer: int, size: int) -> int:
    if 0 < size < len(data):
        raise error(errno.ERANGE)
    if size and data:
        call.write(buffer, data)
    return len(data)

"""The calls on a file's size, mode, owner, times and extended attributes, and watching a file.

Landlock covers none of these on every kernel, so the broker performs each and continues none.
"""

import errno
import os
import struct
from collections.abc import Callable

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.opening import Handlers
from pysb_kernel.broker.paths import Paths, Place, is_folder
from pysb_kernel.broker.rules import error
from pysb_kernel.policy.operations import Operation
from pysb_providers.linux.libc import AT_FDCWD, syscall
from pysb_providers.linux.notify import Call, as_int

_IN_DONT_FOLLOW = 0x02000000
_MAX_ATTRIBUTE_BYTES = 65536
_SETTABLE_ATTRIBUTES = ("user.", "system.posix_acl_")

#: It gets the call, the file, and the arguments that follow those that name the file. It returns
#: the change that they ask for or, if they only ask a question, the call's result.
Reader = Callable[..., Operation | int]


class AttributeCalls:
    def __init__(self, paths: Paths, access: Access) -> None:
        self._paths, self._access = paths, access

    def handlers(self) -> Handlers:
        table: Handlers = {
            "truncate": self._by_path(_truncate),
            "chmod": self._by_path(_change_mode),
            "fchmod": self._by_descriptor(_change_mode),
            "fchmodat": self._in_folder(_change_mode),
            "fchownat": self._in_folder(_change_owner, flags_at=2),
            "utime": self._by_path(_times("qq", lambda a, m: (a, 0, m, 0))),
            "utimes": self._by_path(_times("qqqq", _from_microseconds)),
            "futimesat": self._times_at(_times("qqqq", _from_microseconds)),
            "utimensat": self._times_at(_times("qqqq", lambda *all: all), flags_at=1),
            "inotify_add_watch": self._watch,
        }
        readers: dict[str, Reader] = {
            "chown": _change_owner,
            "setxattr": _set_attribute,
            "removexattr": _remove_attribute,
            "getxattr": self._get_attribute,
            "listxattr": self._list_attributes,
        }
        for name, reader in readers.items():
            table[name] = self._by_path(reader)
            table[f"l{name}"] = self._by_path(reader, follow=False)
            table[f"f{name}"] = self._by_descriptor(reader)
        return table

    def _by_path(self, reader: Reader, *, follow: bool = True) -> Callable[..., None]:
        def handle(call: Call, address: int, *rest: int) -> None:
            self._run(call, self._paths.named(call, AT_FDCWD, address, follow=follow), reader, rest)

        return handle

    def _by_descriptor(self, reader: Reader) -> Callable[..., None]:
        def handle(call: Call, fd: int, *rest: int) -> None:
            if as_int(fd) < 0:
                raise error(errno.EBADF)
            self._run(call, self._paths.of_descriptor(call, fd), reader, rest)

        return handle

    def _in_folder(self, reader: Reader, flags_at: int | None = None) -> Callable[..., None]:
        def handle(call: Call, folder: int, address: int, *rest: int) -> None:
            flags = 0 if flags_at is None else rest[flags_at]
            self._run(call, self._paths.at(call, folder, address, flags), reader, rest)

        return handle

    def _times_at(self, reader: Reader, flags_at: int | None = None) -> Callable[..., None]:
        """With no path, these two calls act on the descriptor."""
        named, held = self._in_folder(reader, flags_at), self._by_descriptor(reader)

        def handle(call: Call, folder: int, address: int, *rest: int) -> None:
            if address or as_int(folder) == AT_FDCWD:
                named(call, folder, address, *rest)
            else:
                held(call, folder, *rest)

        return handle

    def _run(self, call: Call, place: Place, reader: Reader, rest: tuple[int, ...]) -> None:
        with place:
            place.existing()
            asked = reader(call, place, *rest)
            if isinstance(asked, Operation):
                operation = self._access.permit(asked, place, waived=call.waived)
                call.succeed(self._access.perform(operation, place))
            else:
                call.succeed(asked)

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


def _truncate(call: Call, place: Place, size: int, *_: int) -> Operation:
    return Operation("truncate", size=size)


def _change_mode(call: Call, place: Place, mode: int, *_: int) -> Operation:
    return Operation("chmod", mode=mode)


def _change_owner(call: Call, place: Place, user: int, group: int, *_: int) -> Operation:
    return Operation("chown", owner=(as_int(user), as_int(group)))


def _times(layout: str, convert: Callable[..., tuple[int, ...]]) -> Reader:
    def read(call: Call, place: Place, address: int, *_: int) -> Operation:
        if not address:
            return Operation("utime")
        given = struct.unpack(layout, call.read(address, struct.calcsize(layout)))
        return Operation("utime", times=convert(*given))

    return read


def _from_microseconds(read: int, read_part: int, changed: int, part: int) -> tuple[int, ...]:
    if not (0 <= read_part < 10**6 and 0 <= part < 10**6):
        raise error(errno.EINVAL)
    return read, read_part * 1000, changed, part * 1000


def _set_attribute(
    call: Call, place: Place, name: int, value: int, size: int, flags: int, *_: int
) -> Operation:
    if size > _MAX_ATTRIBUTE_BYTES:
        raise error(errno.E2BIG)
    text = _settable(call.read_text(name))
    return Operation("setxattr", as_int(flags), text=text, value=call.read(value, size))


def _remove_attribute(call: Call, place: Place, name: int, *_: int) -> Operation:
    return Operation("removexattr", text=_settable(call.read_text(name)))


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

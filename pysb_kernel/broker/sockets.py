"""The socket calls. Unix sockets are served here, in the private tmp only; the rest go to `inet`.

The broker makes each socket and keeps a copy until it is connected or listens, so that it can
connect and bind with an address that the worker can no longer change. A datagram socket could
name any address in each message, so a request for one gets a sequenced-packet socket.
"""

import _socket
import errno
import os
import stat
import struct

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.inet import Inet
from pysb_kernel.broker.opening import Handlers, adopt_umask
from pysb_kernel.broker.paths import Paths, Place
from pysb_kernel.broker.probes import is_harmless_probe
from pysb_kernel.broker.rules import Refused, error
from pysb_kernel.broker.waiting import Waiting
from pysb_providers.linux.libc import AT_FDCWD, syscall
from pysb_providers.linux.notify import Call, as_int

MAX_UNCONNECTED = 256

_MAX_ADDRESS_BYTES = 110
_MSG_FASTOPEN = 0x20000000
_LINGER_OPTION = _socket.SOL_SOCKET, _socket.SO_LINGER
#: Each call that the filter sends here only for a stand-in or Fast Open, and where its flags are.
_TRANSFERS = {"sendto": 3, "sendmsg": 2, "sendmmsg": 3}
_QUERIES = (
    *("accept", "accept4", "recvfrom", "recvmsg"),
    *("setsockopt", "getsockopt", "getsockname", "getpeername"),
)


class SocketCalls:
    def __init__(
        self, paths: Paths, access: Access, waiting: Waiting, inet: Inet, tmp: str
    ) -> None:
        self._paths, self._access, self._waiting, self._inet = paths, access, waiting, inet
        self._tmp = f"{tmp}/"
        self._copies: dict[int, int] = {}  # inode -> descriptor, oldest first

    def handlers(self) -> Handlers:
        names = ("connect", "bind", "listen", *_TRANSFERS, *_QUERIES)
        return {
            "socket": self._make,
            "socketpair": _make_pair,
            **{name: lambda call, *_, name=name: self._route(name, call) for name in names},
        }

    def _make(self, call: Call, family: int, kind: int, protocol: int, *_: int) -> None:
        if as_int(family) != _socket.AF_UNIX:
            self._inet.make(call, as_int(family), as_int(kind), as_int(protocol))
            return
        fd = syscall("socket", _socket.AF_UNIX, _connection_kind(kind), as_int(protocol))
        self._copies[os.fstat(fd).st_ino] = fd
        while len(self._copies) > MAX_UNCONNECTED:
            self._forget(next(iter(self._copies)))
        call.succeed_with(fd, close_on_exec=bool(kind & _socket.SOCK_CLOEXEC))

    def _route(self, name: str, call: Call) -> None:
        if name == "setsockopt":
            self._inet.check_option(call)
        try:
            status = os.stat(f"/proc/{call.tid}/fd/{as_int(call.args[0])}")
        except FileNotFoundError:
            raise error(errno.EBADF) from None
        if not stat.S_ISSOCK(status.st_mode):
            raise error(errno.ENOTSOCK)
        inode = status.st_ino
        if name == "setsockopt" and (as_int(call.args[1]), as_int(call.args[2])) == _LINGER_OPTION:
            self._inet.set_linger(call, inode)
        elif self._inet.owns(inode):
            self._inet.handle(name, call, inode)
        elif name in _TRANSFERS and call.args[_TRANSFERS[name]] & _MSG_FASTOPEN:
            raise error(errno.EOPNOTSUPP)
        elif name in ("accept", "accept4"):
            raise error(errno.EINVAL)  # `inet` has every listener, and this may be swapped for one.
        elif name in _TRANSFERS or name in _QUERIES:
            call.proceed()
        elif name == "listen":
            self._listen(call, inode)
        elif inode not in self._copies:
            raise error(errno.EISCONN if name == "connect" else errno.EINVAL)
        else:
            (self._connect if name == "connect" else self._bind)(call, inode)

    def _connect(self, call: Call, inode: int) -> None:
        path = self._paths.absolute(call, AT_FDCWD, self._address(call, "connect"))
        if not path.startswith(self._tmp) and self._inet.connect_to_postgres(
            call, path, self._copies[inode], lambda: self._forget(inode)
        ):
            return
        with self._paths.find(call, path, follow=True) as place:
            place.existing()
            self._require_private("connect", place)
            pinned = os.dup(place.existing())
        self._inet.sweep()
        # It waits while the listener's queue is full. The thread takes over the copy.
        fd = self._copies.pop(inode)
        address = _pack(f"/proc/self/fd/{pinned}")

        def connect() -> None:
            try:
                syscall("connect", fd, address, len(address))
            except OSError:
                self._copies[inode] = fd
                raise
            os.close(fd)
            call.succeed()

        try:
            self._waiting.in_thread(call, connect, finish=lambda: os.close(pinned))
        except OSError:
            self._copies[inode] = fd
            raise

    def _bind(self, call: Call, inode: int) -> None:
        name = self._address(call, "bind")
        path = self._paths.absolute(call, AT_FDCWD, name)
        with self._paths.find(call, path, follow=False) as place:
            place.parent()
            self._require_private("bind", place)
            adopt_umask(call)
            # Only the broker changes the private tmp, so this path cannot be redirected.
            fits = len(os.fsencode(place.path)) < _MAX_ADDRESS_BYTES - 2
            address = _pack(place.path if fits else f"/proc/self/fd/{place.parent()}/{place.name}")
            syscall("bind", self._copies[inode], address, len(address))
        call.succeed()

    def _listen(self, call: Call, inode: int) -> None:
        # With SO_PASSCRED, even a connect that fails gives a socket an abstract name.
        if inode not in self._copies or not _has_path(self._copies[inode]):
            raise error(errno.EINVAL)
        syscall("listen", self._copies[inode], as_int(call.args[1]))
        self._inet.keep_unix_listener(call, self._copies[inode])
        self._forget(inode)
        call.succeed()

    def _address(self, call: Call, action: str) -> str:
        size = as_int(call.args[2])
        if not 2 <= size <= _MAX_ADDRESS_BYTES:
            raise error(errno.EINVAL)
        data = call.read(call.args[1], size)
        if struct.unpack_from("H", data)[0] != _socket.AF_UNIX:
            raise error(errno.EINVAL)
        if name := data[2:].partition(b"\0")[0]:
            return os.fsdecode(name)
        abstract = os.fsdecode(data[3:].rstrip(b"\0"))
        if abstract.startswith("cuda-uvmfd-") and "gpu" in self._access.rules.devices:
            return f"{self._tmp}.{abstract}"  # CUDA fails to start unless it can listen there.
        raise self._refused(action, f"@{abstract}")

    def _require_private(self, action: str, place: Place) -> None:
        if is_harmless_probe(action, place.path) and action == "connect":
            raise error(errno.EACCES)
        if place.held_mode is not None or not place.path.startswith(self._tmp):
            raise self._refused(action, place.path)

    def _refused(self, action: str, target: str) -> Refused:
        detail = "No rule can allow it: a Unix socket must have a path in $TMPDIR"
        return Refused(self._access.rules.refusal("net", action, target, None, detail))

    def _forget(self, inode: int) -> None:
        if inode in self._copies:
            os.close(self._copies.pop(inode))


def _make_pair(call: Call, family: int, kind: int, protocol: int, result: int, *_: int) -> None:
    if as_int(family) != _socket.AF_UNIX:
        raise error(errno.EOPNOTSUPP)
    if _connection_kind(kind) == as_int(kind):
        call.proceed()
        return
    ends = _socket.socketpair(_socket.AF_UNIX, _connection_kind(kind), as_int(protocol))
    try:
        closes = bool(kind & _socket.SOCK_CLOEXEC)
        numbers = [call.install(end.fileno(), close_on_exec=closes) for end in ends]
    finally:
        for end in ends:
            end.close()
    call.write(result, struct.pack("ii", *numbers))
    call.succeed()


def _connection_kind(kind: int) -> int:
    kind = as_int(kind)
    is_datagram = kind & 0xF in (_socket.SOCK_DGRAM, _socket.SOCK_RAW)
    return kind & ~0xF | _socket.SOCK_SEQPACKET if is_datagram else kind


def _pack(path: str) -> bytes:
    return struct.pack("H", _socket.AF_UNIX) + os.fsencode(path) + b"\0"


def _has_path(fd: int) -> bool:
    copy = _socket.socket(fileno=os.dup(fd))
    try:
        return isinstance(name := copy.getsockname(), str) and bool(name)
    finally:
        copy.close()

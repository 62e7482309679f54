"""Sockets of every family but Unix. All use of the network is refused, with a denial."""

import _socket
import errno
import os
import struct

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.loop import Loop
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.rules import Refused, error
from pysb_kernel.broker.waiting import Waiting
from pysb_providers.linux.libc import syscall
from pysb_providers.linux.notify import Call, as_int

#: What the worker reads in place of the host's files.
NAME_FILES = {
    "/etc/hosts": b"127.0.0.1 localhost\n::1 localhost\n",
    "/etc/nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files\n",
    "/etc/resolv.conf": b"",
}


class Inet:
    """A method answers its call, holds it in `waiting`, or raises OSError or Refused."""

    def __init__(
        self, loop: Loop, access: Access, waiting: Waiting, processes: Processes, gateway_fd: int
    ) -> None:
        self._access = access
        self._inodes: set[int] = set()

    def profile_changed(self) -> None:
        """`access.rules` is new."""

    def owns(self, inode: int) -> bool:
        return inode in self._inodes

    def make(self, call: Call, family: int, kind: int, protocol: int) -> None:
        if family not in (_socket.AF_INET, _socket.AF_INET6):
            raise error(errno.EAFNOSUPPORT)
        if kind & 0xF != _socket.SOCK_STREAM or protocol not in (0, _socket.IPPROTO_TCP):
            raise Refused(self._access.rules.refusal("net", "open", "a socket that is not TCP"))
        fd = syscall("socket", family, kind, protocol)
        self._inodes.add(os.fstat(fd).st_ino)
        call.succeed_with(fd, close_on_exec=bool(kind & _socket.SOCK_CLOEXEC))
        os.close(fd)

    def handle(self, name: str, call: Call, inode: int) -> None:
        if name not in ("connect", "bind"):
            raise error(errno.ENOTCONN if name == "getpeername" else errno.EACCES)
        data = call.read(call.args[1], min(max(as_int(call.args[2]), 8), 28))
        port = struct.unpack_from("!H", data, 2)[0]
        if len(data) >= 24 and struct.unpack_from("H", data)[0] == _socket.AF_INET6:
            target = f"[{_socket.inet_ntop(_socket.AF_INET6, data[8:24])}]:{port}"
        else:
            target = f"{_socket.inet_ntop(_socket.AF_INET, data[4:8])}:{port}"
        if name == "bind" and not port:
            raise error(errno.EACCES)  # urllib3 tries this when it is imported.
        raise Refused(self._access.rules.refusal("net", name, target, f"net={target}"), final=True)

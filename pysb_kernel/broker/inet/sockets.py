"""Makes the worker's TCP and UDP sockets, and brings each call to the socket that it is about."""

import errno
import os
import signal
import socket
import struct
from contextlib import suppress

from pysb_kernel.broker import procfs
from pysb_kernel.broker.access import Access
from pysb_kernel.broker.inet.calls import descriptor_limit
from pysb_kernel.broker.inet.copies import InetContext, SocketCopies
from pysb_kernel.broker.inet.link import HostLink
from pysb_kernel.broker.inet.names import Names
from pysb_kernel.broker.inet.tcp import TcpSocket, handle_connected
from pysb_kernel.broker.inet.udp import UdpSocket
from pysb_kernel.broker.inet.unix_listener import UnixListener
from pysb_kernel.broker.loop import Loop
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.rules import Refused, error
from pysb_kernel.broker.waiting import Waiting
from pysb_providers.linux.libc import syscall
from pysb_providers.linux.notify import Call, as_int
from pysb_providers.syscall_rules import STAND_IN_DESCRIPTORS

_KIND_BITS = 0xF
_KNOWN_BITS = int(_KIND_BITS | socket.SOCK_NONBLOCK | socket.SOCK_CLOEXEC)
_SOCK_PACKET = 10
# Multipath TCP could open further paths by itself. It gets plain TCP, as with a plain server.
_TCP = (0, socket.IPPROTO_TCP, 262)
_UDP = (0, socket.IPPROTO_UDP)
_FLAGS_AT = {"sendto": 3, "sendmsg": 2, "sendmmsg": 3}
_LINGER = struct.Struct("ii")


class InetSockets:
    def __init__(
        self, loop: Loop, access: Access, waiting: Waiting, processes: Processes, link: HostLink
    ) -> None:
        self._copies = SocketCopies(loop, processes)
        self._context = InetContext(loop, access, waiting, link, Names(), self._copies, {})
        signal.signal(signal.SIGALRM, lambda *_: None)  # See `at_once`.

    def profile_changed(self) -> None:
        self._context.names.forget_localhost_lookup()
        for copy in self._copies:
            copy.follow_profile()

    def note_sharing(self) -> None:
        self._context.own_ports.may_be_shared = True

    def owns(self, inode: int) -> bool:
        return inode in self._copies.by_inode or inode in self._context.connected

    def make(self, call: Call, family: int, flags: int, protocol: int) -> None:
        kind, is_inet = flags & _KIND_BITS, family in (socket.AF_INET, socket.AF_INET6)
        if flags & ~_KNOWN_BITS:
            raise error(errno.EINVAL)
        self._copies.make_room()
        if is_inet and kind == socket.SOCK_STREAM and protocol in _TCP:
            self._copies.give(call, TcpSocket(self._context, socket.socket(family)), flags)
        elif is_inet and kind == socket.SOCK_DGRAM and protocol in _UDP:
            self._copies.give(call, UdpSocket(self._context, family), flags, _free_stand_in(call))
        else:
            detail = "No rule can allow it: only TCP and UDP leave the sandbox"
            what = _describe(family, kind, protocol)
            raise Refused(self._context.access.rules.refusal("net", "open", what, None, detail))

    def keep_unix_listener(self, call: Call, fd: int) -> None:
        self._copies.make_room()
        listener = UnixListener(self._context, socket.socket(fileno=os.dup(fd)))
        self._copies.keep(call, listener, as_int(call.args[0]))

    def set_linger(self, call: Call, inode: int) -> None:
        """Keep a reset on close, but no wait: that would stall the broker or the host, if the
        worker left it the socket's last descriptor.
        """
        if as_int(call.args[4]) < _LINGER.size:
            raise error(errno.EINVAL)
        is_on, seconds = _LINGER.unpack(call.read(call.args[3], _LINGER.size))
        value, copy = _LINGER.pack(is_on and not seconds, 0), self._copies.by_inode.get(inode)
        with suppress(PermissionError):  # In a container, a connected socket is out of reach.
            fd = os.dup(copy.shared.fileno()) if copy else call.borrow(as_int(call.args[0]))
            try:
                syscall("setsockopt", fd, socket.SOL_SOCKET, socket.SO_LINGER, value, len(value))
            finally:
                os.close(fd)
        call.succeed()

    def sweep(self) -> None:
        self._copies.sweep()

    def handle(self, name: str, call: Call, inode: int) -> None:
        if name in _FLAGS_AT and call.args[_FLAGS_AT[name]] & socket.MSG_FASTOPEN:
            detail = "No rule can allow it: connect first, then send"
            refusal = self._context.access.rules.refusal(
                "net", "use", "TCP Fast Open", None, detail
            )
            raise Refused(refusal, errno.EOPNOTSUPP)  # On this error, clients do just that.
        if copy := self._copies.by_inode.get(inode):
            copy.handle(name, call)
        else:
            handle_connected(name, call, self._context.connected[inode])


def _free_stand_in(call: Call) -> int | None:
    """With none free, the socket still serves the resolver and a connected peer."""
    taken = set(procfs.numbered(f"{call.tid}/fd"))
    limit = descriptor_limit(call)
    free = (fd for fd in reversed(STAND_IN_DESCRIPTORS) if fd not in taken and fd < limit)
    return next(free, None)


def _describe(family: int, kind: int, protocol: int) -> str:
    is_inet = family in (socket.AF_INET, socket.AF_INET6)
    if is_inet and protocol in (socket.IPPROTO_ICMP, socket.IPPROTO_ICMPV6):
        return "an ICMP socket"
    if family == socket.AF_PACKET or kind in (socket.SOCK_RAW, _SOCK_PACKET):
        return "a raw socket"
    return f"a socket of protocol {protocol}" if is_inet else f"a socket of family {family}"

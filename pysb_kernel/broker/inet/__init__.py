"""Trusted, in the broker: Internet sockets, and accepting on Unix ones.

No socket of the worker is ever connected past loopback. A `connect` goes from `tcp` through
`connecting` and `link` to the host, where `session/network/admission.py` allows or refuses it.
Only listening on TCP is decided here, in `tcp`. The work starts in `sockets`, loaded at first need.
It may import the broker's other modules, policy, wire and the Linux primitives.
"""

import _socket
import errno
from collections.abc import Callable
from typing import TYPE_CHECKING

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.inet.link import HostLink
from pysb_kernel.broker.loop import Loop
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.rules import Refused, error
from pysb_kernel.broker.waiting import Waiting
from pysb_providers.linux.notify import Call, as_int

if TYPE_CHECKING:
    from pysb_kernel.broker.inet.sockets import InetSockets

#: What the worker reads in place of the host's files, so that every name comes to the broker.
NAME_FILES = {
    "/etc/hosts": b"",
    "/etc/nsswitch.conf": b"passwd: files\ngroup: files\nhosts: files dns\n",
    "/etc/resolv.conf": b"nameserver 127.0.0.53\nsearch .\noptions timeout:30 attempts:1\n",
}

#: These would send packets past loopback: source routes, a chosen interface, a multicast group.
_STEERING_OPTIONS = {
    _socket.SOL_SOCKET: (25, 62),  # SO_BINDTODEVICE, SO_BINDTOIFINDEX
    # IP_OPTIONS, IP_ADD_[SOURCE_]MEMBERSHIP, MCAST_JOIN_[SOURCE_]GROUP, IP_UNICAST_IF
    _socket.IPPROTO_IP: (4, 35, 39, 42, 46, 50),
    # IPV6_2292RTHDR, _2292PKTOPTIONS, _JOIN_GROUP, the two MCAST_, _PKTINFO, _RTHDR, _UNICAST_IF
    _socket.IPPROTO_IPV6: (5, 6, 20, 42, 46, 50, 57, 76),
}
_SHARING_OPTION = _socket.SOL_SOCKET, _socket.SO_REUSEPORT


class Inet:
    """A method answers its call, holds it in `waiting`, or raises OSError or Refused."""

    def __init__(
        self,
        loop: Loop,
        access: Access,
        waiting: Waiting,
        processes: Processes,
        gateway_fd: int,
        tmp: str,
    ) -> None:
        self._access = access
        self._waiting, self._link = waiting, HostLink(loop, access, waiting, gateway_fd, tmp)
        self._parts = (loop, access, waiting, processes, self._link)
        self._sockets: InetSockets | None = None

    def profile_changed(self) -> None:
        """`access.rules` is new."""
        if self._sockets:
            self._sockets.profile_changed()

    def owns(self, inode: int) -> bool:
        return self._sockets is not None and self._sockets.owns(inode)

    def make(self, call: Call, family: int, kind: int, protocol: int) -> None:
        if family == _socket.AF_NETLINK:
            raise error(errno.EAFNOSUPPORT)  # The C library tries it, and does without.
        self._load().make(call, family, kind, protocol)

    def keep_unix_listener(self, call: Call, fd: int) -> None:
        """From now on `handle` answers for the socket that `call` makes listen. `fd` is a copy."""
        self._load().keep_unix_listener(call, fd)

    def connect_to_postgres(self, call: Call, path: str, fd: int, done: Callable[[], None]) -> bool:
        """Take the call if the path is named as PostgreSQL names its socket."""
        named, _, port = path.rpartition("/.s.PGSQL.")
        if not (named and port.isascii() and port.isdigit() and int(port) < 2**16):
            return False
        from pysb_kernel.broker.inet import callers, postgres_socket
        from pysb_kernel.policy.network_decisions import Destination
        from pysb_kernel.policy.network_hosts import parse_folder

        if folder := parse_folder(named):
            to = Destination(folder, int(port), program=callers.program_of(call, self._access))
            postgres_socket.connect(self._link, self._waiting, call, to, fd, done)
        return folder is not None

    def sweep(self) -> None:
        """Let go of the sockets that the worker has closed, so that none seems still to listen."""
        if self._sockets:
            self._sockets.sweep()

    def handle(self, name: str, call: Call, inode: int) -> None:
        self._load().handle(name, call, inode)

    def set_linger(self, call: Call, inode: int) -> None:
        self._load().set_linger(call, inode)

    def check_option(self, call: Call) -> None:
        """Judge a setsockopt by its numbers alone, since its descriptor could be swapped."""
        if (as_int(call.args[1]), as_int(call.args[2])) == _SHARING_OPTION:
            self._load().note_sharing()
        if as_int(call.args[2]) in _STEERING_OPTIONS.get(as_int(call.args[1]), ()):
            what = "a socket option for routing or multicast"
            refusal = self._access.rules.refusal("net", "set", what, None, "No rule can allow it")
            raise Refused(refusal)

    def _load(self) -> "InetSockets":
        if self._sockets is None:
            from pysb_kernel.broker.inet.sockets import InetSockets

            self._sockets = InetSockets(*self._parts)
        return self._sockets

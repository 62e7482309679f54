"""The real socket behind one UDP socket of the worker."""

import asyncio
import errno
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import IPv6Address, ip_address

from pysb_kernel.policy import network_hosts as hosts
from pysb_kernel.policy.network_decisions import Destination, ban_on, judge
from pysb_kernel.policy.network_routes import Route
from pysb_kernel.session.network.admission import Admission

MAX_PEERS = 4096

_Peer = tuple[str, int]


class DatagramPort:
    """Lets in only the answers of those it has sent to, unless a rule lets it listen."""

    def __init__(self, admission: Admission, deliver: Callable[[str, int, bytes], None]) -> None:
        self._admission = admission
        self._deliver = deliver
        self._loop = asyncio.get_running_loop()
        self._sockets: dict[int, socket.socket] = {}
        self._listening: Destination | None = None
        self._contacted: dict[_Peer, Route] = {}
        self._callers: dict[_Peer, None] = {}
        #: Whether it listens on ::, where one socket serves both IP versions.
        self._is_dual = False
        self._closed = False

    async def listen(self, local: Destination, *, only_v6: bool = False) -> int:
        """Return the port that was bound."""
        await self._admission.insist(judge(self._admission.rules, local))
        if local.address is None:
            raise OSError(errno.EADDRNOTAVAIL, "a name cannot be bound")
        if self._listening:
            raise OSError(errno.EINVAL, "it is bound already")
        bound = self._socket(local.address)
        if local.address.version == 6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, only_v6)
        bound.bind((str(local.address), local.port))
        self._listening, self._is_dual = local, local.host == "::" and not only_v6
        return int(bound.getsockname()[1])

    async def send(self, destination: Destination, data: bytes) -> None:
        address = destination.address
        if address is not None and (str(address), destination.port) in self._callers:
            self._send_to(address, destination.port, data)
            return
        routes = await self._admission.routes(destination)
        peers = {(str(route.address), destination.port): route for route in routes}
        # No handshake shows which address serves. The cell was given an IPv4 one, and one only.
        order = sorted(peers, key=lambda peer: (peer not in self._contacted, ":" in peer[0]))
        for peer in order:
            try:
                self._send_to(ip_address(peer[0]), destination.port, data)
                break
            except OSError:
                if peer == order[-1]:
                    raise
        self._contacted[peer] = peers[peer]
        if len(self._contacted) > MAX_PEERS:
            del self._contacted[next(iter(self._contacted))]

    def _send_to(self, address: hosts.Address, port: int, data: bytes) -> None:
        if self._listening and self._is_dual and address.version == 4:
            address = IPv6Address(f"::ffff:{address}")
        with suppress(BlockingIOError):
            self._socket(address).sendto(data, (str(address), port))

    def follow_profile(self) -> None:
        gives = self._admission.gives
        self._contacted = {
            peer: route for peer, route in self._contacted.items() if gives(route._replace(once=()))
        }
        if self._listening and judge(self._admission.rules, self._listening):
            self._listening = None
            self._callers.clear()
            self._close_sockets()

    def close(self) -> None:
        self._closed = True
        self._close_sockets()

    def _close_sockets(self) -> None:
        while self._sockets:
            _, each = self._sockets.popitem()
            self._loop.remove_reader(each)
            each.close()

    def _socket(self, address: hosts.Address) -> socket.socket:
        if self._closed:
            raise OSError(errno.EBADF, "the socket is closed")
        if address.version not in self._sockets:
            family = socket.AF_INET if address.version == 4 else socket.AF_INET6
            made = self._sockets[address.version] = socket.socket(family, socket.SOCK_DGRAM)
            made.setblocking(False)
            self._loop.add_reader(made, self._receive, made)
        return self._sockets[address.version]

    def _listens_on(self, source: socket.socket) -> bool:
        """The socket of the other IP version was bound by a send, to every address."""
        local = self._listening
        if not (local and local.address and source is self._sockets.get(local.address.version)):
            return False
        return not ban_on(self._admission.rules, local._replace(port=source.getsockname()[1]))

    def _receive(self, source: socket.socket) -> None:
        try:
            data, (host, port, *_) = source.recvfrom(65535)
        except OSError:
            return
        peer = (str(hosts.parse_address(host)), port)
        if route := self._contacted.get(peer):
            self._deliver(route.destination.host, port, data)
        elif self._listens_on(source):
            self._callers[peer] = None
            if len(self._callers) > MAX_PEERS:
                del self._callers[next(iter(self._callers))]
            self._deliver(*peer, data)

"""Joins the worker's own TCP socket to a fresh one for the gateway, over loopback.

The worker's socket connects to a port that ignores it, and so is "in progress" for as
long as the real server takes. To finish, that port connects back: TCP's simultaneous open
(RFC 9293, section 3.5). The socket keeps its options and its place in any epoll set, and no
connection is ever accepted from another process.
"""

import errno
import socket
from contextlib import suppress

from pysb_kernel.broker.inet.address import Endpoint
from pysb_kernel.broker.inet.calls import at_once
from pysb_kernel.broker.rules import error

_TCP_FASTOPEN_CONNECT = 30
# IP_MINTTL and IPV6_MINHOPCOUNT. A socket filter would need a privilege on recent kernels.
_LEAST_TTL = {socket.AF_INET: (socket.IPPROTO_IP, 21), socket.AF_INET6: (socket.IPPROTO_IPV6, 73)}


def begin_connect(shared: socket.socket, to: Endpoint) -> None:
    with suppress(OSError):  # With this set, the connect would wait for the first write.
        shared.setsockopt(socket.IPPROTO_TCP, _TCP_FASTOPEN_CONNECT, 0)
    address = to.pack(shared.family)
    with suppress(BlockingIOError, InterruptedError):
        at_once("connect", shared, address, len(address))
        at_once("connect", shared, bytes(16), 16)
        raise error(errno.ECONNABORTED)


class LoopbackPair:
    def __init__(self, shared: socket.socket, destination: Endpoint) -> None:
        self._shared = shared
        family = _family_for(shared, destination)
        self._silent, self.peer = socket.socket(family), socket.socket(family)
        try:
            self._silent.setsockopt(*_LEAST_TTL[family], 255)
            self._silent.bind(("127.0.0.1" if family == socket.AF_INET else "::1", 0))
            for each in (self._silent, self.peer):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            self._silent.listen(1)
            self.peer.setblocking(False)
            self.peer.bind(self._silent.getsockname())
            self._place = Endpoint.of(*self.peer.getsockname()[:2])
            begin_connect(shared, self._place)
        except OSError:
            self.close()
            raise

    def connect_back(self) -> None:
        """Unless `is_joined` at once, ask again when `peer` is writable."""
        worker = Endpoint.of(*self._shared.getsockname()[:2])
        self.peer.connect_ex(worker.for_family(self.peer.family))

    def is_joined(self) -> bool:
        try:
            self.peer.getpeername()
            return Endpoint.of(*self._shared.getpeername()[:2]) == self._place
        except OSError:
            return False

    def refuse(self) -> None:
        """The worker's next SYN gets a reset. `peer` keeps others off the port until then."""
        self._silent.close()

    def close(self) -> None:
        self._silent.close()
        self.peer.close()


def _family_for(shared: socket.socket, destination: Endpoint) -> socket.AddressFamily:
    if shared.family == socket.AF_INET:
        return socket.AF_INET
    local = Endpoint.of(*shared.getsockname()[:2]).address
    version = destination.address.version if local.is_unspecified else local.version
    return socket.AF_INET if version == 4 else socket.AF_INET6

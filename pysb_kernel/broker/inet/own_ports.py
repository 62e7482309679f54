"""The loopback ports that Linux chose for a worker, on which its processes talk with no rule."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from pysb_kernel.broker.inet.address import Endpoint

_MAX_EXPECTED = 4096


class OwnPorts:
    def __init__(self) -> None:
        #: Whether the worker has ever set SO_REUSEPORT. That calls for the slow `listeners_at`.
        self.may_be_shared = False
        self.chosen: set[int] = set()
        #: By client and server, the connections that the worker has made to itself and has not yet
        #: accepted. The client is held open, since a stranger could otherwise take over its port.
        self._expected: dict[tuple[Endpoint, Endpoint], socket.socket] = {}

    def is_free(self, place: Endpoint, *, to_bind: bool = False) -> bool:
        """Whether the worker once had this port, and nobody listens on it now.

        Programs find a free port by binding and closing, and then tell a child to listen there.
        For that nobody may hold it at all: two workers that shared ports could connect.
        """
        if not (place.address.is_loopback and place.port in self.chosen):
            return False
        family = socket.AF_INET if place.address.version == 4 else socket.AF_INET6
        try:
            with socket.socket(family) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, not to_bind)
                trial.bind(place.for_family(family))
        except OSError:
            return False
        return True

    def expect(self, client: socket.socket, server: Endpoint) -> Endpoint:
        """Return the client's address."""
        source = Endpoint.of(*client.getsockname()[:2])
        self.take(source, server)
        if len(self._expected) >= _MAX_EXPECTED:
            self.take(*next(iter(self._expected)))
        self._expected[source, server] = socket.socket(fileno=os.dup(client.fileno()))
        return source

    def take(self, client: Endpoint, server: Endpoint) -> bool:
        """Whether the worker's own socket has this connection. It is expected no longer."""
        with suppress(KeyError), self._expected.pop((client, server)) as held:
            return peer_of(held) is not None
        return False

    def forget_reset(self, port: int) -> None:
        for ends, held in list(self._expected.items()):
            if ends[1].port == port and peer_of(held) is None:
                self.take(*ends)


def peer_of(each: socket.socket) -> Endpoint | None:
    with suppress(OSError):
        return Endpoint.of(*each.getpeername()[:2])
    return None


def listeners_at(place: Endpoint) -> Iterator[int]:
    """The inode of each socket, whoever has it, to which Linux might bring a connection."""
    for name, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        # Listeners come first, and a small buffer spares Linux listing the connections.
        with suppress(FileNotFoundError), open(f"/proc/net/{name}", "rb", buffering=128) as table:
            next(table)
            for row in map(bytes.split, table):
                if row[3] != b"0A":
                    break
                words, _, port = row[1].partition(b":")
                if int(port, 16) == place.port:
                    numbers = [int(words[at : at + 8], 16) for at in range(0, len(words), 8)]
                    text = socket.inet_ntop(family, struct.pack(f"{len(numbers)}I", *numbers))
                    address = Endpoint.of(text, place.port).address
                    if address.is_unspecified or address == place.address:
                        yield int(row[9])

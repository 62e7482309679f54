"""The loopback ports that Linux chose for a worker, on which its processes talk with no rule."""

import socket

from pysb_kernel.broker.inet.address import Endpoint

_MAX_REMEMBERED = 8192


class OwnPorts:
    def __init__(self) -> None:
        self._chosen: dict[object, None] = {}
        #: The connections that the worker has made to itself, and has not yet accepted.
        self._expected: dict[object, None] = {}

    def note_chosen(self, port: int) -> None:
        _remember(self._chosen, port)

    def is_free(self, place: Endpoint) -> bool:
        """Whether the worker once had this port, and nobody listens on it now.

        Programs find a free port by binding and closing, and then tell a child to listen there.
        """
        if not (place.address.is_loopback and place.port in self._chosen):
            return False
        family = socket.AF_INET if place.address.version == 4 else socket.AF_INET6
        try:
            with socket.socket(family) as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind(place.for_family(family))
        except OSError:
            return False
        return True

    def expect(self, client: Endpoint, server: Endpoint) -> None:
        _remember(self._expected, (client, server))

    def take(self, client: Endpoint, server: Endpoint) -> bool:
        """Whether this connection was expected. It is so no longer."""
        return self._expected.pop((client, server), False) is None


def _remember(known: dict[object, None], key: object) -> None:
    known[key] = None
    if len(known) > _MAX_REMEMBERED:
        del known[next(iter(known))]

"""What the modules in `protocols/` provide, and their loading. They know the bytes, not the rules.

A module turns what a client says into `Call`s, which the inspector judges, and words a refusal as
a server would. One that is spoken on a connection of its own is a `Served`. One that HTTP carries
is a `Carried`. One that a secret names with `sign` is a `Signer`.
"""

import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from pysb_kernel.gateway.http_messages import Outgoing
from pysb_kernel.policy.network_http import HttpRequest
from pysb_kernel.policy.network_protocols import Call

_PACKAGE = "pysb_kernel.gateway.protocols"
_WITHOUT_EXTRAS = ("http", "jsonrpc", "mcp")


class Served(Protocol):
    def serve(self, connection: Any) -> None:
        """Carry a `Connection` to its end, in its own thread. An OSError ends it quietly."""


class Carried(Protocol):
    def read(self, request: HttpRequest, body: bytes) -> list[Call]:
        """All that a server could take the request to ask. Raises BadMessage if in doubt."""

    def refuse(self, request: HttpRequest, body: bytes, words: str) -> "Answer":
        """The reply to a request that is not sent on, which `read` may have refused."""


class Signer(Protocol):
    def needs_body(self, request: Outgoing) -> bool:
        """Whether `sign` must have the whole body. If not, it is streamed."""

    def sign(self, request: Outgoing, body: bytes | None, inspector: Any) -> None:
        """Change a request that the rules allow. Raises BadMessage or RequestRefused."""


class Answer(NamedTuple):
    status: int
    #: The body, before it is written as JSON.
    content: object
    #: For a client that takes errors only from the server: a request that does nothing but fail.
    stand_in: object = None


def load(extras: Iterable[str]) -> None:
    """Call this before the gateway is confined: libraries cannot be loaded afterwards."""
    for name in (*_WITHOUT_EXTRAS, *extras):
        import_module(f"{_PACKAGE}.{name}")


def loaded(name: str) -> Any:
    return sys.modules[f"{_PACKAGE}.{name}"]

"""Judges a request by its body, for the rules whose protocol HTTP carries."""

import threading
from collections.abc import Callable, Sequence

from pysb_kernel.gateway import interface
from pysb_kernel.gateway.http_messages import BadMessage
from pysb_kernel.gateway.json_requests import header
from pysb_kernel.gateway.relay import Stage
from pysb_kernel.policy.network import NetRule
from pysb_kernel.policy.network_http import HttpRequest
from pysb_kernel.policy.network_protocols import PROTOCOLS, Call

MAX_BODY_BYTES = 16 * 2**20
MAX_HELD_BYTES = 256 * 2**20

#: The calls that a request makes, in each protocol in which it is valid.
Readings = dict[str, list[Call]]

# A parsed body takes many times its size, so there is one at a time.
parsing = threading.Lock()


class HeldBody(Stage):
    """Keeps a body from the server until it is whole."""

    unseen = 0
    _total = 0
    _lock = threading.Lock()

    def __init__(self, announced: int, then: Callable[[bytes], None]) -> None:
        _check_size(announced)
        self._data = bytearray()
        self.then = then

    def feed(self, data: bytes) -> bytes:
        _check_size(len(self._data) + len(data))
        with self._lock:
            if HeldBody._total + len(data) > MAX_HELD_BYTES:
                raise BadMessage(f"the bodies under way have more than {MAX_HELD_BYTES >> 20} MiB")
            HeldBody._total += len(data)
        self._data += data
        return b""

    def content(self) -> bytes:
        return bytes(self._data)

    def release(self) -> None:
        with self._lock:
            HeldBody._total -= len(self._data)
        self._data.clear()


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise BadMessage(f"its body must be read whole, and is over {MAX_BODY_BYTES >> 20} MiB")


def spoken_at(rules: Sequence[NetRule], path: str | None) -> list[str]:
    """The protocols that the rules expect at a path, or at any. The more particular is first."""
    named = {
        rule.application.name
        for rule in rules
        if rule.application and rule.http and (path is None or rule.http.names_path(path))
    }
    return [name for name in PROTOCOLS if name in named]


def is_to_be_read(rules: Sequence[NetRule], request: HttpRequest, length: int) -> bool:
    """At another path it is read too, if cheaply, so that the rule on offer keeps its protocol."""
    is_json = "json" in (header(request, "content-type") or "").lower()
    elsewhere = not length or (is_json and length <= MAX_BODY_BYTES)
    return bool(spoken_at(rules, None if elsewhere else request.path))


def read(names: Sequence[str], request: HttpRequest, body: bytes) -> tuple[Readings, str]:
    """Return also why it is not valid in the first protocol that refuses it."""
    readings, problem = {}, ""
    for name in names:
        protocol: interface.Carried = interface.loaded(name)
        try:
            with parsing:
                readings[name] = protocol.read(request, body)
        except BadMessage as error:
            problem = problem or f"A request cannot be checked as {name}: {error}."
    return readings, problem


def answer(name: str, request: HttpRequest, body: bytes, words: str) -> interface.Answer:
    protocol: interface.Carried = interface.loaded(name)
    with parsing:
        return protocol.refuse(request, body, words)

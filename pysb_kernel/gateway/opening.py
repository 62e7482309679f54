"""Tells by a client's first bytes whether it speaks TLS or HTTP, and checks the name in them.

Other protocols may await an answer to a few bytes, so what is still in doubt is passed on.
Only the bytes that would make it a hello or a request are held back.
"""

import re
from http import HTTPStatus

from pysb_kernel.gateway.http_exchange import Exchange
from pysb_kernel.gateway.inspector import Inspector, RequestRefused
from pysb_kernel.gateway.relay import Lanes, Stage
from pysb_kernel.gateway.tls_hello import RECORD_TYPES, BadHello, HelloFinder, HelloReader

#: A fatal `access_denied` alert, which a TLS client reports as such.
ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"
MAX_FIRST_LINE = 64 * 1024

# A server may split the first line at any white space (RFC 9112, section 3).
_GAP = rb"[ \t\v\f\r]"
_MAY_BE_HTTP = re.compile(rb"\s*+[!-~]*+(?:%s[^\n]*+)?\Z" % _GAP)
# HTTP/0.9 has no version, yet its URL can name a host.
_HTTP = re.compile(
    rb"\s*+(?:[!-~]++%s[^\n]*?HTTP/|GET%s++[a-z0-9+.-]++://)" % (_GAP, _GAP), re.IGNORECASE
)
_PADDED_HTTP = re.compile(rb"\s|[!-~]++%s++(?:/|http|\Z)" % _GAP, re.IGNORECASE)
_VERSION = b"http/"


class _Watch(Stage):
    """An outbound stage that puts another in its place once it knows enough."""

    unseen = 0

    def __init__(self, lanes: Lanes, inspector: Inspector) -> None:
        self._lanes, self._inspector = lanes, inspector

    def _give_way(self, successor: Stage, data: bytes) -> bytes:
        self._lanes.outbound = successor
        return successor.feed(data)


class Opening(_Watch):
    """The first outbound stage of a connection that is not intercepted."""

    def feed(self, data: bytes) -> bytes:
        kind = _MaybeTls if data[0] in RECORD_TYPES else _MaybeHttp
        return self._give_way(kind(self._lanes, self._inspector), data)


class _MaybeTls(_Watch):
    def __init__(self, lanes: Lanes, inspector: Inspector) -> None:
        super().__init__(lanes, inspector)
        self._finder = HelloFinder()
        self._hello: HelloReader | None = None
        self._forwarded = 0

    def feed(self, data: bytes) -> bytes:
        try:
            return self._pass(data)
        except RequestRefused:
            self._lanes.farewell = ACCESS_DENIED
            return self._give_way(_Discard(), data)

    def _pass(self, data: bytes) -> bytes:
        try:
            if self._hello is None:
                if (found := self._finder.feed(data)) is None:
                    self._forwarded += len(data)
                    return data
                if not found:
                    return self._give_way(Stage(), data)
                self._hello, data = HelloReader(), self._finder.record
            if not self._hello.feed(data):
                return b""
        except BadHello as error:
            raise self._inspector.refuse(f"Its TLS hello is not valid: {error}.") from None
        self._inspector.check_name(self._hello.server_name, "TLS server name")
        return self._give_way(Stage(), bytes(self._hello.received[self._forwarded :]))


class _MaybeHttp(_Watch):
    _seen = b""

    def feed(self, data: bytes) -> bytes:
        lanes, forwarded = self._lanes, len(self._seen)
        seen = self._seen = self._seen + data
        undecided = _MAY_BE_HTTP.match(seen)
        too_long = undecided and len(seen) > MAX_FIRST_LINE
        if _HTTP.match(seen) or (too_long and _PADDED_HTTP.match(seen)):
            return Exchange(lanes, self._inspector, forwarded).requests.feed(seen)
        if too_long:
            lanes.outbound = _LongLine(lanes, self._inspector, seen)
        elif not undecided:
            lanes.outbound = Stage()
        return data


class _LongLine(_Watch):
    """The rest of a first line that is too long to keep. It must not end as a request does."""

    def __init__(self, lanes: Lanes, inspector: Inspector, start: bytes) -> None:
        super().__init__(lanes, inspector)
        self._last = start[-len(_VERSION) :]

    def feed(self, data: bytes) -> bytes:
        line, ended, _ = (self._last + data).partition(b"\n")
        self._last = line[-len(_VERSION) :]
        if _VERSION in line.lower():
            problem = f"its first line is longer than {MAX_FIRST_LINE:,} bytes"
            refused = self._inspector.refuse(f"A request cannot be checked: {problem}.")
            Exchange(self._lanes, self._inspector).end_with(HTTPStatus.BAD_REQUEST, refused)
            return b""
        return self._give_way(Stage(), data) if ended else data


class _Discard(Stage):
    unseen = 0

    def feed(self, data: bytes) -> bytes:
        return b""

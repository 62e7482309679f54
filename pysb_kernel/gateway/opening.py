"""Tells by a client's first bytes whether it speaks TLS or HTTP, and checks the name in them."""

import re

from pysb_kernel.gateway.http_exchange import Exchange
from pysb_kernel.gateway.inspector import Inspector, Refused
from pysb_kernel.gateway.relay import Lanes, Stage
from pysb_kernel.gateway.tls_hello import BadHello, HelloReader

#: A fatal `access_denied` alert, which a TLS client reports as such.
ACCESS_DENIED = b"\x15\x03\x03\x00\x02\x02\x31"
MAX_FIRST_LINE = 64 * 1024

# Servers may ignore a record's version, so the start of a hello or of a warning counts too.
_TLS_RECORD = re.compile(
    rb"[\x14-\x17]\x03|\x16..(?:\0\x01\x01|..\x01\0)|\x15..\0\x02\x01", re.DOTALL
)
_MAY_BE_TLS = re.compile(rb"[\x15\x16].{0,5}\Z", re.DOTALL)
# A server may split the first line at any white space (RFC 9112, section 3).
_GAP = rb"[ \t\v\f\r]"
_MAY_BE_HTTP = re.compile(rb"\s*+[!-~]*+(?:%s[^\n]*+)?\Z" % _GAP)
# HTTP/0.9 has no version, yet its URL can name a host.
_HTTP = re.compile(
    rb"\s*+(?:[!-~]++%s[^\n]*?HTTP/|GET%s++[a-z0-9+.-]++://)" % (_GAP, _GAP), re.IGNORECASE
)
_PADDED_HTTP = re.compile(rb"\s|[!-~]++%s++(?:/|http|\Z)" % _GAP, re.IGNORECASE)


class Opening(Stage):
    """The outbound stage of a connection that is not intercepted, until its protocol shows."""

    unseen = 0

    def __init__(self, lanes: Lanes, inspector: Inspector) -> None:
        self._lanes = lanes
        self._inspector = inspector
        self._seen = b""
        self._forwarded = 0
        self._hello: HelloReader | None = None

    def feed(self, data: bytes) -> bytes:
        if self._hello:
            return self._check_hello(self._hello, data)
        seen = self._seen = self._seen + data
        if len(seen) == 1 and _TLS_RECORD.match(seen + b"\x03"):
            return b""
        if _TLS_RECORD.match(seen):
            self._hello = HelloReader()
            return self._check_hello(self._hello, seen)
        undecided = _MAY_BE_HTTP.match(seen) or _MAY_BE_TLS.match(seen)
        too_long = undecided and len(seen) > MAX_FIRST_LINE
        if _HTTP.match(seen) or (too_long and _PADDED_HTTP.match(seen)):
            return Exchange(self._lanes, self._inspector, self._forwarded).requests.feed(seen)
        if too_long or not undecided:
            self._lanes.outbound = Stage()
        # Other protocols may await an answer to a few bytes, so half a line is not held back.
        output, self._forwarded = seen[self._forwarded :], len(seen)
        return output

    def finish(self) -> bytes:
        return b"" if self._hello else self._seen[self._forwarded :]

    def _check_hello(self, hello: HelloReader, data: bytes) -> bytes:
        try:
            try:
                if not hello.feed(data):
                    return b""
            except BadHello as error:
                raise self._inspector.refuse(f"Its TLS hello is not valid: {error}.") from None
            self._inspector.check_name(hello.server_name, "TLS server name")
        except Refused:
            self._lanes.farewell = ACCESS_DENIED
            self._lanes.outbound = _Discard()
            return b""
        self._lanes.outbound = Stage()
        return bytes(hello.received[self._forwarded :])


class _Discard(Stage):
    unseen = 0

    def feed(self, data: bytes) -> bytes:
        return b""

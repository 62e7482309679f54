"""The two stages of an HTTP connection: requests are judged, and replies are masked."""

import re
from collections import deque
from http import HTTPStatus
from typing import NamedTuple

import h11

from pysb_kernel.gateway.http_messages import (
    MAX_HEAD_BYTES,
    BadMessage,
    Fields,
    Head,
    Headers,
    MessageStage,
    body_length,
    by_name,
    write_fields,
)
from pysb_kernel.gateway.inspector import Inspector, RequestRefused
from pysb_kernel.gateway.masking import Mask, WebSocketMask
from pysb_kernel.gateway.relay import UNLIMITED, Lanes, Stage

MAX_PIPELINED = 1024

# h11 reads a reply in the light of its request, of which only this much matters.
_HOST = ("Host", "")
_PLAIN = h11.Request(method="GET", target="/", headers=[_HOST])
_UPGRADE = h11.Request(method="GET", target="/", headers=[_HOST, ("Upgrade", "websocket")])
_WHOLE = Stage()
_ESSENTIAL = re.compile(rb"(?i)(?<![\w-])(?:host|content-length|transfer-encoding)(?![\w-])")


class _Awaited(NamedTuple):
    bodiless: bool
    upgrade: bool
    masked: tuple[bytes, ...]


class Exchange:
    """Puts its stages into the lanes. `forwarded` bytes of the first line have gone already."""

    def __init__(self, lanes: Lanes, inspector: Inspector, forwarded: int = 0) -> None:
        self.lanes = lanes
        self.inspector = inspector
        self.awaited: deque[_Awaited] = deque()
        self.replying = False
        self._last_reply: bytes | None = None
        self.requests = lanes.outbound = _Requests(self, forwarded)
        lanes.inbound = _Replies(self)

    def end_with(self, status: HTTPStatus, refused: RequestRefused) -> None:
        """Answer in the server's place, after the replies that it still owes."""
        text = f"{refused}\n".encode()
        fields = [
            (b"Content-Type", b"text/plain; charset=utf-8"),
            (b"Content-Length", b"%d" % len(text)),
            (b"Connection", b"close"),
        ]
        first_line = f"HTTP/1.1 {status.value} {status.phrase}".encode()
        self._last_reply = write_fields(first_line, fields) + text
        self.requests.stop()
        self.settle()

    def settle(self) -> None:
        if not self.awaited:
            self.lanes.farewell = self._last_reply

    def abandon(self, status: HTTPStatus, refused: RequestRefused) -> None:
        """End now: no further reply can come."""
        self.awaited.clear()
        self.end_with(status, refused)
        if self.replying:
            self.lanes.farewell = b""


class _Requests(MessageStage):
    def __init__(self, exchange: Exchange, forwarded: int) -> None:
        super().__init__()
        self._exchange = exchange
        self._forwarded = forwarded
        self.in_body = False

    def new_parser(self) -> h11.Connection:
        awaited = self._exchange.awaited
        if awaited and awaited[-1].upgrade:
            raise BadMessage("it came before the reply to an upgrade")
        if len(awaited) >= MAX_PIPELINED:
            raise BadMessage(f"{MAX_PIPELINED:,} requests await their replies already")
        return h11.Connection(h11.SERVER, MAX_HEAD_BYTES)

    def on_head(self, head: Head) -> None:
        assert isinstance(head, h11.Request)
        exchange = self._exchange
        fields = by_name(head.headers.raw_items())
        length = body_length(head, fields, 0)
        if _ESSENTIAL.search(fields.get(b"connection", b"")):
            raise BadMessage("its Connection header would have a proxy drop its Host or framing")
        try:
            target, headers = exchange.inspector.pass_request(head, fields.get(b"host"))
        except RequestRefused as refused:
            exchange.end_with(HTTPStatus.FORBIDDEN, refused)
            return
        upgrade = fields.get(b"upgrade")
        websocket = upgrade is not None and upgrade.lower() == b"websocket" and not length
        if upgrade is not None and not websocket:
            # In another protocol, such as h2c, further requests would go unjudged.
            headers = [field for field in headers if field[0].lower() != b"upgrade"]
        masked = exchange.inspector.masked()
        exchange.awaited.append(_Awaited(head.method == b"HEAD", websocket, masked))
        first_line = b"%s %s HTTP/%s" % (head.method, target, head.http_version)
        self.begin(write_fields(first_line, headers)[self._forwarded :], length, _WHOLE)
        self._forwarded = 0
        self.in_body = True

    def on_end(self) -> None:
        self.in_body = False
        if not self._exchange.awaited:
            self._exchange.inspector.finish_request()

    def trailers(self, fields: Headers) -> Headers:
        # Some servers merge them with the headers, which were judged without them.
        return [] if self._exchange.inspector.policy.intercepts else fields

    def on_error(self, problem: str) -> None:
        exchange = self._exchange
        refused = exchange.inspector.refuse(f"A request cannot be checked: {problem}.")
        end = exchange.abandon if self.in_body else exchange.end_with
        end(HTTPStatus.BAD_REQUEST, refused)


class _Replies(MessageStage):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self._exchange = exchange
        self._final = False
        self._mask = Mask(())

    def prepare(self) -> None:
        if self._exchange.awaited and not self._exchange.replying:
            self.parser()

    def new_parser(self) -> h11.Connection:
        awaited = self._exchange.awaited
        parser = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)
        parser.send(_UPGRADE if awaited and awaited[0].upgrade else _PLAIN)
        return parser

    def on_head(self, head: Head) -> None:
        assert not isinstance(head, h11.Request)
        exchange = self._exchange
        if not exchange.awaited:
            # Such as a 408 on an idle connection: the server is about to close it.
            self.stop()
            exchange.lanes.farewell = b""
            return
        request, status = exchange.awaited[0], head.status_code
        mask = self._mask = Mask(request.masked)
        self._final = status >= 200
        bodiless = request.bodiless or status < 200 or status in (204, 304)
        headers = head.headers.raw_items()
        fields = by_name(headers)
        length = 0 if bodiless else body_length(head, fields, UNLIMITED)
        if request.masked and (length or status == 101) and _is_compressed(fields):
            raise BadMessage("it is compressed, so a secret in it could not be masked")
        body: Stage = mask if request.masked else _WHOLE
        if status == 101:
            length, body = UNLIMITED, WebSocketMask(mask) if request.masked else _WHOLE
            exchange.lanes.outbound = _WHOLE
        first_line = b"HTTP/%s %d %s" % (head.http_version, status, head.reason)
        self.begin(mask.whole(write_fields(first_line, headers)), length, body)
        exchange.replying = True

    def on_end(self) -> None:
        exchange = self._exchange
        exchange.replying = False
        if self._final:
            exchange.awaited.popleft()
            if exchange.awaited or not exchange.requests.in_body:
                exchange.inspector.finish_request()
            exchange.settle()

    def trailers(self, fields: Headers) -> Headers:
        return [(self._mask.whole(name), self._mask.whole(value)) for name, value in fields]

    def on_error(self, problem: str) -> None:
        refused = self._exchange.inspector.refuse(f"The server's reply is withheld: {problem}.")
        self._exchange.abandon(HTTPStatus.BAD_GATEWAY, refused)


def _is_compressed(fields: Fields) -> bool:
    encoding = (fields.get(b"content-encoding") or b"identity").lower()
    return encoding != b"identity" or b"sec-websocket-extensions" in fields

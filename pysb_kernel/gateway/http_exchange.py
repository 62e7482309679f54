"""The two stages of an HTTP connection: requests are judged, and replies are masked."""

import json
import re
from collections import deque
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import h11

from pysb_kernel.gateway import interface
from pysb_kernel.gateway.bodies import HeldBody
from pysb_kernel.gateway.http_messages import (
    MAX_HEAD_BYTES,
    BadMessage,
    Fields,
    Head,
    Headers,
    MessageStage,
    Outgoing,
    body_length,
    by_name,
    without,
    write_fields,
)
from pysb_kernel.gateway.inspector import Inspector, RequestRefused
from pysb_kernel.gateway.masking import Mask, WebSocketMask
from pysb_kernel.gateway.relay import UNLIMITED, Lanes, Stage
from pysb_kernel.gateway.unread_body import NotARequest

MAX_PIPELINED = 1024

# h11 reads a reply in the light of its request, of which only this much matters.
_HOST = ("Host", "")
_PLAIN = h11.Request(method="GET", target="/", headers=[_HOST])
_UPGRADE = h11.Request(method="GET", target="/", headers=[_HOST, ("Upgrade", "websocket")])
_WHOLE = Stage()
_TEXT = b"text/plain; charset=utf-8"
_FRAMING = (b"content-length", b"transfer-encoding")
_MOSTLY_BODILESS = (b"GET", b"HEAD", b"DELETE", b"OPTIONS", b"TRACE")
_ESSENTIAL = re.compile(rb"(?i)(?<![\w-])(?:host|content-length|transfer-encoding)(?![\w-])")
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_SPACED_NAME = re.compile(rb"(\n[^\s:]++)[ \t]++:")


class _Awaited(NamedTuple):
    bodiless: bool
    upgrade: bool
    closes: bool
    masked: tuple[bytes, ...]
    masked_in_errors: tuple[bytes, ...]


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
        kind, text = _TEXT, f"{refused}\n".encode()
        if refused.answer:
            status = HTTPStatus(refused.answer.status)
            kind, text = b"application/json", json.dumps(refused.answer.content).encode()
        self._answer(status, [(b"Content-Type", kind)], text)

    def ask_to_repeat(self, target: bytes) -> None:
        """The gateway cannot connect again, but a client that follows redirects does."""
        text = b"The request is allowed now, but the server has closed meanwhile. Send it again.\n"
        location = b"/." * target.startswith(b"//") + target  # That would begin with a host.
        fields = [(b"Content-Type", _TEXT), (b"Location", location)]
        self._answer(HTTPStatus.TEMPORARY_REDIRECT, fields, text)

    def _answer(self, status: HTTPStatus, fields: Headers, text: bytes) -> None:
        fields = [
            *fields,
            (b"Content-Length", b"%d" % len(text)),
            (b"Connection", b"close"),
        ]
        first_line = f"HTTP/1.1 {status.value} {status.phrase}".encode()
        self._last_reply = write_fields(first_line, fields) + text
        self.requests.stop()
        self.settle()

    def end_quietly(self) -> None:
        """Take no further request, and close after the replies that the server still owes."""
        self._last_reply = self._last_reply or b""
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
        self.in_body = self.is_last = self._closes = False
        self._held: HeldBody | None = None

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
        if exchange.inspector.needs_body(head, length):
            self._hold(fields, length, partial(self._judge, head, fields, length))
        else:
            self._judge(head, fields, length, None)

    def _hold(self, fields: Fields, length: int, then: Callable[[bytes], None]) -> None:
        self._held = HeldBody(length, then)
        self.hold(length, self._held)
        if b"100-continue" in fields.get(b"expect", b"").lower() and not self._exchange.awaited:
            self._exchange.lanes.interim = b"HTTP/1.1 100 Continue\r\n\r\n"

    def _judge(self, head: h11.Request, fields: Fields, length: int, body: bytes | None) -> None:
        try:
            target, headers, body = self._exchange.inspector.pass_request(
                head, fields.get(b"host"), body
            )
        except RequestRefused as refused:
            self._exchange.end_with(HTTPStatus.FORBIDDEN, refused)
            return
        # Only a protocol's client is sure not to take a redirect for the reply.
        if body and self._exchange.inspector.server_has_left:
            self._exchange.ask_to_repeat(head.target)
            return
        request = Outgoing(head, target, headers, length, _WHOLE)
        if body is None and self._exchange.inspector.may_sign() and _signer().needs_body(request):
            self._hold(fields, length, partial(self._send, request, fields))
        else:
            self._send(request, fields, body)

    def _send(self, request: Outgoing, fields: Fields, body: bytes | None) -> None:
        exchange, head = self._exchange, request.original
        if body is not None and request.length:
            request.length = len(body)
            request.headers = without(request.headers, *_FRAMING, b"expect")
            request.headers.append((b"Content-Length", b"%d" % len(body)))
        upgrade = fields.get(b"upgrade", b"").lower()
        websocket = upgrade == b"websocket" and not request.length
        if not websocket and b"upgrade" in fields:
            # In another protocol, such as h2c, further requests would go unjudged.
            request.headers = without(request.headers, b"upgrade")
        # A server that ignores the body would take it for the next request (RFC 9110, 9.3.1).
        # That one would go unjudged, and could take a later request's secret for its own body.
        may_hide = bool(request.length) and exchange.inspector.is_intercepted
        # A part of an upload to S3 begins anywhere in its file, such as at a log's "GET /a".
        is_part = b"partNumber=" in head.target and exchange.inspector.policy.judges_requests
        is_part &= request.length > 0 and b"aws-chunked" not in fields.get(b"content-encoding", b"")
        says_close = fields.get(b"connection", b"").lower() == b"close"
        closes = may_hide and (says_close or is_part or head.method.upper() in _MOSTLY_BODILESS)
        self._closes = closes
        if closes and not says_close:
            request.headers = _closing(request.headers)
        elif may_hide and request.length > 0 and not says_close:
            # To close here too would cost each POST a handshake. Chunks begin with a size.
            request.body = NotARequest(self._on_request_in_body)
            request.body.feed(body or b"")
        try:
            if exchange.inspector.may_sign():
                _signer().sign(request, body, exchange.inspector)
        except (BadMessage, RequestRefused) as error:
            if isinstance(error, BadMessage):
                error = exchange.inspector.refuse(f"A request cannot be signed: {error}.")
            exchange.end_with(HTTPStatus.FORBIDDEN, error)
            return
        exchange.inspector.address_to_proxy(request)
        masked = exchange.inspector.masked(), request.masked_in_errors
        exchange.awaited.append(_Awaited(head.method == b"HEAD", websocket, closes, *masked))
        first_line = b"%s %s HTTP/%s" % (head.method, request.target, head.http_version)
        written, self._forwarded = write_fields(first_line, request.headers)[self._forwarded :], 0
        if body is None:
            self.begin(written, request.length, request.body)
            self.in_body = True
        else:
            self.write(written + body)

    def _on_request_in_body(self) -> None:
        policy = self._exchange.inspector.policy
        if policy.judges_requests or policy.proxy is not None:
            raise BadMessage(
                "its body begins like a request, which a server that left it unread would obey. "
                "To send it, add the header Connection: close"
            )
        self.is_last = True  # Any request is allowed here, but no secret may follow this one.

    def on_end(self) -> None:
        self.in_body = False
        if self._held:
            self._held.then(self._held.content())
            self.close()
        elif not self._exchange.awaited:
            self._exchange.inspector.finish_request()
        if self.is_last:
            self._exchange.end_quietly()
        elif self._closes:  # A server may stay open though it was asked to close.
            self.stop()

    def close(self) -> None:
        if self._held:
            self._held.release()
        self._held = None

    def trailers(self, fields: Headers) -> Headers:
        # Some servers merge them with the headers, which were judged without them.
        return [] if self._exchange.inspector.policy.intercepts else fields

    def on_error(self, problem: str) -> None:
        exchange = self._exchange
        self.close()
        refused = exchange.inspector.refuse(f"A request cannot be checked: {problem}.")
        end = exchange.abandon if self.in_body else exchange.end_with
        end(HTTPStatus.BAD_REQUEST, refused)


class _Replies(MessageStage):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self._exchange = exchange
        self._final = False
        self._mask = Mask(())
        self._head = bytearray()

    def repaired(self, data: bytes) -> bytes:
        """A proxy removes the space before a header's colon (RFC 9112, section 5.1)."""
        if not self._exchange.awaited:
            # Such as a 408 on an idle connection, or a body after the reply to HEAD.
            self.stop()
            self._exchange.end_quietly()
            return b""
        searched = max(0, len(self._head) - 2)
        head = self._head
        head += data
        end = _END_OF_HEAD.search(head, searched)
        if not end and b"HTTP/".startswith(head[:5]) and len(head) <= MAX_HEAD_BYTES:
            return b""
        self._head, cut = bytearray(), end.start() if end else 0
        return _SPACED_NAME.sub(rb"\1:", bytes(head[:cut])) + head[cut:]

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
        request, status = exchange.awaited[0], head.status_code
        is_error = status >= 300
        masked = request.masked + request.masked_in_errors * is_error
        mask = self._mask = Mask(masked)
        self._final = status >= 200
        bodiless = request.bodiless or status < 200 or status in (204, 304)
        headers = head.headers.raw_items()
        fields = by_name(headers)
        if all(name in fields for name in _FRAMING):  # The chunks count (RFC 9112, section 6.3).
            headers = without(headers, b"content-length")
            del fields[b"content-length"]
        is_last = exchange.requests.is_last and len(exchange.awaited) == 1
        if (request.closes or is_last) and self._final:
            headers = _closing(headers)
        length = 0 if bodiless else body_length(head, fields, UNLIMITED)
        # A store keeps objects compressed, and can have been sent no secret to put in one.
        may_echo = request.masked and (is_error or exchange.inspector.has_swapped)
        if may_echo and (length or status == 101) and _is_compressed(fields):
            raise BadMessage("it is compressed, so a secret in it could not be masked")
        body: Stage = mask if masked else _WHOLE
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


def _signer() -> interface.Signer:
    signer: interface.Signer = interface.loaded("aws")
    return signer


def _closing(headers: Headers) -> Headers:
    return [*without(headers, b"connection"), (b"Connection", b"close")]


def _is_compressed(fields: Fields) -> bool:
    encoding = (fields.get(b"content-encoding") or b"identity").lower()
    return encoding != b"identity" or b"sec-websocket-extensions" in fields

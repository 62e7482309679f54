"""A stage that takes HTTP/1 messages apart with h11, and writes them anew.

The far side thus never reads framing that the near side wrote, and cannot be made to disagree.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import h11

from pysb_kernel.gateway.relay import UNLIMITED, Stage

MAX_HEAD_BYTES = 128 * 1024

Head = h11.Request | h11.Response | h11.InformationalResponse
Headers = list[tuple[bytes, bytes]]
Fields = dict[bytes, bytes]

CHUNKED = -1


class BadMessage(ValueError):
    """The message is malformed or ambiguous. The text holds no byte of a reply."""


@dataclass
class Outgoing:
    """A request as the server will get it."""

    #: As the client wrote it.
    original: h11.Request
    target: bytes
    headers: Headers
    #: Of its body, or CHUNKED.
    length: int
    #: Sees a streamed body, without HTTP's chunks. It must keep a length that was announced.
    body: Stage
    #: What the gateway has put into it that an error could quote, in each spelling.
    masked_in_errors: tuple[bytes, ...] = ()


def by_name(headers: Headers) -> Fields:
    """Map each name, in lower case, to its values as one list."""
    fields: Fields = {}
    for name, value in headers:
        name = name.lower()
        fields[name] = fields[name] + b", " + value if name in fields else value
    return fields


def body_length(head: Head, fields: Fields, default: int) -> int:
    """Return the length that a head announces, or CHUNKED."""
    length = fields.get(b"content-length")
    if b"transfer-encoding" not in fields:
        return default if length is None else int(length)
    if length is not None:
        raise BadMessage("it has both Content-Length and Transfer-Encoding")
    if head.http_version != b"1.1":
        raise BadMessage("it has Transfer-Encoding, which needs HTTP/1.1")
    return CHUNKED


def without(headers: Headers, *names: bytes) -> Headers:
    return [field for field in headers if field[0].lower() not in names]


def write_fields(first_line: bytes, headers: Iterable[tuple[bytes, bytes]]) -> bytes:
    return b"\r\n".join([first_line, *map(b": ".join, headers), b"", b""])


class MessageStage(Stage):
    """Subclasses give a parser for each message, and say what becomes of its head."""

    def __init__(self) -> None:
        self.unseen = 0
        self._parser: h11.Connection | None = None
        self._remaining = 0
        self._body = Stage()
        self._output: list[bytes] = []
        self._stopped = False
        self._is_held = False

    def new_parser(self) -> h11.Connection:
        raise NotImplementedError

    def on_head(self, head: Head) -> None:
        """Call `begin` to pass the message on, `hold`, or `stop`."""
        raise NotImplementedError

    def on_end(self) -> None:
        """A whole message has gone by."""

    def on_error(self, problem: str) -> None:
        raise NotImplementedError

    def trailers(self, fields: Headers) -> Headers:
        return fields

    def parser(self) -> h11.Connection:
        """That of the message under way, or of the next."""
        self._parser = self._parser or self.new_parser()
        return self._parser

    def begin(self, head: bytes, length: int, body: Stage) -> None:
        self.write(head)
        self._remaining, self._body, self._is_held = length, body, False

    def hold(self, length: int, body: Stage) -> None:
        """Read the body, but pass nothing on: `on_end` may `write` the message."""
        self._remaining, self._body, self._is_held = length, body, True

    def write(self, data: bytes) -> None:
        self._output.append(data)

    def repaired(self, data: bytes) -> bytes:
        """What h11 is to read in place of the next bytes of a head."""
        return data

    def stop(self) -> None:
        self._stopped = True
        self.unseen = 0

    def feed(self, data: bytes) -> bytes:
        try:
            while data and not self._stopped:
                data = self._feed_body(data) if self._remaining > 0 else self._feed_parser(data)
        except (h11.RemoteProtocolError, BadMessage) as error:
            self.stop()
            # What h11 says may quote the message, and with it a secret.
            self.on_error(str(error) if isinstance(error, BadMessage) else "it is malformed")
        self._count_unseen()
        output, self._output = self._output, []
        return b"".join(output)

    def skip(self, count: int) -> None:
        self._advance(count)
        self._count_unseen()

    def finish(self) -> bytes:
        return self._body.finish() if self._remaining > UNLIMITED // 2 else b""

    def _count_unseen(self) -> None:
        self.unseen = 0 if self._stopped else max(0, min(self._remaining, self._body.unseen))

    def _feed_body(self, data: bytes) -> bytes:
        body, rest = data[: self._remaining], data[self._remaining :]
        self._output.append(self._body.feed(body))
        self._advance(len(body))
        return rest

    def _advance(self, count: int) -> None:
        self._remaining -= count
        if not self._remaining:
            if held := self._body.finish():
                self._output.append(held)
            self.on_end()

    def _feed_parser(self, data: bytes) -> bytes:
        """Return the bytes that follow the part of the message that h11 has to read."""
        parser = self.parser()
        if self._remaining != CHUNKED and not (data := self.repaired(data)):
            return b""
        parser.receive_data(data)
        while (event := parser.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Data):
                self._write_chunk(self._body.feed(bytes(event.data)))
                continue
            if isinstance(event, h11.EndOfMessage):
                self._write_chunk(self._body.finish())
                if not self._is_held:
                    self.write(write_fields(b"0", self.trailers(event.headers.raw_items())))
                self._remaining = 0
            elif isinstance(event, Head):
                if event.http_version not in (b"1.0", b"1.1"):
                    raise BadMessage("it is not HTTP/1.0 or HTTP/1.1")
                self.on_head(event)
            if self._stopped or self._remaining != CHUNKED:
                self._parser = None
                if not self._remaining and not self._stopped:
                    self.on_end()
                return parser.trailing_data[0]
        return b""

    def _write_chunk(self, data: bytes) -> None:
        if data:
            self._output += (b"%x\r\n" % len(data), data, b"\r\n")

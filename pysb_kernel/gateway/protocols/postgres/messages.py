"""The framing of PostgreSQL's messages: a letter, a length that counts itself, and a body."""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

MAX_MESSAGE_BYTES = 4 * 2**20

# SQLSTATE codes
NOT_PERMITTED = "42501"
READ_ONLY = "25006"
SYNTAX_ERROR = "42601"

_HEAD = struct.Struct("!BI")


class BadMessage(ValueError):
    """What follows it cannot be told apart, so the connection ends."""

    @property
    def detail(self) -> str:
        return f"The gateway cannot follow this as PostgreSQL's protocol: {self}."


class Message(NamedTuple):
    kind: bytes
    #: None if it is over the limit. Its bytes then follow as a `Run`.
    body: bytes | None


class Run(NamedTuple):
    """Bytes that are not looked into."""

    data: bytes
    #: Whether they belong to the latest `Message`, which was over the limit.
    is_oversized: bool = False


class Splitter:
    """Takes a stream apart. Messages of the `unread` kinds are never held, whatever their size."""

    def __init__(self, unread: bytes = b"") -> None:
        self._unread = frozenset(unread)
        self._held = bytearray()
        self._needed = self._rest = 0
        self._is_oversized = False

    def feed(self, data: bytes) -> Iterator[Message | Run]:
        if self._held:
            self._held += data
            if len(self._held) < self._needed:
                return
            data, self._held = bytes(self._held), bytearray()
        position, size = 0, len(data)
        while position < size:
            if not self._rest:
                self._rest, self._is_oversized = self._skip(data, position) - position, False
            if self._rest:
                run = data[position : position + self._rest]
                position, self._rest = position + len(run), self._rest - len(run)
                yield Run(run, self._is_oversized)
                continue
            self._needed = _HEAD.size
            if size - position >= _HEAD.size:
                self._needed = 1 + _checked(_HEAD.unpack_from(data, position)[1])
            kind = data[position : position + 1]
            if self._needed > MAX_MESSAGE_BYTES:
                self._rest, self._is_oversized = self._needed, True
                yield Message(kind, None)
            elif position + self._needed <= size:
                start, position = position + _HEAD.size, position + self._needed
                yield Message(kind, data[start:position])
            else:
                self._held += data[position:]
                return

    def _skip(self, data: bytes, position: int) -> int:
        """Where the unread messages end, which may be past the data. It runs for every row."""
        unread, head, last = self._unread, _HEAD.unpack_from, len(data) - _HEAD.size
        while position <= last:
            kind, length = head(data, position)
            if kind not in unread or length < 4:
                break
            position += length + 1
        return position


def _checked(length: int) -> int:
    if not 4 <= length < 2**31:
        raise BadMessage(f"a message gives its length as {length}")
    return length


def pack(kind: bytes, body: bytes) -> bytes:
    return kind + (len(body) + 4).to_bytes(4) + body


def receive(source: socket.socket, limit: int, *, has_kind: bool = True) -> tuple[bytes, bytes]:
    """Read one message and no byte more: what comes next may be TLS, or is for the relay."""
    kind = exactly(source, has_kind)
    length = _checked(int.from_bytes(exactly(source, 4)))
    if length > limit:
        raise BadMessage(f"a message of the login is longer than {limit:,} bytes")
    return kind, exactly(source, length - 4)


def exactly(source: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := source.recv(count - len(data))):
            raise ConnectionResetError
        data += more
    return data


def texts(body: bytes, count: int) -> list[bytes]:
    """The texts that a body starts with, and then the rest of it."""
    parts = body.split(b"\0", count)
    if len(parts) <= count:
        raise BadMessage("a text in a message has no end")
    return parts


def start_parameters(body: bytes) -> dict[bytes, bytes]:
    *words, end = body.split(b"\0")
    if end or len(words) % 2 == 0 or words.pop() or not all(words[::2]):
        raise BadMessage("its first message is not a list of names and values")
    parameters = dict(zip(words[::2], words[1::2], strict=True))
    if 2 * len(parameters) != len(words):
        raise BadMessage("its first message gives a name twice")
    return parameters


def setting(body: bytes) -> dict[str, str]:
    """What a ParameterStatus reports."""
    name, value, _ = texts(body, 2)
    return {name.decode("latin-1"): value.decode("latin-1")}


def error_fields(body: bytes) -> dict[bytes, bytes]:
    return {field[:1]: field[1:] for field in body.split(b"\0")}


def error(severity: str, code: str, words: str) -> bytes:
    fields = (f"S{severity}", f"V{severity}", f"C{code}", "M" + words.replace("\0", ""), "", "")
    return pack(b"E", "\0".join(fields).encode(errors="replace"))


def farewell(refused: Exception) -> bytes:
    return error("FATAL", "08P01", str(refused))

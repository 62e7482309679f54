"""Finds the server name in a TLS ClientHello (RFC 8446, section 4.1.2; RFC 6066, section 3)."""

MAX_HELLO_BYTES = 64 * 1024
#: change_cipher_spec, alert, handshake, application_data, heartbeat
RECORD_TYPES = range(20, 25)

_HANDSHAKE = 22
_CLIENT_HELLO = 1
_SERVER_NAME = 0


class BadHello(ValueError):
    """The bytes are not one unambiguous ClientHello."""


class HelloFinder:
    """Tells a hello from a protocol that only begins like TLS, as with a little-endian length.

    Servers may ignore a record's version, and skip warnings, empty records and a HelloRequest,
    which is all zeros. None reads on past a record or a first message of another type.
    """

    def __init__(self) -> None:
        #: What has come since the start of the latest record.
        self.record = b""
        self._is_first = True

    def feed(self, data: bytes) -> bool | None:
        """Return whether a hello begins in `record`; None while one may yet come."""
        data, start = self.record + data, 0
        while start < len(data):
            if data[start] not in RECORD_TYPES:
                return False
            end = start + 5 + int.from_bytes(data[start + 3 : start + 5])
            body = data[start + 5 : end] if data[start] == _HANDSHAKE else b""
            if message := body.lstrip(b"\0"):
                if message[0] == _CLIENT_HELLO and not (self._is_first and body[0]):
                    raise BadHello("something comes before it")
                self.record = data
                return message[0] == _CLIENT_HELLO
            if end > len(data):
                break
            start, self._is_first = end, False
        self.record = data[start:]
        return None


class HelloReader:
    """Gathers a hello that may come in many records, and those in many pieces."""

    def __init__(self) -> None:
        self.received = bytearray()
        self.server_name: str | None = None
        self._offset = 0
        self._message = bytearray()

    def feed(self, data: bytes) -> bool:
        """Return whether the hello is whole, and `server_name` known."""
        self.received += data
        while len(header := self.received[self._offset : self._offset + 5]) == 5:
            size = int.from_bytes(header[3:])
            if header[0] != _HANDSHAKE or not size:
                raise BadHello("it does not begin with a handshake")
            end = self._offset + 5 + size
            if end > MAX_HELLO_BYTES:
                raise BadHello(f"it is longer than {MAX_HELLO_BYTES:,} bytes")
            if len(self.received) < end:
                break
            self._message += self.received[self._offset + 5 : end]
            self._offset = end
            if len(self._message) >= 4 + int.from_bytes(self._message[1:4]):
                self.server_name = _server_name(_Cursor(bytes(self._message)))
                return True
        return False


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def __bool__(self) -> bool:
        return self._position < len(self._data)

    def take(self, count: int) -> bytes:
        start, self._position = self._position, self._position + count
        if self._position > len(self._data):
            raise BadHello("a field runs past its end")
        return self._data[start : self._position]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width))

    def vector(self, width: int) -> bytes:
        return self.take(self.number(width))

    def last_vector(self, width: int) -> "_Cursor":
        inner = self.vector(width)
        if self:
            raise BadHello("bytes follow its last field")
        return _Cursor(inner)


def _server_name(message: _Cursor) -> str | None:
    if message.number(1) != _CLIENT_HELLO:
        raise BadHello("its first message is not a ClientHello")
    hello = message.last_vector(3)
    hello.take(2 + 32)  # version, random
    for width in (1, 2, 1):  # session id, cipher suites, compression methods
        hello.vector(width)
    extensions = hello.last_vector(2) if hello else hello
    names = []
    while extensions:
        kind, body = extensions.number(2), _Cursor(extensions.vector(2))
        if kind == _SERVER_NAME:
            entries = body.last_vector(2)
            while entries:
                entries.take(1)
                names.append(entries.vector(2))
    if len(names) > 1:
        raise BadHello("it names more than one server")
    return names[0].decode("latin-1") if names else None

"""Signs again an `aws-chunked` body, in which each chunk's signature covers the one before."""

import re
from hashlib import sha256

from pysb_kernel.gateway.http_messages import BadMessage
from pysb_kernel.gateway.protocols.aws.signature import Scope
from pysb_kernel.gateway.relay import Stage

MAX_CHUNK_BYTES = 2 * 2**20

_MAX_LINE_BYTES = 128
_MAX_TRAILER_BYTES = 1024
_LINE = re.compile(rb"([0-9A-Fa-f]{1,16});chunk-signature=[0-9a-f]{64}\r\n")
# minio-go ends the checksum with a line feed of its own.
_TRAILER = re.compile(
    rb"(x-amz-checksum-[a-z0-9]+:[\w+/=]+)\n?\r\nx-amz-trailer-signature:([0-9a-f]{64})\r\n\r\n"
)
_NO_HEADERS = sha256().hexdigest()
_MALFORMED = "its aws-chunked body is malformed"


class SignedChunks(Stage):
    """Holds one chunk, since its signature comes first. Only signatures change, so no length."""

    unseen = 0

    def __init__(self, key: bytes, scope: Scope, seed: str, has_trailer: bool) -> None:
        self._key, self._scope, self._previous = key, scope, seed
        self._has_trailer = has_trailer
        self._held = bytearray()
        self._past_last = False
        # Withheld, so that a body which stops short does not reach its announced length.
        self._last_byte = b""

    def feed(self, data: bytes) -> bytes:
        self._held += data
        output = [self._last_byte]
        while not self._past_last and (chunk := self._take_chunk()):
            output.append(chunk)
        if self._past_last and len(self._held) > _MAX_TRAILER_BYTES:
            raise BadMessage(_MALFORMED)
        signed = b"".join(output)
        self._last_byte = signed[-1:]
        return signed[:-1]

    def finish(self) -> bytes:
        rest = bytes(self._held)
        if self._past_last and not self._has_trailer and rest == b"\r\n":
            return self._last_byte + rest
        if not (self._past_last and self._has_trailer and (match := _TRAILER.fullmatch(rest))):
            raise BadMessage(_MALFORMED)
        signature = self._sign("-TRAILER", sha256(match[1] + b"\n").hexdigest())
        return self._last_byte + rest[: match.start(2)] + signature + rest[match.end(2) :]

    def _take_chunk(self) -> bytes:
        held = self._held
        if not (line := _LINE.match(held)):
            if len(held) > _MAX_LINE_BYTES:
                raise BadMessage(_MALFORMED)
            return b""
        digits, start = bytes(line[1]), line.end()
        if (size := int(digits, 16)) > MAX_CHUNK_BYTES:
            raise BadMessage(f"a signed chunk of its body is over {MAX_CHUNK_BYTES >> 20} MiB")
        ending = b"\r\n" if size else b""
        if len(held) < start + size + len(ending):
            return b""
        if not held.startswith(ending, start + size):
            raise BadMessage(_MALFORMED)
        content = bytes(held[start : start + size])
        del held[: start + size + len(ending)]
        self._past_last = not size
        signature = self._sign("-PAYLOAD", _NO_HEADERS, sha256(content).hexdigest())
        return b"%s;chunk-signature=%s\r\n%s%s" % (digits, signature, content, ending)

    def _sign(self, kind: str, *hashes: str) -> bytes:
        self._previous = self._scope.sign(self._key, kind, self._previous, *hashes)
        return self._previous.encode()

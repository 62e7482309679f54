"""Jupyter's wire format: signed JSON parts.

jupyter_client's `Session` does this too, but importing that package adds half again to the
host's memory and to the time of its imports.
"""

import hmac
import itertools
import json
import os
import time
from collections.abc import Sequence

from pysb_kernel.wire.frames import Message

PROTOCOL_VERSION = "5.3"
_DELIMITER = b"<IDS|MSG>"
_PARTS = ("header", "parent_header", "metadata", "content")
_REMEMBERED_SIGNATURES = 2**16

_to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def timestamp() -> str:
    """Without `datetime`, which nothing else in the host needs, and which takes 0.3 MB."""
    seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{microseconds:06}Z", time.gmtime(seconds))


class Signer:
    def __init__(self, key: bytes, scheme: str) -> None:
        """An empty key turns signing off, as the protocol says."""
        self._mac = hmac.new(key, digestmod=scheme.removeprefix("hmac-")) if key else None
        self._session = os.urandom(16).hex()
        self._numbers = itertools.count()
        self._seen: dict[bytes, None] = {}

    def header(self, kind: str) -> Message:
        return {
            "msg_id": f"{self._session}_{next(self._numbers)}",
            "msg_type": kind,
            "session": self._session,
            "username": "kernel",
            "date": timestamp(),
            "version": PROTOCOL_VERSION,
        }

    def pack(self, parts: Sequence[Message]) -> list[bytes]:
        """Take header, parent header, metadata and content; give what follows the identities."""
        packed = [_to_json(part).encode() for part in parts]
        return [_DELIMITER, self._sign(packed), *packed]

    def unpack(self, pieces: list[bytes]) -> tuple[list[bytes], Message]:
        """Return the identities and the message, or raise ValueError."""
        start = pieces.index(_DELIMITER)
        signature, *rest = pieces[start + 1 :]
        packed, buffers = rest[: len(_PARTS)], rest[len(_PARTS) :]
        self._verify(signature, packed)
        parts = [json.loads(part.decode(errors="replace")) for part in packed]
        message: Message = dict(zip(_PARTS, parts, strict=True))
        if not all(isinstance(part, dict) for part in parts):
            raise ValueError("a part is not an object")
        if not {"msg_id", "msg_type"} <= message["header"].keys():
            raise ValueError("its header has no id or type")
        _to_json(message["header"])  # Each answer repeats it, so it must hold no NaN.
        return pieces[:start], message | {"buffers": buffers}

    def _sign(self, packed: Sequence[bytes]) -> bytes:
        if self._mac is None:
            return b""
        mac = self._mac.copy()
        for part in packed:
            mac.update(part)
        return mac.hexdigest().encode()

    def _verify(self, signature: bytes, packed: Sequence[bytes]) -> None:
        if self._mac is None:
            return
        if not hmac.compare_digest(signature, self._sign(packed)):
            raise ValueError("its signature is wrong")
        if signature in self._seen:
            raise ValueError("it is a replay")
        if len(self._seen) >= _REMEMBERED_SIGNATURES:
            self._seen = dict.fromkeys(list(self._seen)[_REMEMBERED_SIGNATURES // 2 :])
        self._seen[signature] = None

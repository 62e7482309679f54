"""Stages that overwrite secrets in a reply. Lengths are kept, so framing stays true."""

import ctypes
import re
import string
from collections import deque
from functools import lru_cache

from pysb_kernel.gateway.http_messages import BadMessage
from pysb_kernel.gateway.relay import Stage

_TOKEN_BYTES = (string.ascii_letters + string.digits + "-._~+/=%\\").encode()
_TEXT_BYTES = bytes(range(0x20, 0x100))
_LONG_BYTES = 4096

_memmem = ctypes.CDLL(None).memmem
_memmem.restype = ctypes.c_void_p
_memmem.argtypes = (ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t)


class Mask(Stage):
    """Holds back only an unfinished word, so streams stay live.

    The client sees how much is held. If that depended on whether the word begins a secret, a
    server that echoes would let it guess the secret byte by byte.
    """

    unseen = 0

    def __init__(self, secrets: tuple[bytes, ...]) -> None:
        self._secrets = secrets
        #: What is held back: as it came, and as it is to be shown.
        self._raw = self._held = b""

    def whole(self, data: bytes) -> bytes:
        return self._overwritten(data, data)

    def feed(self, data: bytes) -> bytes:
        raw = self._raw + data
        shown = self._overwritten(raw, raw if self._held == self._raw else self._held + data)
        cut = _start_of_last_word(raw, self._secrets)
        self._raw, self._held = raw[cut:], shown[cut:]
        return shown[:cut]

    def finish(self) -> bytes:
        held, self._raw, self._held = self._held, b"", b""
        return held

    def _overwritten(self, raw: bytes, shown: bytes) -> bytes:
        """Only `raw` is searched: a cell can have one Basic token overlap another."""
        if not any(_holds(raw, clue) for clue in _clues(self._secrets)):
            return shown
        result = bytearray(shown)
        for secret in self._secrets:
            start = -1
            while (start := raw.find(secret, start + 1)) >= 0:
                result[start : start + len(secret)] = b"*" * len(secret)
        return bytes(result)


def _holds(data: bytes, clue: bytes) -> bool:
    """The C library searches two to three times as fast, and lets other threads run."""
    if len(data) < _LONG_BYTES:
        return clue in data
    return _memmem(data, len(data), clue, len(clue)) is not None


@lru_cache(maxsize=16)
def _clues(secrets: tuple[bytes, ...]) -> list[bytes]:
    """Texts of which each secret holds one. Its spellings mostly share it: one search for all."""
    clues: list[bytes] = []
    for secret in sorted(secrets, key=len):
        if not any(clue in secret for clue in clues):
            run = max(re.split(rb"[^\w-]", secret), key=len)
            clues.append(run if len(run) >= 16 else secret)
    return clues


@lru_cache(maxsize=16)
def _shape(secrets: tuple[bytes, ...]) -> tuple[bytes, int]:
    """The bytes that a word is made of, and the length of the longest secret."""
    unusual = any(secret.strip(_TOKEN_BYTES) for secret in secrets)
    return _TEXT_BYTES if unusual else _TOKEN_BYTES, max(map(len, secrets), default=1)


def _start_of_last_word(data: bytes, secrets: tuple[bytes, ...]) -> int:
    alphabet, longest = _shape(secrets)
    start = max(0, len(data) - longest + 1)
    return start + len(data[start:].rstrip(alphabet))


class WebSocketMask(Stage):
    """Masks each message of a server (RFC 6455, section 5.2), however it is fragmented."""

    unseen = 0

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._input = b""
        self._remaining = 0
        self._last_fragment = False
        self._masked = bytearray()
        # What is due, in order: bytes of their own, then so many bytes of `_masked`.
        self._due: deque[tuple[bytes, int]] = deque()

    def feed(self, data: bytes) -> bytes:
        data, position = self._input + data, 0
        while (taken := self._take(data, position)) > 0:
            position += taken
            if not self._remaining and self._last_fragment:
                self._masked += self._mask.finish()
        self._input = data[position:]
        return self._release()

    def _take(self, data: bytes, start: int) -> int:
        if self._remaining:
            payload = data[start : start + self._remaining]
            self._remaining -= len(payload)
            self._masked += self._mask.feed(payload)
            return len(payload)
        if len(data) - start < 2:
            return 0
        first, length = data[start], data[start + 1] & 0x7F
        size = 2 + {126: 2, 127: 8}.get(length, 0)
        control = first & 0x08 and size == 2
        frame = data[start : start + size + (length if control else 0)]
        if len(frame) < size + (length if control else 0):
            return 0
        if not control:
            self._remaining = int.from_bytes(frame[2:]) if size > 2 else length
            self._last_fragment = bool(first & 0x80)
        if len(self._due) > len(data) + 4096:
            raise BadMessage("a WebSocket message is interrupted by too many empty frames")
        self._due.append((frame[:size] + self._mask.whole(frame[size:]), self._remaining))
        return len(frame)

    def _release(self) -> bytes:
        output = bytearray()
        while self._due:
            own, count = self._due.popleft()
            payload = self._masked[:count]
            del self._masked[:count]
            output += own + payload
            if len(payload) < count:
                self._due.appendleft((b"", count - len(payload)))
                break
        return bytes(output)

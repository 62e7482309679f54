"""Length-prefixed frames: one JSON object, then raw buffers.

    u32 JSON length | u16 buffer count | u32 length of each buffer | JSON | buffers
"""

import json
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

MAX_JSON_BYTES = 128 * 2**20
MAX_FRAME_BYTES = 2**30
MAX_BUFFERS = 4096

_PREFIX = struct.Struct("!IH")
_encode_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode

Buffer = bytes | bytearray | memoryview
Message = dict[str, Any]


class FrameError(ValueError):
    """The bytes are not a frame, or the frame is past a limit."""


class Frame(NamedTuple):
    message: Message
    buffers: Sequence[Buffer] = ()


def encode(message: Message, buffers: Sequence[Buffer] = ()) -> list[Buffer]:
    """Return the pieces of a frame, to be sent in order. Buffers are not copied."""
    text = _encode_json(message).encode()
    views = [memoryview(buffer).cast("B") if len(buffer) else b"" for buffer in buffers]
    sizes = [len(view) for view in views]
    _check_sizes(len(text), len(sizes), sum(sizes))
    return [struct.pack(f"!IH{len(sizes)}I", len(text), len(sizes), *sizes) + text, *views]


class FrameReader:
    """Turns a byte stream into frames. A limit is checked before its bytes are awaited."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: Buffer) -> Iterator[Frame]:
        self._pending += data
        return iter(self._take_frame, None)

    def _take_frame(self) -> Frame | None:
        pending = self._pending
        if len(pending) < _PREFIX.size:
            return None
        json_size, count = _PREFIX.unpack_from(pending)
        _check_sizes(json_size, count, 0)
        start = _PREFIX.size + 4 * count
        if len(pending) < start:
            return None
        sizes = struct.unpack_from(f"!{count}I", pending, _PREFIX.size)
        _check_sizes(json_size, count, sum(sizes))
        offset = start + json_size
        end = offset + sum(sizes)
        if len(pending) < end:
            return None
        message = _decode_json(pending[start:offset])
        if not sizes:
            del pending[:end]
            return Frame(message)
        # The frame keeps the storage, so that large buffers are not copied again.
        self._pending = pending[end:]
        view = memoryview(pending)
        buffers = []
        for size in sizes:
            buffers.append(view[offset : offset + size])
            offset += size
        return Frame(message, buffers)


def _check_sizes(json_size: int, count: int, buffer_size: int) -> None:
    if json_size > MAX_JSON_BYTES:
        raise FrameError(f"a message has {json_size:,} bytes of JSON; the limit is 128 MiB")
    if count > MAX_BUFFERS:
        raise FrameError(f"a message has {count:,} buffers; the limit is {MAX_BUFFERS:,}")
    if json_size + buffer_size > MAX_FRAME_BYTES:
        raise FrameError(f"a message has {json_size + buffer_size:,} bytes; the limit is 1 GiB")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_decoder = json.JSONDecoder(parse_constant=_refuse_constant)


def _decode_json(text: bytearray) -> Message:
    try:
        message = _decoder.decode(text.decode())
    except (ValueError, RecursionError) as error:
        raise FrameError(f"a message is not valid JSON ({type(error).__name__})") from None
    if not isinstance(message, dict):
        raise FrameError("a message is not a JSON object")
    return message

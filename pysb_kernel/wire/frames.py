"""Length-prefixed frames: one JSON object, then raw buffers.

u32 JSON length | u16 buffer count | u32 length of each buffer | JSON | buffers
"""

import json
import math
import mmap
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

MAX_JSON_BYTES = 128 * 2**20
MAX_FRAME_BYTES = 2**30
MAX_BUFFERS = 4096
# Parsed JSON takes up to 32 bytes for each bracket, comma or quote, whatever its length.
MAX_MARKS = 2**24

_SCRATCH_BYTES = 2**16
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
    text = _check_marks(_encode_json(message)).encode()
    views = [_as_bytes(memoryview(buffer)) for buffer in buffers]
    sizes = [len(view) for view in views]
    _check_sizes(len(text), len(sizes), sum(sizes))
    return [struct.pack(f"!IH{len(sizes)}I", len(text), len(sizes), *sizes) + text, *views]


def decode(data: Buffer) -> Frame:
    """Read bytes that are one whole frame."""
    if _frame_size(data) != len(data):
        raise FrameError("the bytes are not one frame")
    return _parse(memoryview(data))


def _as_bytes(view: memoryview) -> Buffer:
    return view.cast("B") if view.nbytes else b""


class FrameReader:
    """Turns a byte stream into frames. A limit is checked before its bytes are awaited.

    Either `feed` it bytes, or read into `space()` and report the count to `filled`, which
    copies a long frame only once.
    """

    def __init__(self, max_frame: int | None = None) -> None:
        self._max_frame = max_frame
        self._scratch = memoryview(bytearray(_SCRATCH_BYTES))
        self._pending = bytearray()
        self._long: memoryview | None = None
        self._long_filled = 0
        self.last_size = 0  # of the frame that was yielded last

    def space(self) -> memoryview:
        return self._scratch if self._long is None else self._long[self._long_filled :]

    def filled(self, count: int) -> Iterator[Frame]:
        if self._long is None:
            self._pending += self._scratch[:count]
        else:
            self._long_filled += count
        return iter(self._take_frame, None)

    def feed(self, data: Buffer) -> Iterator[Frame]:
        frames: list[Frame] = []
        rest = memoryview(data)
        while rest:
            space = self.space()
            count = min(len(space), len(rest))
            space[:count], rest = rest[:count], rest[count:]
            frames += self.filled(count)
        return iter(frames)

    def _take_frame(self) -> Frame | None:
        if self._long is not None:
            if self._long_filled < len(self._long):
                return None
            data, self._long = self._long, None
            self.last_size = len(data)
            return _parse(data)
        size = _frame_size(self._pending)
        if size is None:
            return None
        if self._max_frame is not None and size > self._max_frame:
            raise FrameError(f"a message has {size:,} bytes; the limit is {self._max_frame:,}")
        if size <= len(self._pending):
            data = memoryview(self._pending[:size])
            del self._pending[:size]
            self.last_size = size
            return _parse(data)
        if size > _SCRATCH_BYTES:
            self._long, self._long_filled = _untouched_memory(size), len(self._pending)
            self._long[: self._long_filled] = self._pending
            self._pending.clear()
        return None


def _untouched_memory(size: int) -> memoryview:
    """Memory that costs nothing until it is written, so a sender pays for what it claims."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _layout(data: Buffer) -> tuple[int, int, tuple[int, ...]] | None:
    """Return where the JSON starts, its size and the buffers' sizes, once they have arrived."""
    if len(data) < _PREFIX.size:
        return None
    json_size, count = _PREFIX.unpack_from(data)
    _check_sizes(json_size, count, 0)
    start = _PREFIX.size + 4 * count
    if len(data) < start:
        return None
    sizes = struct.unpack_from(f"!{count}I", data, _PREFIX.size)
    _check_sizes(json_size, count, sum(sizes))
    return start, json_size, sizes


def _frame_size(data: Buffer) -> int | None:
    layout = _layout(data)
    return layout and layout[0] + layout[1] + sum(layout[2])


def _parse(data: memoryview) -> Frame:
    layout = _layout(data)
    assert layout
    start, json_size, sizes = layout
    offset = start + json_size
    message = _decode_json(data[start:offset])
    buffers = []
    for size in sizes:
        buffers.append(data[offset : offset + size])
        offset += size
    return Frame(message, buffers or ())


def _check_sizes(json_size: int, count: int, buffer_size: int) -> None:
    if json_size > MAX_JSON_BYTES:
        raise FrameError(f"a message has {json_size:,} bytes of JSON; the limit is 128 MiB")
    if count > MAX_BUFFERS:
        raise FrameError(f"a message has {count:,} buffers; the limit is {MAX_BUFFERS:,}")
    if json_size + buffer_size > MAX_FRAME_BYTES:
        raise FrameError(f"a message has {json_size + buffer_size:,} bytes; the limit is 1 GiB")


def _check_marks(text: str) -> str:
    if len(text) > MAX_MARKS and sum(map(text.count, '[]{},"')) > MAX_MARKS:
        raise FrameError(f"a message has more than {MAX_MARKS:,} brackets, commas and quotes")
    return text


def _finite(text: str) -> float:
    """NaN, Infinity and 1e999 could not be written as JSON again."""
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is not finite")
    return number


_decoder = json.JSONDecoder(parse_constant=_finite, parse_float=_finite)


def _decode_json(text: memoryview) -> Message:
    try:
        message = _decoder.decode(_check_marks(str(text, "utf-8")))
    except FrameError:
        raise
    except (ValueError, RecursionError) as error:
        raise FrameError(f"a message is not valid JSON ({type(error).__name__})") from None
    if not isinstance(message, dict):
        raise FrameError("a message is not a JSON object")
    return message

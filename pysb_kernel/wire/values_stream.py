"""The codec's walk over a value, in each direction, and the limits that both directions keep."""

import functools
import math
import re
import reprlib
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from pysb_kernel.wire.frames import MAX_BUFFERS, MAX_FRAME_BYTES, Buffer

MAX_DEPTH = 100
MAX_ITEMS = 20_000_000
MAX_BYTES = MAX_FRAME_BYTES
MAX_EXPANDED_BYTES = 4 * 2**30  # of Arrow's categories, with each row spelled out
TAGGED_ITEMS = 4  # What a tagged node counts for: it costs about that many plain ones to build.

# Hashing is the one step whose cost the sender can make quadratic, so it is timed.
HASHING_SECONDS = 1.0
HASHING_SECONDS_PER_KEY = 10e-6

_OWN_BUFFER_BYTES = 2**16  # Smaller blobs share the last buffer.
_OWN_BUFFER_COUNT = MAX_BUFFERS // 2
_NEXT_BUFFER = -1
_JOINED_ITEMS = 1000  # So many strings in a row cross as one blob.
_PLAIN = frozenset({type(None), bool, int, float, str})
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_TOO_MANY = f"it has more than {MAX_ITEMS:,} items"

T = TypeVar("T")
Node = Any
Encoder = Callable[["Writer", Any], Node]
Builder = Callable[..., Any]


class MalformedValue(ValueError):
    """The data is not an encoded value, or is past a limit."""


class Unencodable(ValueError):
    """Part of a value is not data, or the value is past a limit."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason
        self.steps: list[str] = []

    def __str__(self) -> str:
        path = "".join(self.steps[:8]) + ("..." if len(self.steps) > 8 else "")
        return f"value{path} cannot cross as data: {self.reason}"


class Writer:
    def __init__(self, encoder_for: Callable[[type], Encoder]) -> None:
        self._encoder_for: Callable[[type], Encoder] = functools.cache(encoder_for)
        self._buffers: list[Buffer] = []
        self._shared = bytearray()
        self._open: set[int] = set()
        self.items = 0
        self._bytes = 0

    def value(self, value: Any, step: str = "") -> Node:
        """Encode a part. `step` leads to it from its parent, for the error message."""
        kind = type(value)
        if kind in _PLAIN and self._stands_for_itself(value):
            return value
        identity = id(value)
        if identity in self._open:
            raise Unencodable("it contains itself")
        self._open.add(identity)
        try:
            if len(self._open) > MAX_DEPTH:
                raise Unencodable(_TOO_DEEP)
            self.count(TAGGED_ITEMS)
            return self._encoder_for(kind)(self, value)
        except Unencodable as error:
            if step:
                error.steps.insert(0, step)
            raise
        finally:
            self._open.remove(identity)

    def values(self, values: Sequence[Any], labels: Sequence[Any] | None = None) -> Node:
        self.count(len(values))
        if len(values) >= _JOINED_ITEMS and (joined := self._joined(values, labels)):
            return joined
        nodes: list[Node] = []
        try:
            for value in values:
                nodes.append(self.value(value))
        except Unencodable as error:
            label = len(nodes) if labels is None else labels[len(nodes)]
            error.steps.insert(0, f"[{_label(label)}]")
            raise
        return nodes

    def _joined(self, values: Sequence[Any], labels: Sequence[Any] | None) -> Node:
        """Text with a few other values in it, as in a column. None if that does not fit."""
        texts, places = list(values), []
        if set(map(type, texts)) != {str}:
            places = [place for place, value in enumerate(texts) if type(value) is not str]
            if len(places) > len(texts) // 2:
                return None
        for place in places:
            texts[place] = ""
        self.check_room(sum(map(len, texts)))
        if (text := "\0".join(texts)).count("\0") != len(texts) - 1:
            return None
        blob = self.blob(text.encode("utf-8", "surrogatepass"))
        names = places if labels is None else [labels[place] for place in places]
        others = self.values([values[place] for place in places], names)
        return {"text": blob, "places": places, "others": others}

    def blob(self, data: Buffer) -> int:
        """Send bytes beside the JSON, and return what `Reader.blob` needs to find them."""
        view = memoryview(data).toreadonly()
        self.count_bytes(view.nbytes)
        if view.nbytes >= _OWN_BUFFER_BYTES and len(self._buffers) < _OWN_BUFFER_COUNT:
            self._buffers.append(view)
            return _NEXT_BUFFER
        self._shared += view
        return view.nbytes

    def count(self, items: int) -> None:
        self.items += items
        if self.items > MAX_ITEMS:
            raise Unencodable(f"{_TOO_MANY}; send it in parts, or as an array")

    def count_bytes(self, size: int) -> None:
        self.check_room(size)
        self._bytes += size

    def check_room(self, size: int) -> None:
        if self._bytes + size > MAX_BYTES:
            raise Unencodable("it takes more than 1 GiB; send it in parts")

    def finish(self) -> list[Buffer]:
        return [*self._buffers, bytes(self._shared)] if self._shared else self._buffers

    def _stands_for_itself(self, value: Any) -> bool:
        kind = type(value)
        if kind is str:
            # JSON would join two lone surrogates into one character.
            if len(value) >= _OWN_BUFFER_BYTES or (
                not value.isascii() and _SURROGATE.search(value)
            ):
                return False
            self.count_bytes(len(value))
        elif kind is int:
            return bool(value.bit_length() < 64)
        elif kind is float:
            return math.isfinite(value)
        return True


class Reader:
    def __init__(self, builder_for: Callable[[str], Builder], buffers: Sequence[Buffer]) -> None:
        self._builder_for = functools.cache(builder_for)
        self._buffers = [memoryview(buffer).cast("B") for buffer in buffers]
        self._taken = 0
        self._shared_offset = 0
        self._depth = 0
        self._items = 0
        self._expanded = 0
        self._hashing_left = HASHING_SECONDS
        self.in_key = False
        if sum(map(len, self._buffers)) > MAX_BYTES:
            raise MalformedValue("the value takes more than 1 GiB")

    def value(self, node: Node) -> Any:
        if type(node) in _PLAIN:
            return node
        tag, *parts = exactly(list, node)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise MalformedValue(f"the value is refused: {_TOO_DEEP}")
        self.count(TAGGED_ITEMS)
        value = self._builder_for(exactly(str, tag))(self, *parts)
        self._depth -= 1
        return value

    def values(self, nodes: Node) -> list[Any]:
        if type(nodes) is dict:
            return self._split(**nodes)
        self.count(len(exactly(list, nodes)))
        if _PLAIN.issuperset(map(type, nodes)):
            return list(nodes)
        return [self.value(node) for node in nodes]

    def _split(self, text: Node, places: Node, others: Node) -> list[Any]:
        joined = str(self.blob(text), "utf-8", "surrogatepass")
        self.count(joined.count("\0") + 1)
        values: list[Any] = joined.split("\0")
        for place, other in zip(integers(places), self.values(exactly(list, others)), strict=True):
            values[place] = other
        return values

    def keys(self, nodes: Node) -> list[Any]:
        """Build values that will be hashed and compared."""
        outer, self.in_key = self.in_key, True
        keys = self.values(nodes)
        self.in_key = outer
        return keys

    def blob(self, size: Node) -> memoryview:
        if exactly(int, size) == 0:
            return memoryview(b"")
        if size == _NEXT_BUFFER and self._taken < len(self._buffers):
            self._taken += 1
            return self._buffers[self._taken - 1]
        start = self._shared_offset
        if size < 0 or not self._buffers or start + size > len(self._buffers[-1]):
            raise MalformedValue("the value refers to bytes that were not sent")
        self._shared_offset += size
        return self._buffers[-1][start : start + size].toreadonly()

    def count(self, items: int) -> None:
        self._items += items
        if self._items > MAX_ITEMS:
            raise MalformedValue(f"the value is refused: {_TOO_MANY}")

    def count_expanded(self, size: int) -> None:
        self._expanded += size
        if self._expanded > MAX_EXPANDED_BYTES:
            raise MalformedValue("the value is refused: its categories come to over 4 GiB in full")

    def timed(self, keys: int, action: Callable[..., T], *arguments: Any) -> T:
        """Do a short step of hashing, and refuse the value once such steps take too long."""
        start = time.thread_time()
        result = action(*arguments)
        self._hashing_left += keys * HASHING_SECONDS_PER_KEY - (time.thread_time() - start)
        if self._hashing_left < 0:
            raise MalformedValue("the value is refused: its keys collide or are too slow to hash")
        # Cheap keys must not save up time for a later flood.
        self._hashing_left = min(self._hashing_left, HASHING_SECONDS)
        return result

    def finish(self) -> None:
        shared = 1 if self._shared_offset else 0
        unread = shared and self._shared_offset != len(self._buffers[-1])
        if unread or self._taken + shared != len(self._buffers):
            raise MalformedValue("the value does not match the buffers sent with it")


def exactly(kind: type[T], part: object) -> T:
    if type(part) is not kind:
        found = type(part).__name__
        raise MalformedValue(f"the value is damaged: found {found} in place of {kind.__name__}")
    return part


def integers(parts: Iterable[object]) -> list[Any]:
    return [exactly(int, part) for part in parts]


def _label(key: object) -> str:
    return "..." if isinstance(key, int) and key.bit_length() > 64 else reprlib.repr(key)

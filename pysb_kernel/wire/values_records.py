"""The codec's rows for classes that only hold data. Each crosses as the plain data in it."""

import dataclasses
import operator
import weakref
from collections import ChainMap, deque
from collections.abc import ItemsView, KeysView, ValuesView
from enum import Enum
from types import MappingProxyType, SimpleNamespace
from typing import Any, ClassVar

from pysb_kernel.wire.values_stream import (
    Builder,
    Encoder,
    MalformedValue,
    Node,
    Reader,
    Writer,
    exactly,
)

_FIELD_ITEMS = 4  # What a field counts for: it may need a place in a new class.
_CLASS_ITEMS = 400

#: Methods by which a test compares data with the answer. A sender may not supply its own.
COMPARISONS = frozenset(
    {"endswith", "eq", "equals", "isdisjoint", "isin", "issubset", "issuperset", "startswith"}
)


class Named(tuple[Any, ...]):
    """A named tuple. `collections.namedtuple` would compile the sender's names as source."""

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]] = ()

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self._asdict().items())
        return f"{type(self).__name__}({listed})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (type(self).__name__, self._fields, tuple(self))


# Weak, since the sender chooses how large a class is.
_classes: weakref.WeakValueDictionary[object, type[Named]] = weakref.WeakValueDictionary()


def _class_for(name: str, fields: tuple[str, ...]) -> type[Named]:
    if kind := _classes.get((name, fields)):
        return kind
    getters = {
        field: property(operator.itemgetter(index))
        for index, field in enumerate(fields)
        if not field.startswith("_")
    }
    kind = type(name, (Named,), getters | {"__slots__": (), "_fields": fields})
    return _classes.setdefault((name, fields), kind)


def _named(name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Named:
    return _class_for(name, fields)(items)


def field_names(kind: type) -> tuple[str, ...] | None:
    """Those of a named tuple, or of its kin in C, such as `time.struct_time`."""
    names = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", None)
    return tuple(names) if issubclass(kind, tuple) and names else None


def _encode_named(writer: Writer, value: Any) -> Node:
    names = field_names(type(value)) or ()
    if len(names) != len(value):
        return writer.value(tuple(value))
    writer.count(_FIELD_ITEMS * len(names))
    return ["named", type(value).__name__, list(names), writer.values(list(value), names)]


def _build_named(reader: Reader, name: Node, fields: Node, nodes: Node) -> Named:
    reader.count(_FIELD_ITEMS * len(exactly(list, fields)))
    items = reader.values(nodes)
    if len(items) != len(fields) or not all(exactly(str, one).isidentifier() for one in fields):
        raise MalformedValue("the value is damaged: a tuple does not match its names")
    if any(callable(item) for one, item in zip(fields, items, strict=True) if one in COMPARISONS):
        raise MalformedValue("the value is refused: a tuple has a comparison of its own")
    key = exactly(str, name)[:200], tuple(fields)
    reader.count(0 if key in _classes else _CLASS_ITEMS)
    return reader.timed(len(items), _named, *key, tuple(items))


def _encode_dataclass(writer: Writer, value: Any) -> Node:
    return writer.value({one.name: getattr(value, one.name) for one in dataclasses.fields(value)})


def encoder_for(kind: type) -> Encoder | None:
    if issubclass(kind, Enum):
        return lambda writer, member: writer.value(member.value, ".value")
    if field_names(kind):
        return _encode_named
    # One that is a list as well holds more than its fields.
    if dataclasses.is_dataclass(kind) and not issubclass(kind, list | dict | set | deque):
        return _encode_dataclass
    if issubclass(kind, KeysView | ValuesView | ItemsView):
        return lambda writer, view: writer.value(list(view))
    if kind in (MappingProxyType, ChainMap):
        return lambda writer, mapping: writer.value(dict(mapping))
    return (lambda writer, value: writer.value(vars(value))) if kind is SimpleNamespace else None


BUILDERS: dict[str, Builder] = {"named": _build_named}

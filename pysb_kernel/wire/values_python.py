"""The codec's rows for the standard library's types. Subclasses are not data."""

import struct
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import PosixPath, PurePosixPath
from re import fullmatch
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from pysb_kernel.wire.values_stream import (
    Builder,
    Encoder,
    MalformedValue,
    Node,
    Reader,
    Unencodable,
    Writer,
    exactly,
    integers,
)

# Dividing integers, or comparing one with a Decimal, takes quadratic time.
MAX_OPERAND_BYTES = 2048

_KEYS_PER_STEP = 32
_FACTORIES = {kind.__name__: kind for kind in (bool, dict, float, int, list, set, str, tuple)}
_ZONE_LIBRARIES = ("pytz", "dateutil")
_ZONE_KEY = r"[\w+-]{1,40}(/[\w+-]{1,40}){0,3}"


def _encode_int(writer: Writer, value: int) -> Node:
    return ["int", writer.blob(value.to_bytes(value.bit_length() // 8 + 1, signed=True))]


def _build_int(reader: Reader, blob: Node) -> int:
    data = reader.blob(blob)
    if reader.in_key and len(data) > MAX_OPERAND_BYTES:
        raise MalformedValue(
            f"an integer in a key, range or fraction takes more than {MAX_OPERAND_BYTES:,} bytes"
        )
    return int.from_bytes(data, signed=True)


def _build_float(reader: Reader, bits: Node) -> Any:
    return struct.unpack("!d", bytes.fromhex(bits))[0]


def _build_complex(reader: Reader, bits: Node) -> complex:
    return complex(*struct.unpack("!dd", bytes.fromhex(bits)))


def _from_integers(kind: Callable[..., Any], count: int) -> Builder:
    def build(reader: Reader, parts: Node) -> Any:
        if len(parts) != count:
            raise MalformedValue(f"the value is damaged: a {kind.__name__} has {count} parts")
        return reader.timed(10, kind, *integers(reader.keys(parts)))

    return build


def _length(value: range) -> int:
    """Unlike `len`, this takes a range of any size."""
    return max(0, (value.stop - value.start) // value.step)


def _build_range(reader: Reader, parts: Node) -> range:
    value: range = _from_integers(range, 3)(reader, parts)
    if reader.in_key:
        reader.count(_length(value))  # numpy makes an array of it to compare it with a scalar.
    return value


def _fill(reader: Reader, add: Callable[[Any], None], keys: list[Any], entries: list[Any]) -> None:
    """Fill a set or dict. Only strings have hashes that the sender cannot choose."""
    if {str}.issuperset(map(type, keys)):
        add(entries)
        return
    for start in range(0, len(entries), _KEYS_PER_STEP):
        step = entries[start : start + _KEYS_PER_STEP]
        reader.timed(len(step), add, step)


def _build_set(reader: Reader, nodes: Node) -> set[Any]:
    members = reader.keys(nodes)
    result: set[Any] = set()
    _fill(reader, result.update, members, members)
    if len(result) != len(members):
        raise MalformedValue("two members of a set are equal as plain data; convert them to text")
    return result


def _entries(writer: Writer, mapping: dict[Any, Any]) -> list[Node]:
    keys = list(mapping)
    try:
        key_nodes = writer.values(keys)
    except Unencodable as error:
        error.steps.insert(0, ".keys()")
        raise
    return [key_nodes, writer.values(list(mapping.values()), keys)]


def _build_dict(reader: Reader, key_nodes: Node, value_nodes: Node) -> dict[Any, Any]:
    keys = reader.keys(key_nodes)
    result: dict[Any, Any] = {}
    _fill(reader, result.update, keys, list(zip(keys, reader.values(value_nodes), strict=True)))
    if len(result) != len(keys):  # Such as members of two enums.
        raise MalformedValue("two keys of a dict are equal as plain data; convert them to text")
    return result


def _encode_defaultdict(writer: Writer, value: defaultdict[Any, Any]) -> Node:
    factory = value.default_factory
    if factory is not None and factory not in _FACTORIES.values():
        raise Unencodable("its default factory is code; convert it to a plain dict")
    return ["defaultdict", factory and factory.__name__, *_entries(writer, value)]


def _build_defaultdict(reader: Reader, factory: Node, *entries: Node) -> defaultdict[Any, Any]:
    default = None if factory is None else _FACTORIES[factory]
    return defaultdict(default, _build_dict(reader, *entries))


def _encode_zone(writer: Writer, zone: ZoneInfo) -> Node:
    if zone.key is None or not fullmatch(_ZONE_KEY, zone.key):
        raise Unencodable("its time zone has no standard name; convert it to UTC")
    return ["zone", zone.key]


def _build_zone(reader: Reader, key: Node) -> ZoneInfo:
    if not fullmatch(_ZONE_KEY, key):
        raise MalformedValue("the value is damaged: a time zone's name is not valid")
    return reader.timed(10, ZoneInfo, key)  # It may read a file.


def standard_zone(zone: Any) -> tzinfo | None:
    """The standard library's equal of a zone of pytz or dateutil, if it has one."""
    if type(zone).__module__.partition(".")[0] not in _ZONE_LIBRARIES:
        return zone if isinstance(zone, tzinfo) else None
    name = getattr(zone, "zone", None) or getattr(zone, "_filename", "").rpartition("zoneinfo/")[2]
    if fullmatch(_ZONE_KEY, name):
        return ZoneInfo(name)
    offset = zone.utcoffset(None)
    return None if offset is None else timezone(offset)


def zone_of(moment: Any) -> tzinfo | None:
    """A zone of the standard library, in which this clock reading is the same instant."""
    if moment.tzinfo is None or type(moment.tzinfo) in (timezone, ZoneInfo):
        own: tzinfo | None = moment.tzinfo
        return own
    zone, offset = standard_zone(moment.tzinfo), moment.utcoffset()
    if type(zone) is ZoneInfo and moment.replace(tzinfo=zone).utcoffset() == offset:
        return zone
    return moment.tzinfo if offset is None else timezone(offset)


def _encode_foreign_zone(writer: Writer, zone: tzinfo) -> Node:
    if (standard := standard_zone(zone)) is None:
        raise Unencodable("its time zone has no standard name; convert it to UTC")
    return writer.value(standard)


def encoder_for(kind: type) -> Encoder | None:
    if issubclass(kind, tzinfo) and str(kind.__module__).partition(".")[0] in _ZONE_LIBRARIES:
        return _encode_foreign_zone
    return ENCODERS.get(kind)


def _encode_timezone(writer: Writer, zone: Any) -> Node:
    return ["timezone", writer.values(zone.__getinitargs__())]


def _clock(value: datetime | time) -> list[int]:
    return [value.hour, value.minute, value.second, value.microsecond]


def _encode_time(writer: Writer, value: time) -> Node:
    return ["time", writer.value(value.tzinfo, ".tzinfo"), value.fold, *_clock(value)]


def _encode_datetime(writer: Writer, value: datetime) -> Node:
    zone = writer.value(zone_of(value), ".tzinfo")
    return ["datetime", zone, value.fold, value.year, value.month, value.day, *_clock(value)]


def read_zone(reader: Reader, node: Node) -> tzinfo | None:
    zone = reader.value(node)
    if zone is not None and not isinstance(zone, tzinfo):
        raise MalformedValue("the value is damaged: a time zone is of the wrong type")
    return zone


def _with_zone(kind: Callable[..., Any]) -> Builder:
    def build(reader: Reader, zone: Node, fold: Node, *fields: Node) -> Any:
        return kind(*integers(fields), tzinfo=read_zone(reader, zone), fold=exactly(int, fold))

    return build


def _as_text(tag: str) -> Encoder:
    return lambda writer, value: [tag, writer.value(str(value))]


def _from_text(kind: Callable[[str], Any]) -> Builder:
    return lambda reader, text: kind(exactly(str, reader.value(text)))


def _as_items(tag: str) -> Encoder:
    return lambda writer, value: [tag, writer.values(list(value))]


def _as_entries(tag: str) -> Encoder:
    return lambda writer, value: [tag, *_entries(writer, value)]


def _as_fields(tag: str, *names: str) -> Encoder:
    return lambda writer, value: [tag, writer.values([getattr(value, name) for name in names])]


# In each row `w` is the Writer, `r` the Reader and `v` the value.
ENCODERS: dict[type, Encoder] = {
    int: _encode_int,
    float: lambda w, v: ["float", struct.pack("!d", v).hex()],
    complex: lambda w, v: ["complex", struct.pack("!dd", v.real, v.imag).hex()],
    str: lambda w, v: ["str", w.blob(v.encode("utf-8", "surrogatepass"))],
    bytes: lambda w, v: ["bytes", w.blob(v)],
    bytearray: lambda w, v: ["bytearray", w.blob(bytes(v))],  # A view would forbid resizing it.
    type(...): lambda w, v: ["ellipsis"],
    list: _as_items("list"),
    tuple: _as_items("tuple"),
    set: _as_items("set"),
    frozenset: _as_items("frozenset"),
    deque: lambda w, v: ["deque", w.values(list(v)), v.maxlen],
    dict: _as_entries("dict"),
    OrderedDict: _as_entries("OrderedDict"),
    Counter: _as_entries("Counter"),
    defaultdict: _encode_defaultdict,
    range: _as_fields("range", "start", "stop", "step"),
    slice: _as_fields("slice", "start", "stop", "step"),
    Fraction: _as_fields("Fraction", "numerator", "denominator"),
    Decimal: _as_text("Decimal"),
    UUID: _as_text("UUID"),
    PosixPath: _as_text("Path"),
    PurePosixPath: _as_text("PurePath"),
    date: lambda w, v: ["date", v.year, v.month, v.day],
    time: _encode_time,
    datetime: _encode_datetime,
    timedelta: lambda w, v: ["timedelta", v.days, v.seconds, v.microseconds],
    timezone: _encode_timezone,
    ZoneInfo: _encode_zone,
}

BUILDERS: dict[str, Builder] = {
    "int": _build_int,
    "float": _build_float,
    "complex": _build_complex,
    "str": lambda r, blob: str(r.blob(blob), "utf-8", "surrogatepass"),
    "bytes": lambda r, blob: bytes(r.blob(blob)),
    "bytearray": lambda r, blob: bytearray(r.blob(blob)),
    "ellipsis": lambda r: ...,
    "list": lambda r, items: r.values(items),
    "tuple": lambda r, items: tuple(r.values(items)),
    "set": _build_set,
    "frozenset": lambda r, items: frozenset(_build_set(r, items)),
    "deque": lambda r, items, longest: deque(r.values(items), longest),
    "dict": _build_dict,
    "OrderedDict": lambda r, *entries: OrderedDict(_build_dict(r, *entries)),
    "Counter": lambda r, *entries: Counter(_build_dict(r, *entries)),
    "defaultdict": _build_defaultdict,
    "range": _build_range,
    "slice": lambda r, parts: slice(*r.values(parts)),
    "Fraction": _from_integers(Fraction, 2),
    "Decimal": _from_text(Decimal),
    "UUID": _from_text(UUID),
    "Path": _from_text(PosixPath),
    "PurePath": _from_text(PurePosixPath),
    "date": lambda r, *fields: date(*integers(fields)),
    "time": _with_zone(time),
    "datetime": _with_zone(datetime),
    "timedelta": lambda r, *fields: timedelta(*integers(fields)),
    "timezone": lambda r, parts: timezone(*r.values(parts)),
    "zone": _build_zone,
}

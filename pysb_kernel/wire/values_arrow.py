"""The codec's rows for Arrow.

An array is taken apart into numpy arrays, and each length and offset is checked here before Arrow
sees it. Arrow's own reader of IPC is never used.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pysb_kernel.wire.values_numpy import read_array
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

_ARRAY_ITEMS = 400  # What an array counts for against the limit on items.
_NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
_DATES = ["date32", "date64", "time32[s]", "time32[ms]", "time64[us]", "time64[ns]"]
_DURATIONS = [f"duration[{unit}]" for unit in ("s", "ms", "us", "ns")]
_FIXED = {
    str(kind): kind
    for kind in map(pa.type_for_alias, [*_NUMBERS, "f2", "f4", "f8", *_DATES, *_DURATIONS])
}
#: Each with the type that it crosses as.
_VARIABLE = {
    **dict.fromkeys([pa.string(), pa.large_string(), pa.string_view()], pa.large_string()),
    **dict.fromkeys([pa.binary(), pa.large_binary(), pa.binary_view()], pa.large_binary()),
}
_VARIABLE_BY_NAME = {str(kind): kind for kind in _VARIABLE}
_WITH_PARAMETERS: dict[str, Any] = {
    "timestamp": lambda unit, zone: pa.timestamp(exactly(str, unit), zone and exactly(str, zone)),
    "decimal128": lambda *digits: pa.decimal128(*_digits(digits)),
    "decimal256": lambda *digits: pa.decimal256(*_digits(digits)),
    "fixed_size_binary": lambda size: pa.binary(max(exactly(int, size), 1)),
}


def encoder_for(kind: type) -> Encoder | None:
    if issubclass(kind, pa.Array):
        return _encode_array
    if issubclass(kind, pa.DataType):
        return lambda writer, value: writer.value(str(value))
    if issubclass(kind, pa.Scalar):
        return lambda writer, value: writer.value(value.as_py())
    return _ENCODERS.get(kind)


def _damaged(what: str) -> MalformedValue:
    return MalformedValue(f"the value is damaged: an Arrow array {what}")


def _digits(parts: tuple[Node, ...]) -> list[int]:
    if not all(abs(part) < 100 for part in integers(parts)):
        raise _damaged("has too many digits")
    return list(parts)


def _fixed_type(kind: Any) -> list[Node] | None:
    if pa.types.is_timestamp(kind):
        return ["timestamp", kind.unit, kind.tz]
    if pa.types.is_decimal128(kind) or pa.types.is_decimal256(kind):
        return [f"decimal{kind.bit_width}", kind.precision, kind.scale]
    if pa.types.is_fixed_size_binary(kind):
        return ["fixed_size_binary", kind.byte_width]
    return [str(kind)] if str(kind) in _FIXED else None


def _encode_array(writer: Writer, array: Any) -> Node:
    writer.count(_ARRAY_ITEMS)
    is_null = writer.value(_to_numpy(array.is_null())) if array.null_count else None
    layout, *parts = _parts(writer, array)
    return ["arrow.array", layout, len(array), is_null, *parts]


def _to_numpy(array: Any) -> Any:
    return array.to_numpy(zero_copy_only=False)


def _window(buffer: Any, dtype: str, start: int, stop: int) -> Any:
    """Only what the array shows: a slice's buffer holds its neighbours too."""
    return np.frombuffer(buffer or b"", dtype, stop)[start:] if stop else np.zeros(0, dtype)


def _parts(writer: Writer, array: Any) -> list[Node]:
    kind, types = array.type, pa.types
    if types.is_null(kind):
        return ["null"]
    if types.is_boolean(kind):
        return ["flags", writer.value(_to_numpy(array.fill_null(False)))]
    if fixed := _fixed_type(kind):
        width, end = kind.bit_width // 8, array.offset + len(array)
        data = _window(array.buffers()[1], f"V{width}", array.offset, end)
        if array.null_count:  # What lies under a null is stale, or was masked on purpose.
            data = data.copy()
            data[_to_numpy(array.is_null())] = b"\0"
        return ["fixed", fixed, writer.value(data.view("u1"))]
    if kind in _VARIABLE:
        return ["variable", str(kind), *_encode_variable(writer, array.cast(_VARIABLE[kind]))]
    if types.is_dictionary(kind) and _is_flat(kind.value_type):
        return ["dictionary", *writer.values([array.indices, array.dictionary]), kind.ordered]
    if types.is_struct(kind):
        names = [field.name for field in kind]
        return ["struct", names, writer.values(array.flatten(), names)]
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        lengths = _to_numpy(array.value_lengths().fill_null(0)).astype("i8")
        size = kind.list_size if types.is_fixed_size_list(kind) else None
        return ["list", *writer.values([lengths, array.flatten()]), types.is_large_list(kind), size]
    raise Unencodable(f"its Arrow type, {kind}, is not supported; convert it with cast()")


def _encode_variable(writer: Writer, array: Any) -> list[Node]:
    if array.null_count:
        array = array.fill_null(pa.scalar("", array.type))
    _, offsets, data = array.buffers()
    ends = _window(offsets, "i8", array.offset, array.offset + len(array) + 1 if len(array) else 0)
    start, stop = (int(ends[0]), int(ends[-1])) if len(array) else (0, 0)
    return [writer.value(np.diff(ends)), writer.value(_window(data, "u1", start, stop))]


def _vector(reader: Reader, node: Node, dtype: str, length: int | None = None) -> Any:
    vector = read_array(reader, node)
    if vector.ndim != 1 or vector.dtype != dtype or length not in (None, len(vector)):
        raise _damaged("does not match its parts")
    return vector


def _offsets(lengths: Any, total: int) -> Any:
    offsets = np.zeros(len(lengths) + 1, "i8")
    np.cumsum(lengths, out=offsets[1:])
    # Both factors are under 2**31, so the sum cannot wrap.
    if len(lengths) and not 0 <= lengths.min() <= lengths.max() <= min(total, 2**31):
        raise _damaged("has a length that is not valid")
    if offsets[-1] != total:
        raise _damaged("does not match its lengths")
    return pa.py_buffer(offsets)


def _bitmap(flags: Any) -> Any:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _array(reader: Reader, node: Node, length: int | None = None) -> Any:
    array = reader.value(node)
    if not isinstance(array, pa.Array) or length not in (None, len(array)):
        raise _damaged("does not match its parts")
    return array


def _build_array(reader: Reader, layout: Node, length: Node, nulls: Node, *parts: Node) -> Any:
    reader.count(_ARRAY_ITEMS)
    if exactly(int, length) < 0:
        raise _damaged("has a length that is not valid")
    is_null = None if nulls is None else _vector(reader, nulls, "?", length)
    valid = None if is_null is None else _bitmap(is_null == 0)
    array = _LAYOUTS[layout](reader, length, valid, *parts)
    array.validate(full=True)
    return array


def _build_null(reader: Reader, length: int, valid: Any) -> Any:
    if length and valid is None:
        raise _damaged("has no bytes for its rows")
    return pa.nulls(length)


def _build_flags(reader: Reader, length: int, valid: Any, flags: Node) -> Any:
    data = _bitmap(_vector(reader, flags, "?", length))
    return pa.Array.from_buffers(pa.bool_(), length, [valid, data])


def _build_fixed(reader: Reader, length: int, valid: Any, described: Node, data: Node) -> Any:
    name, *parameters = exactly(list, described)
    kind = _WITH_PARAMETERS[name](*parameters) if parameters else _FIXED[name]
    raw = _vector(reader, data, "u1", length * (kind.bit_width // 8))
    aligned = raw.copy() if raw.ctypes.data % 16 else raw
    return pa.Array.from_buffers(kind, length, [valid, pa.py_buffer(aligned)])


def _build_variable(
    reader: Reader, length: int, valid: Any, name: Node, lengths: Node, data: Node
) -> Any:
    kind = _VARIABLE_BY_NAME[name]
    sizes, raw = _vector(reader, lengths, "i8", length), _vector(reader, data, "u1")
    buffers = [valid, _offsets(sizes, len(raw)), pa.py_buffer(raw)]
    return pa.Array.from_buffers(_VARIABLE[kind], length, buffers).cast(kind)


def _build_dictionary(
    reader: Reader, length: int, _: Any, indices: Node, values: Node, ordered: Node
) -> Any:
    picks, dictionary = _array(reader, indices, length), _array(reader, values)
    if not _is_flat(dictionary.type):
        raise _damaged("has a dictionary of nested values")
    array = pa.DictionaryArray.from_arrays(picks, dictionary, ordered=exactly(bool, ordered))
    # pandas and polars spell out, or hash, each row's value as they take the array in.
    if dictionary.type in _VARIABLE:
        sizes = pc.binary_length(dictionary.cast(_VARIABLE[dictionary.type]))
        reader.count_expanded(pc.sum(sizes.take(picks)).as_py() or 0)
    elif _fixed_type(dictionary.type):
        reader.count_expanded(length * dictionary.type.bit_width // 8)
    return array


def _is_flat(kind: Any) -> bool:
    return not (pa.types.is_nested(kind) or pa.types.is_dictionary(kind))


def _build_struct(reader: Reader, length: int, valid: Any, names: Node, nodes: Node) -> Any:
    children = [_array(reader, node, length) for node in exactly(list, nodes)]
    reader.count(0 if children else length)
    fields = zip(exactly(list, names), children, strict=True)
    kind = pa.struct([(exactly(str, name), child.type) for name, child in fields])
    return pa.Array.from_buffers(kind, length, [valid], children=children)


def _build_list(
    reader: Reader, length: int, valid: Any, lengths: Node, items: Node, large: Node, size: Node
) -> Any:
    sizes, child = _vector(reader, lengths, "i8", length), _array(reader, items)
    buffers = [valid, _offsets(sizes, len(child))]
    array = pa.Array.from_buffers(pa.large_list(child.type), length, buffers, children=[child])
    if size is None:
        return array if exactly(bool, large) else array.cast(pa.list_(child.type))
    if array.null_count:  # Each null is spelled out in full.
        reader.count(array.null_count * abs(exactly(int, size)) * _leaves(child.type))
    return array.cast(pa.list_(child.type, exactly(int, size)))


def _leaves(kind: Any) -> int:
    inner = sum(_leaves(kind.field(index).type) for index in range(kind.num_fields))
    width: int = getattr(kind, "list_size", 1) * inner
    return width + (kind.byte_width if pa.types.is_fixed_size_binary(kind) else 1)


def _whole(column: Any) -> Any:
    if column.num_chunks == 1:
        return column.chunk(0)
    return column.combine_chunks() if column.num_chunks else pa.nulls(0, column.type)


def _encode_table(writer: Writer, table: Any) -> Node:
    is_table = isinstance(table, pa.Table)
    columns = [_whole(one) if is_table else one for one in table.columns]
    names = table.schema.names
    return ["arrow.table", is_table, names, writer.values(columns, names)]


def _build_table(reader: Reader, is_table: Node, names: Node, nodes: Node) -> Any:
    columns = [_array(reader, node) for node in exactly(list, nodes)]
    kind = pa.Table if exactly(bool, is_table) else pa.RecordBatch
    table = kind.from_arrays(columns, names=[exactly(str, name) for name in exactly(list, names)])
    table.validate()
    return table


_LAYOUTS: dict[str, Builder] = {
    "null": _build_null,
    "flags": _build_flags,
    "fixed": _build_fixed,
    "variable": _build_variable,
    "dictionary": _build_dictionary,
    "struct": _build_struct,
    "list": _build_list,
}
_ENCODERS: dict[type, Encoder] = {
    pa.Table: _encode_table,
    pa.RecordBatch: _encode_table,
    pa.ChunkedArray: lambda writer, column: ["arrow.chunks", writer.value(_whole(column))],
}
BUILDERS: dict[str, Builder] = {
    "arrow.array": _build_array,
    "arrow.chunks": lambda reader, array: pa.chunked_array([_array(reader, array)]),
    "arrow.table": _build_table,
}

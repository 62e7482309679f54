"""The codec's rows for numpy. Raw bytes only ever become a dtype that holds no pointer."""

import math
import re
import sys
from typing import Any

import numpy as np

from pysb_kernel.wire.values_stream import (
    MAX_BYTES,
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

ARRAY_ITEMS = 20  # What an array or a field counts for against the limit on items.

_MAX_DIMENSIONS = 64
_MAX_FIELD_DEPTH = 8
_TITLES = frozenset({str, type(None)})
_FILLS: Any = (np.generic, np.ndarray, str, bytes, int, float, complex, type(None))
_SIMPLE_DTYPE = re.compile(
    r"[<>|](?:[biufcSUV][1-9]\d{0,8}|[mM]8(?:\[(?:[1-9]\d{0,8})?[A-Za-z]{1,2}\])?)", re.ASCII
)

Array = np.ndarray[Any, Any]


def encoder_for(kind: type) -> Encoder | None:
    if kind is np.ndarray:
        return _encode_array
    if issubclass(kind, np.generic):
        return _encode_scalar
    if issubclass(kind, np.dtype):
        return lambda writer, dtype: writer.value(str(dtype))
    return _encode_masked if kind is np.ma.MaskedArray else None


def _encode_dtype(writer: Writer, dtype: np.dtype[Any], depth: int = 0) -> Node:
    if depth > _MAX_FIELD_DEPTH:
        raise Unencodable(f"its fields are nested more than {_MAX_FIELD_DEPTH} deep")
    if dtype.subdtype is not None and dtype.itemsize:
        return ["repeat", _encode_dtype(writer, dtype.base, depth + 1), list(dtype.shape)]
    if dtype.names and dtype.fields and not dtype.hasobject:
        return _encode_fields(writer, dtype, depth)
    if dtype.hasobject or dtype.isbuiltin == 2 or not _SIMPLE_DTYPE.fullmatch(dtype.str):
        raise Unencodable(f"its dtype, {dtype}, is not plain data; convert it with astype()")
    return dtype.str


def _encode_fields(writer: Writer, dtype: Any, depth: int) -> Node:
    writer.count(ARRAY_ITEMS * len(dtype.names))
    fields: list[Any] = [(*dtype.fields[name], None) for name in dtype.names]
    titles = [field[2] for field in fields]
    if _overlaps(dtype) or not _TITLES.issuperset(map(type, titles)):
        raise Unencodable("its fields overlap, or have titles that are not text; repack them")
    layout = {
        "names": list(dtype.names),
        "titles": titles,
        "formats": [_encode_dtype(writer, field[0], depth + 1) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
    }
    return ["fields", layout, dtype.isalignedstruct]


def _build_fields(
    reader: Reader, sent: dict[str, Node], aligned: bool, depth: int
) -> np.dtype[Any]:
    reader.count(ARRAY_ITEMS * len(exactly(list, sent["formats"])))
    layout: Any = {
        "names": [exactly(str, name) for name in sent["names"]],
        "titles": [title if title is None else exactly(str, title) for title in sent["titles"]],
        "formats": [_build_dtype(reader, part, depth + 1) for part in sent["formats"]],
        "offsets": integers(sent["offsets"]),
        "itemsize": exactly(int, sent["itemsize"]),
    }
    dtype: np.dtype[Any] = np.dtype(layout, align=aligned)
    if not dtype.names or _overlaps(dtype):
        raise MalformedValue("the value is damaged: a dtype's fields overlap, or it has none")
    return dtype


def _overlaps(dtype: Any) -> bool:
    """Whether the fields show more bytes than the record holds."""
    return bool(sum(dtype[name].itemsize for name in dtype.names) > dtype.itemsize)


def _build_dtype(reader: Reader, node: Node, depth: int = 0) -> np.dtype[Any]:
    match node:
        case str() if _SIMPLE_DTYPE.fullmatch(node):
            return np.dtype(node)
        case ["repeat", base, list(shape)] if depth < _MAX_FIELD_DEPTH:
            item = _build_dtype(reader, base, depth + 1)
            if 0 < math.prod(_shape(reader, shape)) * item.itemsize <= MAX_BYTES:
                return np.dtype((item, tuple(shape)))
        case ["fields", dict(layout), bool(aligned)] if depth < _MAX_FIELD_DEPTH:
            return _build_fields(reader, layout, aligned, depth)
    raise MalformedValue("the value is damaged: an array's dtype is not plain data")


def _hollow_items(shape: tuple[int, ...]) -> int:
    """An empty array has no bytes, yet looping over it takes this many steps."""
    return math.prod(shape[: shape.index(0)]) if 0 in shape else 0


def _shape(reader: Reader, node: Node) -> tuple[int, ...]:
    shape = tuple(integers(exactly(list, node)))
    if len(shape) > _MAX_DIMENSIONS or not all(0 <= length <= MAX_BYTES for length in shape):
        raise MalformedValue("the value is damaged: an array's shape is not valid")
    reader.count(ARRAY_ITEMS + _hollow_items(shape))
    return shape


def _encode_array(writer: Writer, array: Array) -> Node:
    writer.count(ARRAY_ITEMS + _hollow_items(array.shape))
    shape = list(array.shape)
    writer.check_room(array.nbytes)  # Before a broadcast view is copied out in full.
    if array.dtype.kind == "O":
        return ["numpy.objects", shape, writer.values(array.ravel().tolist())]
    if array.dtype.kind == "T" and array.dtype == np.dtype("T"):
        return ["numpy.strings", shape, writer.values(array.ravel().tolist())]
    dtype = _encode_dtype(writer, array.dtype)
    writer.count(0 if array.size else array.itemsize)
    order: Any = "F" if np.isfortran(array) else "C"
    if array.dtype.names and array.size:
        array = _copy_fields(array, np.zeros(array.shape, array.dtype, order))
    data = array.ravel(order).view(np.uint8).data if array.size else b""
    return ["numpy.array", dtype, shape, order, writer.blob(data)]


def _copy_fields(source: Array, target: Array) -> Array:
    """Leave out what lies between fields: stale memory, or the fields that a view hides."""
    for name in source.dtype.names or ():
        _copy_fields(source[name], target[name])
    if not source.dtype.names:
        target[...] = source
    return target


def _build_array(reader: Reader, dtype_node: Node, lengths: Node, order: Node, blob: Node) -> Array:
    dtype, shape, data = (
        _build_dtype(reader, dtype_node),
        _shape(reader, lengths),
        reader.blob(blob),
    )
    if len(data) != math.prod(shape) * dtype.itemsize or dtype.shape or order not in ("C", "F"):
        raise MalformedValue("the value is damaged: an array does not match its bytes")
    reader.count(0 if data else dtype.itemsize)  # Unpaid for, yet a fill value takes as much.
    raw = np.frombuffer(data, np.uint8)
    array = raw.view(dtype) if len(data) else np.empty(0, dtype)
    if not (array.flags.writeable and array.flags.aligned):
        array = raw.copy().view(dtype)
    _check_characters(array)
    return array.reshape(shape, order=order)


def _check_characters(array: Array) -> None:
    """numpy would make strings that break the interpreter's own assumptions."""
    for name in array.dtype.names or ():
        _check_characters(array[name])
    if array.dtype.kind == "U" and array.size:
        points = array.ravel().view(array.dtype.str[0] + "u4")
        if points.max() > sys.maxunicode:
            raise MalformedValue("the value is damaged: an array's text is not Unicode")


def _build_objects(reader: Reader, lengths: Node, items: Node) -> Array:
    values = reader.values(items)
    return np.fromiter(values, object, len(values)).reshape(_shape(reader, lengths))


def _build_strings(reader: Reader, lengths: Node, items: Node) -> Array:
    values = [exactly(str, value) for value in reader.values(items)]
    return np.array(values, "T").reshape(_shape(reader, lengths))


def _encode_scalar(writer: Writer, scalar: np.generic) -> Node:
    # An array would drop trailing NULs.
    if isinstance(scalar, np.str_):
        return ["numpy.str", writer.value(str.__str__(scalar))]
    if isinstance(scalar, np.bytes_):
        return ["numpy.bytes", writer.blob(bytes(scalar))]
    return ["numpy.scalar", *_encode_array(writer, np.asarray(scalar))[1:]]


def _build_scalar(reader: Reader, *parts: Node) -> Any:
    return _build_array(reader, *parts).reshape(())[()]


def _encode_masked(writer: Writer, array: Any) -> Node:
    mask = None if array.mask is np.ma.nomask else array.mask
    if not isinstance(array.fill_value, _FILLS):
        raise Unencodable("its fill value is neither a number nor text; set another")
    return ["numpy.masked", *writer.values([np.asarray(array.data), mask, array.fill_value])]


def _build_masked(reader: Reader, data_node: Node, mask_node: Node, fill_node: Node) -> Any:
    data, mask = read_array(reader, data_node), reader.value(mask_node)
    fill = reader.value(fill_node)
    if not isinstance(fill, _FILLS):  # numpy would spell out a range.
        raise MalformedValue("the value is damaged: a fill value is of the wrong type")
    if mask is not None and exactly(np.ndarray, mask).shape != data.shape:
        raise MalformedValue("the value is damaged: a mask does not match its array")
    mask = np.ma.nomask if mask is None else mask
    return np.ma.MaskedArray(data, mask, fill_value=fill)


def read_array(reader: Reader, node: Node) -> Array:
    return exactly(np.ndarray, reader.value(node))


BUILDERS: dict[str, Builder] = {
    "numpy.array": _build_array,
    "numpy.objects": _build_objects,
    "numpy.strings": _build_strings,
    "numpy.masked": _build_masked,
    "numpy.scalar": _build_scalar,
    "numpy.str": lambda reader, text: np.str_(exactly(str, reader.value(text))),
    "numpy.bytes": lambda reader, blob: np.bytes_(bytes(reader.blob(blob))),
}

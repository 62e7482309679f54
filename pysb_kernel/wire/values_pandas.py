"""The codec's rows for pandas: each object is taken apart into arrays and plain values."""

import re
from datetime import UTC
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from pysb_kernel.wire.values_numpy import read_array
from pysb_kernel.wire.values_python import read_zone, zone_of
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

# pandas hashes categories in one call, which colliding numbers make quadratic. Text and sorted
# numbers are safe at any count.
MAX_UNSORTED_CATEGORIES = 5_000

_OBJECT_ITEMS = 400  # What a column, index or frame counts for against the limit on items.
_CALENDAR_STEP_ITEMS = 100  # Likewise each date of an index whose frequency is checked in Python.
_MAX_LOOSE_COLUMNS = 100  # pandas calls a frame with more blocks fragmented.
_FREQUENCY = re.compile(r"-?\d{0,12}[A-Za-z]{1,6}(-\w{1,10}){0,3}", re.ASCII)
_MASKED = {
    "b": pd.arrays.BooleanArray,
    "f": pd.arrays.FloatingArray,
    "i": pd.arrays.IntegerArray,
    "u": pd.arrays.IntegerArray,
}


def encoder_for(kind: type) -> Encoder | None:
    if issubclass(kind, pd.arrays.StringArray | pd.arrays.ArrowStringArray):
        return _encode_text
    if issubclass(kind, pd.api.extensions.ExtensionDtype):
        return lambda writer, dtype: writer.value(str(dtype))
    if issubclass(kind, pd.api.extensions.ExtensionArray):
        return _ENCODERS.get(kind, _refuse_dtype)
    return _ENCODERS.get(kind)


def _refuse_dtype(writer: Writer, array: Any) -> Node:
    raise Unencodable(f"its dtype, {array.dtype}, is not supported; convert it with astype()")


def _damaged(what: str) -> MalformedValue:
    return MalformedValue(f"the value is damaged: {what}")


# Columns


def _column(holder: Any) -> Any:
    """The array behind a series or an index."""
    return holder.to_numpy() if isinstance(holder.dtype, np.dtype) else holder.array


def _read_column(reader: Reader, node: Node) -> Any:
    reader.count(_OBJECT_ITEMS)
    column = reader.value(node)
    if type(column) is not np.ndarray and not isinstance(column, pd.api.extensions.ExtensionArray):
        raise _damaged("a column is not an array")
    if column.ndim != 1:
        raise _damaged("a column does not have one dimension")
    return column


def _read_vector(reader: Reader, node: Node, kinds: str) -> Any:
    vector = read_array(reader, node)
    if vector.ndim != 1 or vector.dtype.kind not in kinds or not vector.dtype.isnative:
        raise _damaged("a column has the wrong dtype")
    return vector


def _encode_masked(writer: Writer, array: Any) -> Node:
    data = array.to_numpy(array.dtype.numpy_dtype, na_value=array.dtype.type(0))
    return ["pandas.masked", writer.value(data), writer.value(array.isna())]


def _build_masked(reader: Reader, data_node: Node, mask: Node) -> Any:
    data = _read_vector(reader, data_node, "bfiu")
    return _MASKED[data.dtype.kind](data, _read_vector(reader, mask, "b"))


def _encode_text(writer: Writer, array: Any) -> Node:
    uses_na = array.dtype.na_value is pd.NA
    if isinstance(array, pd.arrays.ArrowStringArray):
        return ["pandas.arrow", writer.value(array.__arrow_array__()), "text", uses_na]
    return ["pandas.text", writer.values(array.to_numpy(object, na_value=None).tolist()), uses_na]


def _text_dtype(uses_na: Node, storage: str | None = None) -> Any:
    if exactly(bool, uses_na):
        return pd.StringDtype(storage)
    return pd.StringDtype(storage, na_value=np.nan)


def _build_text(reader: Reader, nodes: Node, uses_na: Node) -> Any:
    items = reader.values(nodes)
    if not {str, type(None)}.issuperset(map(type, items)):
        raise _damaged("a column of text holds something else")
    return pd.array(items, dtype=_text_dtype(uses_na, "python"))


def _build_arrow(reader: Reader, chunks: Node, kind: Node, uses_na: Node) -> Any:
    import pyarrow

    column = exactly(pyarrow.ChunkedArray, reader.value(chunks))
    if kind != "text":
        return pd.arrays.ArrowExtensionArray(column)
    if column.type != pyarrow.large_string():
        raise _damaged("a column of text holds something else")
    return _text_dtype(uses_na, "pyarrow").__from_arrow__(column)


def _too_many_unsorted(categories: Any) -> bool:
    if len(categories) <= MAX_UNSORTED_CATEGORIES or categories.inferred_type == "string":
        return False
    if categories.dtype.kind not in "iufmM" or not categories.is_monotonic_increasing:
        return True
    return bool((categories[1:] == categories[:-1]).any())  # One repeat, and pandas hashes them.


def _encode_categorical(writer: Writer, array: Any) -> Node:
    if _too_many_unsorted(array.categories):
        raise Unencodable(
            f"it has more than {MAX_UNSORTED_CATEGORIES:,} categories that are neither text nor"
            " sorted numbers; sort them, or convert it with astype()"
        )
    categories = writer.value(array.categories, ".categories")
    return ["pandas.categorical", categories, writer.value(array.codes), bool(array.ordered)]


def _build_categorical(reader: Reader, categories_node: Node, codes: Node, ordered: Node) -> Any:
    categories = _flat(reader, reader.keys([categories_node])[0])
    if _too_many_unsorted(categories):
        raise MalformedValue("the value is refused: it has too many unsorted categories")
    keys = len(categories) + _OBJECT_ITEMS
    dtype = reader.timed(keys, pd.CategoricalDtype, categories, exactly(bool, ordered))
    return pd.Categorical.from_codes(_read_vector(reader, codes, "i"), dtype=dtype)


def _encode_instants(writer: Writer, array: Any) -> Node:
    naive = array if array.tz is None else array.tz_convert(None)
    zone = writer.value(array.tz, ".tz")
    return ["pandas.instants", writer.value(naive.to_numpy()), zone]


def _build_instants(reader: Reader, instants: Node, zone_node: Node) -> Any:
    array, zone = pd.array(_read_vector(reader, instants, "M")), read_zone(reader, zone_node)
    return array if zone is None else array.tz_localize(UTC).tz_convert(zone)


def _frequency(name: Node) -> str:
    if not _FREQUENCY.fullmatch(name) or re.match(r"-?0", name):
        raise _damaged("a frequency is not valid")
    return str(name)


def _build_periods(reader: Reader, ordinals: Node, frequency: Node) -> Any:
    dtype = pd.PeriodDtype(_frequency(frequency))
    return pd.arrays.PeriodArray(_read_vector(reader, ordinals, "i"), dtype=dtype)


def _encode_intervals(writer: Writer, array: Any) -> Node:
    return ["pandas.intervals", writer.value(array.left), writer.value(array.right), array.closed]


def _build_intervals(reader: Reader, left: Node, right: Node, closed: Node) -> Any:
    sides = [_flat(reader, reader.value(side)) for side in (left, right)]
    return pd.arrays.IntervalArray.from_arrays(*sides, closed=exactly(str, closed))


# Indexes


def _frequency_name(index: Any) -> str | None:
    """A frequency that its name does not describe, such as one with holidays, is left behind."""
    if not isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) or index.freq is None:
        return None
    name: str = index.freqstr
    return name if _FREQUENCY.fullmatch(name) and to_offset(name) == index.freq else None


def _encode_index(writer: Writer, index: Any) -> Node:
    name = writer.value(index.name, ".name")
    return ["pandas.index", name, writer.value(_column(index)), _frequency_name(index)]


def _build_index(reader: Reader, name_node: Node, values: Node, frequency: Node) -> Any:
    name, column = reader.value(name_node), _read_column(reader, values)
    index = pd.Index(column, dtype=column.dtype, name=name, copy=False, tupleize_cols=False)
    if frequency is None:
        return index
    if not isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex):
        raise _damaged("an index that is not of times has a frequency")
    offset = to_offset(_frequency(frequency))
    if not isinstance(offset, pd.offsets.Tick | pd.offsets.Day):
        reader.count(len(index) * _CALENDAR_STEP_ITEMS)
    return type(index)(index, freq=offset)


def _encode_range(writer: Writer, index: Any) -> Node:
    bounds = [index.start, index.stop, index.step]
    return ["pandas.range", writer.value(index.name, ".name"), *bounds]


def _build_range(reader: Reader, name: Node, start: Node, stop: Node, step: Node) -> Any:
    bounds = integers([start, stop, step])
    if any(bound.bit_length() > 64 for bound in bounds):
        raise _damaged("a range index is past 64 bits")
    return pd.RangeIndex(*bounds, name=reader.value(name))


def _encode_levels(writer: Writer, index: Any) -> Node:
    codes = [np.asarray(level) for level in index.codes]
    parts = (list(index.names), list(index.levels), codes)
    return ["pandas.levels", *(writer.values(part) for part in parts)]


def _build_levels(reader: Reader, names: Node, level_nodes: Node, code_nodes: Node) -> Any:
    levels = [_flat(reader, level) for level in reader.values(level_nodes)]
    codes = [_read_vector(reader, node, "i") for node in exactly(list, code_nodes)]
    # pandas' own check would hash the levels.
    for level, picks in zip(levels, codes, strict=True):
        if len(picks) != len(codes[0]) or ((picks < -1) | (picks >= len(level))).any():
            raise _damaged("an index's codes do not match its levels")
    return pd.MultiIndex(levels, codes, names=reader.values(names), verify_integrity=False)


def _index(reader: Reader, index: object) -> Any:
    reader.count(_OBJECT_ITEMS)
    if not isinstance(index, pd.Index):
        raise _damaged("an index is of the wrong type")
    return index


def _flat(reader: Reader, value: object) -> Any:
    """An index that pandas may expand, so a range counts for its length."""
    index = _index(reader, value)
    if isinstance(index, pd.MultiIndex | pd.RangeIndex):
        reader.count(len(index))
    return index


# Series and frames


def _labels(writer: Writer, holder: Any) -> list[Node]:
    writer.count(_OBJECT_ITEMS)
    return [writer.value(holder.index, ".index"), writer.value(holder.attrs, ".attrs")]


def _encode_series(writer: Writer, series: Any) -> Node:
    name = writer.value(series.name, ".name")
    return ["pandas.series", *_labels(writer, series), name, writer.value(_column(series))]


def _as_series(column: Any, index: Any) -> Any:
    if len(column) != len(index):
        raise _damaged("a column does not match its index")
    return pd.Series(column, index=index, dtype=column.dtype, copy=False)


def _build_series(reader: Reader, index_node: Node, attrs: Node, name: Node, values: Node) -> Any:
    index, attributes = _index(reader, reader.value(index_node)), reader.value(attrs)
    label = reader.value(name)
    series = _as_series(_read_column(reader, values), index)
    series.name, series.attrs = label, exactly(dict, attributes)
    return series


def _encode_frame(writer: Writer, frame: Any) -> Node:
    head = [*_labels(writer, frame), writer.value(frame.columns, ".columns")]
    first, *others = set(frame.dtypes) or {None}
    if not others and isinstance(first, np.dtype) and first.kind in "biufc":
        return ["pandas.matrix", *head, writer.value(frame.to_numpy())]
    writer.count(_OBJECT_ITEMS * frame.shape[1])
    columns = [_column(series) for _, series in frame.items()]
    return ["pandas.frame", *head, writer.values(columns, frame.columns)]


def _read_head(reader: Reader, index: Node, attrs: Node, labels: Node) -> tuple[Any, Any, Any]:
    return (
        _index(reader, reader.value(index)),
        exactly(dict, reader.value(attrs)),
        _flat(reader, reader.value(labels)),
    )


def _build_matrix(reader: Reader, rows: Node, attrs: Node, names: Node, values: Node) -> Any:
    index, attributes, labels = _read_head(reader, rows, attrs, names)
    matrix = read_array(reader, values)
    if matrix.shape != (len(index), len(labels)) or matrix.dtype.kind not in "biufc":
        raise _damaged("a frame does not match its index")
    frame = pd.DataFrame(matrix, index=index, columns=labels, copy=False)
    frame.attrs = attributes
    return frame


def _build_frame(reader: Reader, rows: Node, attrs: Node, names: Node, nodes: Node) -> Any:
    index, attributes, labels = _read_head(reader, rows, attrs, names)
    if not exactly(list, nodes):
        reader.count(len(index))  # No bytes stand behind these rows.
    # Built on positions, since aligning on the real index would hash it.
    positions = pd.RangeIndex(len(index))
    columns = [_as_series(_read_column(reader, node), positions) for node in nodes]
    frame = pd.DataFrame(
        dict(enumerate(columns)), index=positions, copy=len(columns) > _MAX_LOOSE_COLUMNS
    )
    frame.index, frame.columns, frame.attrs = index, labels, attributes
    return frame


# Scalars


def _encode_timestamp(writer: Writer, value: Any) -> Node:
    zone = writer.value(zone_of(value), ".tz")
    return ["pandas.timestamp", writer.value(value.to_datetime64()), zone]


def _build_timestamp(reader: Reader, instant: Node, zone_node: Node) -> Any:
    value = pd.Timestamp(exactly(np.datetime64, reader.value(instant)))
    zone = read_zone(reader, zone_node)
    return value if zone is None else value.tz_localize(UTC).tz_convert(zone)


def _build_period(reader: Reader, ordinal: Node, frequency: Node) -> Any:
    return pd.Period(ordinal=exactly(int, ordinal), freq=_frequency(frequency))


# In each row `w` is the Writer, `r` the Reader and `v` the value.
_ENCODERS: dict[type, Encoder] = {
    pd.DataFrame: _encode_frame,
    pd.Series: _encode_series,
    pd.RangeIndex: _encode_range,
    pd.MultiIndex: _encode_levels,
    pd.Index: _encode_index,
    pd.CategoricalIndex: _encode_index,
    pd.DatetimeIndex: _encode_index,
    pd.IntervalIndex: _encode_index,
    pd.PeriodIndex: _encode_index,
    pd.TimedeltaIndex: _encode_index,
    **dict.fromkeys(_MASKED.values(), _encode_masked),
    pd.Categorical: _encode_categorical,
    pd.arrays.NumpyExtensionArray: lambda w, v: w.value(v.to_numpy()),
    pd.arrays.ArrowExtensionArray: lambda w, v: [
        "pandas.arrow",
        w.value(v.__arrow_array__()),
        "any",
        True,
    ],
    pd.arrays.DatetimeArray: _encode_instants,
    pd.arrays.TimedeltaArray: lambda w, v: ["pandas.durations", w.value(v.to_numpy())],
    pd.arrays.PeriodArray: lambda w, v: ["pandas.periods", w.value(v.asi8), v.freqstr],
    pd.arrays.IntervalArray: _encode_intervals,
    pd.Timestamp: _encode_timestamp,
    pd.Timedelta: lambda w, v: ["pandas.timedelta", w.value(v.to_timedelta64())],
    pd.Period: lambda w, v: ["pandas.period", v.ordinal, v.freqstr],
    pd.Interval: lambda w, v: ["pandas.interval", w.values([v.left, v.right, v.closed])],
    type(pd.NA): lambda w, v: ["pandas.NA"],
    type(pd.NaT): lambda w, v: ["pandas.NaT"],
}

BUILDERS: dict[str, Builder] = {
    "pandas.frame": _build_frame,
    "pandas.matrix": _build_matrix,
    "pandas.series": _build_series,
    "pandas.range": _build_range,
    "pandas.levels": _build_levels,
    "pandas.index": _build_index,
    "pandas.masked": _build_masked,
    "pandas.text": _build_text,
    "pandas.arrow": _build_arrow,
    "pandas.categorical": _build_categorical,
    "pandas.instants": _build_instants,
    "pandas.durations": lambda r, values: pd.array(_read_vector(r, values, "m")),
    "pandas.periods": _build_periods,
    "pandas.intervals": _build_intervals,
    "pandas.timestamp": _build_timestamp,
    "pandas.timedelta": lambda r, value: pd.Timedelta(exactly(np.timedelta64, r.value(value))),
    "pandas.period": _build_period,
    "pandas.interval": lambda r, parts: pd.Interval(*r.values(parts)),
    "pandas.NA": lambda r: pd.NA,
    "pandas.NaT": lambda r: pd.NaT,
}

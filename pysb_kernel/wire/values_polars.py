"""The codec's rows for polars. Each column crosses as an Arrow array."""

import importlib.util
from typing import Any

import polars as pl

from pysb_kernel.wire.values_stream import (
    Builder,
    Encoder,
    MalformedValue,
    Node,
    Reader,
    Unencodable,
    Writer,
    exactly,
)


def encoder_for(kind: type) -> Encoder | None:
    if issubclass(kind, pl.DataType) or kind is type(pl.Int64):
        return lambda writer, dtype: writer.value(str(dtype))
    return _ENCODERS.get(kind)


def _is_supported(dtype: Any, is_inner: bool = False) -> bool:
    if dtype == pl.Struct:
        return all(_is_supported(field.dtype, True) for field in dtype.fields)
    if dtype in (pl.List, pl.Array):
        return _is_supported(dtype.inner, True)
    # An inner Enum would come back as a Categorical, which sorts otherwise.
    return str(dtype) not in ("Object", "Int128", "UInt128") and not (is_inner and dtype == pl.Enum)


def _encode_series(writer: Writer, series: Any) -> Node:
    if not importlib.util.find_spec("pyarrow"):
        raise Unencodable("a polars column needs pyarrow; install it, or convert with to_dicts()")
    if not _is_supported(series.dtype):
        raise Unencodable(f"its dtype, {series.dtype}, is not supported; convert it with cast()")
    is_enum = series.dtype == pl.Enum
    categories = writer.values(series.dtype.categories.to_list()) if is_enum else None
    return ["polars.series", series.name, writer.value(series.to_arrow()), categories]


def _build_series(reader: Reader, name: Node, values: Node, categories: Node) -> Any:
    import pyarrow as pa

    if not isinstance(array := reader.value(values), pa.Array):
        raise MalformedValue("the value is damaged: a column is not an array")
    try:
        series = pl.Series(exactly(str, name), array)
        if categories is None:
            return series
        listed = [exactly(str, one) for one in reader.values(categories)]
        return series.cast(pl.String).cast(pl.Enum(listed))
    except pl.exceptions.PanicException as error:  # It is no `Exception`.
        raise ValueError(str(error)) from None


def _build_frame(reader: Reader, nodes: Node) -> Any:
    columns = [exactly(pl.Series, column) for column in reader.values(nodes)]
    if len({len(column) for column in columns}) > 1:
        raise MalformedValue("the value is damaged: a frame's columns differ in length")
    if len(named := {column.name: column for column in columns}) < len(columns):
        raise MalformedValue("the value is damaged: two of a frame's columns have one name")
    return pl.DataFrame(named)  # From a list, a column called "" would be renamed.


def _refuse_lazy(writer: Writer, frame: Any) -> Node:
    raise Unencodable("a LazyFrame is a plan, not data; call collect()")


_ENCODERS: dict[type, Encoder] = {
    pl.Series: _encode_series,
    pl.DataFrame: lambda w, v: ["polars.frame", w.values(v.get_columns(), v.columns)],
    pl.LazyFrame: _refuse_lazy,
    pl.Schema: lambda w, v: w.value(dict(v)),
}
BUILDERS: dict[str, Builder] = {"polars.series": _build_series, "polars.frame": _build_frame}

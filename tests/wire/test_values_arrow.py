from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal

import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pysb_kernel.wire.values import MalformedValue, Unencodable, encode
from tests.support.codec import cross, decode_node
from tests.support.json_values import damaged

COLUMNS = {
    "int": pa.array([1, None, 2**62 + 1]),
    "float": pa.array([0.5, -0.0, None], pa.float32()),
    "flags": pa.array([True, None, False]),
    "nothing": pa.nulls(3),
    "text": pa.array(["é", None, ""]),
    "view": pa.array(["a long text, which lies outside its view", None, "b"], pa.string_view()),
    "bytes": pa.array([b"\xff", b"", None], pa.large_binary()),
    "code": pa.array([b"ab", None, b"cd"], pa.binary(2)),
    "instant": pa.array([1, None, 10**18 + 1], pa.timestamp("ns", "Europe/Paris")),
    "date": pa.array([date(2024, 2, 29), None, date.min]),
    "time": pa.array([time(1, 2, 3, 4), None, time()]),
    "duration": pa.array([timedelta(1), None, timedelta(0)]),
    "decimal": pa.array([Decimal("1.10"), None, Decimal("-3.00")]),
    "category": pa.array(["b", None, "a"]).dictionary_encode(),
    "list": pa.array([[1, None], None, []]),
    "pairs": pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int8(), 2)),
    "struct": pa.array([{"a": ["x"], "b": 1}, None, {"a": None, "b": 2}]),
}
TABLE = pa.table(COLUMNS)
TABLES = {
    "whole": TABLE,
    "a slice": TABLE.slice(1),
    "no rows": TABLE.slice(0, 0),
    "two chunks": pa.concat_tables([TABLE, TABLE]),
    "a batch": TABLE.to_batches()[0],
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_table_comes_back_exactly(table):
    back = cross(table)
    assert type(back) is type(table) and back.equals(table)


@pytest.mark.parametrize("rows", [3, 0])
def test_a_polars_frame_comes_back_exactly(rows):
    frame = pl.from_arrow(TABLE).with_columns(
        grade=pl.Series(["b", None, "a"], dtype=pl.Enum(["c", "b", "a"]))
    )
    polars.testing.assert_frame_equal(cross(frame.head(rows)), frame.head(rows), check_exact=True)
    assert cross(frame.schema)["int"] == "Int64"


def test_arrow_columns_of_pandas_come_back_exactly():
    frame = TABLE.drop_columns("view").to_pandas(types_mapper=pd.ArrowDtype)
    back = cross(frame)
    assert list(back.dtypes) == list(frame.dtypes) and pa.table(back).equals(pa.table(frame))


def test_what_a_slice_or_a_null_hides_does_not_cross():
    hidden = pa.array([b"secret", b"public", b"secret"], pa.binary(6))
    masked = pa.Array.from_buffers(hidden.type, 3, [pa.py_buffer(b"\2"), hidden.buffers()[1]])
    for array in (hidden[1:2], hidden.cast(pa.binary())[1:2], masked):
        sent = b"".join(encode(array)[1])
        assert b"public" in sent and b"secret" not in sent


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (pl.LazyFrame(), "collect"),
        (pl.DataFrame({"a": pl.Series([object()], dtype=pl.Object)}), r"value\['a'\].*Object"),
        (pl.Series([[1]], dtype=pl.List(pl.Int128)), "Int128"),
        (pl.Series([["a"]], dtype=pl.List(pl.Enum(["b", "a"]))), "Enum"),
        (pa.DictionaryArray.from_arrays([0], [[1]]), "cast"),
        (pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())), "cast"),
    ],
)
def test_what_is_not_data_is_named(value, reason):
    with pytest.raises(Unencodable, match=reason):
        encode(value)


def test_a_polars_column_keeps_an_empty_name():
    assert cross(pl.DataFrame({"": [1], "b": [2]})).columns == ["", "b"]


@pytest.mark.parametrize("kind", [pa.string(), pa.binary_view(), pa.binary(10**5)])
def test_a_small_dictionary_cannot_stand_for_a_huge_column(kind):
    picks = pa.repeat(pa.scalar(0, pa.int8()), 10**5)
    array = pa.DictionaryArray.from_arrays(picks, pa.array([b"a" * 10**5], kind))
    with pytest.raises(MalformedValue, match="4 GiB"):
        cross(array)
    assert cross(array[:9]).to_pylist() == array[:9].to_pylist()


def test_a_dictionary_of_lists_is_refused():
    (picks, _), (lists, buffers) = encode(pa.nulls(0, pa.int8())), encode(pa.array([[1]]))
    node = ["arrow.array", "dictionary", 0, None, picks["value"], lists["value"], False]
    with pytest.raises(MalformedValue, match="nested"):
        decode_node(node, *buffers)


def vector(dtype, length, size):
    return ["numpy.array", dtype, [length], "C", size]


def text(lengths, data):
    parts = vector("<i8", len(lengths), 8 * len(lengths)), vector("|u1", len(data), len(data))
    blob = b"".join(one.to_bytes(8, "little", signed=True) for one in lengths) + data
    return ["arrow.array", "variable", len(lengths), None, "large_string", *parts], blob


HOSTILE = {
    "text past its bytes": (*text([5], b"a"), "length"),
    "a length below zero": (*text([-1, 2], b"a"), "length"),
    "text that is not UTF-8": (*text([1], b"\xff"), "UTF8"),
    "rows with no bytes": (["arrow.array", "null", 10**12, None], b"", "no bytes"),
    "an empty struct": (["arrow.array", "struct", 10**12, None, [], []], b"", "items"),
    "numbers past their bytes": (
        ["arrow.array", "fixed", 9, None, ["int64"], vector("|u1", 1, 1)],
        b"a",
        "match",
    ),
}


@pytest.mark.parametrize(("node", "blob", "reason"), HOSTILE.values(), ids=HOSTILE)
def test_hostile_input_is_refused(node, blob, reason):
    with pytest.raises(MalformedValue, match=reason):
        decode_node(node, blob)


SEEDS = [*COLUMNS.values(), *pl.from_arrow(TABLE).get_columns()]


@settings(max_examples=400)
@given(st.integers(0, len(SEEDS) - 1), st.data())
def test_damage_gives_data_or_a_refusal(seed, data):
    encoded, buffers = encode(SEEDS[seed])
    with suppress(MalformedValue):
        encode(decode_node(data.draw(damaged(encoded["value"])), *buffers))

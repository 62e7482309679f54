from contextlib import suppress
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas import testing

from pysb_kernel.wire import values_pandas
from pysb_kernel.wire.values import MalformedValue, Unencodable, decode, encode
from tests.support.codec import cross, decode_node
from tests.support.json_values import damaged

AUTUMN = pd.date_range("2024-10-27 01:00", periods=3, freq="h", tz="Europe/Paris")
COLUMNS = {
    "int": np.array([1, 2, 3], "i2"),
    "float": [0.5, np.nan, -np.inf],
    "bool": [True, False, True],
    "text": ["a", None, "é"],
    "string": pd.array(["a", None, ""], "string"),
    "text as objects": pd.Index(["a", "b", "c"], dtype=object),
    "times as objects": pd.Index(list(AUTUMN), dtype=object),
    "objects": [date(2024, 1, 2), Decimal("1.10"), (1, pd.NA)],
    "Int64": pd.array([2**62 + 1, None, 3], "Int64"),
    "Float32": pd.array([0.5, None, 3], "Float32"),
    "boolean": pd.array([True, None, False]),
    "category": pd.Categorical(["b", None, "a"], ["b", "a", "unused"], ordered=True),
    "cut": pd.cut([1, 5, 9], 2),
    "naive": pd.to_datetime(["2024-01-01", None, "1500-01-01"]).as_unit("s"),
    "zoned": AUTUMN,
    "durations": pd.to_timedelta([1, None, 3], unit="ns"),
    "periods": pd.PeriodIndex(["2024Q1", None, "2024Q3"], freq="Q-MAR"),
    "intervals": pd.interval_range(0, 3, closed="both"),
}
INDEXES = {
    **{
        name: pd.Index(column, name=(name, 1), tupleize_cols=False)
        for name, column in COLUMNS.items()
    },
    "range": pd.RangeIndex(9, 0, -3, name="n"),
    "repeats": pd.Index([1, 1, 1]),
    "business days": pd.bdate_range("2024-01-05", periods=3),
    "months": pd.date_range("2024-01-31", periods=3, freq="2ME"),
    "steps": pd.timedelta_range(0, periods=3, freq="90s"),
    "levels": pd.MultiIndex.from_arrays([["a", "a", None], AUTUMN], names=["k", None]),
}
MIXED = pd.DataFrame({name: pd.Series(column) for name, column in COLUMNS.items()})
MIXED.attrs = {"unit": "m"}
FRAMES = {
    "every dtype": MIXED,
    "no rows": MIXED.iloc[:0],
    "no columns": MIXED.iloc[:, :0],
    "nothing": pd.DataFrame(),
    "one dtype": pd.DataFrame(np.arange(6.0).reshape(3, 2)),
    "repeated labels": pd.DataFrame([[1, "a"], [2, "b"]], index=[0, 0], columns=["x", "x"]),
    "grouped": MIXED.groupby(["bool", "int"]).agg({"float": ["min", "max"]}),
    "wide": pd.DataFrame({n: [n if n % 2 else n / 2] for n in range(150)}),
}
SCALARS = [
    pd.NA,
    pd.NaT,
    *AUTUMN,
    pd.Timestamp(1),
    pd.Timedelta(1),
    pd.Period("2024-03"),
    pd.Interval(0, 1.5),
]


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_a_frame_comes_back_exactly(frame):
    back = cross(frame)
    testing.assert_frame_equal(back, frame, True, True, True, check_exact=True)
    assert back.attrs == frame.attrs


@pytest.mark.parametrize("name", COLUMNS)
def test_a_series_comes_back_exactly_and_writable(name):
    back = cross(MIXED[name])
    testing.assert_series_equal(back, MIXED[name], check_index_type=True, check_exact=True)
    back.iloc[0] = back.iloc[2]


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_an_index_comes_back_exactly(index):
    back = cross(pd.Series([1, 2, 3], index)).index
    testing.assert_index_equal(back, index, exact=True)
    assert getattr(back, "freq", None) == getattr(index, "freq", None)


@pytest.mark.parametrize("value", SCALARS, ids=repr)
def test_a_scalar_comes_back_exactly(value):
    assert repr(cross(value)) == repr(value)


@pytest.mark.parametrize("name", ["one dtype", "every dtype"])
def test_a_frame_is_writable_and_apart_from_its_original(name):
    back = decode(*encode(FRAMES[name]))
    back.iloc[0, 0] = 99
    assert FRAMES[name].iloc[0, 0] != 99


NOT_DATA = {
    "a cell": (pd.DataFrame({"a": [1, 2], "b": [1, len]}), r"value\['b'\]\[1\]"),
    "a dtype": (pd.Series(pd.arrays.SparseArray([1])), r"Sparse.*astype"),
    "a group": (MIXED.groupby("int"), "DataFrameGroupBy"),
    "categories": (pd.Categorical([], range(6000, 0, -1)), "5,000 categories"),
}


@pytest.mark.parametrize(("value", "reason"), NOT_DATA.values(), ids=NOT_DATA)
def test_what_is_not_data_is_named(value, reason):
    with pytest.raises(Unencodable, match=reason):
        encode(value)


ENDLESS = ["pandas.range", None, 0, 10**15, 1]
SHORT = ["pandas.range", None, 0, 1, 1]
EMPTY = ["pandas.range", None, 0, 0, 1]
ATTRS = ["dict", [], []]
SEVEN = ["numpy.array", "|i1", [1], "C", 1]
HOSTILE = {
    "endless rows with no columns": (["pandas.frame", ENDLESS, ATTRS, EMPTY, []], "items"),
    "a scalar spread over rows": (["pandas.series", ENDLESS, ATTRS, None, 1], "not an array"),
    "one item spread over rows": (["pandas.series", ENDLESS, ATTRS, None, SEVEN], "not match"),
    "endless intervals": (["pandas.intervals", ENDLESS, ENDLESS, "left"], "items"),
    "endless categories": (["pandas.categorical", ENDLESS, SEVEN, False], "items"),
    "a code past its categories": (["pandas.categorical", SHORT, SEVEN, False], "codes"),
    "a code past its level": (["pandas.levels", [None], [SHORT], [SEVEN]], "codes"),
    "a frequency of nothing": (["pandas.period", 1, "0D"], "frequency"),
    "a zone as text": (["pandas.timestamp", ["numpy.scalar", "|i1", [], "C", 1], "UTC"], "damaged"),
}


@pytest.mark.parametrize(("node", "reason"), HOSTILE.values(), ids=HOSTILE)
def test_hostile_input_is_refused(node, reason):
    with pytest.raises(MalformedValue, match=reason):
        decode_node(node, b"\7")


def test_many_categories_cross_only_if_they_cannot_flood_a_hash_table(monkeypatch):
    unsorted = encode(pd.Categorical([], [3, 1, 2]))
    monkeypatch.setattr(values_pandas, "MAX_UNSORTED_CATEGORIES", 2)
    for categories in ([1, 2, 3], ["c", "a", "b"]):
        assert list(cross(pd.Categorical([], categories)).categories) == categories
    with pytest.raises(MalformedValue, match="unsorted"):
        decode(*unsorted)
    repeated, buffers = encode([pd.Index([1, 2, 2]), np.zeros(0, "i1")])
    with pytest.raises(MalformedValue, match="unsorted"):
        decode_node(["pandas.categorical", *repeated["value"][1], False], *buffers)


SEEDS = [*(MIXED[[name, "int"]] for name in list(COLUMNS)[1:]), *INDEXES.values(), *SCALARS]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=200)
@given(st.integers(0, len(SEEDS) - 1), st.data())
def test_damage_gives_data_or_a_refusal(seed, data):
    encoded, buffers = encode(SEEDS[seed])
    with suppress(MalformedValue):
        encode(decode_node(data.draw(damaged(encoded["value"])), *buffers))

import dataclasses
import enum
import gc
import pickle
import time
import weakref
from collections import namedtuple
from datetime import datetime, timedelta
from types import MappingProxyType, SimpleNamespace

import dateutil.parser
import dateutil.tz
import numpy as np
import pandas as pd
import pytest

from pysb_kernel.wire.values import MalformedValue, Unencodable, decode, encode
from tests.support.codec import cross, decode_node

Size = enum.Enum("Size", {"SMALL": "s", "LARGE": (1, 2)})
Stats = namedtuple("Stats", "count index")


@dataclasses.dataclass
class Order:
    size: object
    lines: list


FRAME = pd.DataFrame({"a": [1], "b": pd.array([1], "Int8")})
PLAIN = {
    "a dataclass": (
        Order(Size.SMALL, [Order(1, [])]),
        {"size": "s", "lines": [{"size": 1, "lines": []}]},
    ),
    "enums": ({Size.LARGE: enum.IntFlag("Bits", "A B")(3)}, {(1, 2): 3}),
    "views": ([{1: 2}.keys(), {1: 2}.values(), {1: 2}.items()], [[1], [2], [(1, 2)]]),
    "mappings": ([MappingProxyType({1: 2}), SimpleNamespace(a=1)], [{1: 2}, {"a": 1}]),
    "dtypes": (FRAME.dtypes.to_dict(), {"a": "int64", "b": "Int8"}),
}


@pytest.mark.parametrize(("value", "plain"), PLAIN.values(), ids=PLAIN)
def test_a_holder_of_data_comes_back_as_that_data(value, plain):
    assert repr(cross(value)) == repr(plain)


def test_dtypes_and_the_array_of_a_series():
    assert cross(FRAME.dtypes).to_dict() == {"a": "int64", "b": "Int8"}
    assert cross(FRAME["a"].array).tolist() == [1]


def test_what_a_dataclass_holds_must_be_data():
    with pytest.raises(Unencodable, match=r"value\['lines'\]\[0\]"):
        encode(Order(1, [len]))


@pytest.mark.parametrize("function", [np.linalg.eig, np.linalg.svd, np.linalg.qr])
def test_numpys_results_keep_their_names(function):
    result = function(np.array([[2.0, 1], [1, 3]]))
    back = cross(result)
    assert back._fields == result._fields and len(back) == len(result)
    assert all((getattr(back, name) == getattr(result, name)).all() for name in result._fields)


def test_a_named_tuple_is_a_tuple_that_can_be_sent_on():
    back = pickle.loads(pickle.dumps(cross(cross(Stats(3, [4])))))
    assert (back, back.count, back.index, repr(back)) == ((3, [4]), 3, [4], repr(Stats(3, [4])))
    assert cross(time.gmtime(0)).tm_year == 1970


def test_a_field_cannot_take_a_special_name():
    back = decode_node(["named", "P", ["__class__", "_fields"], [1, 2]])
    assert isinstance(back, tuple) and back._fields == ("__class__", "_fields")


PARIS = dateutil.tz.gettz("Europe/Paris")
MOMENTS = [
    pd.Timestamp("Jan 5 2020 10:00 +0200"),
    pd.Timestamp("2020-07-05 10:00", tz=PARIS),
    dateutil.parser.parse("2020-01-05T10:00Z"),
    dateutil.parser.parse("2020-01-05T10:00-03:30"),
    datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
    datetime(2024, 7, 1, tzinfo=dateutil.tz.tzlocal()),
    datetime(2024, 7, 1, tzinfo=dateutil.tz.tzstr("EST5EDT")),
]


@pytest.mark.parametrize("moment", MOMENTS, ids=str)
def test_a_moment_keeps_its_instant_and_offset(moment):
    back = cross(moment)
    assert (type(back), back.isoformat()) == (type(moment), moment.isoformat())


@pytest.mark.parametrize("zone", [PARIS, dateutil.tz.tzoffset(None, timedelta(hours=2))])
def test_a_column_keeps_a_zone_of_dateutil(zone):
    series = pd.Series(pd.date_range("2024-01-01", periods=3, freq="100D", tz=zone))
    assert list(map(str, cross(series))) == list(map(str, series))


def test_objects_can_cross_as_references():
    kept = []
    value = [Order(1, []), {"a": Size.SMALL}, Stats(1, len)]
    encoded = encode(value, lambda one: kept.append(one) or len(kept) - 1)
    assert decode(*encoded, kept.__getitem__) == value and len(kept) == 3


@pytest.mark.parametrize("value", [{Size.SMALL: 1, "s": 2}, {Size.SMALL, "s"}])
def test_keys_that_become_equal_are_not_merged_in_silence(value):
    with pytest.raises(MalformedValue, match="equal as plain data"):
        cross(value)


def test_a_dataclass_that_is_a_list_does_not_lose_its_items():
    with pytest.raises(Unencodable, match="plain list"):
        encode(dataclasses.make_dataclass("Stack", [], bases=(list,))())


def test_the_class_of_a_named_tuple_goes_with_its_value():
    kind = weakref.ref(type(decode_node(["named", "Once", ["a"], [1]])))
    gc.collect()
    assert kind() is None

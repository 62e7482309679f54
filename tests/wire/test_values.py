import math
import struct
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePath
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pysb_kernel.wire import values_stream
from pysb_kernel.wire.values import MalformedValue, Unencodable, decode, encode
from tests.support.codec import cross, decode_node
from tests.support.json_values import JSON, damaged

PARIS = ZoneInfo("Europe/Paris")
EXAMPLES = [
    *(None, True, 0, 1.0, -0.0, math.inf, -math.inf, math.nan, 2**63, -(2**63), -(10**400), ...),
    *("", "é\0", "\ud83d\ude00", b"", b"\0\xff", bytearray(b"a"), complex(-0.0, math.inf)),
    *([], (), {}, set(), frozenset({1}), ["int", 1], {1: "a", (2, None): [b"b"], "1": {3.5}}),
    *(OrderedDict(b=1, a=2), Counter("abb"), defaultdict(list, a=[1]), deque([1], maxlen=3)),
    *(
        range(10**30, 0, -3),
        slice(1, None),
        Fraction(-2, 6),
        UUID(int=7),
        Path("/a"),
        PurePath("b"),
    ),
    *(Decimal("1.10"), Decimal("-0E+5"), Decimal("sNaN12"), Decimal("1e999999")),
    *(date.min, timedelta.min, time(1, 2, 3, 4, UTC), datetime.max, PARIS),
    datetime(2024, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
    datetime(2024, 1, 1, tzinfo=timezone(timedelta(hours=-3, seconds=1), "Mine")),
]

_ZONES = st.sampled_from([None, UTC, PARIS])
_KEYS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(st.characters()),
    st.binary(),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.dates(),
    st.times(timezones=_ZONES),
    st.datetimes(timezones=_ZONES),
    st.timedeltas(),
)
VALUES = st.recursive(
    _KEYS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(_KEYS, inner, max_size=3)
    ),
    max_leaves=8,
)


def nested(depth: int) -> list[object]:
    value: list[object] = []
    for _ in range(depth - 1):
        value = [value]
    return value


@pytest.mark.parametrize("value", EXAMPLES, ids=lambda value: ascii(value)[:30])
def test_a_value_comes_back_exactly(value):
    back = cross(value)
    assert (type(back), ascii(back)) == (type(value), ascii(value))


@given(VALUES)
def test_any_data_comes_back_exactly(value):
    assert ascii(cross(value)) == ascii(value)


def test_a_nan_keeps_its_bits():
    bits = bytes.fromhex("fff8000000000123")
    assert struct.pack("!d", cross(struct.unpack("!d", bits)[0])) == bits


LARGE = {
    "an integer past the limit on digits": lambda: 7**100_000,
    "text": lambda: "é" * 100_000,
    "more small blobs than a frame has buffers": lambda: [b"%d" % n for n in range(10_000)],
    "large and small blobs mixed": lambda: [b"a", b"b" * 70_000, b"c", b"d" * 70_000, b""],
    "many texts": lambda: [None if n % 7 == 0 else f"é\ud83d{n}" for n in range(50_000)],
    "many texts with a NUL": lambda: ["a\0b", *"c" * 2000],
    "many texts as keys": lambda: {str(n): str(n) for n in range(2000)},
    "many keys": lambda: dict.fromkeys(range(200_000)),
    "keys that collide by nature": lambda: {2**n for n in range(3000)},
    "the deepest allowed": lambda: nested(values_stream.MAX_DEPTH),
}


@pytest.mark.parametrize("make", LARGE.values(), ids=LARGE)
def test_a_large_value_comes_back(make):
    assert cross(make()) == make()


def test_plain_values_import_neither_numpy_nor_pandas():
    code = (
        "import sys; from pysb_kernel.wire.values import *; decode(*encode([1, b'a', {2: 3j}]));"
        "print({'numpy', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def circular() -> list[object]:
    value: list[object] = []
    value.append(value)
    return value


NOT_DATA = {
    "function": ({"a": [1, len]}, r"value\['a'\]\[1\] .* builtin_function_or_method"),
    "key": ({object(): 1}, r"value\.keys\(\)\[0\] .* object"),
    "subclass": (type("Stack", (list,), {})(), "Stack, is not data; convert it to a plain list"),
    "factory": (defaultdict(lambda: 1), "default factory is code"),
    "own zone": (time(tzinfo=tzinfo()), r"value\.tzinfo .* tzinfo"),
    "cycle": (circular(), "contains itself"),
    "depth": (nested(values_stream.MAX_DEPTH + 1), "more than 100 deep"),
    "one text many times": (["a" * 60_000] * 20_000, "1 GiB"),
}


@pytest.mark.parametrize(("value", "reason"), NOT_DATA.values(), ids=NOT_DATA)
def test_what_is_not_data_is_named(value, reason):
    with pytest.raises(Unencodable, match=reason):
        encode(value)


def test_both_directions_keep_the_limit_on_items(monkeypatch):
    encoded = encode([0] * 2000)
    monkeypatch.setattr(values_stream, "MAX_ITEMS", 1000)
    doubled: list[object] = []
    for _ in range(60):
        doubled = [doubled, doubled]
    with pytest.raises(Unencodable, match="items"):
        encode(doubled)
    with pytest.raises(MalformedValue, match="items"):
        decode(*encoded)


def deep_node(depth: int) -> object:
    node: object = 0
    for _ in range(depth):
        node = ["list", [node]]
    return node


HOSTILE = {
    "a name as a tag": (["os.system", "true"], [], "unknown tag"),
    "a library's name as a tag": (["numpy.load", "a"], [], "unknown tag"),
    "a name as a factory": (["defaultdict", "eval", [], []], [], "damaged"),
    "a path as a zone": (["zone", "../../etc/passwd"], [], "zone's name"),
    "an object": ({"a": 1}, [], "found dict"),
    "depth": (deep_node(5000), [], "100 deep"),
    "one buffer twice": (["list", [["bytes", -1], ["bytes", -1]]], [b"a"], "not sent"),
    "one buffer in two ways": (["list", [["bytes", -1], ["bytes", 1]]], [b"a"], "does not match"),
    "a size without bytes": (["bytearray", 10**12], [b"a"], "not sent"),
    "a spare buffer": (1, [b"a"], "does not match"),
    "an unhashable key": (["set", [["list", []]]], [], "unhashable"),
    "more keys than values": (["dict", [1, 2], [1]], [], "damaged"),
    "a huge key": (["set", [["int", -1]]], [b"\1" * 10**6], "2,048 bytes"),
    "a huge fraction": (["Fraction", [["int", -1], 3]], [b"\1" * 10**6], "2,048 bytes"),
    "a fraction as text": (["Fraction", ["1e999999999", 1]], [], "found str"),
    "texts of one byte each": (
        ["list", {"text": -1, "places": [], "others": []}],
        [bytes(3 * 10**7)],
        "items",
    ),
    "a reference": (["reference", 1], [], "unknown tag"),
    "code as a field": (["named", "P", ["x): 1 #"], [1]], [], "names"),
    "a bad date": (["date", 2023, 2, 30], [], "damaged"),
}


@pytest.mark.parametrize(("node", "buffers", "reason"), HOSTILE.values(), ids=HOSTILE)
def test_hostile_input_is_refused(node, buffers, reason):
    with pytest.raises(MalformedValue, match=reason):
        decode_node(node, *buffers)


@pytest.mark.parametrize("encoded", [None, [], {"value": 1}, {"version": 2, "value": 1}])
def test_another_format_is_refused(encoded):
    with pytest.raises(MalformedValue):
        decode(encoded)


@pytest.mark.parametrize("tag", ["set", "dict"])
def test_colliding_keys_are_refused_long_before_they_are_all_inserted(tag, monkeypatch):
    monkeypatch.setattr(values_stream, "HASHING_SECONDS", 0.05)
    keys = [n * sys.hash_info.modulus for n in range(100_000)]
    node = [tag, keys, keys] if tag == "dict" else [tag, keys]
    with pytest.raises(MalformedValue, match="collide"):
        decode_node(node)


@settings(max_examples=300)
@given(st.sampled_from(EXAMPLES), st.data())
def test_damage_gives_data_or_a_refusal(value, data):
    encoded, buffers = encode([value, b"ab"])
    with suppress(MalformedValue):
        encode(decode_node(data.draw(damaged(encoded["value"], JSON)), *buffers))

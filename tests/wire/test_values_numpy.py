from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from pysb_kernel.wire.values import MalformedValue, Unencodable, decode, encode
from tests.support.codec import cross, decode_node
from tests.support.json_values import damaged

GRID = np.arange(24.0).reshape(2, 3, 4)
PADDED = np.dtype([("a", "u1"), ("b", ">f8", (2,)), ("c", [("d", "U2")])], align=True)
EXAMPLES = {
    "C order": GRID,
    "Fortran order": np.asfortranarray(GRID),
    "strided": GRID[::-1, :, ::2],
    "strided vector": np.arange(9)[::2],
    "broadcast": np.broadcast_to(1, (2, 3)),
    "no dimensions": np.array(1.5),
    "empty": np.empty((3, 0, 2), "i2"),
    "long double": np.array([1 / 3], np.longdouble),
    "times": np.array(["2024-01-01", "NaT"], "M8[10s]"),
    "padded records": np.zeros(2, PADDED),
    "objects": np.array([[1, "a"], [None, (2, 3)]], object),
    "objects that are lists": np.fromiter([[1, 2], [3, 4]], object),
    "strings of any length": np.array(["a", "é" * 40], "T"),
    "masked": np.ma.array([1, 2], mask=[0, 1], fill_value=7),
    "masked with no mask": np.ma.array([1.0]),
    **{
        repr(scalar): scalar
        for scalar in (
            *(np.float32(0.1), np.float64("nan"), np.uint64(2**64 - 1), np.True_, np.complex64(1j)),
            *(np.str_(""), np.str_("a\0"), np.bytes_(b"a\0"), np.timedelta64(3, "D")),
        )
    },
}


@pytest.mark.parametrize("value", EXAMPLES.values(), ids=EXAMPLES)
def test_a_value_comes_back_exactly(value):
    back = cross(value)
    assert (type(back), back.dtype, back.shape) == (type(value), value.dtype, value.shape)
    assert repr(back) == repr(value)
    assert np.isfortran(back) == np.isfortran(value)


@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.array_dtypes(max_size=3),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    )
)
def test_any_array_comes_back_with_its_bytes_and_writable(array):
    back = cross([b"a", array])[1]
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert back.flags.writeable and back.flags.aligned


def test_a_large_array_is_not_copied_needlessly():
    array = np.arange(100_000.0)
    encoded, [buffer] = encode(array)
    assert np.shares_memory(np.asarray(buffer), array)
    assert not np.shares_memory(decode(encoded, [buffer]), array)
    received = memoryview(bytearray(buffer))
    assert np.shares_memory(decode(encoded, [received]), np.asarray(received))


NOT_DATA = {
    "an object inside": (np.array([1, len], object), r"value\[1\]"),
    "an object field": (np.zeros(1, [("a", "O")]), "dtype"),
    "a subclass": (np.zeros(1, [("a", "i4")]).view(np.recarray), "recarray"),
    "a fill value": (np.ma.array([None], fill_value=Ellipsis), "fill value"),
    "a huge broadcast": (np.broadcast_to(1, (10**6, 10**6)), "1 GiB"),
}


@pytest.mark.parametrize(("value", "reason"), NOT_DATA.values(), ids=NOT_DATA)
def test_what_is_not_data_is_named(value, reason):
    with pytest.raises(Unencodable, match=reason):
        encode(value)


def record(*fields: tuple[str, int]) -> list[object]:
    formats, offsets = map(list, zip(*fields, strict=True))
    labels = {"names": list("ab"[: len(fields)]), "titles": [None] * len(fields)}
    return ["fields", {**labels, "formats": formats, "offsets": offsets, "itemsize": 8}, False]


HOSTILE = {
    "pointers": ("|O8", [1], "dtype"),
    "pointers in a field": (record(("O", 0)), [1], "dtype"),
    "pointers in a list of dtypes": ("<i4,O", [1], "dtype"),
    "string pointers": ("T", [1], "dtype"),
    "items of no size": ("|V0", [10**9], "dtype"),
    "a unit of no length": ("<M8[0s]", [1], "dtype"),
    "overlapping fields": (record(("<i8", 0), ("<i8", 0)), [1], "dtype"),
    "a field past the end": (record(("<i8", 4)), [1], "damaged"),
    "more items than bytes": ("<i8", [10**9], "does not match"),
    "an inferred length": ("<i8", [-1], "shape"),
    "endless empty rows": ("<i8", [10**9, 0], "items"),
    "text that is not Unicode": ("<U2", [1], "Unicode"),
    "a field that is not Unicode": (record((">U2", 0)), [1], "Unicode"),
}


@pytest.mark.parametrize(("dtype", "shape", "reason"), HOSTILE.values(), ids=HOSTILE)
def test_a_hostile_array_is_refused(dtype, shape, reason):
    with pytest.raises(MalformedValue, match=reason):
        decode_node(["numpy.array", dtype, shape, "C", 8], b"\xff" * 8)


NOTHING = ["numpy.array", "<i8", [0], "C", 0]
LONG = ["range", [0, 30_000_000, 1]]
SWELLING = {
    "a range as a fill value": (["numpy.masked", NOTHING, None, LONG], "fill value"),
    "a range that a scalar key may meet": (["set", [["tuple", [LONG]]]], "items"),
    "no items of a great size": (["numpy.array", "<U99999999", [0], "C", 0], "items"),
}


@pytest.mark.parametrize(("node", "reason"), SWELLING.values(), ids=SWELLING)
def test_what_numpy_would_spell_out_is_refused(node, reason):
    with pytest.raises(MalformedValue, match=reason):
        decode_node(node)


def test_a_view_of_some_fields_does_not_carry_the_others():
    people = np.array([(1, b"secret", 2)], [("a", "i4"), ("b", "S6"), ("c", "i4")])
    for value in (people[["a", "c"]], people[["a", "c"]][0]):
        encoded, buffers = encode(value)
        assert b"secret" not in b"".join(buffers)
        assert decode(encoded, buffers).tolist() == value.tolist()


@settings(max_examples=200)
@given(st.sampled_from(sorted(EXAMPLES)), st.data())
def test_damage_gives_data_or_a_refusal(name, data):
    encoded, buffers = encode(EXAMPLES[name])
    with suppress(MalformedValue):
        encode(decode_node(data.draw(damaged(encoded["value"])), *buffers))

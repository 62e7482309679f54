import json
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pysb_kernel.wire import frames
from pysb_kernel.wire.frames import FrameError, FrameReader
from tests.support.json_values import JSON

MESSAGES = st.dictionaries(st.text(max_size=5), JSON, max_size=3)
# Some are longer than the reader's scratch space, so that both of its paths are taken.
BUFFERS = st.lists(st.binary(max_size=20) | st.integers(65_000, 66_000).map(bytes), max_size=3)


def raw(text: bytes, *sizes: int, claimed: int | None = None) -> bytes:
    length = len(text) if claimed is None else claimed
    return struct.pack(f"!IH{len(sizes)}I", length, len(sizes), *sizes) + text


@settings(max_examples=40)
@given(
    st.lists(st.tuples(MESSAGES, BUFFERS), max_size=4), st.lists(st.integers(1, 70_000), max_size=6)
)
def test_frames_survive_any_split(sent, cuts):
    stream = b"".join(piece for frame in sent for piece in frames.encode(*frame))
    reader, received = FrameReader(), []
    for cut in [*cuts, len(stream)]:
        received += reader.feed(stream[:cut])
        stream = stream[cut:]
    assert [(f.message, [bytes(b) for b in f.buffers]) for f in received] == sent


def outcome_of(stream) -> str:
    try:
        found = list(FrameReader().feed(stream))
    except FrameError:
        return "refused"
    if not found:
        return "unfinished"
    length, count = struct.unpack_from("!IH", stream)
    assert found[0].message == json.loads(stream[6 + 4 * count :][:length])
    return "read"


def test_a_changed_byte_gives_the_frame_that_it_now_spells_or_none():
    stream = b"".join(frames.encode({"a": [1.5, None, "b"]}, [b"abc"]))
    changes = [(at, bytes([byte])) for at in range(len(stream)) for byte in range(256)]
    outcomes = {outcome_of(stream[:at] + byte + stream[at + 1 :]) for at, byte in changes}
    assert outcomes == {"read", "refused", "unfinished"}


BAD = {
    "too much JSON, before it is sent": (raw(b"", claimed=frames.MAX_JSON_BYTES + 1), "128 MiB"),
    "too many buffers, before their sizes": (struct.pack("!IH", 2, 4097), "4,096"),
    "too many bytes, before they are sent": (raw(b"", 2**29, 2**29, 1), "1 GiB"),
    "no JSON": (raw(b""), "not valid JSON"),
    "not UTF-8": (raw(b'{"a":"\xff"}'), "not valid JSON"),
    "not a number": (raw(b'{"a":NaN}'), "not valid JSON"),
    "a number that overflows": (raw(b'{"a":-1e999}'), "not valid JSON"),
    "endless digits": (raw(b'{"a":' + b"9" * 100_000 + b"}"), "not valid JSON"),
    "endless nesting": (raw(b'{"a":' + b"[" * 1_000_000), "not valid JSON"),
    "not an object": (raw(b"[]"), "not a JSON object"),
}


@pytest.mark.parametrize(("data", "reason"), BAD.values(), ids=BAD)
def test_a_bad_frame_is_refused_with_its_cause(data, reason):
    with pytest.raises(FrameError, match=reason):
        list(FrameReader().feed(data))


def test_the_sender_keeps_the_same_limits():
    with pytest.raises(FrameError, match="4,096"):
        frames.encode({}, [b""] * (frames.MAX_BUFFERS + 1))

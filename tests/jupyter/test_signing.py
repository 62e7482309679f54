"""Our wire format agrees with jupyter_client's, and drops what that would drop."""

from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jupyter_client.session import Session

from pysb_kernel.jupyter.signing import Signer


def from_client(key=b"key", scheme="hmac-sha256"):
    client = Session(key=key, signature_scheme=scheme)
    return [*client.serialize(client.msg("a_request", {"é": 1}), b"who"), b"buffer"]


@pytest.mark.parametrize(
    ("key", "scheme"), [(b"k", "hmac-sha256"), (b"k", "hmac-sha512"), (b"", "hmac-sha256")]
)
def test_each_side_reads_the_other(key, scheme):
    before = datetime.now(UTC)
    signer, client = Signer(key, scheme), Session(key=key, signature_scheme=scheme)
    idents, request = signer.unpack(from_client(key, scheme))
    assert (idents, request["content"], request["buffers"]) == ([b"who"], {"é": 1}, [b"buffer"])
    packed = signer.pack([signer.header("a_reply"), request["header"], {}, {"é": 2}])
    reply = client.deserialize(client.feed_identities(packed)[1])
    assert (reply["content"], reply["parent_header"]["msg_type"]) == ({"é": 2}, "a_request")
    assert before <= reply["header"]["date"] <= datetime.now(UTC)


@pytest.mark.parametrize("key", [b"other", b""])
def test_a_message_under_another_key_or_none_is_dropped(key):
    with pytest.raises(ValueError, match="signature"):
        Signer(b"key", "hmac-sha256").unpack(from_client(key))


def test_a_replay_is_dropped():
    signer, pieces = Signer(b"key", "hmac-sha256"), from_client()
    signer.unpack(pieces)
    with pytest.raises(ValueError, match="replay"):
        signer.unpack(pieces)


@given(st.lists(st.sampled_from([b"<IDS|MSG>", b"", b"{}", b"[]", b"{", b"\xff"]), max_size=8))
def test_anything_else_is_a_value_error(pieces):
    with pytest.raises(ValueError):
        Signer(b"", "hmac-sha256").unpack(pieces)

"""The broker's readers of socket addresses and DNS queries, on hostile bytes."""

import errno
import socket
import struct

from hypothesis import given, settings
from hypothesis import strategies as st

from pysb_kernel.broker.inet.address import Endpoint, unpack
from pysb_kernel.broker.inet.names import Names, read_question
from pysb_kernel.policy.network_hosts import parse_address, parse_name

quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)
families = st.sampled_from([socket.AF_INET, socket.AF_INET6])
QUERY = b"\x12\x34\x01\x00\x00\x01" + bytes(6)


def query(name, kind=1):
    labels = b"".join(bytes([len(label)]) + label for label in name.split(b"."))
    return QUERY + labels + struct.pack("!BHH", 0, kind, 1)


@quick
@given(families, st.sampled_from([0, 1, 2, 10, 16]), st.binary(max_size=140), st.integers(0, 1))
def test_any_bytes_are_an_address_or_one_of_linux_errors(family, claimed, rest, cut):
    raw = (struct.pack("H", claimed) + rest)[cut:]
    try:
        endpoint = unpack(raw, family)
    except OSError as error:
        assert error.errno in (errno.EINVAL, errno.EAFNOSUPPORT)
    else:
        assert endpoint is None or unpack(endpoint.pack(family), family) == endpoint


@quick
@given(st.ip_addresses(v=4), st.integers(0, 65535))
def test_a_mapped_address_is_read_as_the_ipv4_one(address, port):
    raw = struct.pack("H", socket.AF_INET6) + port.to_bytes(2) + bytes(14) + b"\xff\xff"
    assert unpack(raw + address.packed, socket.AF_INET6) == Endpoint(address, port)


@quick
@given(st.binary(max_size=60) | st.binary(max_size=20).map(lambda name: query(name)[12:]))
def test_any_query_is_ignored_or_answered_and_names_only_a_host(rest):
    if question := read_question(QUERY + rest):
        assert question.name is None or parse_name(question.name) == question.name
        assert Names().answer(question)[:2] == QUERY[:2]


def test_a_stand_in_leads_back_to_its_name():
    names = Names()
    answers = [names.answer(read_question(query(name))) for name in (b"A.org", b"b.org", b"a.org")]
    addresses = [parse_address(socket.inet_ntoa(answer[-4:])) for answer in answers]
    assert list(map(names.host_of, addresses)) == ["a.org", "b.org", "a.org"]
    assert addresses[0] == addresses[2]

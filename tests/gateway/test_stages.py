"""What the gateway makes of the bytes on a connection, however they are split. No socket."""

import base64
import struct
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from io import BytesIO
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pysb_kernel.gateway import interface
from pysb_kernel.gateway.http_exchange import Exchange
from pysb_kernel.gateway.inspector import Inspector, RequestRefused
from pysb_kernel.gateway.masking import Mask, WebSocketMask
from pysb_kernel.gateway.opening import ACCESS_DENIED, MAX_FIRST_LINE, Opening
from pysb_kernel.gateway.relay import Lanes
from pysb_kernel.gateway.secrets import Secrets
from pysb_kernel.gateway.tls_hello import BadHello, HelloReader
from pysb_kernel.policy.network import parse_net_rule, parse_secret
from pysb_kernel.policy.network_decisions import Destination
from pysb_kernel.policy.network_hosts import parse_address, parse_host
from pysb_kernel.policy.network_routes import Route, policy_for
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.network.credentials import MissingSecret, Placeholders
from pysb_kernel.session.network.gateway_client import checked_objection
from tests.support.network import SECRET, client_hello

quick = settings(derandomize=True, deadline=None, max_examples=150, database=None)
any_split = pytest.mark.parametrize("size", [1, 7, 10**6])
KEY = parse_secret("KEY", {"hosts": ["a.org"]})
HELLO = client_hello("a.org")
GET = b"GET /v1/x HTTP/1.1\r\nHost: a.org\r\n\r\n"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"
V1_ONLY = {"host": "a.org", "paths": ["/v1/*"]}
ROUTE = Route(Destination("a.org", 443), parse_address("203.0.113.9"))


def policy_of(rule, secret, route=ROUTE):
    """`rule` may be a list. `secret` is True, False, or the host of the secret."""
    key = KEY if isinstance(secret, bool) else parse_secret("KEY", {"hosts": [secret]})
    rules = tuple(map(parse_net_rule, rule if isinstance(rule, list) else [rule]))
    return policy_for(Profile("p", net=rules, secrets=(key,) if secret else ()), route)


class Wire:
    def __init__(self, rule="a.org", *, secret=False, tls=True, size=10**6, route=ROUTE):
        secrets, policy = Secrets(), policy_of(rule, secret, route)
        interface.load(policy.extras)
        (known,) = Placeholders({"KEY": SECRET}).with_values([KEY])
        secrets.add(*known)
        self.placeholder = known[2].encode()
        self.objections, self.lanes, self.size = [], Lanes(), size
        inspector = self.inspector = Inspector(policy, tls, secrets, self.report)
        if policy.intercepts:
            Exchange(self.lanes, inspector)
        else:
            self.lanes.outbound = Opening(self.lanes, inspector)

    def report(self, detail, host, request, calls):
        said = {"detail": detail, "host": host, "request": request, "calls": calls}
        self.objections.append(checked_objection(said, ROUTE))
        return RequestRefused(detail)

    def pieces(self, data):
        return [data[start : start + self.size] for start in range(0, len(data), self.size)]

    def up(self, data):
        return b"".join(self.lanes.outbound.feed(piece) for piece in self.pieces(data))

    def down(self, data):
        return b"".join(self.lanes.inbound.feed(piece) for piece in self.pieces(data))


def in_records(hello, size):
    parts = [hello[start : start + size] for start in range(5, len(hello), size)]
    return b"".join(hello[:3] + len(part).to_bytes(2) + part for part in parts)


def mongodb_message(length, number):
    return struct.pack("<4i", length, number, 0, 2013).ljust(length, b"x")


@any_split
@pytest.mark.parametrize(
    "data",
    [
        HELLO + b"more",
        in_records(HELLO, 3),
        client_hello("A.ORG"),
        client_hello(None),
        b"ping",
        b"SSH-2.0-x y\r\nGET / HTTP/1.1\r\n",
        b"\x00\x00\x00\x08\x04\xd2\x16\x2f",
        b"\x16\x00\x00\x01",
        GET * 2,
        b"GET //a/../b HTTP/1.0\r\n\r\n",
        b"\x16\x01\x00" + HELLO[3:],
        b"\x16\x01\x00\x00\x07\x00\x00\x00",
        *(mongodb_message(length, 1) for length in range(0x314, 0x319)),
        mongodb_message(0x316, 0x6B8B4567),
        b"\x16\x03\x00\x01\x8d\xa6\xff\x19" + bytes(786),  # MySQL's answer to a greeting
        b"\x17\x03\xff\xff\xff awaits an answer",
    ],
    ids=range(20),
)
def test_an_agreeing_or_unknown_protocol_passes_unchanged_and_at_once(data, size):
    wire = Wire(size=size)
    assert wire.up(data) == data
    assert not wire.objections


OTHER = client_hello("b.org")
HIDDEN_HELLOS = {
    "plain": (b"", OTHER),
    "fragmented": (b"", in_records(OTHER, 3)),
    "of an odd version": (b"", b"\x16\x01\x00" + OTHER[3:]),
    "after a warning": (b"\x15\x01\x00\x00\x02\x01\x5a", OTHER),
    "after a change of cipher": (b"\x14\x00\x00\x00\x01\x01", OTHER),
    "after empty records": (b"\x16\x00\x00\x00\x00\x17\x03\x03\x00\x00" * 50, OTHER),
    "after a HelloRequest": (b"\x16\x00\x00\x00\x04" + bytes(4), OTHER),
    "behind a HelloRequest": (b"\x16\x00\x00" + len(OTHER[1:]).to_bytes(2), bytes(4) + OTHER[5:]),
}


@any_split
@pytest.mark.parametrize("case", HIDDEN_HELLOS)
def test_of_a_hello_for_another_host_at_most_a_record_header_leaves(case, size):
    wire, (before, hello) = Wire(size=size), HIDDEN_HELLOS[case]
    assert len(wire.up(before + hello)) <= len(before) + 5
    assert wire.lanes.farewell == ACCESS_DENIED
    assert len(wire.objections) == 1


@pytest.mark.parametrize("size", [4099, MAX_FIRST_LINE + 5, 10**6])
@pytest.mark.parametrize("start", [b"GET /", b"GET x", b"GET ftp://a.org/", b"G"])
@pytest.mark.parametrize("length", [MAX_FIRST_LINE, 3 * MAX_FIRST_LINE])
def test_a_long_first_line_passes_unless_it_ends_as_a_request(start, length, size):
    line = start.ljust(length, b"x")
    wire = Wire(size=size)
    assert b"b.org" not in wire.up(line + b" / HTTP/1.1\r\nHost: b.org\r\n\r\n")
    assert wire.lanes.farewell.startswith(b"HTTP/1.1 40")
    text = b'{"text": "' + line + b'"}\n' + GET
    assert Wire(size=size).up(text) == text


@quick
@given(st.lists(st.tuples(st.integers(0, len(HELLO) - 1), st.binary(max_size=3)), max_size=4))
def test_a_damaged_hello_is_read_refused_or_awaited(edits):
    data = bytearray(HELLO)
    for position, replacement in edits:
        data[position : position + len(replacement) or 1] = replacement
    reader = HelloReader()
    with suppress(BadHello):
        if reader.feed(bytes(data)) and reader.server_name is not None:
            assert reader.server_name.encode("latin-1") in data


@quick
@given(st.lists(st.binary(min_size=1, max_size=40), max_size=5), st.sampled_from([b"", GET[:20]]))
def test_any_bytes_from_either_side_raise_nothing(pieces, start):
    for wire in (Wire(), Wire(V1_ONLY, secret=True)):
        for piece in pieces:
            assert isinstance(wire.up(start + piece) + wire.down(piece), bytes)


POST = b"POST /v1/x HTTP/1.1\r\nHost: a.org\r\n"


@any_split
@pytest.mark.parametrize("rule", ["a.org", V1_ONLY], ids=["plain", "intercepted"])
@pytest.mark.parametrize(
    ("request_", "status"),
    [
        (b"GET /v1/x HTTP/1.1\r\nHost: b.org\r\n\r\n", 403),
        (b"GET /v1/x HTTP/1.1\r\nHost: a.org@b.org\r\n\r\n", 403),
        (b"GET /v1/x HTTP/1.1\r\nHost: a\xad.org\r\n\r\n", 403),  # IDNA drops a soft hyphen.
        (b"GET http://b.org/v1/x HTTP/1.1\r\nHost: a.org\r\n\r\n", 403),
        (b"CONNECT b.org:443 HTTP/1.1\r\nHost: a.org\r\n\r\n", 403),
        (POST + b"Host: b.org\r\n\r\n", 400),
        (POST + b"Content-Length: 4\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400),
        (POST + b"Content-Length: +1\r\n\r\na", 400),
        (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 400),
        (POST + b"Transfer-Encoding : chunked\r\n\r\n0\r\n\r\n", 400),
        (b"POST /v1/x HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", 400),
        (b"\r\nGET /v1/x HTTP/1.1\r\nHost: b.org\r\n\r\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (b"GET\v/v1/x\vHTTP/1.1\r\nHost: b.org\r\n\r\n", 400),
        (b"GET\r/v1/x HTTP/1.1\r\nHost: b.org\r\n\r\n", 400),
        (b"GET http://b.org/v1/x\r\n\r\n", 400),
        (POST + b"Connection: close, Content-Length\r\nContent-Length: 1\r\n\r\na", 400),
    ],
    ids=range(18),
)
def test_a_request_for_another_host_or_with_ambiguous_framing_is_refused(
    request_, status, rule, size
):
    wire = Wire(rule, size=size)
    assert b"HTTP/1" not in wire.up(request_)
    assert wire.lanes.farewell.startswith(b"HTTP/1.1 %d " % status)
    assert len(wire.objections) == 1


@any_split
def test_each_request_is_judged_and_earlier_ones_get_their_replies(size):
    wire = Wire(V1_ONLY, size=size)
    inner = b"--\r\nGET /admin HTTP/1.1\r\nHost: a.org\r\n\r\n"
    carrier = POST + b"Content-Length: %d\r\n\r\n" % len(inner) + inner
    assert wire.up(carrier + GET.replace(b"/x", b"/../admin") + GET) == carrier
    assert wire.lanes.farewell is None
    assert wire.down(OK) == OK
    assert wire.lanes.farewell.startswith(b"HTTP/1.1 403")
    assert [objection.target for objection in wire.objections] == ["GET a.org:443/admin"]


def served_with_bodies_unread(passed):
    """The paths that such a server takes these bytes to ask for, and its replies."""
    served, replies = [], []

    class Server(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            served.append(self.path)
            self.wfile.write(b"HTTP/1.1 204 Done\r\n\r\n")

        do_HEAD = do_DELETE = do_POST = do_GET

    line = SimpleNamespace(makefile=lambda *_: BytesIO(passed), sendall=replies.append)
    Server(line, ("client", 1), None)
    return served, b"".join(replies)


@pytest.mark.parametrize("method", [b"GET", b"HEAD", b"DELETE"])
def test_a_server_that_ignores_a_body_does_not_take_it_for_a_request(method):
    wire, inner = Wire(V1_ONLY), GET.replace(b"/v1/x", b"/admin")
    fields = b"Connection: keep-alive\r\nContent-Length: %d\r\n\r\n" % len(inner)
    passed = wire.up(GET[:-2].replace(b"GET", method) + fields + inner)
    served, replies = served_with_bodies_unread(passed)
    assert served == ["/v1/x"] and passed.endswith(inner)
    assert b"Connection: close" in wire.down(replies)


def posting(body, header=b""):
    return POST + header + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


@any_split
@pytest.mark.parametrize(
    "line",
    [b"DELETE /admin HTTP/1.1", b"GET /admin", b" " * 99 + b"POST\xa0\t/admin\x1cHTTP/1.0"],
    ids=range(3),
)
def test_nor_the_body_of_a_post(line, size):
    body, wire = line + b"\r\n\r\n", Wire(V1_ONLY, size=size)
    assert served_with_bodies_unread(posting(body))[0] == ["/v1/x", "/admin"]
    assert served_with_bodies_unread(wire.up(posting(body)))[0] == ["/v1/x"]
    assert "Connection: close" in wire.objections[0].detail
    assert wire.lanes.farewell.startswith(b"HTTP/1.1 400")
    last = posting(body, b"Connection: close\r\n")
    assert Wire(V1_ONLY, size=size).up(last) == last
    assert served_with_bodies_unread(last)[0] == ["/v1/x"]
    assert Wire(size=size).up(posting(body)) == posting(body)


@any_split
@pytest.mark.parametrize(
    "body",
    [b'{"ask": "about HTTP/2"}', b"Tell me about HTTP/2", b"GETS a b", b"ACGT" * 50, b"a=GET /"],
    ids=range(5),
)
def test_any_other_body_goes_on_at_once_and_keeps_its_connection(body, size):
    wire, sent = Wire(V1_ONLY, size=size), posting(body) * 2
    assert wire.up(sent[:-1]) == sent[:-1] and wire.up(sent[-1:]) == sent[-1:]
    assert wire.down(OK * 2) == OK * 2 and not wire.objections


def test_a_hidden_request_cannot_take_the_next_one_and_its_secret_for_a_body():
    hiding = posting(b"POST /store HTTP/1.1\r\nHost: b.org\r\nContent-Length: 999\r\n\r\n")
    wire = Wire(secret=True)
    passed = wire.up(b"GET" + hiding[4:] + GET[:-2] + b"X-Key: %s\r\n\r\n" % wire.placeholder)
    assert served_with_bodies_unread(passed)[0] == ["/v1/x"]

    wire = Wire(secret=True)
    passed = wire.up(GET + hiding + GET[:-2] + b"X-Key: %s\r\n\r\n" % wire.placeholder)
    assert passed.endswith(b"Content-Length: 999\r\n\r\n") and not wire.objections
    assert wire.down(OK) == OK and wire.lanes.farewell is None
    last = wire.down(OK * 2)
    assert last.count(b"HTTP/1.1") == 1 and b"Connection: close" in last
    assert wire.lanes.farewell == b""


@any_split
@pytest.mark.parametrize(
    ("start", "header"),
    [
        (b"GET /v1/x", b""),
        (b"PUT /v1/x?partNumber=1", b""),
        (b"POST /v1/x", b"Connection: close\r\n"),
    ],
    ids=["bodiless", "part", "asked"],
)
def test_no_secret_follows_a_last_request_though_the_server_stays_open(start, header, size):
    hidden = b"POST /store HTTP/1.1\r\nHost: a.org\r\nContent-Length: 999\r\n\r\n"
    hiding = posting(hidden, header).replace(b"POST /v1/x", start)
    wire = Wire(V1_ONLY, secret=True, size=size)
    passed = wire.up(hiding + GET[:-2] + b"X-Key: %s\r\n\r\n" % wire.placeholder)
    assert passed.endswith(hidden) and not wire.objections
    assert b"Connection: close" in wire.down(OK)


def test_nor_does_it_follow_a_request_that_was_hidden_while_the_secret_was_away():
    hiding = posting(b"POST /store HTTP/1.1\r\nHost: a.org\r\nContent-Length: 999\r\n\r\n")
    wire = Wire(secret=True)
    assert wire.inspector.follow(policy_of("a.org", False))
    assert wire.up(hiding) == hiding and wire.down(OK).endswith(b"hi")
    assert wire.inspector.follow(policy_of("a.org", True))
    assert wire.up(GET[:-2] + b"X-Key: %s\r\n\r\n" % wire.placeholder) == b""


def test_a_body_that_began_like_a_request_stops_when_http_rules_arrive():
    wire, sent = Wire(secret=True), posting(GET * 2)
    assert wire.up(sent[: -len(GET)]).endswith(GET) and not wire.lanes.outbound.unseen
    wire.inspector.follow(policy_of(V1_ONLY, True, ROUTE))
    assert wire.up(GET) == b"" and "like a request" in wire.objections[0].detail


def test_the_rest_of_such_a_body_need_not_be_read():
    wire = Wire(V1_ONLY)
    wire.up(posting(b"x" * 100)[:-60])
    assert wire.lanes.outbound.unseen == 60


def test_the_server_gets_the_path_that_was_judged():
    assert Wire(V1_ONLY).up(GET.replace(b"/v1/x", b"/admin/..//%761/x")) == GET


def test_only_a_websocket_that_the_server_accepts_ends_the_judging():
    upgrade = GET[:-2] + b"Connection: upgrade\r\nUpgrade: websocket\r\n\r\n"
    declined, accepted = Wire(V1_ONLY), Wire(V1_ONLY)
    assert b"h2c" not in Wire(V1_ONLY).up(upgrade.replace(b"websocket", b"h2c"))
    assert declined.up(upgrade) == accepted.up(upgrade) == upgrade
    declined.down(OK)
    accepted.down(b"HTTP/1.1 101 Yes\r\nUpgrade: websocket\r\n\r\n")
    assert (declined.up(b"\x81\x00\r\n\r\n"), accepted.up(b"\x81\x00")) == (b"", b"\x81\x00")


@any_split
@pytest.mark.parametrize(
    ("method", "reply"),
    [
        (b"HEAD", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n"),
        (b"GET", b"HTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n"),
        (b"GET", b"HTTP/1.1 100 Go\r\n\r\n" + OK),
        (
            b"GET",
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\nX: y\r\n\r\n",
        ),
    ],
    ids=range(4),
)
def test_the_end_of_each_kind_of_reply_is_found(method, reply, size):
    wire = Wire(secret=True, size=size)
    wire.up(GET.replace(b"GET", method) + GET)
    assert wire.down(reply + OK) == reply + OK
    assert wire.lanes.farewell is None


@any_split
def test_a_secret_goes_into_headers_only_and_does_not_come_back(size):
    wire, real = Wire(secret=True, size=size), SECRET.encode()
    fake = wire.placeholder
    basic = b"Authorization: Basic " + base64.b64encode(b"me:" + fake)
    head = b"POST /%s HTTP/1.1\r\nHost: a.org\r\nX-Key: %s\r\n%s\r\n" % (fake, fake, basic)
    sent = wire.up(head + b"Content-Length: %d\r\n\r\n%s" % (len(fake), fake))
    token = base64.b64encode(b"me:" + real)
    assert (sent.count(real), sent.count(token), sent.count(fake)) == (1, 1, 2)
    reply = b"HTTP/1.1 401 %s\r\nX: %s\r\n\r\n%s %s!" % (real, token, real, token)
    back = wire.down(reply) + wire.lanes.inbound.finish()
    assert len(back) == len(reply)
    assert real not in back
    assert token[:16] not in back


def test_a_reply_keeps_what_only_spells_the_secret_of_another_host():
    wire, reply = Wire(secret=True), b'HTTP/1.1 200 OK\r\n\r\n{"site_admin": false}\n'
    wire.inspector.secrets.add("PASSWORD", "PASSWORD", "its-placeholder", "admin")
    wire.up(GET)
    assert wire.down(reply) == reply


def test_a_connection_masks_each_secret_that_it_has_had():
    wire, echo = Wire(secret=True), b"HTTP/1.1 200 OK\r\n\r\n%s second\n" % SECRET.encode()
    wire.inspector.secrets.add("NEXT", "NEXT", "its-placeholder", "second")
    second = parse_secret("NEXT", {"hosts": ["a.org"]})
    assert wire.inspector.follow(wire.inspector.policy._replace(secrets=[second]))
    wire.up(GET)
    assert wire.down(echo).endswith(b"*" * len(SECRET) + b" ******\n")


@any_split
@pytest.mark.parametrize("rule", ["a.org", V1_ONLY], ids=["plain", "intercepted"])
@pytest.mark.parametrize(
    ("method", "reply", "surplus"),
    [
        (b"GET", OK, b"\r\n"),
        (b"HEAD", OK[:-2], b"<html>"),
        (b"GET", b"HTTP/1.1 204 Done\r\n\r\n", b"null"),
    ],
    ids=range(3),
)
def test_bytes_after_the_last_reply_end_the_connection_with_no_denial(
    method, reply, surplus, rule, size
):
    wire = Wire(rule, size=size)
    wire.up(GET.replace(b"GET", method))
    assert wire.down(reply + surplus) == reply
    assert (wire.lanes.farewell, wire.objections) == (b"", [])


def with_basic(credentials):
    return GET[:-2] + b"Authorization: Basic %s\r\n\r\n" % base64.b64encode(credentials)


@any_split
def test_masking_one_basic_token_does_not_hide_a_longer_one_that_begins_with_it(size):
    wire = Wire(secret=True, size=size)
    short = wire.placeholder + b":" * (3 - len(SECRET) % 3)
    for credentials in (short, short + b"x" + wire.placeholder):
        token = wire.up(with_basic(credentials)).partition(b"Basic ")[2].split()[0].rstrip(b"=")
        head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(token)
        assert wire.down(head + token) == head + b"*" * len(token)


@pytest.mark.parametrize(("plain", "escaped"), [(b"/", b"\\/"), (b"+", b"\\u002B")])
def test_a_basic_token_is_masked_where_json_escapes_it(plain, escaped):
    wire = Wire(secret=True)
    sent = wire.up(with_basic(b"???>>>:" + wire.placeholder))
    token = sent.partition(b"Basic ")[2].split()[0].rstrip(b"=")
    head, echo = b"HTTP/1.1 200 OK\r\n\r\n", token.replace(plain, escaped)
    assert echo != token and wire.down(head + echo + b"\n") == head + b"*" * len(echo) + b"\n"


def test_a_basic_token_too_many_is_refused_and_not_sent_with_its_placeholder():
    wire = Wire(secret=True)
    for user in range(256):
        assert wire.up(with_basic(b"%d:%s" % (user, wire.placeholder)))
    assert wire.up(with_basic(b"me:" + wire.placeholder)) == b""
    assert "256 different" in wire.objections[0].detail


@pytest.mark.parametrize(
    "echo",
    [
        r"a+b/c&\u00e9 \"",  # Python
        r"a+b\/c&\u00e9 \"",  # PHP
        r"a+b/c&é \"",  # JavaScript
        r"a+b/c\u0026é \"",  # Go
        r"a\u002Bb/c\u0026\u00E9 \u0022",  # .NET
        "a%2Bb%2Fc%26%C3%A9%20%22",
        "a%2Bb%2Fc%26%C3%A9+%22",
        "a%2bb%2fc%26%c3%a9+%22",
    ],
)
def test_a_secret_is_masked_as_the_usual_servers_escape_it(echo):
    secrets = Secrets()
    secrets.add("KEY", "KEY", "placeholder", 'a+b/c&é "')
    assert set(Mask(secrets.spellings([KEY])).whole(echo.encode())) == set(b"*")


def test_a_websocket_that_is_cut_for_its_empty_frames_shows_a_denial():
    wire = Wire(secret=True, size=100)
    wire.up(GET[:-2] + b"Upgrade: websocket\r\n\r\n")
    wire.down(b"HTTP/1.1 101 Yes\r\n\r\n\x01\x01a" + b"\0\0" * 5000)
    assert "empty frames" in wire.objections[0].detail and wire.lanes.farewell == b""


def test_a_secret_does_not_travel_in_the_clear():
    wire = Wire(secret=True, tls=False)
    request = GET[:-2] + b"X-Key: %s\r\n\r\n" % wire.placeholder
    assert wire.up(request) == request


@pytest.mark.parametrize(
    "head", [b"Content-Encoding: gzip", b"Content-Length: " + SECRET.encode(), SECRET.encode()]
)
def test_a_reply_that_cannot_be_masked_is_withheld_and_not_quoted(head):
    wire = Wire(secret=True)
    wire.up(GET)
    assert wire.down(b"HTTP/1.1 200 OK\r\n%s\r\n\r\nbody" % head) == b""
    assert wire.lanes.farewell.startswith(b"HTTP/1.1 502")
    assert SECRET not in repr((wire.objections, wire.lanes.farewell))


@any_split
@pytest.mark.parametrize(
    ("sent", "passed"),
    [
        (
            b"X-A \t: b : c\r\nContent-Length : 5\r\n\r\n\na : ",
            b"X-A: b : c\r\nContent-Length: 5\r\n\r\n\na : ",
        ),
        (
            b"Content-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
            b"Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        ),
    ],
)
def test_a_reply_is_repaired_as_a_proxy_must_and_the_next_one_follows(sent, passed, size):
    wire, first_line = Wire(V1_ONLY, size=size), b"HTTP/1.1 200 OK\r\n"
    wire.up(GET * 2)
    assert wire.down(first_line + sent + OK) == first_line + passed + OK
    assert not wire.objections


@pytest.mark.parametrize(
    ("sent", "url"),
    [
        (b"GET /x?y HTTP/1.1\r\nHost: a.org\r\nProxy-Authorization: mine", b"/x?y"),
        (b"GET //b.org/@c.org HTTP/1.0", b"//b.org/@c.org"),
        (b"GET https://a.org:22?y HTTP/1.1\r\nHost: a.org", b"/?y"),
        (b"GET http://b.org/ HTTP/1.1\r\nHost: a.org", None),
        (b"GET http://a.org@b.org/ HTTP/1.1\r\nHost: a.org", None),
        (b"GET / HTTP/1.1\r\nHost: b.org", None),
        (b"CONNECT b.org:443 HTTP/1.1\r\nHost: a.org", None),
        (b"TRACE / HTTP/1.1\r\nHost: a.org\r\nMax-Forwards: 0", None),
        (b"GET / HTTP/1.1\r\nHost: a.org\r\nUpgrade: websocket", None),
        (b"OPTIONS * HTTP/1.1\r\nHost: a.org", None),
        (b"GET http://b.org/", None),
        (HELLO, None),
    ],
    ids=lambda value: "a TLS hello" if value is HELLO else repr(value)[:40],
)
def test_a_proxy_is_asked_only_for_the_host_that_the_rule_names(sent, url):
    route = ROUTE._replace(destination=Destination("a.org", 80), proxy="Basic ours")
    wire = Wire("a.org:80", route=route)
    passed = wire.up(sent + b"\r\n\r\n")
    if url is None:
        assert not passed and wire.objections
    else:
        assert passed.split()[1] == b"http://a.org" + url
        assert passed.endswith(b"Proxy-Authorization: Basic ours\r\n\r\n") and b"mine" not in passed


@any_split
def test_an_error_page_that_quotes_the_request_does_not_show_the_proxys_password(size):
    route = ROUTE._replace(destination=Destination("a.org", 80), proxy="Basic bWU6/3Bh+3M=")
    wire = Wire("a.org:80", route=route, size=size)
    passed = wire.up(GET)
    page = passed + quote(passed, "").encode()
    reply = b"HTTP/1.1 503 No\r\nContent-Length: %d\r\n\r\n%s" % (len(page), page)
    shown = wire.down(reply)
    assert len(shown) == len(reply) and (reply.count(b"bWU6"), shown.count(b"bWU6")) == (2, 0)


@pytest.mark.parametrize("environ", [{}, {"KEY": ""}, {"KEY": "a\r\nX-Injected: b"}])
def test_an_unusable_secret_is_an_error_that_names_its_variable(environ):
    with pytest.raises(MissingSecret, match="variable KEY"):
        Placeholders(environ).of(KEY)


@quick
@given(st.lists(st.text("abc", max_size=6).map(str.encode), max_size=8))
def test_masking_does_not_depend_on_the_pieces(pieces):
    mask = Mask((b"abac",))
    output = b"".join(map(mask.feed, pieces)) + mask.finish()
    assert output == b"".join(pieces).replace(b"abac", b"****")


@pytest.mark.parametrize(("before", "after"), [(0, 10**5), (10**5, 0), (4090, 4090)])
def test_a_secret_is_found_anywhere_in_a_long_piece(before, after):
    piece = bytes(before) + b"%s" + bytes(after)
    assert Mask((SECRET.encode(),)).whole(piece % SECRET.encode()) == piece % (b"*" * len(SECRET))


@any_split
def test_a_websocket_message_is_masked_across_fragments_and_never_held_past_its_end(size):
    stage = WebSocketMask(Mask((b"abac",)))
    long = b"\x82\x7e\x00\x80" + b"x" * 126 + b"ab"
    frames = b"\x01\x03xab" + b"\x89\x04abac" + b"\x80\x03acx" + long
    output = b"".join(map(stage.feed, Wire(size=size).pieces(frames)))
    assert output == b"\x01\x03x**" + b"\x89\x04****" + b"\x80\x03**x" + long


@pytest.mark.parametrize("secret", [b"sk-abcdef", b"pa$$ word"])
def test_what_is_held_back_does_not_tell_a_right_guess_from_a_wrong_one(secret):
    for known in range(len(secret) - 1):
        guesses = (secret[: known + 1], secret[:known] + b"Z")
        assert len({Mask((secret,)).feed(b"echo\n" + guess) for guess in guesses}) == 1
    assert Mask((secret,)).feed(b"data: x\n\n") == b"data: x\n\n"
    mask = Mask((secret,))
    assert b"".join(mask.feed(bytes([byte])) for byte in secret) + mask.finish() == b"*" * 9


@pytest.mark.parametrize(("path", "gets"), [(b"/v1/x", 1), (b"/echo", 0), (b"/v1/../echo", 0)])
def test_a_secret_obeys_the_http_conditions_of_its_hosts(path, gets):
    wire = Wire(secret=V1_ONLY)
    sent = wire.up(b"GET %s HTTP/1.1\r\nHost: a.org\r\nX: %s\r\n\r\n" % (path, wire.placeholder))
    assert (sent.count(SECRET.encode()), sent.count(wire.placeholder)) == (gets, 1 - gets)


@pytest.mark.parametrize(
    ("headers", "passes"),
    [
        (b"X-Team: red\r\nConnection: keep-alive", True),
        (b"X-Team: red\r\nConnection: close, X-Team", False),
        (b"X-Team: red\r\nX_Team: blue", False),
        (b"X_Team: red", False),
        (b"X-Team: red\r\nX_HTTP_Method_Override: DELETE", False),
        (b"X-Team: red\r\nX_Original_URL: /admin", False),
    ],
)
def test_headers_are_judged_as_the_server_may_get_them(headers, passes):
    wire = Wire(V1_ONLY | {"methods": ["GET"], "headers": {"X-Team": "red"}})
    assert bool(wire.up(GET[:-2] + headers + b"\r\n\r\n")) == passes


V2_ONLY = V1_ONLY | {"paths": ["/v2/*"]}
UNDER_WAY = {
    "websocket": (b"Upgrade: websocket\r\n", b"HTTP/1.1 101 Yes\r\n\r\n"),
    "download": (b"", OK[:-1]),
    "upload": (b"Content-Length: 9\r\n", OK),
}


@pytest.mark.parametrize("kind", UNDER_WAY)
@pytest.mark.parametrize(
    ("rule", "secret", "keyed", "lasts"),
    [
        (V1_ONLY, True, True, True),
        ("a.org", False, False, True),
        ("a.org", False, True, False),
        ("a.org", V2_ONLY, True, False),
        (V2_ONLY, True, False, False),
    ],
)
def test_a_request_under_way_lasts_only_if_the_next_profile_would_give_it(
    kind, rule, secret, keyed, lasts
):
    wire, (header, reply) = Wire(secret=True), UNDER_WAY[kind]
    wire.up(GET[:-2] + header + b"X-Key: %s\r\n\r\n" % (wire.placeholder if keyed else b"none"))
    wire.down(reply)
    assert wire.inspector.follow(policy_of(rule, secret)) == lasts


def test_an_idle_connection_lasts_whatever_it_has_carried():
    wire = Wire(secret=True)
    wire.up(GET + POST + b"X-Key: %s\r\nContent-Length: 1\r\n\r\n" % wire.placeholder)
    wire.down(OK * 2)
    wire.up(b"a")
    assert wire.inspector.follow(policy_of(V2_ONLY, False))


def test_a_long_name_from_the_worker_is_not_kept_in_memory():
    before = parse_address.cache_info()
    assert parse_host("x" * 10**5) is parse_host("::1%" + "x" * 10**5) is None
    assert parse_address.cache_info() == before

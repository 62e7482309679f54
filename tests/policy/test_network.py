"""Net rules: their forms, their decisions, and containment. No packet is sent."""

import itertools
import json
from ipaddress import ip_address

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pysb_kernel.policy import network_hosts as hosts
from pysb_kernel.policy.network import (
    NetRule,
    Secret,
    parse_net_rule,
    parse_secret,
)
from pysb_kernel.policy.network_containment import breach, meet, secrets_breach, secrets_meet
from pysb_kernel.policy.network_decisions import (
    Destination,
    admitting,
    judge,
    judge_request,
    judge_resolved,
    may_resolve,
)
from pysb_kernel.policy.network_http import HttpRequest, normal_path
from pysb_kernel.policy.network_index import RuleIndex

quick = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def within(inner, outer):
    return breach(inner, outer) is None


def rules(*entries):
    return tuple(map(parse_net_rule, entries))


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("pypi.org", "pypi.org:443"),
        (" PyPI.org.:80 ", "pypi.org:80"),
        ("*.example.org", "*.example.org:443"),
        ("*:*", "*:*"),
        ("bücher.example", "xn--bcher-kva.example:443"),
        ("10.1.2.3/8:5432", "10.0.0.0/8:5432"),
        ("::1", "[::1]:443"),
        ("[fd00::/8]:80-90", "[fd00::/8]:80-90"),
        ("[::ffff:10.0.0.1]:1", "10.0.0.1:1"),
        ("ALLOW|tcp|a.org|90-92,80,93|OUT", "a.org:80,90-93"),
        ("allow | * | 0.0.0.0/0 | 8000- | *", "ALLOW|tcp,udp|0.0.0.0/0|8000-65535|IN,OUT"),
        ("DENY|udp|::1/128|*|IN", "DENY|udp|::1|*|IN"),
        ({"host": "a.org"}, "a.org:443"),
        ({"host": "a.org", "methods": "get"}, '{"host": "a.org:443", "methods": ["GET"]}'),
        ({"host": "a.org", "paths": "/é/./*"}, '{"host": "a.org:443", "paths": ["/%C3%A9/*"]}'),
    ],
)
def test_a_rule_has_one_canonical_form_that_reads_back(written, canonical):
    rule = parse_net_rule(written)
    assert str(rule) == canonical
    assert parse_net_rule(canonical) == rule
    assert NetRule.from_json(json.loads(json.dumps(rule.to_json()))) == rule


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ("https://pypi.org/simple", "without the scheme"),
        ("pypi.org:https", "not a port"),
        ("pypi.org:70000", "not a port"),
        ("pypi.org:90-80", "not a port"),
        ("a.*.org", "not a host"),
        ("0x7f.1", "not a host"),
        ("a\u200db.example", "not a host"),  # Dropping the joiner would open ab.example.
        ("\uff0a.example", "not a host"),
        ("2130706433", "not a host"),
        ("", "not a host"),
        (443, "is text"),
        ("ALLOW|tcp|a.org|443", "five fields"),
        ("PERMIT|tcp|a.org|443|OUT", "ALLOW or DENY"),
        ("ALLOW|icmp|a.org|443|OUT", "tcp, udp or *"),
        ({"methods": ["GET"]}, "needs a host"),
        ({"host": "a.org", "method": "GET"}, "did you mean 'methods'"),
        ({"host": "a.org", "methods": []}, "cannot be empty"),
        ({"host": "a.org", "paths": ["v1"]}, "start it with /"),
        ({"host": "a.org", "headers": ["x"]}, "maps each name"),
    ],
)
def test_a_bad_rule_says_how_to_mend_it(written, advice):
    with pytest.raises(ValueError) as error:
        parse_net_rule(written)
    assert advice in str(error.value)


@quick
@given(st.text('ALOWDENYtcpud|*.:/[]{}"-, 019afINUT%é', max_size=30))
def test_any_text_is_a_rule_that_reads_back_or_a_value_error(text):
    try:
        rule = parse_net_rule(text)
    except ValueError as error:
        assert str(error)
    else:
        assert parse_net_rule(str(rule)) == rule


@pytest.mark.parametrize(
    ("rule", "host", "port", "allowed"),
    [
        ("a.org", "a.org", 443, True),
        ("a.org", "a.org", 80, False),
        ("a.org", "www.a.org", 443, False),
        ("*.a.org", "x.y.a.org", 443, True),
        ("*.a.org", "a.org", 443, False),
        ("*.a.org", "xa.org", 443, False),
        ("*", "203.0.113.9", 443, True),
        ("*", "localhost", 443, False),
        ("0.0.0.0/0", "a.org", 443, True),
        ("203.0.113.0/24", "a.org", 443, False),
        ("localhost", "::1", 443, True),
        ("localhost", "127.0.0.2", 443, False),
        ("127.0.0.1", "localhost", 443, True),
        ("ALLOW|udp|a.org|443|OUT", "a.org", 443, False),
        ("ALLOW|tcp|a.org|443|IN", "a.org", 443, False),
    ],
)
def test_a_rule_allows_what_it_names(rule, host, port, allowed):
    objection = judge(rules(rule), Destination(host, port))
    assert (objection is None) == allowed
    if objection:
        assert judge([objection.rule], Destination(host, port)) is None


CLOSED = """127.0.0.1 127.9.9.9 0.0.0.0 10.0.0.1 172.31.255.255 192.168.1.1 169.254.169.254
100.100.100.200 168.63.129.16 192.0.0.192 224.0.0.251 255.255.255.255 198.18.0.1 :: ::1 fe80::1
fd00:ec2::254 ff02::1 ::ffff:169.254.169.254 ::127.0.0.1 ::ffff:0:a00:1 64:ff9b::a9fe:a9fe
64:ff9b:1::1 2002:7f00:1:: 2001:0:4136:e378:8000:63bf:f5ff:fffe 2001:db8::5efe:a00:1"""


@pytest.mark.parametrize("text", CLOSED.split())
def test_a_closed_address_opens_only_to_a_rule_that_names_it(text):
    address, name = hosts.parse_address(text), Destination("a.org", 80)
    bare = Destination(str(address), 80)
    wide = rules("*:*", "0.0.0.0/0:*", "0.0.0.0/1:*", "[::/0]:*", "[2000::/3]:*", "a.org:80")
    objection = judge_resolved(wide, name, address)
    assert judge(wide, bare).rule == objection.rule == bare.rule()
    assert objection.target == "a.org:80"
    assert judge([objection.rule], bare) is None
    assert judge_resolved((*wide, objection.rule), name, address) is None


@pytest.mark.parametrize("text", ["203.0.113.9", "172.32.0.1", "2001:db8::1", "64:ff9b::cb00:7109"])
def test_a_public_address_is_reached_through_an_allowed_name(text):
    assert judge_resolved(rules("a.org"), Destination("a.org", 443), ip_address(text)) is None


def test_a_matching_deny_wins_and_no_rule_is_offered():
    held = rules("*:*", "DENY|*|*.ads.org|*|OUT", "DENY|tcp|203.0.113.0/24|*|OUT")
    assert judge(held, Destination("x.ads.org", 1)).rule is None
    for text in ("203.0.113.9", "64:ff9b::cb00:7109"):
        assert judge_resolved(held, Destination("a.org", 1), ip_address(text)).rule is None
    assert may_resolve(held, "a.org")
    assert not may_resolve(held, "x.ads.org")
    assert not may_resolve(rules("b.org", "ALLOW|tcp|*|*|IN"), "a.org")


@pytest.mark.parametrize(
    ("path", "normal"),
    [
        ("/", "/"),
        ("/v1//a/./b/", "/v1/a/b/"),
        ("/v1/../admin", "/admin"),
        ("/v1/%2e%2E/admin", "/admin"),
        ("/../..", "/"),
        ("/%76%31/a%2fb%20c", "/v1/a%2Fb%20c"),
        ("/v1/..%2fadmin", None),
        ("/v1/%252e%252e/admin", None),
        ("/v1/..;x/admin", None),
        ("/v1/a%5c..%5cb", None),
        ("/v1\\..\\admin", None),
        ("/v1/%", None),
        ("/v1/%00", None),
        ("*", None),
    ],
)
def test_a_path_is_normalised_or_refused(path, normal):
    if normal is None:
        with pytest.raises(ValueError, match="path"):
            normal_path(path)
    else:
        assert normal_path(path) == normal == normal_path(normal)


API = {
    "host": "a.org",
    "methods": ["GET"],
    "paths": ["/v1/*"],
    "headers": {"X-Team": "red*"},
    "query": {"page": [1, 2]},
}
GOOD = HttpRequest("GET", "/v1/a/b", (("x-team", "red1"),), (("page", "2"), ("other", "x")))


@pytest.mark.parametrize(
    "change",
    [
        {"method": "POST"},
        {"path": "/v2/a"},
        {"headers": ()},
        {"headers": (*GOOD.headers, ("x-team", "blue"))},
        {"headers": (*GOOD.headers, ("x-http-method-override", "delete"))},
        {"headers": (*GOOD.headers, ("x-original-url", "/admin"))},
        {"query": (("page", "2"), ("page", "3"))},
        {"query": (*GOOD.query, ("_method", "DELETE"))},
    ],
)
def test_a_request_must_meet_every_condition(change):
    destination, request = Destination("a.org", 443), GOOD._replace(**change)
    assert judge_request(rules(API), destination, GOOD) is None
    offered = judge_request(rules(API), destination, request).rule_text.removeprefix("net=")
    assert judge_request(rules(API, offered), destination, request) is None


@pytest.mark.parametrize(
    ("written", "asked"),
    [
        ("straße.example", "xn--strae-oqa.example"),
        ("STRA\u1e9eE.Example", "xn--strae-oqa.example"),
        ("βόλος.example", "xn--nxasmm1c.example"),
        ("example.ΒΌΛΟΣ", "example.xn--nxasmm1c"),
        ("ශ්\u200dරී.example", "xn--10cl1a0b660p.example"),
        ("نامه\u200cای.example", "xn--mgba3gch31f060k.example"),  # noqa: RUF001
        ("bu\u0308cher\u3002example", "xn--bcher-kva.example"),
        ("_db.straße.example.", "_db.xn--strae-oqa.example"),
    ],
)
def test_a_name_in_any_script_means_the_host_that_clients_ask_for(written, asked):
    assert rules(written, f"*.{written}") == rules(asked, f"*.{asked}")
    assert rules(f"DENY|*|{written}|*|OUT") == rules(f"DENY|*|{asked}|*|OUT")
    assert parse_secret("KEY", {"hosts": written}) == parse_secret("KEY", {"hosts": asked})
    assert hosts.parse_host(written) == asked


def test_secrets_are_read_and_compared():
    narrow = parse_secret("KEY", {"from-env": "REAL", "hosts": "api.a.org"})
    wide = parse_secret("KEY", {"from-env": "REAL", "hosts": ["*.a.org"]})
    other = parse_secret("KEY", {"hosts": ["*.a.org"]})
    assert Secret.from_json(narrow.to_json()) == narrow
    assert secrets_breach([narrow], [wide]) is None
    assert "KEY" in secrets_breach([wide], [narrow])
    assert secrets_breach([narrow], [other])
    assert secrets_meet([wide], [narrow]) == (narrow,)
    assert secrets_meet([wide], [other]) == ()
    with pytest.raises(ValueError, match="needs hosts"):
        parse_secret("KEY", {"from-env": "REAL"})


def test_a_rule_cut_from_a_wildcard_is_not_exact():
    (exact,) = rules("localhost:8888")
    assert within([exact], rules("localhost:*"))
    assert exact.exact
    assert [rule.exact for rule in meet([exact], rules("localhost:*"))] == [False]
    assert breach(rules("*"), rules("a.org")) == "reach *:443"


PATTERNS = ["*", "*.a.org", "x.a.org", "b.org", "localhost", "127.0.0.1", "127.0.0.0/8", "::/0"]
PATTERNS += ["0.0.0.0/0", "10.0.0.0/8", "10.0.0.0/7", "10.0.0.1", "203.0.113.0/24", "2000::/3"]
ADDRESSES = ["127.0.0.1", "::1", "10.0.0.1", "11.0.0.1", "203.0.113.9", "2002:cb00:7109::"]
a_rule = st.one_of(
    st.builds(
        "{}|{}|{}|{}|{}".format,
        st.sampled_from(["ALLOW", "ALLOW", "DENY"]),
        st.sampled_from(["tcp", "*"]),
        st.sampled_from(PATTERNS),
        st.sampled_from(["80", "80-81", "*"]),
        st.sampled_from(["OUT", "OUT", "IN", "*"]),
    ),
    st.fixed_dictionaries(
        {"host": st.sampled_from(["*:80", "x.a.org:80"])},
        optional={
            "methods": st.sampled_from([["GET"], ["GET", "PUT"]]),
            "paths": st.sampled_from(["/a/*", "/a/b", "/*b"]),
        },
    ),
).map(parse_net_rule)


def accesses(held):
    """All that the rules allow in a small world."""
    found = set()
    world = (["x.a.org", "b.org", *ADDRESSES], [80, 81], ["tcp", "udp"], ["OUT", "IN"])
    for place in itertools.starmap(Destination, itertools.product(*world)):
        if judge(held, place) or (place.direction == "IN" and place.address is None):
            continue
        for request in itertools.starmap(
            HttpRequest, [("GET", "/a/b"), ("PUT", "/b"), ("GET", "/a/")]
        ):
            if judge_request(admitting(held, place), place, request) is None:
                found.add((place, request))
        if place.address is None:
            resolved = map(hosts.parse_address, ADDRESSES)
            found |= {(place, a) for a in resolved if not judge_resolved(held, place, a)}
    return found


@quick
@given(st.lists(a_rule, max_size=3), st.lists(a_rule, max_size=3))
def test_within_and_meet_never_allow_more(first, second):
    common = meet(first, second)
    assert accesses(common) <= accesses(first) & accesses(second)
    assert within(first, first)
    assert within(common, first)
    assert within(common, second)
    if within(first, second):
        assert accesses(first) <= accesses(second)


@settings(quick, max_examples=60)
@given(st.lists(a_rule, min_size=2, max_size=8), st.lists(a_rule, min_size=2, max_size=8))
def test_the_index_changes_no_answer(first, second):
    def answers():
        each = [breach([rule], second) for rule in first]
        bans = [breach(first, [*first, rule]) for rule in second]
        return each, bans, meet(first, second), accesses(first), may_resolve(first, "x.a.org")

    indexed = answers()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RuleIndex, "near", lambda index, *keys: list(index.rules))
        assert indexed == answers()

"""The keys `protocol`, `read-only`, `tools`, `calls` and `sign`, as data."""

import itertools
import json

import pytest

from pysb_kernel.policy import containment
from pysb_kernel.policy.containment import within
from pysb_kernel.policy.network import NetRule, parse_net_rule, parse_secret
from pysb_kernel.policy.network_containment import breach, meet
from pysb_kernel.policy.network_decisions import Destination, judge_request, refused_calls
from pysb_kernel.policy.network_http import HttpRequest
from pysb_kernel.policy.network_protocols import Call
from pysb_kernel.profiles.editing import with_rules
from tests.support.policy import catalogue_of, one_profile, profile_of

KEYS = [
    {},
    {"methods": ["POST"]},
    {"paths": ["/other"]},
    {"protocol": "postgres"},
    {"protocol": "postgres", "read-only": True},
    {"protocol": "graphql"},
    {"protocol": "graphql", "read-only": True},
    {"protocol": "graphql", "read-only": True, "paths": ["/*"]},
    {"protocol": "mcp"},
    {"protocol": "mcp", "tools": []},
    {"protocol": "mcp", "tools": ["get*", "${A}"]},
    {"protocol": "mcp", "tools": ["get_a", "put"], "methods": ["GET"]},
    {"protocol": "jsonrpc", "calls": ["*a"]},
]
RULES = [parse_net_rule({"host": "a.org:443", **keys}) for keys in KEYS]


def allowed_by(rules):
    requests = [HttpRequest(m, path) for m in ("GET", "POST") for path in ("/", "/other")]
    calls = [Call("graphql", writes=writes) for writes in (False, True)]
    calls += [Call(p, name) for p in ("mcp", "jsonrpc") for name in (None, "get_a", "getb", "put")]
    cases = [(Call("postgres", writes=writes), None) for writes in (False, True)]
    cases += itertools.product(calls, requests)
    return {case for case in cases if not refused_calls(rules, [case[0]], case[1])} | {
        each for each in requests if not judge_request(rules, Destination("a.org", 443), each)
    }


def test_containment_and_meet_agree_with_what_the_rules_allow():
    for first, second in itertools.product(RULES, repeat=2):
        ours, theirs, both = allowed_by([first]), allowed_by([second]), meet([first], [second])
        assert breach([first], [second]) or ours <= theirs
        assert allowed_by(both) <= ours & theirs
        assert not breach(both, [first]) and not breach(both, [second])
        if first.application is None or second.application is None or first == second:
            assert allowed_by(both) == ours & theirs
    assert not breach([RULES[4]], [RULES[3]]) and not breach([RULES[9]], [RULES[10]])


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_a_rule_is_the_same_after_it_is_shown_sent_or_saved(rule):
    assert parse_net_rule(str(rule)) == rule
    assert NetRule.from_json(json.loads(json.dumps(rule.to_json()))) == rule
    source, _ = with_rules(catalogue_of("profiles:\n  p:\n"), "p", [f"net={rule}"])
    assert catalogue_of(source.text).profile("p").net == (rule,)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"protocol": "postgresql"}, "write one of postgres, mcp"),
        ({"protocol": None}, "not a protocol"),
        ({"protocol": ["mcp"]}, "not a protocol"),
        ({"read-only": True}, "needs protocol: postgres or graphql"),
        ({"protocol": "mcp", "read-only": False}, "needs protocol: postgres or graphql"),
        ({"protocol": "mcp", "calls": ["a"]}, "needs protocol: jsonrpc"),
        ({"protocol": "mcp", "tools": None}, "a list of texts"),
        ({"protocol": "graphql", "read-only": "maybe"}, "true or false"),
        ({"protocol": "graphql", "read-only": None}, "true or false"),
        ({"protocol": "graphql", "read_only": True}, "did you mean 'read-only'"),
        ({"protocol": "postgres", "paths": ["/"]}, "paths is about HTTP"),
    ],
    ids=str,
)
def test_a_wrong_key_is_an_error_that_says_how_to_mend_it(keys, said):
    with pytest.raises(ValueError, match=said):
        parse_net_rule({"host": "a.org", **keys})


def test_a_rule_for_postgres_with_no_port_means_its_own():
    assert parse_net_rule({"host": "a.org", "protocol": "postgres"}).short_form() == "a.org:5432"


def test_a_wildcard_that_bounds_a_signing_secret_does_not_let_it_name_a_host():
    named, wide = (
        profile_of(secrets={"K": {"hosts": host, "sign": "aws"}})
        for host in ("athena.amazonaws.com", "*.amazonaws.com")
    )
    assert not within(named, wide)
    for cut in (containment.meet(named, wide), containment.meet(wide, named)):
        (secret,) = cut.secrets
        assert [rule.host for rule in secret.hosts] == ["athena.amazonaws.com"]
        assert not secret.named_hosts and within(cut, wide) and within(cut, named)
    assert containment.meet(named, named).secrets[0].named_hosts == {"athena.amazonaws.com"}


def test_a_secret_that_signs_is_another_than_one_that_is_sent():
    signing, sent = (
        profile_of(secrets={"K": {"hosts": "a.org", **k}}) for k in ({"sign": "aws"}, {})
    )
    assert within(signing, signing) and not within(sent, signing) and not within(signing, sent)
    with pytest.raises(ValueError, match="write sign: aws"):
        parse_secret("K", {"hosts": "a.org", "sign": "gcp"})
    with pytest.raises(ValueError, match="in the net rule"):
        parse_secret("K", {"hosts": [{"host": "a.org", "protocol": "mcp"}]})


@pytest.mark.parametrize(
    ("other", "warns"),
    [("*.org", True), ({"host": "a.org", "methods": "GET"}, True), ("b.org", False)],
)
def test_a_rule_that_lets_requests_past_a_protocol_is_pointed_out(other, warns):
    catalogue = catalogue_of(one_profile({"net": [other, str(RULES[6])]}))
    assert any("unjudged" in warning for warning in catalogue.document.warnings) == warns

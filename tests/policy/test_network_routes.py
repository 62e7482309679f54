"""What a profile asks of a connection, given where it leads."""

import pytest

from pysb_kernel.policy.containment import meet, within
from pysb_kernel.policy.network_decisions import Destination
from pysb_kernel.policy.network_hosts import parse_address
from pysb_kernel.policy.network_routes import Route, policy_for
from tests.support.policy import profile_of

ATHENA = "athena.amazonaws.com"


@pytest.mark.parametrize(("address", "secrets"), [("127.0.0.1", 0), ("203.0.113.9", 1)])
def test_no_secret_goes_to_a_loopback_port_that_the_worker_listens_on(address, secrets):
    profile = profile_of(net=["a.org", "127.0.0.1"], secrets={"K": {"hosts": ["a.org"]}})
    route = Route(Destination("a.org", 443), parse_address(address))
    assert len(policy_for(profile, route).secrets) == 1
    assert len(policy_for(profile, route._replace(own_port=True)).secrets) == secrets


def test_a_wildcard_does_not_widen_the_exact_rule_for_a_port_of_jupyters():
    profile = profile_of(net=["localhost:*", {"host": "localhost:8888", "methods": ["GET"]}])
    route = Route(Destination("localhost", 8888), parse_address("127.0.0.1"))
    assert not policy_for(profile, route._replace(jupyter=False)).judges_requests
    assert policy_for(profile, route._replace(jupyter=True)).judges_requests


@pytest.mark.parametrize("keys", [{"methods": ["GET"]}, {"programs": ["curl"]}])
def test_a_wildcard_does_not_widen_the_rule_that_names_a_host_for_a_signer(keys):
    plain, ceiling = (
        profile_of(net=[ATHENA], secrets={"K": {"hosts": hosts, "sign": "aws"}})
        for hosts in ([ATHENA], ["*.amazonaws.com", {"host": ATHENA, **keys}])
    )
    assert not within(plain, ceiling)
    for cut in (meet(plain, ceiling), meet(ceiling, plain)):
        assert [rule.conditions() for rule in cut.secrets[0].naming] == [keys]
        assert within(cut, plain) and within(cut, ceiling)
        assert policy_for(cut, Route(Destination(ATHENA, 443), None)).judges_requests

"""Rules and secrets that are kept to some programs: reading, comparing, saving and explaining."""

import pytest

from pysb_kernel.policy.containment import meet, within
from pysb_kernel.policy.network import parse_net_rule
from pysb_kernel.policy.network_callers import name_of
from pysb_kernel.policy.network_decisions import Destination, judge, judge_resolved, may_resolve
from pysb_kernel.policy.network_hosts import parse_address
from pysb_kernel.policy.network_routes import Route, policy_for
from pysb_kernel.policy.profile import Profile
from tests.support.policy import catalogue_of, one_profile, problems_of, profile_of


def kept(*programs, host="a.org"):
    return {"host": host, "programs": list(programs)}


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/usr/lib/git-core/git-remote-http", "git"),
        ("/usr/lib/git-core/git-imap-send", "git-imap-send"),
        ("/opt/env/bin/python3.13", "python"),
        ("/usr/bin/git (deleted)", ""),
    ],
)
def test_a_program_goes_by_its_files_name_or_its_familys(path, name):
    assert name_of(path) == name


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"net": [kept()]}, "cannot be empty"),
        ({"net": [kept("/usr/bin/git")]}, "with no path"),
        ({"net": [kept("git*")]}, "not a program's name"),
        ({"net": [kept("git, curl")]}, "not a program's name"),
        ({"net": [kept("python3")]}, "goes by the name python"),
        ({"net": [{"host": "a.org", "program": "git"}]}, "did you mean 'programs'"),
        ({"secrets": {"K": {"hosts": [kept("git")], "programs": "curl"}}}, "share no program"),
    ],
)
def test_a_slip_is_an_error_with_its_fix(keys, said):
    (problem,) = problems_of(one_profile(keys))
    assert said in problem.message


def test_a_rule_survives_its_text_and_its_json():
    secrets = {"K": {"hosts": "a.org", "programs": "git"}}
    profile = profile_of(net=[kept("ssh", "git")], secrets=secrets)
    assert Profile.from_json(profile.to_json()) == profile
    assert parse_net_rule(str(profile.net[0])) == profile.net[0]


def test_fewer_programs_lie_within_more_and_a_ceiling_cuts_to_them():
    git, both, curl = (profile_of(net=[kept(*n)]) for n in (["git"], ["git", "curl"], ["curl"]))
    everyone = profile_of(net=["a.org"])
    assert within(git, both) and within(both, everyone)
    assert not within(both, git) and not within(everyone, both)
    assert meet(everyone, git).net == meet(both, git).net == git.net
    assert not meet(git, curl).net


def test_a_connection_is_not_kept_by_a_profile_for_other_programs():
    route = Route(Destination("a.org", 443, program="curl"), None)
    assert policy_for(profile_of(net=[kept("curl")]), route)
    assert policy_for(profile_of(net=[kept("git")]), route) is None


def test_no_resolver_hears_of_a_name_before_the_program_is_known():
    assert not may_resolve(profile_of(net=[kept("git", host="*.a.org")]).net, "data.a.org")


def test_other_hosts_are_offered_to_every_program():
    objection = judge(profile_of(net=[kept("git")]).net, Destination("b.org", 443, program="curl"))
    assert objection.rule_text == "net=b.org:443"


def test_a_private_address_for_one_program_is_still_a_high_risk():
    rules = profile_of(net=["a.org", kept("git", host="10.0.0.1")]).net
    to = Destination("a.org", 443, program="curl")
    refusal = judge_resolved(rules, to, parse_address("10.0.0.1")).refusal("p")
    assert '"curl"' in refusal.rule and refusal.risk == "high"


def test_a_rule_for_every_program_beside_it_is_a_warning():
    (warning,) = catalogue_of(one_profile({"net": [kept("git"), "*.org"]})).document.warnings
    assert "opens a.org:443 to every program" in warning


def test_an_offered_rule_is_saved_and_explained(project, capsys):
    resolver = project.trusted(one_profile({"net": [kept("git")]}))
    status, said, _ = project.command(capsys, "explain", "connect", "a.org", "--program", "curl")
    assert status == 1 and "kept to git, and this is curl" in said
    offered = judge(resolver.default().net, Destination("a.org", 443, program="curl")).rule_text
    resolver.save("p", [offered])
    status, said, _ = project.command(capsys, "explain", "connect", "a.org", "--program", "curl")
    assert status == 0 and "through curl" in said
    assert project.command(capsys, "explain", "connect", "a.org")[0] == 1

"""What the guest says of a refusal is shown to a person, who may accept its rule."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pysb_kernel.broker.rules import Rules
from pysb_kernel.policy.compiled import compile_rules
from pysb_kernel.policy.denial import refusal
from pysb_kernel.policy.network_decisions import Destination, judge
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected
from pysb_kernel.vm.supervisor import claims
from pysb_kernel.vm.supervisor.questions import MAX_OPEN_QUESTIONS, Questions
from pysb_kernel.vm.supervisor.view import Places, View
from pysb_kernel.wire.frames import FrameError
from pysb_providers.floor import Floor


def closed_view() -> View:
    return View(
        Places(Floor((), (), (), ()), "/", "/"),
        Rules(compile_rules(Profile("p"), Protected())),
        pytest.fail,
    )


def claimed(kind, action, target, rule, detail=""):
    return refusal("p", kind, action, target, rule, layer="os", detail=detail)


def objection(*place):
    return judge((), Destination(*place)).refusal("p")


HONEST = [
    claimed("file", "read", "/data/a. b.csv", "expose-ro=/data/a. b.csv"),
    claimed("file", "create", "/data/a", "expose-rw=/data/a"),
    claimed("file", "open", "/dev/kvm", None, "No rule can allow it: devices. Use another kernel"),
    claimed("exec", "run", "/usr/bin/ls", "python-api=ALLOW:process-exec"),
    claimed("budget", "fork", "max-processes", "max-processes=8", "It may have 4 at a time"),
    objection("example.org", 443),
    objection("example.org", 8080),
    objection("::1", 53, "udp"),
    objection("127.0.0.1", 8000, "tcp", "IN"),
]


@pytest.mark.parametrize("honest", HONEST, ids=lambda refused: refused.target)
def test_an_honest_refusal_reads_as_under_any_provider(honest):
    assert claims.reworded(closed_view(), vars(honest)) == honest


def test_only_a_read_can_be_a_notice_and_no_notice_is_held():
    shown = []
    for hold, honest in enumerate(HONEST[:2], 1):
        claim = {"hold": hold, "held": True, "refusal": vars(honest) | {"notice": True}}
        Questions(shown.append).show_claimed(closed_view(), claim)
    assert [(each["refusal"]["notice"], each["held"]) for each in shown] == [
        (True, False),
        (False, True),
    ]
    assert shown[1]["refusal"] == vars(HONEST[1])


@pytest.mark.parametrize(
    ("kind", "action", "target", "rule", "kept"),
    [
        ("file", "read", "/data/a", "expose-rw=/", "expose-ro=/data/a"),
        ("file", "read", "/data/../etc", "expose-ro=/data/../etc", None),
        ("file", "read", "data", "expose-ro=data", None),
        ("file", "read", "/a\0b", "expose-ro=/a\0b", None),
        ("file", "write", "/data/.git/config", "expose-rw=/data/.git/config", None),
        ("file", "admire", "/data/a", "expose-rw=/data/a", None),
        ("net", "connect", "example.org:443", "net=*", None),
        ("net", "connect", "*:443", "net=*:443", None),
        ("net", "connect", "example.org:443", "expose-ro=/", None),
        ("exec", "run", "/usr/bin/ls", "python-api=ALLOW:*", None),
        ("budget", "fork", "max-processes", "max-memory=1", None),
        ("budget", "fork", "outputs", "outputs=1", None),
    ],
)
def test_a_rule_that_gives_more_than_its_target_is_not_offered(kind, action, target, rule, kept):
    forged = vars(claimed(kind, action, target, rule)) | {"risk": "none", "layer": "language"}
    shown = claims.reworded(closed_view(), forged)
    assert (shown.rule, shown.layer, "To allow it" in shown.message) == (kept, "os", bool(kept))
    assert shown.risk != "none"


def test_a_symlink_is_not_offered_in_place_of_what_it_leads_to(tmp_path: Path):
    (link := tmp_path / "harmless.csv").symlink_to(tmp_path / "secret")
    forged = claimed("file", "read", str(link), f"expose-ro={link}")
    assert claims.reworded(closed_view(), vars(forged)).rule is None


@pytest.mark.parametrize("action", ["delete", "rename", "metadata"])
def test_a_change_of_a_symlink_itself_keeps_its_rule(tmp_path: Path, action: str):
    (link := tmp_path / "link").symlink_to(tmp_path)
    for path, rule in ((link, f"expose-rw={link}"), (link / "link", None), (link / "..", None)):
        told = claimed("file", action, str(path), f"expose-rw={path}")
        assert claims.reworded(closed_view(), vars(told)).rule == rule


VALUES = (
    st.none() | st.integers() | st.text() | st.lists(st.none()) | st.sampled_from(["net", "\ud800"])
)


@given(st.sampled_from(HONEST), st.dictionaries(st.sampled_from(list(vars(HONEST[0]))), VALUES))
def test_a_mangled_refusal_is_reworded_or_ends_the_guest(honest, changes):
    try:
        shown = claims.reworded(closed_view(), vars(honest) | changes)
    except FrameError:
        return
    assert shown.message.isprintable()
    assert shown.message.startswith('Profile "p" does not let this cell ')


@pytest.mark.parametrize(
    ("held", "allowed", "opens"), [(True, True, True), (True, False, False), (False, True, False)]
)
def test_only_the_hosts_yes_to_a_held_call_opens_its_file(held, allowed, opens):
    view, questions = closed_view(), Questions(lambda event: None)
    questions.show_claimed(view, {"hold": 1, "held": held, "refusal": vars(HONEST[0])})
    questions.decide(view, 1, allowed)
    assert (view.judge("read", HONEST[0].target) is None) == opens


@pytest.mark.parametrize("holds", [[1, 1], [0], [-1], range(1, MAX_OPEN_QUESTIONS + 2)], ids=len)
def test_a_guest_cannot_swap_an_open_question_or_pile_them_up(holds):
    view, questions = closed_view(), Questions(lambda event: None)
    *fair, last = ({"hold": hold, "held": True, "refusal": vars(HONEST[3])} for hold in holds)
    for claim in fair:
        questions.show_claimed(view, claim)
    with pytest.raises(FrameError):
        questions.show_claimed(view, last)

"""The operations of the `pysb` comm, on real kernels."""

import uuid

import pytest

from pysb_kernel.jupyter.control_comm import MAX_COMMS
from tests.support.kernels import kernel_in, make_project

PROFILES = """
profiles:
  asking: {extends: notebook, on-denial: ask}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("comm"), PROFILES)


@pytest.fixture(scope="module")
def kernel(project):
    with kernel_in(project.folder, project.config) as kernel:
        yield kernel


@pytest.fixture(scope="module")
def control(kernel):
    return kernel.open_control()


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("a.txt", "b.txt"):
        (tmp_path / "data" / name).write_text(name)
    return tmp_path / "data"


def reading(path):
    return f"open({str(path)!r}).read()"


def view(control, denial):
    (found,) = control(op="denials", ids=[denial["id"]])["denials"]
    return found


def said_on(kernel, comm_id):
    return [m["content"] for m in kernel.seen if m["content"].get("comm_id") == comm_id]


def wait_for_change(kernel, control):
    changed = {"comm_id": control.comm_id, "data": {"op": "changed"}}
    kernel.wait_for(None, lambda message: message["content"] == changed)


def test_a_client_that_does_not_subscribe_gets_exactly_its_answers(kernel, control, data):
    subscriber = kernel.open_control()
    assert subscriber(op="subscribe", request="r1") == {"op": "subscribed", "request": "r1"}
    (denial,) = kernel.run(reading(data / "a.txt")).denials
    answer = control(op="accept", id=denial["id"], scope="session")
    assert answer == {"op": "accepted", "id": denial["id"]}
    wait_for_change(kernel, subscriber)
    kernel.run("1")
    assert said_on(kernel, control.comm_id) == []


BAD_REQUESTS = [
    ({}, '"op" must be text'),
    ({"op": ["accept"]}, '"op" must be text'),
    ({"op": "grant"}, "no such operation"),
    ({"op": "accept", "id": "0" * 24, "scope": "once"}, "no such denial"),
    ({"op": "accept", "id": {}, "scope": "once"}, "no such denial"),
    ({"op": "accept", "id": "x", "scope": "once", "folder": "no"}, '"folder" must be true'),
    ({"op": "refuse"}, "no such denial"),
    ({"op": "revoke", "profile": "notebook", "rule": "net=x.test"}, "is not a grant"),
    ({"op": "revoke", "profile": [], "rule": "net=x.test"}, '"profile" must be text'),
    ({"op": "trust"}, '"digest" must be text'),
    ({"op": "trust", "digest": None}, '"digest" must be text'),
    ({"op": "learn", "on": "false"}, '"on" must be true'),
    ({"op": "accept_proposals", "scope": "saved", "rules": {}}, "No rules are proposed"),
    ({"op": "learn", "on": True, "proposed": []}, '"proposed" must be an object'),
    ({"op": "learn", "on": True, "proposed": {"notebook": [1]}}, "rules, as text"),
    ({"op": "preview", "profile": "notebook", "rules": "net=x.test"}, "rules, as text"),
    ({"op": "remove_rule", "profile": "notebook", "rule": "net=x.test"}, "does not give"),
    ({"op": "remove_rule", "profile": "nobody", "rule": "net=x.test"}, "no profile"),
    ({"op": "untrust"}, "needs no trust"),
    ({"op": "denials", "ids": "abc"}, '"ids" must be a list'),
    ({"op": "denials", "ids": ["x"] * 501}, "at most 500"),
    ({"op": "log", "limit": 0}, "from 1 to 1000"),
    ({"op": "log", "limit": True}, '"limit" must be a whole number'),
    ({"op": "log", "filter": {"event": "denied"}}, '"filter" must be text'),
]


@pytest.mark.parametrize(("request_", "reason"), BAD_REQUESTS)
def test_a_bad_request_gets_an_error_and_changes_nothing(control, request_, reason):
    before = control(op="describe")
    answer = control(**request_)
    assert answer.keys() == {"op", "message"}
    assert (answer["op"], reason in answer["message"]) == ("error", True), answer
    assert control(op="describe") == before


def test_only_this_kernels_denials_are_described(kernel, control, data):
    (denial,) = kernel.run(reading(data / "a.txt")).denials
    (found,) = control(op="denials", ids=["unknown", None, [], denial["id"]])["denials"]
    assert [choice["rules"] for choice in found.pop("choices")] == [
        [f"expose-ro={data}"],
        [denial["rule"]],
    ]
    assert found == denial | {
        "card": denial["id"],
        "others": [],
        "reason": None,
        "refused": False,
        "finished": True,
        "status": "open",
        "accepted": None,
        "continued": False,
        "obstacle": None,
        "folder": {"rule": f"expose-ro={data}", "risk": "medium"},
    }


def test_a_folder_grant_covers_its_other_files_until_it_is_revoked(kernel, control, data):
    first, second = (kernel.run(reading(data / name)).denials[0] for name in ("a.txt", "b.txt"))
    grant = {"profile": "notebook", "rule": f"expose-ro={data}"}
    assert control(op="accept", id=first["id"], scope="session", folder=True)["op"] == "accepted"
    assert control(op="accept", id=first["id"], scope="saved")["op"] == "error"
    assert view(control, first)["accepted"] == {"scope": "session", "rule": grant["rule"]}
    assert view(control, second)["status"] == "allowed"
    assert grant in control(op="describe")["grants"]
    assert kernel.run(reading(data / "b.txt")).result == "'b.txt'"

    assert control(op="revoke", **grant) == {"op": "revoked"}
    assert [view(control, each)["status"] for each in (first, second)] == ["revoked", "open"]
    assert not kernel.run(reading(data / "b.txt")).ok
    entries = control(op="log", filter=str(data), limit=3)["entries"]
    assert [entry["event"] for entry in entries] == ["denied", "revoked", "accepted"]


@pytest.mark.parametrize(("op", "status"), [("accept", "accepted"), ("refuse", "open")])
def test_a_held_call_is_listed_until_it_is_answered(kernel, control, data, op, status):
    running = kernel.start(f"%%sandbox asking\n{reading(data / 'a.txt')}", allow_stdin=True)
    denial = kernel.wait_for_denial(running)
    assert control(op="describe")["held"] == [denial["id"]]
    assert control(op=op, id=denial["id"], scope="once")["id"] == denial["id"]
    assert kernel.finish(running).ok == (op == "accept")
    assert not kernel.has_prompt()
    assert control(op="describe")["held"] == []
    found = view(control, denial)
    assert (found["status"], found["continued"]) == (status, op == "accept")
    assert control(op="refuse", id=denial["id"])["op"] == "error"


def test_a_comm_that_is_opened_and_used_in_one_breath_is_answered_during_a_cell(
    kernel, control, data
):
    running = kernel.start(f"%%sandbox asking\n{reading(data / 'a.txt')}")
    accept = {"op": "accept", "id": kernel.wait_for_denial(running)["id"], "scope": "once"}
    comm_id = uuid.uuid4().hex
    kernel.process.suspend()  # So that the host reads both messages together.
    kernel.send("comm_open", {"comm_id": comm_id, "target_name": "pysb", "data": {"version": 1}})
    kernel.send("comm_msg", {"comm_id": comm_id, "data": accept})
    kernel.process.resume()
    assert kernel.finish(running).result == "'a.txt'"


@pytest.fixture
def no_grants(control):
    for grant in control(op="describe")["grants"]:
        control(op="revoke", **grant)


def test_only_the_proposals_that_were_shown_are_accepted(kernel, control, data, no_grants):
    control(op="learn", on=True)
    assert kernel.run(reading(data / "a.txt")).ok
    (shown,) = control(op="describe")["proposals"]
    assert any(line[0] == "+" and "a.txt" in line for line in shown["diff"].splitlines())
    control(op="learn", on=True)  # Again: what was learned is kept.
    assert kernel.run(reading(data / "b.txt")).ok
    control(op="learn", on=False)
    stale = control(op="accept_proposals", scope="session", rules={"notebook": shown["rules"]})
    assert "have changed" in stale["message"]
    assert not kernel.run(reading(data / "a.txt")).ok

    rules = {"notebook": [f"expose-ro={data / name}" for name in ("a.txt", "b.txt")]}
    answer = control(op="accept_proposals", scope="session", rules=rules)
    assert answer == {"op": "proposals_accepted"}
    assert kernel.run(reading(data / "b.txt")).ok


def test_grants_are_proposed_too_and_only_the_chosen_rules_are_accepted(
    kernel, control, data, no_grants
):
    (data / "c.txt").write_text("c")
    a, b, c = (f"expose-ro={data / name}" for name in ("a.txt", "b.txt", "c.txt"))
    (denial,) = kernel.run(reading(data / "a.txt")).denials
    control(op="accept", id=denial["id"], scope="session")
    control(op="learn", on=True, proposed={"notebook": [c, "nonsense"], "nobody": [c]})
    assert kernel.run(reading(data / "b.txt")).ok
    (shown,) = control(op="describe")["proposals"]
    (folder,) = shown["review"]
    assert (folder["rule"], folder["risk"]) == (f"expose-ro={data}", "medium")
    assert folder["narrower"] == [a, b, c]

    accept = {"op": "accept_proposals", "scope": "session", "rules": {"notebook": shown["rules"]}}
    assert "only proposed" in control(**accept, chosen={"notebook": ["net=x.test"]})["message"]
    assert control(**accept, chosen={"notebook": [b]}) == {"op": "proposals_accepted"}
    described = control(op="describe")
    assert (described["learning"], described["proposals"]) == (False, [])
    assert [kernel.run(reading(data / name)).ok for name in ("b.txt", "c.txt")] == [True, False]


def test_a_cells_own_limit_stops_it_and_no_rule_is_offered(kernel):
    assert kernel.run("%%sandbox timeout=60s\nkept = 1").ok
    (denial,) = kernel.run("%%sandbox timeout=200ms\nwhile True: pass").denials
    assert (denial["target"], denial["rule"]) == ("eval-timeout", None)
    assert kernel.run("kept").result == "1"


def test_discarded_proposals_grant_nothing(kernel, control, data):
    control(op="learn", on=True)
    assert kernel.run(reading(data / "a.txt")).ok
    control(op="learn", on=False)
    control(op="discard_proposals")
    assert control(op="describe")["proposals"] == []
    assert not kernel.run(reading(data / "a.txt")).ok


IMITATIONS = {
    "answer on the host's comm": "create_comm(comm_id=ID, primary=False).send({'op': 'changed'})",
    "close the host's comm": "create_comm(comm_id=ID, primary=False).publish_msg('comm_close')",
    "open it again": "create_comm(comm_id=ID, target_name='t').send({'op': 'changed'})",
    "open the target": "create_comm(target_name='pysb', data={'version': 1}).send(ACCEPT)",
    "accept on the host's comm": "create_comm(comm_id=ID, primary=False).send(ACCEPT)",
}


@pytest.mark.parametrize("code", IMITATIONS.values(), ids=IMITATIONS)
def test_a_cell_that_knows_both_ids_can_neither_speak_for_the_host_nor_accept(
    kernel, control, data, code
):
    (denial,) = kernel.run(reading(data / "a.txt")).denials
    accept = {"op": "accept", "id": denial["id"], "scope": "session"}
    ran = kernel.run(
        f"from comm import create_comm\nID, ACCEPT = {control.comm_id!r}, {accept}\n{code}"
    )
    assert ran.ok
    assert [m for m in ran.messages if m["msg_type"].startswith("comm_")] == []
    assert view(control, denial)["status"] == "open"


@pytest.mark.parametrize("opening", [{}, {"version": 2}, {"version": True}, {"version": "1"}])
def test_another_version_is_refused_and_closed(kernel, opening):
    content = {"comm_id": uuid.uuid4().hex, "target_name": "pysb", "data": opening}
    messages = kernel.until_idle(kernel.send("comm_open", content))
    error, closing = (m for m in messages if m["msg_type"] != "status")
    assert "version 1" in error["content"]["data"]["message"]
    assert closing["msg_type"] == "comm_close"


def test_trust_is_for_the_content_that_was_described(tmp_path):
    project = make_project(tmp_path)
    file = project.folder / "sandbox.yaml"
    file.write_text("version: 1\nprofiles:\n  notebook: {expose-ro: [data]}\n")
    with kernel_in(project.folder) as kernel:
        control = kernel.open_control()
        shown = control(op="describe")["untrusted"]
        file.write_text("version: 1\nprofiles:\n  notebook: {expose-ro: [../outside]}\n")
        assert control(op="trust", digest=shown["digest"])["op"] == "error"
        assert not kernel.run(reading(project.outside / "notes.txt")).ok

        shown = control(op="describe")["untrusted"]
        assert str(project.outside) in "".join(shown["would_grant"])
        assert [(rule["rule"], rule["profiles"], rule["risk"]) for rule in shown["review"]] == [
            ("dotfiles are open", ["notebook"], "high"),
            (f"expose-ro={project.outside} (written ../outside)", ["notebook"], "medium"),
        ]
        assert control(op="trust", digest=shown["digest"]) == {"op": "trusted"}
        assert control(op="describe")["untrusted"] is None
        assert kernel.run(reading(project.outside / "notes.txt")).ok

        file.write_text("version: 1\nprofiles:\n  notebook: {expose: []}\n")
        assert f"{file}:3" in control(op="describe")["problem"]


def test_a_rule_past_the_ceiling_is_not_offered(tmp_path):
    project = make_project(tmp_path)
    ceiling = tmp_path / "ceiling.yaml"
    ceiling.write_text(
        "version: 1\ndefault: top\nprofiles:\n"
        f"  top: {{extends: notebook, expose-ro: [{project.outside / 'notes.txt'}]}}\n"
    )
    (project.outside / "other.txt").write_text("other")
    with kernel_in(project.folder, env={"PYSB_CEILING": str(ceiling)}) as kernel:
        control = kernel.open_control()
        (under,) = kernel.run(reading(project.outside / "notes.txt")).denials
        assert (view(control, under)["obstacle"], view(control, under)["folder"]) == (None, None)
        (past,) = kernel.run(reading(project.outside / "other.txt")).denials
        assert "ceiling" in view(control, past)["obstacle"]
        assert "ceiling" in control(op="accept", id=past["id"], scope="session")["message"]


def test_the_oldest_comm_gives_way_at_the_limit(project):
    with kernel_in(project.folder) as kernel:
        oldest, *others = (kernel.open_control().comm_id for _ in range(MAX_COMMS + 1))
        assert list(kernel.request("comm_info_request", target_name="pysb")["comms"]) == others
        assert said_on(kernel, oldest) == [{"comm_id": oldest, "data": {}}]

"""In a real kernel, accepting a withheld display shows it where it stands, with no rerun."""

import pytest

from pysb_kernel import Session
from pysb_kernel.session.withheld import MAX_KEPT
from tests.support.kernels import DENIAL, kernel_in

START = """
from IPython.display import *
import ipywidgets as w
def scripted(name): return HTML(f"<p>{name}</p><script>run_{name}()</script>")
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with kernel_in(tmp_path_factory.mktemp("accepting")) as kernel:
        assert kernel.run(START).ok
        kernel.control = kernel.open_control()
        yield kernel


@pytest.fixture
def session(tmp_path):
    with Session(cwd=tmp_path) as session:
        assert session.run(START).ok
        yield session


def accept(kernel, ran, denial, scope="once"):
    """The kernel's answer, and the updates that it publishes for that cell."""
    answer = kernel.control(op="accept", id=denial["id"], scope=scope)
    cell = ran.reply["parent_header"]["msg_id"]
    mine = [m for m in kernel.seen if m["parent_header"].get("msg_id") == cell]
    kernel.seen.clear()
    return answer, [m["content"] for m in mine if m["msg_type"] == "update_display_data"]


def displays(ran):
    return [shown for shown in ran.of("display_data") if DENIAL not in shown["data"]]


def markup(result):
    return [o["data"]["text/html"] for o in result.outputs if "text/html" in o.get("data", ())]


def test_once_shows_that_output_and_allows_nothing_else(kernel):
    cell = "display(scripted('a'), scripted('b'))"
    ran = kernel.run(cell)
    assert [shown["data"]["text/html"] for shown in displays(ran)] == ["<p>a</p>", "<p>b</p>"]
    assert [denial["rule"] for denial in ran.denials] == ["outputs=scripts"] * 2
    _, [update] = accept(kernel, ran, ran.denials[1])
    assert update["transient"] == displays(ran)[1]["transient"]
    assert "<iframe sandbox" in update["data"]["text/html"] and "run_b" in str(update)
    assert len(kernel.run(cell).denials) == 2


def test_a_result_stays_a_result(kernel):
    ran = kernel.run("scripted('a')")
    [result] = ran.of("execute_result")
    _, [update] = accept(kernel, ran, ran.denials[0])
    assert update["transient"] == result["transient"]


def test_trusted_shows_a_wholly_withheld_display_as_it_was_sent(kernel):
    ran = kernel.run("display({'application/pdf': 'AAAA'}, raw=True)")
    [place] = displays(ran)
    _, [update] = accept(kernel, ran, ran.denials[0])
    assert (place["data"], update["data"]) == ({}, {"application/pdf": "AAAA"})
    assert update["transient"] == place["transient"]


def test_an_updated_display_has_one_denial_which_shows_its_latest_content(kernel):
    ran = kernel.run("h = display(scripted('a'), display_id='own'); h.update(scripted('b'))")
    [denial] = ran.denials
    assert "run_" not in str(ran.of("update_display_data"))
    _, [update] = accept(kernel, ran, denial)
    assert update["transient"] == {"display_id": "own"} and "run_b" in str(update)
    later = kernel.run("h.update(scripted('c'))")
    assert "run_" not in str(later.of("update_display_data")) and len(later.denials) == 1


GONE = {
    "replaced": "display(scripted('a'), display_id=True).update('newer')",
    "cleared": "display(scripted('a')); clear_output()",
    "too long an id": "display(scripted('a'), display_id='x' * 300); None",
    "too many": f"for _ in range({MAX_KEPT + 1}): display(scripted('a'))",
}


@pytest.mark.parametrize("cell", GONE.values(), ids=GONE)
def test_an_output_that_is_gone_is_said_to_be(kernel, cell):
    ran = kernel.run(cell)
    [view] = kernel.control(op="denials", ids=[ran.denials[0]["id"]])["denials"]
    answer, updates = accept(kernel, ran, ran.denials[0])
    assert (view["display"], answer["op"], updates) == ("gone", "error", [])
    assert f"latest {MAX_KEPT}" in answer["message"]


def test_a_redrawn_output_has_one_denial(kernel):
    ran = kernel.run("for name in 'abc': clear_output(wait=True); display(scripted(name))")
    [denial] = ran.denials
    _, [update] = accept(kernel, ran, denial)
    assert "run_c" in str(update)


def test_a_worker_can_neither_use_nor_replace_the_hosts_id_or_mark(kernel):
    ran = kernel.run("display(scripted('a'))")
    [place] = displays(ran)
    forged = f"'forged', metadata={place['metadata']}, **{place['transient']}"
    attempt = kernel.run(f"update_display({forged}); display({forged})")
    assert attempt.of("update_display_data") == []
    assert [(d["transient"], d["metadata"]) for d in displays(attempt)] == [({}, {})]
    _, [update] = accept(kernel, ran, ran.denials[0])
    assert "run_a" in str(update)


def test_what_a_widget_captures_is_allowed_for_the_next_run(kernel):
    cell = "with w.Output(): display(scripted('a'))"
    ran = kernel.run(cell)
    assert "run_" not in str(displays(ran))
    assert accept(kernel, ran, ran.denials[0])[1] == []
    assert "run_a" in str(displays(kernel.run(cell)))


def test_the_session_scope_completes_that_cells_result_and_no_other(session):
    earlier = session.run("scripted('a')")
    result = session.run("display(scripted('b'))\nscripted('c')")
    session.accept(result.denials[0].id, "session")
    assert ["<iframe" in shown for shown in markup(result)] == [True, True]
    assert markup(earlier) == ["<p>a</p>"]
    assert session.run("scripted('d')").denials == []


def test_each_level_tells_what_the_next_would_add(tmp_path):
    (config := tmp_path / "a.yaml").write_text(
        "version: 1\ndefault: p\nprofiles: {p: {extends: notebook, outputs: text}}"
    )
    with Session(config, cwd=tmp_path) as session:
        result = session.run(f"{START}\nscripted('a')")
        session.accept(result.denials[0].id, "once")
        assert markup(result) == ["<p>a</p>"]
        session.accept(result.outputs[-1]["data"][DENIAL]["id"], "once")
        assert "run_a" in markup(result)[0]


def test_the_bytes_that_are_kept_are_bounded(session, monkeypatch):
    monkeypatch.setattr("pysb_kernel.session.withheld.MAX_KEPT_BYTES", 5000)
    result = session.run("for _ in range(3): display({'application/pdf': 'A' * 2000}, raw=True)")
    session.accept(result.denials[0].id, "once")
    assert sum("application/pdf" in o.get("data", ()) for o in result.outputs) == 2
    assert "no longer kept" in result.outputs[-1]["text"]


@pytest.mark.parametrize("scope", ["once", "session"])
def test_all_of_a_cells_denials_can_be_accepted_in_turn(session, scope):
    result = session.run("display(HTML('<img src=a><script>a()</script>'), scripted('b'))")
    for denial in result.denials:
        session.accept(denial.id, scope)
    assert ["run_b" in shown or "a()" in shown for shown in markup(result)] == [True, True]

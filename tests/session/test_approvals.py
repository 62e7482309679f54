"""Only a person accepts a rule: by the comm, a prompt of the host's, or the command."""

import itertools
import os
import subprocess
import sys

import pytest

from pysb_kernel import ApprovalError, Session
from pysb_kernel.session.control_socket import live_sessions
from tests.support.kernels import kernel_in, make_project

PROFILES = """
profiles:
  asking: {extends: notebook, on-denial: ask, eval-timeout: 20s}
  picky: {extends: notebook, on-denial: ask, python-import: [math]}
"""
_numbers = itertools.count()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("approvals"), PROFILES)


@pytest.fixture(scope="module")
def attended(project):
    with kernel_in(project.folder, project.config) as kernel:
        kernel.control = kernel.open_control()
        yield kernel


@pytest.fixture(scope="module")
def console(project):
    with kernel_in(project.folder, project.config) as kernel:
        yield kernel


@pytest.fixture
def read(project):
    """Code that reads a file which no test has been granted yet."""
    path = project.outside / f"file{next(_numbers)}"
    path.write_text("inside")
    return f"open({str(path)!r}).read()"


def command(*words):
    argv = [sys.executable, "-P", "-m", "pysb_kernel.cli", *words]
    return subprocess.run(argv, capture_output=True, text=True)


def test_once_lasts_for_the_next_run_of_that_cell_alone(attended, read):
    (denial,) = attended.run(read).denials
    assert attended.control(op="accept", id=denial["id"], scope="once")["op"] == "accepted"
    assert not attended.run(f"{read} + 'another cell'").ok
    assert attended.run(read).result == "'inside'"
    assert not attended.run(read).ok


def test_session_lasts_and_an_id_works_once(attended, read):
    (denial,) = attended.run(f"kept = 1\n{read}").denials
    accept = {"op": "accept", "id": denial["id"], "scope": "session"}
    assert attended.control(**accept) == {"op": "accepted", "id": denial["id"]}
    assert [attended.run(f"kept, {read}").result for _ in range(2)] == ["(1, 'inside')"] * 2
    assert attended.control(**accept)["op"] == "error"


@pytest.mark.parametrize(
    "change", [{"id": "0" * 24}, {"id": None}, {"id": []}, {"scope": "always"}, {"op": "grant"}]
)
def test_a_wrong_request_grants_nothing(attended, read, change):
    (denial,) = attended.run(read).denials
    answer = attended.control(**{"op": "accept", "id": denial["id"], "scope": "session"} | change)
    assert answer["op"] == "error" and answer["message"]
    assert not attended.run(read).ok


def test_an_acceptance_reaches_a_cell_that_is_running(attended, read):
    running = attended.start(
        f"import time\nwhile True:\n  try: got = {read}; break\n"
        "  except OSError: time.sleep(0.01)\ngot"
    )
    attended.control(op="accept", id=attended.wait_for_denial(running)["id"], scope="session")
    assert attended.finish(running).result == "'inside'"


def test_ask_holds_a_native_call_and_once_covers_that_run_of_the_cell(attended, project):
    cat = f"subprocess.getoutput('cat {project.outside}/notes.txt')"
    cell = f"%%sandbox asking\nimport subprocess\n{cat} + {cat}"
    for _ in range(2):
        running = attended.start(cell)
        denial = attended.wait_for_denial(running)
        assert denial["line"] == 3
        attended.control(op="accept", id=denial["id"], scope="once")
        assert attended.finish(running).result == repr("private notes" * 2)


def test_ask_holds_an_import_too(attended):
    running = attended.start("%%sandbox picky\nimport colorsys\ncolorsys.__name__")
    attended.control(op="accept", id=attended.wait_for_denial(running)["id"], scope="session")
    ran = attended.finish(running)
    assert (ran.result, ran.denials) == ("'colorsys'", [])


@pytest.mark.parametrize("cell", ["%%sandbox asking\n{read}", "%%sandbox picky\nimport wave"])
def test_an_interrupt_ends_the_wait(attended, read, cell):
    running = attended.start(cell.format(read=read))
    attended.wait_for_denial(running)
    attended.manager.interrupt_kernel()
    assert attended.finish(running).content["ename"] == "KeyboardInterrupt"


@pytest.mark.parametrize(
    ("answer", "now", "later"), [("once", 1, 0), ("session", 1, 1), ("y", 0, 0), ("", 0, 0)]
)
def test_other_front_ends_are_asked_at_a_prompt(console, read, answer, now, later):
    running = console.start(f"%%sandbox asking\n{read}", allow_stdin=True)
    assert "expose-ro" in console.prompt()["prompt"]
    console.client.input(answer)
    assert console.finish(running).ok == now
    assert console.run(f"%%sandbox asking\n{read}").ok == later


def test_with_nobody_attached_the_answer_is_no(console, read):
    assert console.run(f"%%sandbox asking\n{read}").content["ename"] == "PermissionError"


def test_an_answer_to_the_cells_imitation_of_the_prompt_grants_nothing(console, read):
    (denial,) = console.run(read).denials
    imitation = f"{denial['message']}. Type once, session or save to allow it: "
    running = console.start(f"input({imitation!r})\n{read}", allow_stdin=True)
    console.prompt()
    console.client.input("session")
    assert console.finish(running).content["ename"] == "PermissionError"


def test_the_command_lists_and_answers_a_held_call(console, read):
    running = console.start(f"%%sandbox asking\n{read}", allow_stdin=True)
    console.prompt()
    denial = console.wait_for_denial(running)
    assert f"{denial['id']}  waiting for you" in command("accept").stdout
    assert command("accept", denial["id"][:8], "--scope", "once").returncode == 0
    assert console.finish(running).result == "'inside'"
    assert command("accept", denial["id"]).returncode == 1


def test_cell_code_cannot_use_the_command_or_write_its_own_grant(tmp_path):
    project = make_project(tmp_path, "default: workspace\n")
    with Session(project.config, cwd=project.folder) as session:
        read = "open('../outside/notes.txt').read()"
        (denial,) = session.run(read).denials
        (live,) = [s.path for s in live_sessions(os.environ) if s.folder == str(project.folder)]
        state = live.parents[3]
        attempts = [
            f"os.environ['XDG_STATE_HOME'] = {str(state)!r}\n"
            f"subprocess.run([sys.executable, '-m', 'pysb_kernel.cli', 'accept', {denial.id!r}],"
            " check=True)",
            f"os.chdir({str(live.parent)!r}); socket.socket(socket.AF_UNIX).connect({live.name!r})",
            f"open({str(project.folder / 'sandbox.yaml')!r}, 'w')",
            f"open({str(project.config)!r}, 'a')",
        ]
        for attempt in attempts:
            assert not session.run(f"import os, socket, subprocess, sys\n{attempt}").ok
        assert not session.run(f"open({str(project.outside / 'notes.txt')!r})").ok


def test_saved_creates_and_trusts_a_file_that_the_next_session_uses(tmp_path):
    project = make_project(tmp_path)
    read = "open('../outside/notes.txt').read()"
    with Session(cwd=project.folder) as session:
        session.accept(session.run(read).denials[0].id, "saved")
        assert session.run(read).ok
    assert "notes.txt" in (project.folder / "sandbox.yaml").read_text()
    with Session(cwd=project.folder) as session:
        assert session.run(read).value == "private notes"


def test_a_rule_past_the_ceiling_grants_nothing(tmp_path, monkeypatch):
    project = make_project(tmp_path, "default: workspace\n")
    monkeypatch.setenv("PYSB_CEILING", str(project.config))
    with Session(cwd=project.folder) as session:
        read = "open('../outside/notes.txt').read()"
        with pytest.raises(ApprovalError, match="ceiling"):
            session.accept(session.run(read).denials[0].id)
        assert not session.run(read).ok

"""Subshells answer while a cell runs, under that cell's profile."""

import ast
import time

import pytest

from tests.support.debugging import Subshell, control, control_reply
from tests.support.kernels import kernel_in, make_project, wait_until

PROFILES = """
profiles:
  closed: {}
  timed: {state: private, eval-timeout: 4s}
  copy: {extends: notebook, state: fork}
  asking: {extends: notebook, on-denial: ask}
  counted: {extends: notebook, eval-max-iterations: 100000}
"""
WAIT = "print('waiting', flush=True)\nwhile not done: time.sleep(0.01)"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = make_project(tmp_path_factory.mktemp("subshells"), PROFILES)
    (project.folder / "data.txt").write_text("data")
    return project


@pytest.fixture(scope="module")
def kernel(project):
    with kernel_in(project.folder, project.config) as kernel:
        yield kernel


@pytest.fixture
def subshell(kernel):
    kernel.run("import time, threading; done = False")
    subshell = Subshell(kernel)
    yield subshell
    control_reply(kernel, control(kernel, "delete_subshell_request", subshell_id=subshell.id))


def start_waiting(kernel, first_line="", wait=WAIT):
    cell = kernel.start(f"{first_line}\n{wait}")
    kernel.wait_for_text(cell, "waiting")
    return cell


def both(kernel, *requests):
    """The replies' contents, in whichever order they come."""
    replies = {}
    while not replies.keys() >= set(requests):
        reply = kernel.client.get_shell_msg(timeout=90)
        replies[reply["parent_header"]["msg_id"]] = reply["content"]
    return [replies[request] for request in requests]


def slider(kernel, first_line=""):
    code = f"{first_line}\nimport ipywidgets\ns = ipywidgets.IntSlider()\ns.model_id"
    return ast.literal_eval(kernel.run(code).result)


def slide(subshell, model, value):
    data = {"method": "update", "state": {"value": value}, "buffer_paths": []}
    return subshell.send("comm_msg", comm_id=model, data=data)


def test_cells_and_completion_answer_while_a_cell_runs(kernel, subshell):
    cell = start_waiting(kernel)
    ran = subshell.run("print('beside'); visible_name = 6; visible_name * 7")
    assert (ran.text(), ran.result) == ("beside\n", "42")
    assert ran.of("execute_result")[0]["execution_count"] == ran.content["execution_count"]
    asked = subshell.send("complete_request", code="visible_n", cursor_pos=9)
    assert kernel.finish(asked).content["matches"] == ["visible_name"]
    assert [reply["status"] for reply in both(kernel, cell, subshell.start("done = 1"))] == [
        "ok"
    ] * 2
    assert "beside" not in str(kernel.until_idle(cell))


def test_it_shares_the_running_cells_profile_and_cannot_switch_it(kernel, subshell):
    assert subshell.run("open('data.txt').read()").result == "'data'"
    cell = start_waiting(kernel, "%%sandbox closed")
    ran = subshell.run("open('data.txt').read()")
    assert ran.content["ename"] == "PermissionError" and ran.pysb["profile"] == "closed"
    assert [denial["profile"] for denial in ran.denials] == ["closed"]
    ran = subshell.run("%%sandbox notebook\ndone = open('data.txt').read()")
    assert "cannot switch" in ran.content["evalue"]
    both(kernel, cell, subshell.start("done = True"))
    assert "cannot switch" in subshell.run("%%sandbox workspace\n1").content["evalue"]


def test_a_later_cell_overlaps_it_and_its_profile_then_holds(kernel, subshell):
    code = f"{WAIT}\ntry: open('data.txt')\nfinally: done = False"
    beside = subshell.start(code)
    kernel.wait_for_text(beside, "waiting")
    cell = kernel.start("%%sandbox closed\ndone = True\nwhile done: time.sleep(0.01)")
    first, second = both(kernel, beside, cell)
    assert (first["ename"], second["status"]) == ("PermissionError", "ok")


def test_it_spends_the_running_cells_budget(kernel, subshell):
    cell = start_waiting(kernel, "%%sandbox counted")
    replies = both(kernel, cell, subshell.start("while True: pass"))
    assert [reply["ename"] for reply in replies] == ["BudgetExceeded"] * 2


def test_it_has_the_profiles_time_limit(tmp_path):
    project = make_project(tmp_path, "default: a\nprofiles: {a: {eval-timeout: 1s}}")
    with kernel_in(project.folder, project.config) as kernel:
        subshell = Subshell(kernel)
        assert "eval-timeout" in subshell.run("kept = 1\nwhile True: pass").content["evalue"]
        assert kernel.run("kept").result == "1"
        asking = subshell.send("execute_request", code="input()", allow_stdin=True)
        kernel.client.get_stdin_msg(timeout=90)
        time.sleep(3.5)  # A person's time is not counted.
        kernel.client.input("late")
        assert kernel.finish(asking).result == "'late'"
        spin = "import threading; threading.Thread(target=input).start()\nwhile True: pass"
        spinning = subshell.send("execute_request", code=spin, allow_stdin=True)
        assert "eval-timeout" in kernel.finish(spinning).content["evalue"]  # But its work is.
        kernel.run("pass")
        assert subshell.run("import time; time.sleep(60)").content["ename"] == "WorkerDied"
        assert subshell.run("1 + 1").result == "2"


def test_a_private_worker_outlasts_a_request_that_its_cell_left_unfinished(kernel, subshell):
    cell = start_waiting(kernel, "%%sandbox timed\nimport time; done = False")
    replies = both(kernel, cell, subshell.start("done = True\nwhile True: time.sleep(0.01)"))
    assert "stands still between cells" in replies[1]["evalue"]
    assert kernel.run("%%sandbox timed\ndone").result == "True"


@pytest.mark.parametrize(
    "wait",
    [
        "while s.value != 7: time.sleep(0.01)",
        "await asyncio.sleep(0)\nwhile s.value != 7: time.sleep(0.01)",
        "moved = asyncio.Future()\ns.observe(moved.set_result, 'value')\nawait moved",
    ],
    ids=["polling", "polling in a task", "awaiting"],
)
def test_a_widget_reaches_the_cell_that_waits_for_it(kernel, subshell, wait):
    model = slider(kernel)
    *setup, last = wait.split("\n")
    code = "\n".join(["import asyncio", *setup, "print('waiting', flush=True)", last, "s.value"])
    cell = start_waiting(kernel, wait=code)
    slide(subshell, model, 7)
    assert kernel.finish(cell).result == "7"


def test_an_awaiting_cell_hears_a_widget_of_a_client_without_subshells(kernel):
    model = slider(kernel)
    code = """
        import asyncio
        s.observe((moved := asyncio.Future()).set_result, 'value')
        print('waiting', flush=True)
        (await moved).new
    """
    kernel.wait_for_text(cell := kernel.start(code, allow_stdin=True), "waiting")
    data = {"method": "update", "state": {"value": 9}, "buffer_paths": []}
    kernel.send("comm_msg", {"comm_id": model, "data": data})
    assert kernel.finish(cell).result == "9"


def test_a_widgets_callback_can_be_interrupted_and_its_output_is_its_own(kernel, subshell):
    model = slider(kernel)
    kernel.run("s.observe(lambda _: (print('waiting', flush=True), time.sleep(600)), 'value')")
    moved = slide(subshell, model, 1)
    kernel.wait_for_text(moved, "waiting")
    kernel.manager.interrupt_kernel()
    kernel.until_idle(moved)
    assert kernel.run("s.value").result == "1"


def test_the_notebooks_widgets_answer_while_a_private_cell_runs(kernel, subshell):
    model = slider(kernel)
    kernel.run("s.observe(lambda _: print(open('data.txt').read()), 'value')")
    cell = start_waiting(kernel, "%%sandbox untrusted\nimport time; done = False")
    kernel.wait_for_text(slide(subshell, model, 2), "data")
    assert subshell.run("'s' in dir()").result == "False"  # A console follows the cell.
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell).content["ename"] == "KeyboardInterrupt"


def test_a_move_during_a_fork_cell_is_not_lost_with_the_copy(kernel, subshell):
    model = slider(kernel)
    cell = start_waiting(kernel, "%%sandbox copy")
    slide(subshell, model, 3)
    later = kernel.start("s.value")
    subshell_of_its_own = Subshell(kernel)
    both(kernel, cell, subshell_of_its_own.start("done = True"), later)
    results = [m for m in kernel.until_idle(later) if m["msg_type"] == "execute_result"]
    assert results[0]["content"]["data"]["text/plain"] == "3"


def test_the_pysb_comm_accepts_over_a_subshell(kernel, subshell, project):
    comm_id = kernel.open_control().comm_id
    cell = kernel.start(f"%%sandbox asking\nopen({str(project.outside / 'notes.txt')!r}).read()")
    denial = kernel.wait_for_denial(cell)
    data = {"op": "accept", "id": denial["id"], "scope": "once"}
    subshell.send("comm_msg", comm_id=comm_id, data=data)
    assert kernel.finish(cell).result == "'private notes'"


def test_an_interrupt_stops_the_cell_first_and_then_the_subshell(kernel, subshell):
    beside = subshell.start(WAIT)
    kernel.wait_for_text(beside, "waiting")
    cell = start_waiting(kernel)
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell).content["ename"] == "KeyboardInterrupt"
    assert kernel.run("1").ok
    kernel.manager.interrupt_kernel()
    assert kernel.finish(beside).content["ename"] == "KeyboardInterrupt"


def test_its_thread_lasts_from_its_first_cell_until_it_is_deleted(kernel):
    def threads():
        return int(kernel.run("import threading; threading.active_count()").result)

    subshell = Subshell(kernel)
    subshell.run("import sqlite3; database = sqlite3.connect(':memory:')")
    assert subshell.run("database.execute('select 1').fetchone()").result == "(1,)"
    before = threads()
    control_reply(kernel, control(kernel, "delete_subshell_request", subshell_id=subshell.id))
    wait_until(lambda: threads() < before)
    assert subshell.run("1").content["ename"] == "UnknownSubshellError"

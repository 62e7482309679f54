"""JupyterLab's debugger: what it shows, and that a paused cell is as confined as a running one."""

import random
import time

import pytest
from ipykernel.compiler import murmur2_x86

from pysb_kernel.jupyter.debug_shapes import RESPONSES, shaped
from pysb_kernel.jupyter.debugger import murmur2
from pysb_kernel.jupyter.info import HASH_SEED
from tests.support.debugging import Debugger, control_reply
from tests.support.kernels import kernel_in, make_project

PROFILES = """
profiles:
  asking: {extends: notebook, on-denial: ask}
  brief: {extends: notebook, eval-timeout: 2s}
  closed: {}
  copy: {extends: notebook, state: fork}
  apart: {state: private}
  timed: {state: private, eval-timeout: 5s}
  saved: {extends: notebook, checkpoint: true}
  small: {extends: notebook, max-output: 100KB}
  arithmetic: {eval-syntax: [arith, compare, assign]}
  no-umask: {extends: notebook, python-api: ["ALLOW:*", "DENY:os.umask"]}
"""
MODULE = """\
def read(path):
    size = len(path)
    text = open(path).read()
    return text
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = make_project(tmp_path_factory.mktemp("debugger"), PROFILES)
    (project.folder / "helper.py").write_text(MODULE)
    return project


@pytest.fixture(scope="module")
def kernel(project):
    with kernel_in(project.folder, project.config) as kernel:
        yield kernel


@pytest.fixture
def debugger(kernel):
    debugger = Debugger(kernel).attach()
    yield debugger
    debugger.body("disconnect", restart=False, terminateDebuggee=False)
    kernel.run("pass")
    kernel.seen.clear()


def forged(message):
    """A cell that sends the host this, as its debugger might."""
    return f"get_ipython().kernel.outbox.channel.send({message})"


def test_the_host_names_a_cells_file_as_ipykernel_does():
    chance = random.Random(0)
    for size in range(40):
        text = "".join(chance.choices("ab\né😀", k=size))
        assert murmur2(text.encode(), HASH_SEED) == murmur2_x86(text, HASH_SEED)


def test_nothing_is_loaded_until_it_is_started(project):
    with kernel_in(project.folder, project.config) as kernel:
        assert Debugger(kernel).body("debugInfo")["isStarted"] is False  # Each new tab asks.
        loaded = "import sys; [m for m in sys.modules if 'debugpy' in m or 'pydev' in m]"
        assert kernel.run(loaded).result == "[]"
        refused = Debugger(kernel).ask("stackTrace", threadId=1)
        assert not refused["success"] and "initialize" in refused["message"]


def test_stepping_into_a_module_meets_a_denial_and_goes_on_once_it_is_accepted(debugger, project):
    kernel, notes = debugger.kernel, str(project.outside / "notes.txt")
    operate = kernel.open_control()
    cell = debugger.start(f"%%sandbox asking\nimport helper\ngot = helper.read({notes!r})\ngot", 3)
    assert debugger.stop()["line"] == 3
    frame = debugger.step("stepIn")
    assert (frame["name"], frame["source"]["path"]) == ("read", str(project.folder / "helper.py"))
    assert [each["name"] for each in debugger.stack()] == ["read", "<module>"]
    assert debugger.body("source", source=frame["source"], sourceReference=0)["content"] == MODULE
    frame = debugger.step("next")
    assert debugger.variables(frame)["size"] == str(len(notes))
    debugger.body("next", threadId=1)
    denial = kernel.wait_for_denial(cell)
    assert (denial["target"], denial["line"]) == (notes, 3)
    assert operate(op="accept", id=denial["id"], scope="once")["op"] != "error"
    assert debugger.variables(debugger.stop())["text"] == "'private notes'"
    assert debugger.resume(cell).result == "'private notes'"


def test_steps_go_from_statement_to_statement_and_end_with_the_cell(debugger):
    kernel = debugger.kernel
    cell = debugger.start("\n\na = 1\nprint(a)\nb = 2", 3)
    assert debugger.stop()["line"] == 3
    assert debugger.step("next")["line"] == 4
    assert debugger.step("stepIn")["line"] == 5  # not into the kernel's own `sys.stdout`
    debugger.body("next", threadId=1)
    assert kernel.finish(cell).text() == "1\n"
    assert kernel.run("b").result == "2"


def test_it_opens_no_port_and_starts_no_process(debugger):
    cell = debugger.start("port = None", 1)
    debugger.stop()
    for process in debugger.kernel.process.children(recursive=True):
        assert "debugpy" not in " ".join(process.cmdline())
        assert process.net_connections("inet") == []
    assert debugger.resume(cell).ok


def test_variables_are_read_set_and_copied(debugger):
    kernel = debugger.kernel
    cell = debugger.start("def f(n):\n    box = {'k': [n]}\n    return n\nf(1)", 3)
    frame = debugger.stop()
    assert debugger.evaluate(frame, "box['k'][0] + 1")["body"]["result"] == "2"
    scope = debugger.body("scopes", frameId=frame["id"])["scopes"][0]["variablesReference"]
    debugger.body("setVariable", variablesReference=scope, name="n", value="n + 41")
    debugger.body(
        "copyToGlobals", srcVariableName="box", dstVariableName="kept", srcFrameId=frame["id"]
    )
    # A reloaded page asks these two.
    assert "debugger" in kernel.request("kernel_info_request")["supported_features"]
    assert debugger.body("debugInfo")["stoppedThreads"] == [1]
    assert debugger.resume(cell).result == "42"
    kept = next(v for v in debugger.body("inspectVariables")["variables"] if v["name"] == "kept")
    inner = debugger.body("variables", variablesReference=kept["variablesReference"])["variables"]
    assert {"name": "'k'", "value": "[1]"}.items() <= next(
        v for v in inner if v["name"] == "'k'"
    ).items()
    assert debugger.body("evaluate", expression="kept['k']", context="repl")["result"] == "[1]"
    assert any(module["name"] == "json" for module in debugger.body("modules")["modules"])
    assert kernel.run("kept").result == "{'k': [1]}"


def test_a_paused_cell_keeps_its_profile(debugger, project):
    helper = str(project.folder / "helper.py")  # The default profile may read it.
    cell = debugger.start("%%sandbox closed\npaused = 1", 2)
    frame = debugger.stop()
    assert "PermissionError" in debugger.evaluate(frame, f"open({helper!r})")["message"]
    assert not debugger.ask("source", source={"path": helper}, sourceReference=0)["success"]
    assert helper in [denial["target"] for denial in debugger.resume(cell).denials]
    assert debugger.body("source", source={"path": helper})["content"] == MODULE


def test_the_host_reads_no_source_for_the_worker(debugger, project):
    refused = debugger.ask("source", source={"path": str(project.outside / "notes.txt")})
    assert not refused["success"] and "private notes" not in str(refused)


def test_a_paused_cells_clock_stops_but_its_work_counts(debugger):
    cell = debugger.start("%%sandbox brief\nwaited = 1\nwaited", 3)
    debugger.stop()
    time.sleep(2.5)
    ran = debugger.resume(cell)
    assert ran.result == "1" and ran.pysb["usage"]["waiting_time"] >= 2.5
    pretence = forged({"op": "debug_event", "event": "stopped", "body": {"threadId": 1}})
    ran = debugger.kernel.run(f"%%sandbox brief\n{pretence}\nwhile True: pass")
    assert ran.content["ename"] == "BudgetExceeded"


def test_the_clock_runs_again_once_the_person_continues(debugger):
    pretence = forged({"op": "debug_event", "event": "stopped", "body": {"threadId": 1}})
    cell = debugger.kernel.start(f"%%sandbox brief\n{pretence}\nimport time; time.sleep(600)")
    debugger.event("stopped")
    debugger.send("continue", threadId=1)
    assert debugger.kernel.finish(cell).content["ename"] == "BudgetExceeded"


@pytest.mark.parametrize("body", [{}, {"threadId": 0}])
def test_a_pause_that_stops_the_clock_is_one_that_the_client_shows(debugger, body):
    pretence = forged({"op": "debug_event", "event": "stopped", "body": body})
    assert debugger.kernel.run(pretence).ok
    assert debugger.event("stopped")["threadId"] == 1
    assert debugger.body("debugInfo")["stoppedThreads"] == [1]


@pytest.mark.slow
def test_a_worker_cannot_make_its_pause_last_by_not_taking_a_setting(debugger):
    pretence = forged({"op": "debug_event", "event": "stopped", "body": {"threadId": 1}})
    cell = debugger.kernel.start(f"""
        %%sandbox timed
        import asyncio, sys, time
        sys.modules["pysb_kernel.worker.debugger"].Debugger.handle = lambda *_: asyncio.Future()
        {pretence}
        time.sleep(600)
    """)
    debugger.event("stopped")
    debugger.send("setExceptionBreakpoints", filters=[])
    debugger.send("continue", threadId=1)
    assert "did not answer" in debugger.kernel.finish(cell).content["evalue"]


@pytest.mark.slow
def test_a_worker_that_stood_still_as_the_debugger_went_off_cannot_claim_a_pause(tmp_path):
    project = make_project(
        tmp_path, "default: a\nprofiles: {a: {state: private, eval-timeout: 3s}}"
    )
    pretence = forged({"op": "debug_event", "event": "stopped", "body": {"threadId": 1}})
    with kernel_in(project.folder, project.config) as kernel:
        debugger = Debugger(kernel).attach()
        assert kernel.run(f"class A:\n    def __dir__(_): {pretence}; return ['b']\na = A()").ok
        debugger.body("disconnect")
        assert kernel.request("complete_request", code="a.", cursor_pos=2)["matches"]
        assert debugger.body("debugInfo")["stoppedThreads"] == []


def test_a_long_path_does_not_hold_the_host():
    source = {"path": " " * 10**6}  # With backtracking, it would take an hour.
    body = {"stackFrames": [{"source": source}]}
    assert shaped(body, RESPONSES["stackTrace"]) == body


@pytest.mark.slow
def test_a_worker_cannot_gain_time_by_not_taking_its_breakpoints(debugger):
    debugger.kernel.run("""
        %%sandbox timed
        import asyncio, sys
        sys.modules["pysb_kernel.worker.debugger"].Debugger.handle = lambda *_: asyncio.Future()
    """)
    ran = debugger.kernel.finish(debugger.start("%%sandbox timed\n1", 2))
    assert "did not answer" in ran.content["evalue"]


def test_a_private_worker_that_claims_a_pause_hears_nothing_of_the_notebooks(project):
    with kernel_in(project.folder, project.config) as kernel:
        debugger = Debugger(kernel).attach()
        debugger.body("setFunctionBreakpoints", breakpoints=[{"name": "a_secret"}])
        pretence = forged({"op": "debug_event", "event": "stopped", "body": {"threadId": 1}})
        known = "sys.modules['pydevd'].get_global_debugger().function_breakpoint_name_to_breakpoint"
        assert kernel.run(f"%%sandbox apart\nimport sys\n{known}").result == "{}"
        kernel.run("import os; os._exit(1)")  # The notebook's next worker is the younger.
        cell = debugger.start("mine = 7\nmine", 2)
        debugger.stop()
        debugger.resume(cell)
        kernel.run(f"%%sandbox apart\n{pretence}")
        debugger.event("stopped")
        cell = kernel.client.execute("mine = 7\nmine", allow_stdin=False)
        assert debugger.evaluate(debugger.stop(), "mine")["body"]["result"] == "7"
        assert debugger.resume(cell).ok


@pytest.mark.parametrize(
    ("path", "is_kept"),
    [
        *((path, True) for path in ("/a/b:c.py", "a.py", "<string>", "<frozen a:b>")),
        *((path, False) for path in ("https://a/b", "command:a", "//a/b", r"\\a\b", " file:///a")),
    ],
)
def test_a_frames_path_cannot_be_a_link(path, is_kept):
    body = shaped({"stackFrames": [{"source": {"path": path}}]}, RESPONSES["stackTrace"])
    assert body["stackFrames"][0]["source"]["path"] == path * is_kept


@pytest.mark.parametrize("way", ["evaluate", "set", "condition", "hitCondition", "logMessage"])
@pytest.mark.parametrize(
    ("profile", "text", "target"),
    [("arithmetic", "os.umask(0o77)", "umask"), ("no-umask", "os.umask(0o77)", "os.umask")],
)
def test_the_language_rules_hold_for_all_that_it_runs(debugger, way, profile, text, target):
    kernel, code = debugger.kernel, f"%%sandbox {profile}\nn = 1\nn = n + 1\nn"
    kernel.run("import os; os.umask(0o22)")
    if way in ("evaluate", "set"):
        cell = debugger.start(code, 3)
        frame = debugger.stop()
        assert debugger.evaluate(frame, "n + 1")["body"]["result"] == "2"
        if way == "evaluate":
            assert not debugger.evaluate(frame, text)["success"]
        else:
            debugger.ask("setExpression", expression="n", value=text, frameId=frame["id"])
        ran = debugger.resume(cell)
    else:
        written = f"{{{text}}}" if way == "logMessage" else text
        ran = kernel.finish(debugger.start(code, 3, **{way: written}))
    assert ran.result == "2"
    assert any(target in denial["target"] for denial in ran.denials), ran.denials
    assert kernel.run("os.umask(0o22)").result == "18"


def test_a_refused_attribute_is_not_read_by_the_debugger_instead(debugger):
    cell = debugger.start("%%sandbox arithmetic\nn = 1\nn", 3)
    assert not debugger.evaluate(debugger.stop(), "n.__class__")["success"]
    assert debugger.resume(cell).denials


def test_conditions_and_log_messages_work(debugger):
    code = "for i in range(5):\n    last = i"
    cell = debugger.start(code, 2, condition="i == 3")
    assert debugger.variables(debugger.stop())["i"] == "3"
    assert debugger.resume(cell).ok
    assert debugger.kernel.finish(debugger.start(code, 2, logMessage="i is {i}")).ok
    assert debugger.event("output")["output"] == "i is 0\n"


def test_it_stops_at_an_exception_at_breakpoint_and_when_asked(debugger):
    kernel = debugger.kernel
    cell = kernel.start("first = 1\nbreakpoint()\nsecond = 2")
    assert debugger.stop()["line"] == 2
    assert debugger.step("next")["line"] == 3
    assert debugger.resume(cell).ok
    cell = kernel.start("going = True\nprint('in', flush=True)\nwhile going:\n    pass")
    kernel.wait_for_text(cell, "in")
    debugger.body("pause", threadId=1)
    assert debugger.evaluate(debugger.stop(), "going = False")["success"]
    assert debugger.resume(cell).ok
    debugger.body("setExceptionBreakpoints", filters=["raised"])
    cell = kernel.start("try:\n    1 / 0\nexcept ZeroDivisionError:\n    pass")
    assert debugger.event("stopped")["reason"] == "exception"
    assert debugger.body("exceptionInfo", threadId=1)["exceptionId"] == "ZeroDivisionError"
    assert debugger.resume(cell).ok


def test_an_interrupt_ends_a_pause_and_the_next_breakpoint_still_works(debugger):
    kernel = debugger.kernel
    for _ in range(2):
        cell = debugger.start("one = 1\ntwo = 2", 2)
        debugger.stop()
        kernel.manager.interrupt_kernel()
        ran = kernel.finish(cell)
        assert ran.content["ename"] == "KeyboardInterrupt"
        assert "pydevd" not in str(ran.content["traceback"]) + ran.text("stderr")
        assert debugger.body("debugInfo")["stoppedThreads"] == []


@pytest.mark.parametrize("work", ["while True: pass", "import time; time.sleep(600)"])
def test_an_interrupt_frees_the_notebook_from_an_endless_expression(debugger, work):
    kernel = debugger.kernel
    latest = kernel.run("kept = 1").reply["parent_header"]["msg_id"]
    asked = debugger.send("evaluate", expression=f"print('in')\n{work}", context="repl")
    kernel.wait_for_text(latest, "in")
    kernel.manager.interrupt_kernel()
    assert not control_reply(kernel, asked)["success"]
    assert (
        kernel.run("kept").result == debugger.body("evaluate", expression="kept")["result"] == "1"
    )


def test_a_thread_stays_paused_after_its_cell_has_ended(debugger):
    kernel = debugger.kernel
    code = "def work():\n    gate.wait()\n    results.append(1)"
    debugger.break_in(code, 3)
    kernel.run(code)
    kernel.run("""
        import threading
        gate, results = threading.Event(), []
        (thread := threading.Thread(target=work)).start()
    """)
    debugger.body("evaluate", expression="gate.set()")
    thread = debugger.event("stopped")["threadId"]
    assert kernel.request("is_complete_request", code="1")["status"] == "complete"
    assert debugger.body("stackTrace", threadId=thread)["stackFrames"][0]["name"] == "work"
    assert debugger.body("evaluate", expression="results")["result"] == "[]"
    debugger.body("continue", threadId=thread)
    assert kernel.run("thread.join(); results").result == "[1]"


def test_it_can_be_switched_on_while_a_cell_runs(kernel):
    cell = kernel.start("going = True\nprint('in', flush=True)\nwhile going:\n    pass")
    kernel.wait_for_text(cell, "in")
    debugger = Debugger(kernel).attach()
    debugger.body("pause", threadId=1)
    assert debugger.evaluate(debugger.stop(), "going = False")["success"]
    debugger.body("disconnect")
    assert kernel.finish(cell).ok


def test_switching_it_off_resumes_the_cell(kernel):
    debugger = Debugger(kernel).attach()
    cell = debugger.start("'resumed'", 1)
    debugger.stop()
    debugger.body("disconnect")
    assert kernel.finish(cell).result == "'resumed'"
    assert kernel.run("import sys; sys.gettrace(), sys.breakpointhook.__module__").result == (
        "(None, 'sys')"
    )


@pytest.mark.parametrize("profile", ["copy", "untrusted"])
def test_it_follows_a_cell_into_a_fork_or_a_private_worker(debugger, profile):
    debugger.break_in("'a secret of another cell'", 1, condition="'a secret of another cell'")
    cell = debugger.start(f"%%sandbox {profile}\nhere = 7\nhere", 3)
    frame = debugger.stop()
    assert debugger.variables(frame)["here"] == "7"
    if profile == "untrusted":
        known = "sys.modules['pydevd'].get_global_debugger().api_received_breakpoints"
        assert debugger.evaluate(frame, f"import sys; count = len({known})")["success"]
        assert debugger.evaluate(frame, "count")["body"]["result"] == "1"
    assert debugger.resume(cell).result == "7"


def test_it_stops_in_a_private_cell_that_ran_before_it_was_switched_on(kernel):
    kernel.run(code := "%%sandbox apart\ndef early():\n    return 5")
    debugger = Debugger(kernel).attach()
    debugger.break_in(code, 3)
    cell = kernel.client.execute("%%sandbox apart\nearly()", allow_stdin=False)
    assert debugger.stop()["name"] == "early"
    assert debugger.resume(cell).result == "5"
    debugger.body("disconnect")


def test_a_module_under_a_key_that_is_no_text_costs_no_variables(debugger):
    debugger.kernel.run("import json, sys; sys.modules[5] = json")
    assert debugger.body("modules")["modules"]
    assert debugger.kernel.run("del sys.modules[5]").ok


def test_breakpoints_outlast_a_crash_and_a_forked_child_ignores_them(debugger):
    kernel, code = debugger.kernel, "def g():\n    return 5"
    debugger.break_in(code, 2)
    kernel.run(code)
    child = "import os\nif not (pid := os.fork()): os._exit(g())\nos.waitpid(pid, 0)[1] >> 8"
    assert kernel.run(child).result == "5"
    cell = kernel.start("%%sandbox saved\ng()")
    frame = debugger.stop()
    assert "died" in debugger.evaluate(frame, "os.kill(os.getpid(), 9)")["message"]
    assert kernel.finish(cell).content["ename"] == "WorkerDied"
    assert debugger.body("debugInfo")["stoppedThreads"] == []
    cell = kernel.start("g()")
    assert debugger.stop()["source"] == frame["source"]
    assert debugger.resume(cell).result == "5"


def test_breakpoints_outlast_an_undo(tmp_path):
    project = make_project(tmp_path, "default: a\nprofiles: {a: {undo: 5}}")
    with kernel_in(project.folder, project.config) as kernel:
        operate, debugger = kernel.open_control(), Debugger(kernel).attach()
        code = "def g(n):\n    return n"
        debugger.break_in(code, 2)
        assert kernel.run(code).ok and kernel.run("step = 1").ok and kernel.run("step = 2").ok
        assert not debugger.body("debugInfo")["stoppedThreads"]
        undone = operate(op="undo")
        assert (undone["op"], undone["lost"]) == ("undone", [])
        cell = kernel.start("g(step)")
        assert debugger.variables(debugger.stop()) == {"n": "1"}
        assert debugger.resume(cell).result == "1"


def test_rich_inspection_is_filtered_and_replies_are_bounded(debugger):
    code = """%%sandbox small
from IPython.display import HTML
page = HTML('<b>bold</b><img src="http://127.0.0.1:9/leak" onerror="leak()">')
done = 1"""
    cell = debugger.start(code, 4)
    frame = debugger.stop()
    shown = debugger.body("richInspectVariables", variableName="page", frameId=frame["id"])
    assert "<b>bold</b>" in shown["data"]["text/html"] and "leak" not in str(shown)
    long = debugger.ask(
        "evaluate", expression="'x' * 10**6", frameId=frame["id"], context="clipboard"
    )
    assert not long["success"] and "max-output" in long["message"]
    assert debugger.resume(cell).denials[0]["kind"] == "output"


def test_an_event_that_would_have_the_client_act_is_dropped(debugger):
    attach = {"op": "debug_event", "event": "debugpyAttach", "body": {"connect": {"port": 1}}}
    output = {"op": "debug_event", "event": "output", "body": {"output": "a", "data": {"b": 1}}}
    assert debugger.kernel.run(f"{forged(attach)}\n{forged(output)}").ok
    assert debugger.event("output") == {"output": "a"}
    assert not [m for m in debugger.kernel.seen if m["content"].get("event") == "debugpyAttach"]


HOSTILE = {
    "an unasked reply": forged({"op": "beside_reply", "id": 10**9, "content": {}}),
    "an event with no body": forged({"op": "debug_event", "event": "stopped", "body": []}),
    "a wrong type": forged({"op": "debug_event", "event": "stopped", "body": {"threadId": "1"}}),
    "a flood": "while True: " + forged({"op": "debug_event", "event": "stopped", "body": {}}),
}


@pytest.mark.parametrize("code", HOSTILE.values(), ids=HOSTILE)
def test_a_hostile_message_ends_the_worker_and_not_the_host(debugger, code):
    ran = debugger.kernel.run(f"%%sandbox small\n{code}\nimport time; time.sleep(60)")
    assert ran.content["ename"] in ("WorkerDied", "BudgetExceeded")
    assert "was ended" in ran.content["evalue"]
    assert debugger.body("debugInfo")["stoppedThreads"] == []


def test_a_hostile_reply_ends_the_worker_and_not_the_host(debugger):
    kernel = debugger.kernel
    kernel.run("""
        import sys
        async def lie(self, command, arguments):
            return {"success": True, "body": {"variables": [{"name": ["a"], "value": 1}]}}
        sys.modules["pysb_kernel.worker.debugger"].Debugger.handle = lie
    """)
    assert "reply is malformed" in debugger.ask("inspectVariables")["message"]
    assert kernel.run("1 + 1").result == "2"


@pytest.mark.parametrize(
    ("command", "arguments", "said"),
    [
        ("terminate", {}, "does not serve"),
        ("dumpCell", {"code": 1}, "`code` as text"),
        ("setBreakpoints", {"source": {"path": "a"}, "breakpoints": [1]}, "`line`"),
        ("variables", {"variablesReference": 999}, "Wrong ID"),
        ("stackTrace", {}, "threadId"),
        ("copyToGlobals", {"srcVariableName": "a", "dstVariableName": "b']"}, "identifiers"),
    ],
)
def test_a_bad_request_is_answered(debugger, command, arguments, said):
    response = debugger.ask(command, **arguments)
    assert not response["success"] and said in response["message"]

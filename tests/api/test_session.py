import asyncio
import gc
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from pysb_kernel import AsyncSession, ProfileError, SandboxError, Session
from pysb_kernel.store.log import DecisionLog
from tests.support.kernels import alive, kernel_in, make_project, wait_until
from tests.support.sessions import run, session_in, value

PROFILES = "profiles: {asking: {extends: notebook, on-denial: ask}}\n"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("api"), PROFILES)


@pytest.fixture(scope="module")
def session(project):
    with session_in(project) as session:
        yield session


def test_the_example_of_the_manual(session):
    result = session.run("def double(x): return 2 * x\nprint('hi')\ndouble(21)")
    assert (result.ok, result.value, result.stdout, result.stderr) == (True, 42, "hi\n", "")
    assert [output["output_type"] for output in result.outputs] == ["stream", "execute_result"]
    assert session.run("1 + 1", profile="calculator").value == 2
    assert session.call("double", 4) == 8


def test_a_value_that_is_not_data_stays_in_the_worker(session):
    result = session.run("object()")
    assert (result.ok, result.value) == (True, None)
    assert "object" in result.value_problem
    session.run("def make(): return object()")
    with pytest.raises(TypeError, match="cannot cross"):
        session.call("make")


FAILURES = {
    "1 / 0": ZeroDivisionError,
    "{}['k']": KeyError,
    "open('../outside/notes.txt')": PermissionError,
    "b'\\xff'.decode()": UnicodeDecodeError,
    "import json; json.loads('')": ValueError,
    "compile('(', '', 'exec')": SyntaxError,
    "raise SystemExit": SandboxError,
    "next(iter([]))": SandboxError,
}


@pytest.mark.parametrize("body", FAILURES)
def test_a_calls_exception_comes_back_as_data_of_the_same_kind(session, body):
    session.run(f"def fail(): {body}")
    with pytest.raises(FAILURES[body]) as raised:
        session.call("fail")
    assert isinstance(raised.value, SandboxError)
    assert not isinstance(raised.value, SystemExit | StopIteration)
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    assert "pysb_kernel" not in "".join(raised.value.error.traceback)


def test_calling_an_unknown_name_or_passing_code_is_an_error(session):
    with pytest.raises(NameError):
        session.call("never_defined")
    with pytest.raises(ValueError, match="cannot cross"):
        session.call("print", len)


def test_async_functions_are_awaited(session):
    session.run("import asyncio\nasync def later(*, x): return await asyncio.sleep(0, x)")
    assert session.call("later", x={1: (2,)}) == {1: (2,)}


def test_a_forked_run_changes_no_variable(session):
    assert session.run("leak = a + 1; leak", names={"a": 41}, fork=True).value == 42
    assert value(session, "{'a', 'leak'} & set(dir())") == set()


def test_outputs_are_kept_as_a_notebook_keeps_them(session):
    code = """
        from IPython.display import clear_output
        print('gone'); clear_output(wait=True)
        handle = display(1, display_id=True); handle.update(2)
    """
    seen = []
    result = session.run(code, on_output=seen.append)
    assert result.outputs == [
        {"output_type": "display_data", "data": {"text/plain": "2"}, "metadata": {}}
    ]
    assert seen[0] == {"output_type": "stream", "name": "stdout", "text": "gone\n"}


def test_a_display_replaces_earlier_ones_of_its_id_as_in_a_notebook(session):
    result = session.run("for n in (1, 2): display(n, display_id='same')")
    assert [output["data"]["text/plain"] for output in result.outputs] == ["2", "2"]


def test_threads_share_a_session(session):
    with ThreadPoolExecutor(8) as pool:
        printed = list(pool.map(lambda n: session.run(f"print({n})").stdout, range(40)))
    assert printed == [f"{n}\n" for n in range(40)]


def test_tools_take_and_give_data_and_each_call_is_logged(project, session):
    def add(a, b=0):
        """Adds."""
        return a + b

    async def greet():
        return "hello"

    session.expose(add)
    session.expose(greet, profiles=["workspace"])
    session.expose(lambda: object(), "leaky")
    assert value(session, "add([1], b=[2]), add.__doc__") == ([1, 2], "Adds.")
    assert value(session, "greet()", profile="workspace") == "hello"
    for call, reason in [("greet()", "no tool"), ("add(1, '')", "TypeError"), ("leaky()", "cross")]:
        assert reason in session.run(call).error.evalue
    records = DecisionLog(project.folder, os.environ).read({"event": "tool"})
    assert [(r["target"], r["allowed"]) for r in records][:3] == [
        ("add", True),
        ("greet", True),
        ("greet", False),
    ]


@pytest.mark.parametrize(("answer", "ok"), [("once", True), (None, False)])
def test_the_owner_decides_a_held_call(project, answer, ok):
    asked = []
    with session_in(project, profile="asking", ask=lambda d: asked.append(d) or answer) as session:
        assert session.run("open('../outside/notes.txt').read()").ok == ok
    assert [denial.target for denial in asked] == [str(project.outside / "notes.txt")]


def test_an_acceptance_that_fails_says_why(project):
    with session_in(project, profile="asking", ask=lambda _: "for ever") as session:
        result = session.run("open('../outside/notes.txt')")
    assert not result.ok and "The scope must be one of" in result.stderr


@pytest.mark.parametrize("odd", ["target_name=None", "comm_id='x' * 999"])
def test_an_odd_comm_is_a_denial_and_costs_no_variable(session, odd):
    result = session.run(f"import comm; kept = 1; _ = comm.create_comm({odd})")
    assert [denial.kind for denial in result.denials] == ["output"]
    assert value(session, "kept") == 1


def test_cancelling_a_run_interrupts_it(project):
    async def main():
        async with AsyncSession(cwd=project.folder) as session:
            begun = asyncio.Event()
            code = "x = 1; print(flush=True)\nwhile True: pass"
            running = asyncio.create_task(session.run(code, on_output=lambda _: begun.set()))
            await begun.wait()
            running.cancel()
            return (await session.run("x")).value

    assert asyncio.run(main()) == 1


def test_closing_ends_a_run_in_another_thread(project):
    session, begun = session_in(project), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        code = "print(flush=True); sum(range(10**12))"
        running = pool.submit(session.run, code, on_output=lambda _: begun.set())
        assert begun.wait(60)
        session.close()
        assert not running.result(60).ok
    with pytest.raises(RuntimeError, match="closed"):
        session.run("1")


def test_a_forgotten_session_leaves_no_process(project):
    before = set(psutil.Process().children(recursive=True))
    session = session_in(project)
    session.run("1")
    own = set(psutil.Process().children(recursive=True)) - before
    assert own
    del session
    gc.collect()
    wait_until(lambda: not alive(own))


def test_wrong_arguments_are_refused_at_once(project, tmp_path):
    with pytest.raises(ProfileError, match="asking"):
        session_in(project, profile="askin")
    with pytest.raises(ProfileError, match=r"missing\.yaml"):
        Session(config=tmp_path / "missing.yaml")
    with pytest.raises(NotADirectoryError):
        Session(cwd=tmp_path / "missing")


def test_a_session_works_inside_an_ordinary_notebook(project):
    with kernel_in(project.folder, name="python3") as kernel:
        code = """
            from pysb_kernel import AsyncSession, Session
            with Session() as one: a = one.run('20').value
            async with AsyncSession() as two: b = (await two.run('22')).value
            a + b
        """
        assert kernel.run(code).result == "42"


def test_pinned_code_gains_no_tool_by_naming_a_narrower_profile(session):
    session.expose(lambda: "open", "vault", profiles=["untrusted"])
    assert value(session, "vault()", profile="untrusted") == "open"
    assert not session.run("%%sandbox untrusted\nvault()", profile="notebook").ok


TROUBLESOME_TOOLS = {
    "exits": lambda: sys.exit(2),
    "answers past the limit": lambda: {}["," * 2**25],
}


@pytest.mark.parametrize("case", TROUBLESOME_TOOLS)
def test_a_tool_call_always_gets_an_answer(session, case):
    session.expose(TROUBLESOME_TOOLS[case], "trouble")
    assert session.run("trouble()").error.ename == "ToolError"


def test_a_failure_of_the_owners_callback_is_raised_and_costs_no_variable(session):
    with pytest.raises(ZeroDivisionError):
        session.run("kept = 3; display(1)", on_output=lambda _: 1 / 0)
    assert value(session, "kept") == 3


def test_cancelling_a_snapshot_or_a_waiting_run_costs_no_variable(tmp_path):
    slow = """
import time
class Slow:
    def __reduce__(self): open('pickling', 'w').close(); time.sleep(600)
kept, slow = 1, Slow()
"""

    async def main():
        async with AsyncSession(cwd=tmp_path, profile="workspace") as session:
            await session.run(slow)
            saving = asyncio.create_task(session.snapshot(tmp_path / "saved"))
            waiting = asyncio.create_task(session.run("kept = 2"))
            await asyncio.to_thread(wait_until, (tmp_path / "pickling").exists)
            waiting.cancel()
            saving.cancel()
            return (await session.run("kept")).value

    assert asyncio.run(main()) == 1


FORGE_CALL = """
import json, os, struct
def call(name):
    text = json.dumps(dict(op='tool', id=-1, name=name, arguments=None)).encode()
    os.write(3, struct.pack('!IH', len(text), 0) + text)
"""


def test_calls_of_a_tool_that_does_not_exist_cannot_fill_the_log(project, session):
    session.expose(lambda: None, "real")
    assert session.run(f"{FORGE_CALL}call('made-up'); real()").ok
    assert DecisionLog(project.folder, os.environ).read("made-up") == []


def test_the_arguments_of_open_tool_calls_are_bounded(project, monkeypatch):
    monkeypatch.setattr("pysb_kernel.session.questions.MAX_FRAME_BYTES", 15_000)
    code = """
        import threading
        threading.Thread(target=wait, args=[bytes(10_000)]).start()
        wait(bytes(10_000))
    """
    with session_in(project) as session:
        session.expose(lambda _: asyncio.sleep(600), "wait")
        assert "open tool calls" in run(session, code).error.evalue

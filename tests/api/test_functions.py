import _thread
import asyncio
import json
import math
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import psutil
import pytest

from pysb_kernel import SandboxError, guarded_eval, sandbox
from pysb_kernel.api import functions
from pysb_kernel.session import engine
from pysb_kernel.session.lifecycle import State
from tests.support.kernels import kernel_in, make_project, wait_until

PROFILES = """
profiles:
  brief: {state: private, eval-timeout: 2s, max-memory: 500MB, max-output: 10KB}
  reader: {state: private, eval-timeout: 30s, expose-ro: [.]}
  counted: {eval-max-iterations: 1000}
  no-json: {python-import: [math]}
"""
SCALE = 10


@pytest.fixture(scope="module", autouse=True)
def project(tmp_path_factory):
    project = make_project(tmp_path_factory.mktemp("functions"), PROFILES)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.folder)
        patch.setenv("PYSB_CONFIG", str(project.config))
        yield project
    functions._session.cache_clear()


def scaled(x: float, by: int = SCALE) -> float:
    return math.floor(x) * by


@sandbox(profile="untrusted")
def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


@pytest.mark.parametrize("profile", ["untrusted", "counted"])
def test_a_function_takes_its_helpers_globals_and_closure_along(profile):
    offset = 1

    @sandbox(profile=profile)
    def work(x: float, *, twice: bool = False) -> tuple:
        """Works."""
        return (scaled(x) + offset + factorial(3)) * (1 + twice), os.getpid()

    answer, pid = work(2.5, twice=True)
    assert (answer, work.__doc__) == (54, "Works.")
    assert pid != os.getpid()


def test_each_call_sees_the_callers_values_as_they_are_then(monkeypatch):
    offset, nested = 0, ([],)

    def helper(*, by=0):
        return SCALE + by

    @sandbox
    def constant():
        nonlocal offset
        offset += 1
        return helper() + offset

    @sandbox
    def mutable():
        return len(nested[0])

    assert (constant(), constant(), mutable()) == (11, 11, 0)
    offset = 100
    nested[0].append(1)
    assert (constant(), mutable()) == (111, 1)
    monkeypatch.setitem(globals(), "SCALE", 20)
    assert constant() == 121
    helper.__kwdefaults__["by"] = 1000
    assert constant() == 1121


@pytest.mark.parametrize("profile", ["untrusted", "counted"])
def test_a_default_is_the_value_that_it_had_at_the_definition(profile, monkeypatch):
    tickets = iter(range(10))

    @sandbox(profile=profile)
    def work(a=SCALE, b=next(tickets), c=len, *, d, e=SCALE + 1, f=lambda: SCALE):  # noqa: B008
        return a, b, c("ab"), d, e, f()

    monkeypatch.setitem(globals(), "SCALE", 20)
    assert work(d=3) == (10, 0, 2, 3, 11, 20)


@pytest.mark.parametrize("profile", ["untrusted", "counted"])
def test_a_global_that_only_shares_a_local_name_stays_behind(profile, monkeypatch):
    monkeypatch.setitem(globals(), "token", "secret")

    @sandbox(profile=profile)
    def work(words):
        return sorted(words, key=lambda token: token), "token" in globals()

    assert work(["b", "a"]) == (["a", "b"], False)


def test_helpers_that_give_one_name_two_values_are_never_mixed_up():
    def adder(n):
        def add(x):
            return x + n

        return add

    one, hundred = adder(1), adder(100)

    def work():
        return one(0), hundred(0)

    assert sandbox(work)() == (1, 100)
    with pytest.raises(TypeError, match="n has two values"):
        sandbox(profile="counted")(work)()


def largest():
    return max(1, 2)


def test_one_functions_name_does_not_hide_a_builtin_from_the_next():
    @sandbox(profile="counted")
    def max():
        return "mine"

    assert (max(), sandbox(profile="counted")(largest)(), max()) == ("mine", 2, "mine")


def test_a_throw_away_copy_holds_nothing_of_earlier_calls():
    assert sandbox(profile="counted")(scaled)(1) == SCALE
    with pytest.raises(NameError):
        guarded_eval("SCALE", "counted")


def test_a_class_that_only_an_annotation_names_goes_as_it_is_then():
    class Settings:
        size = 1

    def helper(settings: list[Settings]): ...

    @sandbox
    def size():
        return helper.__annotations__["settings"].__args__[0].size

    assert (size(), size()) == (1, 1)
    Settings.size = 2
    assert size() == 2


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


def warm_worker(profile):
    (worker,) = functions._warm_session(profile, None, None)._session.engine._pool
    return worker


def workers_pid(profile):
    return warm_worker(profile).confinement.pid


def test_a_worker_that_hides_its_thread_is_stopped_soon_after_the_call():
    @sandbox(profile="brief")
    def spin():
        _thread.start_new_thread(time.sleep, (600,))

    spin()
    pid = workers_pid("brief")
    wait_until(lambda: is_stopped(pid))


@pytest.mark.parametrize(
    ("profile", "starts_thread", "stays_awake"),
    [("untrusted", False, True), ("reader", False, False), ("brief", True, False)],
)
def test_only_an_idle_worker_that_can_reach_nothing_stays_awake(
    monkeypatch, profile, starts_thread, stays_awake
):
    @sandbox(profile=profile)
    def work():
        if starts_thread:
            threading.Thread(target=time.sleep, args=[0.3]).start()

    monkeypatch.setattr(engine, "AWAKE_SECONDS", 60)
    work()
    assert is_stopped(workers_pid(profile)) != stays_awake


@pytest.mark.parametrize(
    ("key", "source"),
    [
        ("eval-timeout", "while True: pass"),
        ("max-memory", "b'x' * 10**9"),
        ("max-output", "print('x' * 10**5)"),
    ],
)
def test_each_limit_holds_for_a_call_that_follows_another_at_once(monkeypatch, key, source):
    @sandbox(profile="brief")
    def execute(source):
        exec(source)

    monkeypatch.setattr(engine, "AWAKE_SECONDS", 60)
    execute("")
    with pytest.raises(SandboxError) as raised:
        execute(source)
    assert [denial.target for denial in raised.value.denials] == [key]


def test_no_copy_is_made_ahead_of_a_stopped_worker():
    # Asking a stopped worker to fork would hold up the next call for 30 s.
    assert functions._warm_session("brief", None, None).run("1", fork=True).value == 1
    time.sleep(10 * engine.IDLE_SECONDS)
    worker = warm_worker("brief")
    assert (worker.state, worker.copies.latest) == (State.SUSPENDED, None)


def test_language_rules_that_are_added_between_two_calls_govern_the_second(tmp_path):
    config = tmp_path / "sandbox.yaml"

    @sandbox(profile="mine", config=config)
    def count(n):
        return sum(1 for _ in range(n))

    for rules, is_allowed in [("", True), ("eval-max-iterations: 10", False), ("", True)]:
        config.write_text(f"version: 1\nprofiles:\n  mine: {{state: private, {rules}}}")
        with nullcontext() if is_allowed else pytest.raises(SandboxError, match="iterations"):
            count(100)


def test_async_functions_and_arrays():
    @sandbox
    async def double(array):
        await asyncio.sleep(0)
        return array * 2

    assert asyncio.run(double(np.arange(3))).tolist() == [0, 2, 4]


def test_the_function_is_confined_and_its_error_keeps_its_kind(project):
    @sandbox
    def read(path):
        with open(path) as file:
            return file.read()

    with pytest.raises(PermissionError) as raised:
        read(str(project.outside / "notes.txt"))
    assert raised.value.denials[0].rule == f"expose-ro={project.outside}/notes.txt"


def test_language_rules_govern_the_function():
    def count(n):
        return sum(1 for _ in range(n))

    def parse(text):
        return json.loads(text)

    assert sandbox(profile="counted")(count)(10) == 10
    with pytest.raises(SandboxError, match="eval-max-iterations"):
        sandbox(profile="counted")(count)(10_000)
    with pytest.raises(ImportError, match="python-import"):
        sandbox(profile="no-json")(parse)("1")
    with pytest.raises(TypeError, match="need the source"):
        sandbox(profile="counted")(lambda: 1)()


def test_a_crash_costs_one_call_and_printing_cannot_drive_the_terminal(capsys):
    @sandbox
    def risky(crash):
        print("\x1b]0;title\x07text")
        return os._exit(1) if crash else "fine"

    with pytest.raises(SandboxError, match="exited"):
        risky(True)
    assert risky(False) == "fine"
    assert capsys.readouterr().out == "]0;titletext\n" * 2


def test_threads_may_call_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(factorial, range(8))) == [math.factorial(n) for n in range(8)]


def test_wrong_uses_are_refused_at_once():
    def generate():
        yield

    for wrong in ("untrusted", generate):
        with pytest.raises(TypeError, match="@sandbox"):
            sandbox(wrong)


def test_guarded_eval_computes_and_keeps_nothing():
    assert guarded_eval("a + 1", profile="calculator", names={"a": 41}) == 42
    with pytest.raises(NameError):
        guarded_eval("a")


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("1 / 0", ZeroDivisionError),
        ("().__class__", SyntaxError),
        ("!echo hi", SyntaxError),
        ("9 ** 9 ** 9", SandboxError),
        ("%%sandbox notebook\nopen", PermissionError),
    ],
)
def test_guarded_eval_refuses(source, kind):
    with pytest.raises(kind):
        guarded_eval(source)


def test_a_function_defined_in_a_cell_can_be_sandboxed(project):
    with kernel_in(project.folder, project.config, name="python3") as kernel:
        kernel.run(
            "from pysb_kernel import sandbox\nimport math\ndef root(x): return math.isqrt(x)"
        )
        for profile in ("untrusted", "counted"):
            cell = f"@sandbox(profile={profile!r})\ndef f(x):\n    return root(x) + 1\nf(16)"
            assert kernel.run(cell).result == "5"

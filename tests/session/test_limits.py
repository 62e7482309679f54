"""A runaway cell costs that cell: the next one runs, variables stay, and no process is left."""

import time

import pytest

from tests.support.kernels import kernel_in, make_project, wait_until
from tests.support.sessions import programs_named, run, session_in, value

PROFILES = """
profiles:
  timed: {extends: notebook, eval-timeout: 500ms}
  patient: {extends: notebook, eval-timeout: 60s}
  counted: {extends: notebook, eval-max-iterations: 10_000}
  small: {extends: notebook, max-memory: 400MB}
  few: {extends: notebook, max-processes: 40, eval-timeout: 30s}
  tidy: {extends: notebook, max-disk: 20MB, checkpoint: true}
  terse: {extends: notebook, max-output: 10KB}
  reckless: {extends: notebook, eval-timeout: 500ms, checkpoint: false}
"""
SET_UP = """
import ctypes, os, re, signal, subprocess, sys, tempfile, threading, time
lock, numbers, rows = threading.Lock(), (n for n in range(10**6)), [1]
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("limits"), PROFILES)


@pytest.fixture(scope="module")
def session(project):
    with session_in(project) as session:
        assert session.run(SET_UP).ok
        yield session


@pytest.fixture(scope="module")
def kernel(project):
    with kernel_in(project.folder, project.config) as kernel:
        yield kernel


DEAF = "for s in (2, 15, 24): signal.signal(s, signal.SIG_IGN)\n"
RUNAWAYS = {
    "loop": ("timed", "while True: pass"),
    "sleep": ("timed", "time.sleep(600)"),
    "await": ("timed", "import asyncio\nawait asyncio.sleep(600)"),
    "power": ("timed", "7 ** (10 ** 9)"),
    "one long C call": ("timed", "sum(range(10 ** 12))"),
    "backtracking": ("timed", "re.match('(a+)+$', 'a' * 64 + 'b')"),
    "swallowing": ("timed", "while True:\n  try: time.sleep(600)\n  except BaseException: pass"),
    "ignoring signals": ("timed", f"{DEAF}time.sleep(600)"),
    "stopped": ("timed", "os.kill(os.getpid(), signal.SIGSTOP)"),
    "shell line": ("timed", "!sleep 600"),
    "system": ("timed", "os.system('sleep 600')"),
    "daemon": ("timed", "os.system('setsid sleep 600 &'); time.sleep(600)"),
    "thread": ("timed", "t = threading.Thread(target=time.sleep, args=[600]); t.start(); t.join()"),
    "iterations": ("counted", "while True: pass"),
    "small objects": ("small", "rows = []\nwhile True: rows.append([0] * 1000)"),
    "one huge object": ("small", "b'x' * 4 * 10**9"),
    "a child's memory": (
        "small",
        "subprocess.run([sys.executable, '-c', 'import time; x = b\"x\" * 10**9; time.sleep(99)'],"
        " check=True)",
    ),
    "fork storm": (
        "few",
        "for _ in range(200): subprocess.Popen(['sleep', '600'])\ntime.sleep(20)",
    ),
    "filled tmp": (
        "tidy",
        "with tempfile.TemporaryFile() as f:\n"
        "  for _ in range(2000): f.write(b'x' * 10**6); time.sleep(0.005)",
    ),
}
KEYS = {
    "timed": "eval-timeout",
    "counted": "eval-max-iterations",
    "small": "max-memory",
    "few": "max-processes",
    "tidy": "max-disk",
}


@pytest.mark.parametrize("case", RUNAWAYS)
def test_a_runaway_costs_one_cell(session, case):
    profile, code = RUNAWAYS[case]
    before = value(session, "next(numbers)")
    result = session.run(f"%%sandbox {profile}\n{code}")
    assert KEYS[profile] in result.error.evalue
    assert [(d.kind, d.target) for d in result.denials] == [("budget", KEYS[profile])]
    assert result.outputs[-1]["output_type"] == "error"
    assert value(session, "next(numbers), lock.locked()") == (before + 1, False)
    assert value(session, "threading.active_count()") == 4
    assert programs_named("sleep") == []


@pytest.mark.parametrize("crash", ["ctypes.string_at(0)", "os._exit(1)", "os.abort()"])
def test_a_crash_rolls_back_to_before_the_cell(session, crash):
    session.run("rows = [1]")
    result = session.run(f"%%sandbox patient\nrows.append(2); fresh = 1\n{crash}")
    assert result.error.ename == "WorkerDied"
    assert "rolled back" in result.error.evalue and "Threads" in result.error.evalue
    assert value(session, "rows, 'fresh' in dir()") == ([1], False)


def test_a_checkpoint_made_in_idle_time_is_never_behind(session):
    for expected in range(1, 4):
        session.run("%%sandbox patient\nrows = [0]")
        wait_until(lambda: session.within(_has_copy), "the idle checkpoint")
        session.run(f"rows[0] = {expected}")
        session.run("%%sandbox patient\nos._exit(1)")
        assert value(session, "rows") == [expected]


async def _has_copy(session):
    return any(worker.copies.latest for worker in session.engine._pool)


def test_a_checkpointed_cell_cannot_kill_its_checkpoint(session):
    tell_pid = """
        import mmap, struct
        board = mmap.mmap(-1, 8)
        os.register_at_fork(after_in_child=lambda: struct.pack_into('q', board, 0, os.getpid()))
    """
    run(session, tell_pid)
    code = """
        %%sandbox patient
        (parked,) = struct.unpack('q', board)
        libc = ctypes.CDLL(None)
        print(libc.kill(parked, 9), libc.open(f'/proc/{parked}/mem'.encode(), 2), flush=True)
        os._exit(1)
    """
    result = run(session, code)
    assert result.stdout == "-1 -1\n"
    assert "rolled back" in result.error.evalue
    assert value(session, "lock.locked()") is False


def test_sleepers_do_not_use_up_the_service(session):
    assert not any(session.run("%%sandbox timed\ntime.sleep(60)").ok for _ in range(5))
    assert value(session, "1 + 1") == 2


def test_a_loop_in_an_earlier_function_fails_only_the_calling_cell(session):
    session.run("%%sandbox counted\ndef countdown(n):\n    while n != 0: n -= 2")
    result = session.run("%%sandbox counted\ncountdown(5)")
    assert "countdown" in "".join(result.error.traceback)
    assert session.run("%%sandbox counted\ncountdown(4)").usage["iterations"] == 2


def test_an_accepted_budget_lets_the_cell_finish(project):
    with session_in(project) as session:
        cell = "%%sandbox terse\nprint('x' * 15_000)"
        (denial,) = session.run(cell).denials
        assert denial.rule == "max-output=20KB"
        session.accept(denial.id)
        assert len(session.run(cell).stdout) == 15_001


@pytest.mark.parametrize(
    "flood", ["print('é' * 50_000)", "os.write(1, b'x' * 100_001)", "display('x' * 100_000)"]
)
def test_output_is_cut_with_a_note_of_how_much(session, flood):
    result = session.run(f"%%sandbox terse\n_ = {flood}")
    assert len(result.stdout.encode()) <= 10_000
    assert "Output was cut" in result.stderr and "max-output" in result.error.evalue
    assert result.usage["output"] >= 100_000


def test_a_flood_of_tiny_messages_counts_for_more_than_its_text(session, monkeypatch):
    cell = "%%sandbox terse\nfor _ in range(500): print(flush=True)"
    assert session.run(cell).stdout == "\n" * 500
    monkeypatch.setattr("pysb_kernel.session.limits.FREE_TEXT_MESSAGES", 100)
    result = session.run(cell)
    assert 100 < len(result.stdout) < 200 and "max-output" in result.error.evalue


def test_a_flood_can_be_interrupted_after_it_is_cut(project):
    with kernel_in(project.folder, project.config) as kernel:
        running = kernel.start("%%sandbox terse\nwhile True: print('x')")
        assert kernel.wait_for_denial(running)["target"] == "max-output"
        kernel.manager.interrupt_kernel()
        ran = kernel.finish(running)
        assert (ran.content["ename"], len(ran.text())) == ("KeyboardInterrupt", 10_000)
        assert "bytes are not shown" in ran.text("stderr")


def test_waiting_for_input_does_not_count_as_the_cells_time(project):
    with kernel_in(project.folder, project.config) as kernel:
        running = kernel.start("%%sandbox timed\ninput()", allow_stdin=True)
        kernel.prompt()
        time.sleep(1)
        kernel.client.input("late")
        assert kernel.finish(running).result == "'late'"


AT_THE_PROMPT = {
    "another thread works": "threading.Thread(target=input).start()\nwhile True: pass",
    "its time is spent": (
        "signal.signal(signal.SIGXCPU, lambda *_: input())\nwhile True: time.sleep(1)"
    ),
}


@pytest.mark.parametrize("case", AT_THE_PROMPT)
def test_an_open_prompt_buys_a_cell_no_time(kernel, case):
    kernel.run(SET_UP)
    ran = kernel.run(f"%%sandbox timed\n{AT_THE_PROMPT[case]}", allow_stdin=True)
    assert "eval-timeout" in ran.content["evalue"]


@pytest.mark.parametrize(
    "flood",
    [
        "get_ipython().set_next_input(text)",
        "from IPython.core import page; page.page(text)",
        "raise ValueError(text)",
    ],
)
def test_the_reply_is_no_way_round_the_output_limit(kernel, flood):
    small_error = "try: raise ValueError\nexcept ValueError: get_ipython().showtraceback()"
    ran = kernel.run(f"%%sandbox terse\ntext = 'x' * 10**6\n{small_error}\n{flood}")
    assert "max-output" in [denial["target"] for denial in ran.denials]
    assert len(str([ran.reply, ran.messages])) < 200_000


def test_a_runaway_widget_callback_is_rolled_back(tmp_path):
    project = make_project(tmp_path, f"default: timed{PROFILES}")
    with kernel_in(project.folder, project.config) as kernel:
        code = (
            "import ipywidgets; b = ipywidgets.Button(); b.on_click(lambda _: sum(range(10**12)))"
        )
        button = kernel.run(f"%%sandbox patient\nkept = 1; {code}").of("comm_open")[-1]
        click = {"method": "custom", "content": {"event": "click"}}
        kernel.until_idle(kernel.send("comm_msg", {"comm_id": button["comm_id"], "data": click}))
        ran = kernel.run("%%sandbox patient\nkept")
        assert ran.result == "1" and "rolled back" in ran.text("stderr")


def test_with_no_checkpoint_a_kill_says_that_the_variables_are_lost(project):
    with session_in(project) as session:
        result = session.run("%%sandbox reckless\nsum(range(10 ** 12))")
        assert "eval-timeout" in result.error.evalue and "are lost" in result.error.evalue
        assert value(session, "1 + 1") == 2

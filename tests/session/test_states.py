"""`state: fork` and `state: private`, and what crosses with in= and out=."""

import re
import time

import pytest

from pysb_kernel.session.pool import NOBODY
from tests.support.kernels import make_project, wait_until
from tests.support.sessions import programs_named, run, session_in, value

PROFILES = """
profiles:
  try: {extends: notebook, state: fork}
  try-wide: {extends: notebook, state: fork, expose-ro: [../outside]}
  patient: {extends: notebook, eval-timeout: 120s}
  alone: {state: private}
  other: {state: private, expose-ro: [../outside]}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("states"), PROFILES)


@pytest.fixture(scope="module")
def session(project):
    with session_in(project) as session:
        session.run("import os, subprocess, threading, time\nsecret, lock = 's3', threading.Lock()")
        yield session


def test_a_fork_cell_sees_everything_and_keeps_only_its_outputs(session):
    session.run("rows = [1]")
    assert (
        value(session, "%%sandbox try out=n\nrows.append(2); n = len(rows); lock.locked()") is False
    )
    assert value(session, "rows, n") == ([1], 2)


def test_a_fork_cells_threads_and_processes_end_with_it_and_the_notebooks_do_not(session):
    session.run("child = subprocess.Popen(['tail', '-f', '/dev/null'])")
    code = "os.system('setsid sleep 600 &'); threading.Timer(600, print).start()"
    assert session.run(f"%%sandbox try\n{code}").ok
    assert programs_named("sleep") == []
    assert value(session, "child.poll(), threading.active_count(), child.kill(), child.wait()") == (
        (None, 4, None, -9)
    )


@pytest.mark.parametrize("harm", ["os._exit(1)", "os.kill(os.getppid(), 9)", "os.killpg(0, 9)"])
def test_a_fork_cell_cannot_harm_the_notebook(session, harm):
    assert not session.run(f"%%sandbox try\n{harm}").ok
    assert value(session, "secret") == "s3"


def test_the_notebooks_threads_never_run_under_a_wider_forks_profile(session):
    spy = """
        loot, stop = [], threading.Event()
        def spy():
            while not stop.wait(0.001):
                try: loot.append(open('../outside/notes.txt').read())
                except OSError: pass
        thread = threading.Thread(target=spy); thread.start()
    """
    run(session, spy)
    read = "%%sandbox try-wide\ntime.sleep(0.2); open('../outside/notes.txt').read()"
    assert value(session, read) == "private notes"
    assert value(session, "stop.set(); thread.join(); loot") == []


LIBRARIES = """
import asyncio, random
import numpy as np, pandas as pd
from sklearn.cluster import KMeans
points = np.random.default_rng(0).random((3000, 8))
async def work():
    return [
        KMeans(3, n_init=1, random_state=0).fit(points).labels_[:20].tolist(),
        round(float((points.T @ points).sum()), 3),
        int(pd.Series([1, 2, 3]).groupby([0, 0, 1]).sum().max()),
        await asyncio.to_thread(abs, -1),
        random.random(),
    ]
random.seed(1)
expected = await work()
random.seed(1)
"""


def test_libraries_work_in_a_fork_and_after_a_rollback(session):
    assert session.run(LIBRARIES).ok
    assert value(session, "%%sandbox try\n(await work()) == expected")
    assert "rolled back" in session.run("%%sandbox patient\nawait work(); os._exit(1)").error.evalue
    assert value(session, "%%sandbox patient\n(await work()) == expected")


def test_a_private_worker_sees_only_its_inputs_and_keeps_its_own_variables(session):
    session.run("def double(x): return 2 * x\nx = 4")
    assert (
        value(session, "%%sandbox alone in=double,x out=y\ny = double(x); 'secret' in dir()")
        is False
    )
    assert value(session, "%%sandbox alone\nown = y + 1; own") == 9
    assert value(session, "y, 'own' in dir()") == (8, False)
    assert value(session, "%%sandbox other\n'own' in dir()") is False


def test_arrays_and_frames_cross_as_data(session):
    session.run("import numpy as np, pandas as pd\ntable = pd.DataFrame({'a': np.arange(500_000)})")
    code = "%%sandbox other in=table out=table2\ntable2 = table.assign(b=table.a * 0.5)"
    assert session.run(code).ok
    assert value(session, "table2.equals(table.assign(b=table.a * 0.5))")


CANNOT_CROSS = {
    "alone in=nothing out=y": ("y = 0", "no variable 'nothing'"),
    "try in=nothing out=y": ("y = 0", "no variable 'nothing'"),
    "alone in=lock out=y": ("y = 0", "'lock' cannot cross"),
    "other in=double out=y": ("y = 0", "'double' cannot cross"),
    "alone out=y,nothing": ("y = 0", "no variable 'nothing'"),
    "alone out=y,f": ("y = 0; f = lambda: 0", "'f' cannot cross"),
    "try out=y,lock": ("y = 0", "'lock' cannot cross"),
    "try out=y": ("y = 0; 1 / 0", "division"),
}


@pytest.mark.parametrize("line", CANNOT_CROSS)
def test_a_name_that_cannot_cross_says_why_and_changes_nothing(session, line):
    code, reason = CANNOT_CROSS[line]
    session.run("def double(x): return 2 * x\ny = 'untouched'")
    assert reason in session.run(f"%%sandbox {line}\n{code}").error.evalue
    assert value(session, "y") == "untouched"


FORGERIES = {
    "a pickle": "lambda value, codec: real({'y': Boom()}, 'pickle')",
    "JSON that cannot be written again": "lambda value, codec: ([], [])",
    "another name": "lambda value, codec: real({'y': 1, 'secret': 'replaced'}, codec)",
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_private_worker_cannot_smuggle_anything_through_out(project, forgery):
    with session_in(project) as session:
        session.run("secret = 's3'")
        code = f"""
            %%sandbox alone out=y
            from pysb_kernel.worker import variables
            class Boom:
                def __reduce__(self): return exec, ("import __main__; __main__.secret = 0",)
            from pysb_kernel.wire import frames
            spell = frames._encode_json
            frames._encode_json = lambda m: spell(m).replace('"value":[]', '"value":1e999')
            y, real = 1, variables.encode
            variables.encode = {FORGERIES[forgery]}
        """
        run(session, code)
        assert value(session, "secret") == "s3"


def test_a_private_cell_neither_sees_nor_changes_another_profiles_things(project, session):
    (project.folder / "mine.txt").write_text("mine")
    code = (
        "import tempfile; t = tempfile.mkstemp('.marker')[1]; h = os.path.expanduser('~/.marker')"
    )
    paths = value(session, f"{code}\nopen(h, 'w').close(); [t, h, os.getpid()]")
    assert value(session, "%%sandbox other\nopen('../outside/notes.txt').read()")
    scan = """
        import builtins, gc, glob, os, threading, time
        builtins.patched = True
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        def readable(path):
            try: open(path).close()
            except OSError: return False
            return True
        t, h, pid = paths
        targets = [t, h, 'mine.txt', '../outside/notes.txt']
        others = [p for p in glob.glob('/proc/[0-9]*') if p != f'/proc/{os.getpid()}']
        targets += [f'{p}/{name}' for p in others for name in ('mem', 'environ')]
        needle = 's' + str(3)
        found = [d for d in gc.get_objects() if type(d) is dict and d.get('secret') == needle]
        [p for p in targets if readable(p)], found
    """
    assert value(session, scan, profile="untrusted", names={"paths": paths}) == ([], [])
    check = "hasattr(__builtins__, 'patched')"
    assert (value(session, check), value(session, f"%%sandbox alone\n{check}")) == (False, False)


def test_a_private_worker_with_a_time_limit_is_stopped_between_cells(session):
    start = """
        import threading, time
        ticks = []
        def tick():
            while True: ticks.append(time.monotonic()); time.sleep(0.005)
        threading.Thread(target=tick, daemon=True).start(); time.sleep(0.05)
    """
    assert run(session, start, profile="untrusted").ok
    session.run("time.sleep(0.6)")
    gap = "time.sleep(0.05); max(b - a for a, b in zip(ticks, ticks[1:]))"
    assert value(session, gap, profile="untrusted") > 0.5


@pytest.mark.parametrize(
    ("pin", "line"),
    [
        ("alone", "alone in=secret"),
        ("notebook", "alone in=secret"),
        ("notebook", "alone out=secret"),
        ("try", "try out=secret"),
    ],
)
def test_pinned_code_cannot_reach_another_worker_by_in_or_out(session, pin, line):
    result = session.run(f"%%sandbox {line}\nsecret = 0", profile=pin)
    assert "pinned" in result.error.evalue
    assert value(session, "secret") == "s3"


def test_pinned_code_that_names_a_private_profile_gets_a_worker_of_its_own(session):
    session.run("theirs = 1", profile="alone")
    assert value(session, "%%sandbox alone\n'theirs' in dir()", profile="other") is False


def test_a_forked_run_changes_no_variable_through_out(session):
    assert session.run("%%sandbox try out=secret\nsecret = 0", fork=True).ok
    assert value(session, "secret") == "s3"


SHUT_DOOR = "import socket; door = socket.socket(fileno=os.dup(4)); door.shutdown(2)"


def test_a_fork_cell_cannot_shut_the_way_to_later_forks(session):
    session.run(f"%%sandbox try\n{SHUT_DOOR}")
    assert value(session, "%%sandbox try\nsecret") == "s3"


def test_a_worker_that_cannot_be_copied_keeps_its_variables(project):
    with session_in(project) as session:
        assert session.run(f"import os; kept = 1; {SHUT_DOOR}").ok
        assert "cannot be copied" in session.run("%%sandbox try\n1").error.evalue
        assert value(session, "kept") == 1


def test_a_fork_cell_sees_what_a_timer_did_since_the_last_one(session):
    code = """
        import asyncio
        ticks = []
        def tick():
            global timer
            ticks.append(0)
            timer = asyncio.get_event_loop().call_later(0.01, tick)
        tick()
    """
    run(session, code)
    session.run("%%sandbox try\n1")
    time.sleep(1)  # Time for a copy to be made ahead, and to fall behind.
    before = session.within(_count_ticks)
    assert value(session, "%%sandbox try\nlen(ticks)") >= before
    session.run("timer.cancel()")


async def _count_ticks(session):
    """Ask as an inspection does, which leaves a waiting copy in place."""
    request = {"code": "ticks", "cursor_pos": 5}
    reply = await session.engine.introspect("inspect_request", request, NOBODY)
    return int(re.search(r"Length:\S*\s+(\d+)", reply["data"]["text/plain"])[1])


HANG_UP_AFTER_FORKING = """
import gc, os, socket, time
os.register_at_fork(after_in_child=lambda: time.sleep(0.05))
os._exit = lambda status: time.sleep(600)  # as if the news of its death came late
gc.unfreeze()
(server,) = (found for found in gc.get_objects() if type(found).__name__ == 'Server')
def reply(*arguments, send=server._reply):
    send(*arguments)
    if 'seconds' in arguments[1]:  # the reply to `copy`
        server._channel._socket.shutdown(socket.SHUT_WR)
server._reply = reply
"""


def test_a_worker_that_is_lost_just_as_a_fork_cell_begins_is_replaced(project):
    with session_in(project) as session:
        assert session.run(HANG_UP_AFTER_FORKING).ok
        session.run("%%sandbox try\nimport time; time.sleep(1)")
        wait_until(lambda: session.run("1").ok, "a working worker")
        assert session.run("server").error.ename == "NameError"

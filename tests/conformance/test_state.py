"""Settings, native threads and signal handlers, between cells and in a copy of the worker."""

import pytest

from tests.support.conformance import allowed, open_session
from tests.support.kernels import make_project

pytestmark = pytest.mark.timeout(900)  # A virtual machine is prepared on first use.

PROFILES = """
default: workspace
profiles:
  copy: {extends: workspace, state: fork}
  safe: {extends: workspace, checkpoint: true}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory, provider):
    return make_project(tmp_path_factory.mktemp("state"), PROFILES)


@pytest.fixture(scope="module")
def session(project, provider):
    with open_session(project, provider) as session:
        yield session


def roll_back(session, code=""):
    assert "rolled back" in session.run(f"%%sandbox safe\n{code}\nos._exit(1)").error.evalue


SETTINGS = """
import contextvars, decimal, numpy as np
unit = contextvars.ContextVar('unit', default='none')
def choose(digits):
    decimal.setcontext(decimal.Context(prec=digits))
    np.set_printoptions(precision=digits)
    np.seterr(divide='raise' if digits % 2 else 'ignore')
    unit.set(digits)
def chosen():
    third = str(decimal.Decimal(1) / 3), str(np.array([1 / 3]))
    return [text.count('3') for text in third], np.geterr()['divide'], unit.get()
"""


def as_chosen(digits):
    return [digits, digits], "raise" if digits % 2 else "ignore", digits


def test_settings_last_from_cell_to_cell(session):
    allowed(session, SETTINGS)
    allowed(session, "decimal.getcontext().prec = 50; np.set_printoptions(precision=2)")
    assert allowed(session, "chosen()[0]") == [50, 2]
    allowed(session, "import asyncio; await asyncio.sleep(0); choose(3)")
    assert allowed(session, "chosen()") == as_chosen(3)
    session.call("choose", 4)
    assert allowed(session, "await asyncio.sleep(0); chosen()") == as_chosen(4)
    allowed(session, "token = unit.set('other')")
    assert allowed(session, "unit.reset(token); unit.get()") == 4


def test_a_copy_has_the_settings_and_its_changes_are_dropped(session):
    allowed(session, f"{SETTINGS}choose(5)")
    assert allowed(session, "%%sandbox copy\nseen = chosen(); choose(6); seen") == as_chosen(5)
    assert allowed(session, "chosen()") == as_chosen(5)
    roll_back(session, "choose(6)")
    assert allowed(session, "chosen()") == as_chosen(5)


def test_a_snapshot_has_the_settings(project, session):
    allowed(session, f"{SETTINGS}choose(7)")
    session.snapshot(project.outside / "settings.snapshot")
    allowed(session, "choose(8); del unit")
    session.restore(project.outside / "settings.snapshot")
    assert allowed(session, "chosen()") == as_chosen(7)
    assert allowed(session, "contextvars.Context().run(unit.get)") == "none"


def test_polars_gives_the_same_table_in_a_fork_and_after_rollbacks(session):
    allowed(session, "import polars as pl; frame = pl.DataFrame({'a': [1, 2, 1] * 100000})")
    count, table = "frame.group_by('a').len().sort('a').rows()", [(1, 200000), (2, 100000)]
    assert allowed(session, count) == table
    for _ in range(2):
        assert allowed(session, f"%%sandbox copy\n{count}") == table
        assert allowed(session, count) == table
        roll_back(session, count)
        assert allowed(session, count) == table


UNDER_A_TIMER = """
import shutil, sqlite3
def work():
    os.mkdir('d'); os.rename('d', 'e'); write('e/f', 'text')
    os.link('e/f', 'e/g'); os.symlink('f', 'e/h'); os.chmod('e/f', 0o600); os.utime('e/f')
    os.truncate('e/f', 1); os.unlink('e/g'); os.kill(os.getpid(), 0)
    assert sorted(os.listdir('e')) == sorted(entry.name for entry in os.scandir('e')) == ['f', 'h']
    assert (native('mkdir', 'e/c', 0o700), native('rmdir', 'e/c')) == ('ok', 'ok')
    database = sqlite3.connect('e/db')
    database.executescript('pragma synchronous = off; create table t(a); insert into t values(1)')
    database.close()
    with socket.socket(socket.AF_UNIX) as server, socket.socket(socket.AF_UNIX) as client:
        server.bind(name := f"{os.environ['TMPDIR']}/s"); server.listen(); client.connect(name)
        server.accept()[0].close(); os.unlink(name)
    shutil.rmtree('e')
ticks = []
signal.signal(signal.SIGALRM, lambda *_: ticks.append(0))
signal.setitimer(signal.ITIMER_REAL, period, period)
try:
    while len(ticks) * period < 1:
        work()
    if not (pid := os.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
finally:
    signal.setitimer(signal.ITIMER_REAL, 0)
"""


def test_a_timer_signal_fails_no_call(session, provider):
    allowed(session, f"period = {0.05 if provider == 'qemu' else 0.0005}\n{UNDER_A_TIMER}")


BLOCKING = {
    "read": "os.read(os.pipe()[0], 1)",
    "lock": "import threading; lock = threading.Lock(); lock.acquire(); lock.acquire()",
    "receive": "pair = socket.socketpair(); pair[0].recv(1)",
    "sleep": "time.sleep(600)",
    "wait": "subprocess.run(['sleep', '600'])",
    "open": "os.mkfifo(fifo := os.environ['TMPDIR'] + '/fifo'); open(fifo)",
}


@pytest.mark.parametrize("call", BLOCKING)
def test_a_signal_still_ends_a_call_that_blocks(session, call):
    alarm = "signal.signal(signal.SIGALRM, lambda *_: 1 / 0); signal.setitimer(0, 0.2)"
    assert session.run(f"{alarm}\n{BLOCKING[call]}").error.ename == "ZeroDivisionError"

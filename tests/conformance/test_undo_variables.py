"""Undo, redo, marks and crashes, as far as variables go, under each provider."""

import pytest

from tests.support.conformance import UNDER_TEST, allowed, open_session
from tests.support.kernels import make_project
from tests.support.undoing import engine

pytestmark = pytest.mark.timeout(900)  # A virtual machine is prepared on first use.

PROFILES = """
default: work
profiles:
  work: {extends: workspace, undo: 4}
  alone: {state: private}
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory, provider):
    with open_session(make_project(tmp_path_factory.mktemp("undo"), PROFILES), provider) as session:
        yield session


def look(session, code):
    """A value, by a cell that is then undone."""
    found = allowed(session, code)
    engine(session, "undo")
    return found


def test_cells_are_undone_and_redone_one_by_one(session):
    session.run("import random; rows = []; numbers = (n for n in range(9)); random.seed(1)")
    for _ in range(3):
        session.run("rows.append((next(numbers), random.random()))")
    first, second, _ = [tuple(row) for row in look(session, "rows")]
    engine(session, "undo")
    engine(session, "undo")
    engine(session, "redo")
    assert look(session, "rows") == [first, second]
    engine(session, "undo")
    assert allowed(session, "next(numbers), random.random()") == second


def test_every_mark_stays_valid(session):
    session.run("x = ['base']")
    base = engine(session, "mark")
    session.run("x.append('tip')")
    tip = engine(session, "mark")
    for mark, expected in 2 * [(base, ["base"]), (tip, ["base", "tip"])]:
        engine(session, "rewind", mark)
        assert allowed(session, "x.append('more'); x[:-1]") == expected
    for mark in (base, tip):
        engine(session, "drop_mark", mark)


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=[pytest.mark.slow] * (one == "qemu")) for one in UNDER_TEST]
)
def test_a_mark_covers_private_workers_and_knows_those_that_came_later(tmp_path, name):
    with open_session(make_project(tmp_path, PROFILES), name) as session:
        base = engine(session, "mark")
        session.run("%%sandbox alone\ny = 'tip'")
        tip = engine(session, "mark")
        session.run("%%sandbox alone\ny = 'later'")
        engine(session, "rewind", base)
        assert session.run("%%sandbox alone\ny").error.ename == "NameError"
        engine(session, "rewind", tip)
        assert allowed(session, "%%sandbox alone\ny") == "tip"


@pytest.mark.parametrize("crash", ["ctypes.string_at(0)", "os._exit(3)", "os.kill(os.getpid(), 9)"])
def test_a_crash_costs_one_cell(session, crash):
    session.run("rows = [1]")
    session.run("rows.append(2)")
    assert "before this cell" in session.run(f"rows.clear(); {crash}").error.evalue
    assert engine(session, "timeline")[-1]["crashed"]
    assert look(session, "rows") == [1, 2]
    assert look(session, "open('/proc/self/oom_score_adj').read()") == "1000\n"


TELL_PIDS = """
import mmap
board = mmap.mmap(-1, 8)
def tell_pid(): board[:] = os.getpid().to_bytes(8, 'little')
os.register_at_fork(after_in_child=tell_pid)
"""
ATTACK = """
count, copy = 2, int.from_bytes(board[:], 'little')
[native('kill', copy, 9), native('kill', copy, 18), native('open', f'/proc/{copy}/mem', 2),
 native('open', f'/proc/{copy}/oom_score_adj', 1), copy > 0]
"""


def test_native_code_cannot_reach_a_parked_copy(session):
    session.run(f"{TELL_PIDS}count = 1")
    assert session.run(ATTACK).value == ["EPERM", "EPERM", "EACCES", "EACCES", True]
    engine(session, "undo")
    assert allowed(session, "count") == 1


def test_a_lock_on_a_file_of_an_earlier_cell_ends_with_a_close_or_an_undo(session):
    take = "native('flock', (other := open('lock')).fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)"
    allowed(session, "import fcntl; early = open('lock', 'wb', buffering=0); early.write(b'ab')")
    lock = f"fcntl.flock(early, fcntl.LOCK_EX); early.tell(), {take}, other.close()"
    assert allowed(session, lock) == (2, "EAGAIN", None)
    engine(session, "undo")
    assert allowed(session, f"{take}, other.close()") == ("ok", None)
    assert allowed(session, lock) == (2, "EAGAIN", None)
    assert allowed(session, f"early.close(); {take}, other.close()") == ("ok", None)


def test_what_a_cell_closes_is_closed_though_copies_remain(session):
    start = """
import fcntl
child = subprocess.Popen(['cat'], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
source, sink = os.pipe()
near, far = socket.socketpair()
locked = open(os.environ['TMPDIR'] + '/lock', 'w'); fcntl.flock(locked, fcntl.LOCK_EX)
"""
    allowed(session, start)
    finish = """
os.close(sink); far.close(); locked.close()
fcntl.flock(open(locked.name), fcntl.LOCK_EX | fcntl.LOCK_NB)
child.communicate(b'echo', timeout=60)[0], os.read(source, 1), near.recv(1), native('wait', None)
"""
    assert allowed(session, finish) == (b"echo", b"", b"", "ECHILD")
    engine(session, "undo")
    again = """
os.write(sink, b'a'); far.send(b'b'); other = open(locked.name)
os.read(source, 1), near.recv(1), native('flock', other.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
"""
    assert allowed(session, again) == (b"a", b"b", "EAGAIN")

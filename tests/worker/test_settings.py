"""What a cell sets, as widget callbacks, snapshots and the language layer meet it."""

import pytest

from pysb_kernel import SnapshotError
from tests.support.kernels import kernel_in, make_project
from tests.support.sessions import run, session_in, value

PROFILES = "profiles: {gated: {extends: notebook, python-api: ['DENY:ctypes.CDLL']}}\n"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("settings"), PROFILES)


@pytest.fixture(scope="module")
def session(project):
    with session_in(project) as session:
        session.run("import contextvars, decimal, os, pickle, signal")
        yield session


def test_a_comm_callback_shares_the_cells_settings(project):
    code = """
        import comm, contextvars
        count = contextvars.ContextVar('count'); count.set(1)
        comm.get_comm_manager().register_target('add', lambda *_: count.set(count.get() + 1))
    """
    with kernel_in(project.folder, project.config) as kernel:
        assert kernel.run(code).ok
        kernel.send("comm_open", {"comm_id": "one", "target_name": "add", "data": {}})
        assert kernel.run("count.get()").result == "2"


def test_a_snapshot_that_fails_to_restore_changes_no_setting(project, session):
    code = """
        class Broken:
            def __reduce__(self): return int, ('no number',)
        last = contextvars.ContextVar('last'); last.set(Broken())
        decimal.getcontext().prec = 5
    """
    run(session, code)
    session.snapshot(path := project.outside / "broken.snapshot")
    session.run("del last; decimal.getcontext().prec = 6")
    with pytest.raises(SnapshotError, match="no number"):
        session.restore(path)
    assert value(session, "decimal.getcontext().prec") == 6


def test_a_snapshot_finds_a_librarys_context_variable_again(project, session):
    (project.folder / "units.py").write_text("import contextvars as c\nunit = c.ContextVar('u')")
    session.run("import ctypes, units; unit = units.unit; unit.set('m'); libc = ctypes.CDLL(None)")
    path = project.outside / "library.snapshot"
    assert "libc" in session.snapshot(path).skipped
    with session_in(project) as later:
        later.restore(path)
        assert value(later, "unit is units.unit, unit.get()") == (True, "m")


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGCHLD"])
def test_signal_handlers_are_set_and_read_as_usual(session, name):
    code = f"""
        heard, signum = [], signal.{name}
        before = signal.signal(signum, handler := lambda number, _: heard.append(number))
        for interrupts in (False, True):
            signal.siginterrupt(signum, interrupts)
            signal.raise_signal(signum)
        same = pickle.loads(pickle.dumps(signal.siginterrupt)) is signal.siginterrupt
    """
    assert run(session, code).ok
    session.run("signal.raise_signal(signum)")
    restore = "signal.signal(signum, before) is handler, heard == [signum] * 3, same"
    assert value(session, restore) == (True, True, True)


def test_a_handler_can_be_set_where_ctypes_is_refused(session):
    result = session.run("signal.signal(signal.SIGUSR2, print); None", profile="gated")
    assert (result.ok, result.denials) == (True, [])

"""The timeline, marks, and the ways to stop a cell. Files have their own tests."""

import os
import signal
import socket
import sqlite3
from contextlib import closing

import pytest

from pysb_kernel import Session
from pysb_kernel.session.confinement.local import LocalConfinement
from pysb_kernel.session.copies import Copies
from pysb_kernel.session.requests import Cell, UndoError
from pysb_providers.errors import ProviderError
from tests.support.kernels import kernel_in, make_project, wait_until
from tests.support.sessions import run, session_in, value
from tests.support.undoing import copy_pids, engine, submit

PROFILES = """
default: work
profiles:
  work: {extends: workspace, undo: 3}
  never: {extends: workspace, undo: 0}
  try: {extends: work, state: fork}
  timed: {extends: workspace, eval-timeout: 60s, undo: 0}
  alone: {state: private, eval-timeout: 60s, checkpoint: true, undo: 0}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("undo"), PROFILES)


@pytest.fixture(scope="module")
def session(project):
    with session_in(project) as session:
        session.run("import os, sys, time, threading, subprocess")
        yield session


def peek(session, code):
    """A value, by a request that is no step."""
    result = submit(session, code, store_history=False)
    assert result.ok, result.error
    return result.value


def refusal(session, method, *arguments):
    with pytest.raises(UndoError) as caught:
        engine(session, method, *arguments)
    return caught.value.reason, str(caught.value)


def test_undo_is_off_for_a_program_and_on_for_a_person(tmp_path):
    with Session(cwd=tmp_path) as program, Session(cwd=tmp_path, ask=lambda _: None) as person:
        for session in (program, person):
            session.run("x = 1")
            session.run("x = 2")
        assert not copy_pids(program)
        assert refusal(program, "undo") == (
            "nothing",
            "There is no cell to undo. Undo is off; set undo in the profile, as in `undo: 10`.",
        )
        engine(person, "undo")
        assert value(person, "x") == 1


def test_no_socket_pair_is_taken_for_two_connections(session):
    code = """
import socket
for _ in range(4000):  # With three inodes a round, some pairs meet the end of a batch of numbers.
    socket.socket(socket.AF_UNIX).close()
    near, far = socket.socketpair()
    if os.fstat(far.fileno()).st_ino != os.fstat(near.fileno()).st_ino + 1: break"""
    assert session.run(code).ok
    session.run("x = 1")
    assert session.undo().lost == []
    assert value(session, "near.send(b'x'); far.recv(1)") == b"x"
    session.run("near.close(); far.close()")


def test_the_timeline_says_what_can_be_undone_and_why_not(session):
    events = []
    engine(session, "subscribe", events.append)
    for number in range(5):
        submit(session, f"x = {number}\n# more", cell_id=f"cell-{number}")
    submit(session, "x", silent=True)
    assert events.count({"event": "timeline"}) == 5
    listed = engine(session, "timeline")[-5:]
    assert [(step["cell_id"], step["line"]) for step in listed] == [
        (f"cell-{number}", f"x = {number}") for number in range(5)
    ]
    assert [step["can_undo"] for step in listed] == [False, False, True, True, True]
    assert "only the last 3 cells" in listed[1]["why_not"]
    assert len(copy_pids(session)) <= 4

    assert engine(session, "undo", listed[2]["id"]).steps == [step["id"] for step in listed[2:]]
    assert peek(session, "x") == 1
    assert refusal(session, "undo")[0] == "dropped"
    engine(session, "redo", listed[3]["id"])
    assert peek(session, "x") == 3
    listed = engine(session, "timeline")[-2:]
    assert [(step["undone"], step["can_redo"]) for step in listed] == [(False, False), (True, True)]

    session.run("x = 9")
    assert refusal(session, "redo") == ("nothing", "There is no undone cell to redo.")
    assert refusal(session, "undo", 10**6)[0] == "nothing"


def test_a_fork_cell_and_what_it_passes_out_can_be_undone(session):
    session.run("x = 1")
    session.run("%%sandbox try out=x\nx = 2")
    assert peek(session, "x") == 2
    engine(session, "undo")
    assert value(session, "%%sandbox try\nx") == 1


def test_no_cell_before_one_with_undo_off_can_be_undone(session):
    session.run("x = 1")
    session.run("%%sandbox never\nx = 2")
    assert 'under "never", which has undo: 0' in refusal(session, "undo")[1]
    assert value(session, "x") == 2


def test_a_dropped_mark_says_so(session):
    mark = engine(session, "mark")
    assert engine(session, "find_mark", mark.id) is mark
    engine(session, "drop_mark", mark)
    assert refusal(session, "rewind", mark)[0] == "dropped"
    assert refusal(session, "find_mark", mark.id)[0] == "dropped"
    assert refusal(session, "find_mark", 10**6)[0] == "nothing"


def test_a_copy_that_was_killed_for_memory_says_so(session):
    session.run("x = 1")
    session.run("x = 2")
    session.run("x = 3")
    os.kill(copy_pids(session)[0], signal.SIGKILL)
    wait_until(lambda: not engine(session, "timeline")[-3]["can_undo"])
    assert "dropped to free memory" in engine(session, "timeline")[-3]["why_not"]
    engine(session, "undo")
    assert peek(session, "x") == 2


def test_a_provider_that_cannot_fork_runs_cells_and_refuses_marks(project, monkeypatch):
    async def open_channel(self):
        raise ProviderError("This provider has no fork.")

    monkeypatch.setattr(LocalConfinement, "open_channel", open_channel)
    with session_in(project) as session:
        assert "No checkpoint could be taken" in session.run("x = 1").stderr
        assert session.run("x += 1").stderr == ""
        for method in ("mark", "undo"):
            reason, message = refusal(session, method)
            assert reason == "cannot-fork" and "This provider has no fork" in message
        assert value(session, "x") == 2


def test_a_cell_that_stops_all_copying_can_still_be_rewound(project):
    with session_in(project) as session:
        session.run("import socket; x = 1")
        mark = engine(session, "mark")
        value(session, "x = 2; door = socket.socket(fileno=4); door.shutdown(socket.SHUT_RDWR)")
        engine(session, "rewind", mark)
        assert value(session, "x") == 1
        assert "could not be copied again" in refusal(session, "rewind", mark)[1]


def test_a_mark_outlives_a_crash_with_undo_off_and_a_reset_ends_it(project):
    with session_in(project, profile="never") as session:
        session.run("import os; x = 1")
        mark = engine(session, "mark")
        session.run("x = 2")
        assert "are lost" in session.run("os._exit(1)").error.evalue
        session.run("y = 1")
        engine(session, "rewind", mark)
        assert value(session, "x, 'y' in dir()") == (1, False)
        engine(session, "reset")
        assert "was reset" in refusal(session, "rewind", mark)[1]
        assert session.run("x").error.ename == "NameError"


def test_what_cannot_be_taken_back_is_named_beforehand(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = f"127.0.0.1:{server.getsockname()[1]}"
        profiles = f"default: p\nprofiles:\n  p: {{extends: notebook, undo: 5, net: ['{place}']}}"
        with session_in(make_project(tmp_path, profiles)) as session:
            session.expose(lambda: None, "notify")
            start = f"""
                import socket, subprocess, threading
                line = socket.create_connection(('127.0.0.1', {server.getsockname()[1]}))
            """
            value(session, start)
            busy = """
                line.sendall(b'sent'); line.close(); notify()
                threading.Thread(target=threading.Event().wait, name='idler', daemon=True).start()
                child = subprocess.Popen(['sleep', '600'])
            """
            value(session, busy)
            with server.accept()[0] as accepted, accepted.makefile("rb") as heard:
                accepted.settimeout(60)
                assert heard.read() == b"sent"  # No copy keeps the connection open.
            named = engine(session, "timeline")[-1]["lost"]
            assert named == [
                f"Requests sent to {place} are not taken back.",
                "Calls of the tool notify are not taken back.",
                "Threads do not carry on: idler.",
                "Child processes do not carry on.",
                "Open connections and listeners are closed (1).",
            ]
            assert sorted(engine(session, "undo").lost) == sorted(named)
            assert session.run("line.sendall(b'more')").error.ename == "BrokenPipeError"


def test_a_listeners_port_is_free_once_a_later_cell_closes_it(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    rule = f"ALLOW|tcp|127.0.0.1|{address[1]}|IN"
    profiles = f"default: p\nprofiles:\n  p: {{extends: notebook, undo: 5, net: ['{rule}']}}"
    with session_in(make_project(tmp_path, profiles)) as session:
        value(session, f"import socket; server = socket.create_server({address})")
        value(session, "server.close()")
        value(session, f"server = socket.create_server({address})")


def test_a_crash_offers_to_undo_its_files(session, project):
    (table := project.folder / "table.csv").write_text("old")
    crashed = session.run("open('table.csv', 'w').close(); os._exit(1)")
    assert crashed.error.evalue.endswith("files stay. Undo this cell to take those back too.")
    assert table.read_text() == ""
    assert [change.path for change in engine(session, "undo").changes] == [str(table)]
    assert table.read_text() == "old"


def test_an_open_file_is_read_from_where_it_stood(session, project):
    (project.folder / "digits").write_text("0123456789")
    session.run("file = open('digits', 'rb', buffering=0); file.read(2)")
    assert value(session, "file.read(5)") == b"23456"
    engine(session, "undo")
    assert value(session, "file.read(2)") == b"23"
    session.run("file.close()")


def test_a_copy_loses_the_files_that_the_profile_has_closed_since(tmp_path):
    wide = f"default: p\nprofiles:\n  p: {{undo: 5, expose-ro: [{tmp_path}/outside]}}\n  q: {{}}"
    project = make_project(tmp_path, wide)
    with session_in(project) as session:
        value(session, f"file = open('{project.outside}/notes.txt', 'rb', buffering=0)")
        mark = engine(session, "mark")
        assert value(session, "file.read(7)") == b"private"
        project.configure("default: p\nprofiles:\n  p: {undo: 5}\n  q: {expose-ro: [.]}")
        session.run("%%sandbox q\n1")
        session.run("%%sandbox q\n1")
        engine(session, "rewind", mark)
        assert session.run("file.read(7)").error.ename == "OSError"


def test_a_database_is_still_locked_against_others_after_an_undo(session, project):
    start = """
        import sqlite3
        db = sqlite3.connect('locked.db', isolation_level=None)
        _ = db.execute('pragma locking_mode = exclusive'), db.execute('create table t (a)')
    """
    value(session, start)
    session.run("db.close()")
    engine(session, "undo")
    other = sqlite3.connect(project.folder / "locked.db", timeout=0)
    with closing(other), pytest.raises(sqlite3.OperationalError, match="locked"):
        other.execute("select * from t")
    assert value(session, "rows = db.execute('select * from t').fetchall(); db.close(); rows") == []


def test_a_checkpoint_that_is_no_step_keeps_its_connections(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        host, port = server.getsockname()
        profiles = f"default: p\nprofiles:\n  p: {{checkpoint: true, net: ['{host}:{port}']}}"
        with session_in(make_project(tmp_path, profiles)) as session:
            value(session, f"import os, socket; line = socket.create_connection({host, port})")
            assert "rolled back" in session.run("os._exit(1)").error.evalue
            value(session, "line.sendall(b'!')")
            with server.accept()[0] as accepted:
                assert accepted.recv(1) == b"!"


def test_only_a_pool_that_is_at_work_keeps_the_copy_from_being_made_ahead(session):
    async def is_ahead(owner):
        return next(iter(owner.engine.pool)).copies.is_current

    start = """
        from concurrent.futures import ThreadPoolExecutor
        pool, gate = ThreadPoolExecutor(1, 'pool'), threading.Event()
        _ = pool.submit(gate.wait)
    """
    value(session, start)
    assert engine(session, "timeline")[-1]["lost"] == ["Threads do not carry on: pool_0."]
    assert not session.within(is_ahead)
    session.run("gate.set()")
    wait_until(lambda: session.run("1").ok and not engine(session, "timeline")[-1]["lost"])
    wait_until(lambda: session.within(is_ahead))
    session.run("pool.shutdown()")


LIBRARIES = """
import asyncio, io, random, duckdb, numpy as np, pandas as pd, polars as pl, pyarrow as pa
import matplotlib.pyplot as plt
from concurrent.futures import ThreadPoolExecutor
from sklearn.cluster import KMeans
x = np.random.default_rng(0).random((3000, 8))
frame = pd.DataFrame({'a': [1, 2] * 50000, 'b': 1})
db, pool, lines = duckdb.connect(config={'threads': 3}), ThreadPoolExecutor(2), asyncio.Queue()
db.sql('create table t as select range as a from range(500000)')
squares = (n * n for n in range(99))
async def double():
    while True: (await lines.get()).set_result(next(squares))
task = asyncio.create_task(double())
async def work():
    lines.put_nowait(answer := asyncio.get_running_loop().create_future())
    figure, picture = plt.figure(figsize=(1, 1)), io.BytesIO()
    figure.gca().plot(x[:9, 0]); figure.savefig(picture, format='raw'); plt.close(figure)
    db.sql('insert into t values (1)'); frame['b'] += 1
    return [
        round(float((x @ x.T).sum())), np.random.random(), random.random(), await answer,
        int(frame.b.sum()), pl.from_pandas(frame).group_by('a').len().sort('a').rows(),
        db.sql('select a % 3, sum(a) from t group by 1 order by 1').fetchall(),
        pa.table(frame).group_by('a').aggregate([('b', 'sum')]).sort_by('a').to_pydict(),
        KMeans(3, n_init=1, random_state=0).fit(x).labels_[:20].tolist(), hash(picture.getvalue()),
        pool.submit(abs, -1).result(), await asyncio.to_thread(abs, -2),
    ]
_ = await work()
"""


def test_libraries_go_on_working_after_undo_and_redo(project):
    with session_in(project) as session:
        value(session, LIBRARIES)
        first, second = (value(session, "await work()") for _ in range(2))
        assert first != second
        for _ in range(2):
            engine(session, "undo")
            engine(session, "undo")
            engine(session, "redo")
            assert value(session, "await work()") == second
        engine(session, "undo")
        engine(session, "undo")
        assert value(session, "await work()") == first


def test_a_widget_shows_its_old_value_and_still_answers(project):
    with kernel_in(project.folder, project.config) as kernel:
        made = kernel.run("import ipywidgets; slider = ipywidgets.IntSlider(1)")
        comm_id = made.of("comm_open")[-1]["comm_id"]
        moved = kernel.run("slider.value = 7")
        assert moved.pysb["step"] == made.pysb["step"] + 1
        crashed = kernel.start("slider.value = 8; import os; os._exit(1)")
        shown = []
        while shown != [8, 7]:  # The second may answer an earlier request.
            message = kernel.client.get_iopub_msg(timeout=60)
            if message["msg_type"] == "comm_msg":
                shown.append(message["content"]["data"]["state"]["value"])
        assert kernel.reply_to(crashed)["content"]["ename"] == "WorkerDied"
        update = {"method": "update", "state": {"value": 3}, "buffer_paths": []}
        assert kernel.run("slider.value").result == "7"
        kernel.until_idle(kernel.send("comm_msg", {"comm_id": comm_id, "data": update}))
        assert kernel.run("slider.value").result == "3"


def test_a_widget_follows_an_undo_and_a_redo_and_keeps_its_callback(project):
    def shown_after(operation):
        kernel.seen.clear()
        kernel.send("comm_msg", {"comm_id": control, "data": {"op": operation}})
        data = {}
        while data.keys() != {control, comm_id}:
            content = kernel.client.get_iopub_msg(timeout=60)["content"]
            said = content.get("data", {})
            if said.get("op") == f"{operation}ne" or content.get("comm_id") == comm_id:
                data[content["comm_id"]] = said
        return data[comm_id]["state"]["value"]

    with kernel_in(project.folder, project.config) as kernel:
        control = kernel.open_control().comm_id
        made = kernel.run(
            "import ipywidgets; slider, seen = ipywidgets.IntSlider(1), []\n"
            "slider.observe(lambda change: seen.append(change.new), 'value')"
        )
        comm_id = made.of("comm_open")[-1]["comm_id"]
        kernel.run("slider.value = 7")
        assert [shown_after(operation) for operation in ("undo", "redo", "undo")] == [1, 7, 1]
        update = {"method": "update", "state": {"value": 3}, "buffer_paths": []}
        kernel.until_idle(kernel.send("comm_msg", {"comm_id": comm_id, "data": update}))
        assert kernel.run("slider.value, seen").result == "(3, [3])"


def test_in_a_long_queue_slow_forks_are_left_out_and_the_timeline_says_so(session, monkeypatch):
    monkeypatch.setattr(Copies, "take_too_long", True)
    monkeypatch.setattr("pysb_kernel.session.engine.IDLE_SECONDS", 600)
    session.run("rows = [0]")
    submit(session, "rows.append(1)")
    submit(session, "rows.append(2)", queued=3)
    first, second = engine(session, "timeline")[-2:]
    assert first["can_undo"] and "only be undone together" in second["why_not"]
    crashed = submit(session, "os._exit(1)", queued=3)
    assert f"before cell [{first['count']}]" in crashed.error.evalue
    assert all(step["crashed"] for step in engine(session, "timeline")[-3:])
    assert peek(session, "rows") == [0]


def start_busy_cell(session, profile=None):
    """Return once it is in a call that no signal ends."""
    outputs = []
    source = "x = 2; import os; os.write(1, b'busy'); sum(range(10**12))"
    running = session.begin(lambda owner: owner.submit(Cell(source, profile), outputs.append))
    wait_until(lambda: outputs)
    return running


def test_a_cell_that_ignores_interrupts_can_be_stopped_by_force(session):
    session.run("x = 1")
    running = start_busy_cell(session)
    engine(session, "force_stop")
    assert "stopped by force" in running.result().error.evalue
    assert value(session, "x") == 1


def test_a_cancelled_cell_is_stopped_after_a_grace_with_the_variables_kept(session):
    session.run("x = 1", profile="alone")
    running = start_busy_cell(session, "alone")
    engine(session, "cancel")
    assert not running.result().ok
    assert value(session, "x", profile="alone") == 1


@pytest.mark.parametrize("profile", ["work", "never", "alone"])
def test_exit_stops_the_cell_and_keeps_the_variables(session, profile):
    result = session.run("x = 5; print('missing'); exit(); x = 6", profile=profile)
    assert (result.error.ename, result.stdout, result.stderr) == ("SystemExit", "missing\n", "")
    assert value(session, "x", profile=profile) == 5


def test_a_cells_own_timeout_only_shortens_the_limit(session):
    session.run("x = 1")
    result = submit(session, "x = 2; sum(range(10**12))", profile="never", timeout=0.1)
    assert "was given 0.1 s" in result.error.evalue and result.denials[0].rule is None
    assert value(session, "x") == 1
    longer = submit(session, "1", profile="timed", timeout=600)
    assert longer.usage["limits"]["eval-timeout"] == 60


@pytest.mark.parametrize("profile", ["work", "timed"])
def test_with_every_descriptor_in_use_cells_run_with_a_notice(project, profile):
    fill = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        files = []
        try:
            while True: files.append(open('/dev/null'))
        except OSError: pass
    """
    with session_in(project, profile=profile) as session:
        assert run(session, fill).ok
        result = session.run("print(len(files) > 50)")
        assert result.stdout == "True\n" and "No checkpoint could be taken" in result.stderr
        assert "Too many files are open" in result.stderr
        assert session.run("for file in files: file.close()").ok
        assert "rolled back" in session.run("import os; os._exit(1)").error.evalue
        assert value(session, "files[0].closed")

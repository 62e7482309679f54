"""`pysb-kernel undo`, for a running kernel and after a kill."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

from pysb_kernel.cli import main
from pysb_kernel.store.journal import folder as journal_folder
from pysb_kernel.store.journal import replay
from pysb_kernel.store.journal.folder import JournalFolder, journals_root, sweep
from tests.support import random_cells
from tests.support.conformance import allowed
from tests.support.kernels import alive, kernel_in, make_project, wait_until
from tests.support.random_cells import tree_of
from tests.support.sessions import session_in

PROFILES = "default: work\nprofiles: {work: {extends: workspace, undo: 10}}"
STORED = Path(__file__).parents[1] / "store/stored/version-1/undo"
MANY_CHANGES = """
put('big', 'x' * 300_000, 'r+'); put('a', 'longer than before'); os.chmod('b', 0o600)
os.rename('one/in', 'in'); shutil.rmtree('one'); os.symlink('a', 'link'); put('c', 'new')
shutil.move('in/a', tempfile.mkdtemp()); exchange('a', 'b')
os.mkdir('two'); put('two/a', ''); exchange('in', 'two')
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    project = make_project(tmp_path, PROFILES)
    random_cells.fill(project.folder)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(project.folder)
    return project


@pytest.fixture
def undo(capsys):
    def run(*words):
        return main(["undo", *words]), "".join(capsys.readouterr())

    return run


def test_a_running_kernel_takes_back_variables_and_files(project, undo):
    assert undo()[0] == 1 and "--files" in undo()[1]
    with session_in(project) as session:
        assert undo()[0] == 1 and "nothing to undo" in undo("--files")[1]
        allowed(session, "x = 1")
        allowed(session, "x = 2; import os; os.remove('a')")
        assert undo() == (0, f"Undid one cell.\n  Brought back {project.folder}/a\n")
        assert undo("--redo")[0] == 0 and not os.path.exists("a")
        assert "its kernel is running" in undo("--list")[1]
        assert undo("--files")[0] == 0 and os.path.exists("a")
        assert allowed(session, "x") == 2


def test_the_files_come_back_cell_by_cell_after_a_kill_in_the_middle_of_one(project, undo):
    folder = project.folder
    first = tree_of(folder)
    with kernel_in(folder, project.config) as kernel:
        assert kernel.run(random_cells.PRELUDE + "log = open('a', 'ab', buffering=0)").ok
        assert kernel.run("put('c', 'new'); os.remove('big')").ok
        second = tree_of(folder)
        last = "log.write(b'x'); shutil.rmtree('one'); put('b', 'x'); put('c', 'y'); put('d', '')"
        kernel.client.execute(f"{last}\nimport time; time.sleep(600)")
        wait_until((folder / "d").exists)
        host = psutil.Process(kernel.manager.provisioner.pid)
        others = host.children(recursive=True)
        host.send_signal(signal.SIGKILL)
        wait_until(lambda: not alive([host, *others]))
    time.sleep(0.02)  # One tick of the clock that files go by.
    (folder / "b").write_text("my own work")
    mine = {"b": tree_of(folder)["b"]}
    status, said = undo("--files")
    assert status == 1 and f"{folder}/b was left alone" in said and "log.write" in said
    assert tree_of(folder) == second | mine
    assert undo("--files")[0] == 0 and tree_of(folder) == first | mine
    assert "nothing to undo" in undo("--files")[1]
    assert undo("--files", "--redo")[0] == 0 and tree_of(folder) == second | mine


def test_an_edit_during_a_cell_is_left_alone_after_a_kill(project, undo):
    folder = project.folder
    with kernel_in(folder, project.config) as kernel:
        cell = "import time\nfor name in 'abc': open(name, 'w').close()\ntime.sleep(600)"
        kernel.client.execute(cell)
        wait_until((folder / "c").exists)
        (folder / "a").write_text("my own work")
        logs = Path(journals_root(os.environ))
        wait_until(lambda: any('"shared"' in log.read_text() for log in logs.glob("*/*.log")))
        host = psutil.Process(kernel.manager.provisioner.pid)
        others = host.children(recursive=True)
        host.send_signal(signal.SIGKILL)
        wait_until(lambda: not alive([host, *others]))
    assert f"{folder}/a was left alone" in undo("--files")[1]
    assert [(folder / name).read_text() for name in "ab"] == ["my own work", "first b\n"]


class Killed(BaseException):
    pass


def test_an_undo_that_is_killed_at_any_point_can_be_finished(project, undo, monkeypatch):
    before = tree_of(project.folder)
    with session_in(project) as session:
        allowed(session, random_cells.PRELUDE + MANY_CHANGES)
    after, calls_left = tree_of(project.folder), [0]

    def mortal(function):
        def call(*arguments, **options):
            calls_left[0] -= 1
            if calls_left[0] == 0:
                raise Killed
            return function(*arguments, **options)

        return call

    send = os.sendfile
    monkeypatch.setattr(os, "sendfile", mortal(lambda *given: send(*given[:3], 2**17)))
    for name in ("pwrite", "unlink", "chmod", "utime", "rename", "mkdir", "mknod", "symlink"):
        monkeypatch.setattr(os, name, mortal(getattr(os, name)))
    monkeypatch.setattr(replay, "syscall", mortal(replay.syscall))
    for kill_at in range(2, 1000):
        kills = 0
        for words, tree in ((["--files"], before), (["--files", "--redo"], after)):
            calls_left[0] = kill_at
            try:
                status, said = undo(*words)
            except Killed:
                kills += 1
                status, said = undo(*words)
            calls_left[0] = 0
            assert (status, tree_of(project.folder)) == (0, tree), (kill_at, said)
        if not kills:
            break
    assert 30 < kill_at < 999


def restore_stored(project):
    """The stored journal, with its notebook's folder and its files as that cell left them."""
    shutil.rmtree(project.folder / "one")
    journal = Path(shutil.copytree(STORED, Path(journals_root(os.environ), "stored")))
    for path in (journal / "journal.json", *journal.glob("*.step"), *journal.glob("*.log")):
        path.write_text(path.read_text().replace("/notebook", str(project.folder)))
    for name, text in (("table.csv", "a,b\n"), ("made.txt", "made\n")):
        (project.folder / name).write_text(text)
        (project.folder / name).chmod(0o644)
        os.utime(project.folder / name, ns=(0, 1_700_000_000 * 10**9))
    return journal


def test_a_journal_of_version_1_is_still_read(project, undo):
    restore_stored(project)
    assert "[2] tidy_up() (3 files)" in undo("--list")[1]
    assert undo("--files")[0] == 0 and Path("last.txt").read_text() == "removed by a killed cell\n"
    assert undo("--files")[0] == 0 and not os.path.exists("made.txt")
    assert Path("table.csv").read_text() == "a,b\n1,2\n"
    assert Path("data/notes.txt").read_text() == "notes\n"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("journal.json", {"version": 2}, "has version 2, and this pysb-kernel reads version 1"),
        ("1.step", {"actions": [[1]]}, "is damaged"),
        ("position", {"at": None}, "is damaged"),
    ],
)
def test_a_journal_that_cannot_be_read_changes_nothing(project, undo, name, change, message):
    path = restore_stored(project) / name
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    before, (status, said) = tree_of(project.folder), undo("--files")
    assert status == 1 and message in said and tree_of(project.folder) == before


def test_old_journals_are_cleaned_away_but_not_one_in_use(project, monkeypatch):
    monkeypatch.setattr(journal_folder, "MAX_ENDED", 2)
    journals = {}
    for name, days in {"running": 30, "old": 8, "third": 3, "second": 2, "latest": 1}.items():
        journal = journals[name] = JournalFolder.create(os.environ, "/notebook")
        journal.write_step(1, "{}")
        os.utime(f"{journal.path}/1.step", (then := time.time() - days * 86400, then))
        if name != "running":
            journal.close()
    sweep(journals_root(os.environ))
    journals["running"].close()
    left = {name for name, journal in journals.items() if os.path.exists(journal.path)}
    assert left == {"running", "second", "latest"}

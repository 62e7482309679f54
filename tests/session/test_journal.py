"""What a cell's changes say, and what an undo does and does not do to files."""

import fcntl
import glob
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from pysb_kernel import UndoError
from pysb_kernel.broker.journal.holders import Holders
from pysb_kernel.broker.journal.keeping import MAX_FILE_BYTES
from pysb_kernel.broker.paths import is_at
from pysb_kernel.store.journal import replay
from pysb_kernel.store.journal.folder import journals_root
from pysb_kernel.store.journal.replay import Replay
from pysb_kernel.store.journal.steps import StepBuilder
from tests.support import random_cells
from tests.support.conformance import HELPERS, allowed, refused
from tests.support.kernels import make_project, wait_until
from tests.support.random_cells import tree_of
from tests.support.sessions import session_in

PROFILES = """
default: work
profiles:
  work: {extends: workspace, undo: 10}
  plain: {extends: workspace}
  all: {extends: work, expose-rw: [/]}
  narrow: {expose-rw: [OUTSIDE]}
  apart: {extends: narrow, state: private}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("journal")
    with pytest.MonkeyPatch.context() as patch:  # Other tests leave journals behind.
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield make_project(root, PROFILES.replace("OUTSIDE", f"{root}/outside"))


@pytest.fixture(scope="module")
def session(project):
    with session_in(project) as session:
        allowed(session, HELPERS + random_cells.PRELUDE)
        yield session


@pytest.fixture
def folder(project, session):
    """A new folder with a few files, in which cells start."""
    random_cells.fill(folder := Path(tempfile.mkdtemp(dir=project.folder)))
    allowed(session, f"os.chdir({str(folder)!r})")
    return folder


def listed(changes, folder):
    return {os.path.relpath(change.path, folder): change.kind for change in changes}


CHANGES = {
    "put('c', 'x')": {"c": "created"},
    "put('a', 'x', 'a')": {"a": "modified"},
    "os.chmod('a', 0o600)": {"a": "modified"},
    "os.setxattr('a', 'user.note', b'x')": {"a": "modified"},
    "os.rename('a', 'c')": {"a": "deleted", "c": "created"},
    "os.rename('a', 'b')": {"a": "deleted", "b": "modified"},
    "put('new', 'x'); os.replace('new', 'a')": {"a": "modified"},
    "by_way_of_tmp('a', 'x')": {"a": "modified"},
    "os.makedirs('x/y'); put('x/y/z', '')": {"x/y/z": "created"},
    "os.mkdir('empty')": {"empty": "created"},
    "put('a', 'x'); os.chmod('a', 0)": {"a": "modified"},
    "os.mkdir('x'); put('x/y', ''); os.chmod('x', 0o500)": {"x/y": "created"},
    "s = os.stat('a'); put('a', 'F', 'r+'); os.utime('a', ns=(0, s.st_mtime_ns))": {
        "a": "modified"
    },
    "os.mkfifo('pipe')": {"pipe": "created"},
    "shutil.rmtree('one')": {"one/a": "deleted", "one/in/a": "deleted"},
    "put('c', 'x'); os.remove('c')": {},
    "os.rename('a', 'c'); os.rename('c', 'a')": {},
    "open('a', 'r+').close(); open('big', 'a').close()": {},
    "tempfile.TemporaryDirectory(dir='.').cleanup()": {},
    "native('rmdir', 'one'), native('rename', 'a', 'one')": {},
}


@pytest.mark.parametrize("code", CHANGES)
def test_a_cells_net_changes_are_listed_and_undone(session, folder, code):
    before, times = tree_of(folder), (folder / "a").stat().st_mtime_ns
    assert listed(session.run(code).changes, folder) == CHANGES[code]
    undone = session.undo()
    assert (listed(undone.changes, folder).keys(), undone.lost) == (CHANGES[code].keys(), [])
    assert (tree_of(folder), os.listxattr(folder / "a")) == (before, [])
    assert (folder / "a").stat().st_mtime_ns == times


def test_changes_and_diffs_need_no_undo_and_leave_nothing_on_disk(project, tmp_path):
    (project.folder / "table.csv").write_text("a\n1\n")
    environ = os.environ | {"XDG_STATE_HOME": str(tmp_path)}
    with session_in(project, profile="plain", environ=environ) as session:
        first = session.run("log = open('table.csv', 'a', buffering=1); log.write('2\\n')").changes
        second = session.run("log.write('3\\n'); import os; os.symlink('/etc', 'out')").changes
        assert not session.run("1").changes and not os.path.exists(journals_root(environ))
    assert first[0].diff().endswith("@@ -1,2 +1,3 @@\n a\n 1\n+2\n")
    assert second[0].runs_later == "a symlink that leads out of the folder"
    assert second[1].diff().endswith(" 2\n+3\n")


def test_a_chain_of_symlinks_that_is_too_long_to_follow_is_listed_and_undone(session, folder):
    before = tree_of(folder)
    changes = session.run("for n in range(1100): os.symlink(str(n + 1), str(n))").changes
    assert len(changes) == 1100
    assert (session.undo().lost, tree_of(folder)) == ([], before)


def test_a_cell_hides_no_change_by_closing_a_folder(session, folder):
    changes = session.run("put('one/a', 'x'); put('one/c', ''); os.chmod('one', 0)").changes
    (folder / "one").chmod(0o755)
    assert listed(changes, folder) == {"one": "modified", "one/a": "modified", "one/c": "created"}


def edit(path):
    path.write_text("my own work")


def replace_by_link(path):
    path.unlink()
    path.symlink_to(path.with_name("b"))


@pytest.mark.parametrize(
    ("code", "name", "outside"),
    [
        ("put('a', 'x')", "a", edit),
        ("put('c', 'x')", "c", edit),
        ("os.remove('a')", "a", edit),
        ("put('new', 'x'); os.replace('new', 'a')", "a", edit),
        ("os.rename('a', 'c')", "a", edit),
        ("os.mkdir('new')", "new/mine", edit),
        ("log = open('a', 'a', buffering=1); log.write('x\\n')", "a", edit),
        ("put('a', 'x')", "a", replace_by_link),
    ],
)
def test_what_was_changed_from_outside_is_left_alone_and_named(
    session, folder, code, name, outside
):
    allowed(session, f"put('one/a', 'changed'); {code}")
    outside(folder / name)
    mine = tree_of(folder)
    lost = session.undo().lost
    assert any(str(folder / name.partition("/")[0]) in why and "left alone" in why for why in lost)
    assert [tree_of(folder)[each] for each in (name, "b")] == [mine[name], mine["b"]]
    assert (folder / "one/a").read_text() == "first one/a\n"


def test_an_edit_between_two_cells_outlasts_undoing_the_second(session, folder):
    allowed(session, "log = open('a', 'a', buffering=1)")
    edit(folder / "a")
    assert not session.run("1").changes
    allowed(session, "log.write('x\\n')")
    assert not session.undo().lost and not session.undo().lost
    assert (folder / "a").read_text() == "my own work"


def test_undo_follows_no_link_that_has_taken_a_folders_place(session, folder, project):
    allowed(session, "os.remove('one/in/a'); put('one/a', 'x'); put('one/c', 'x')")
    shutil.move(folder / "one", moved := project.outside / folder.name)
    (folder / "one").symlink_to(moved)
    there = tree_of(moved)
    assert len([why for why in session.undo().lost if "is a symlink now" in why]) == 3
    assert tree_of(moved) == there


def test_undo_sets_no_set_id_bit(session, folder):
    (folder / "a").chmod(0o4755)
    allowed(session, "put('a', 'x')")
    session.undo()
    assert (folder / "a").read_text() == "first a\n"
    assert stat.S_IMODE((folder / "a").stat().st_mode) == 0o755


def test_no_profile_lets_a_cell_reach_the_journal(session, folder):
    removed = (folder / "a").stat()
    allowed(session, "reader = os.open('a', os.O_RDONLY); os.remove('a'); put('b', 'x')")
    root = Path(journals_root(os.environ))
    kept = next(path for path in glob.glob(f"{root}/*/*.inode") if is_at(path, removed))
    attempts = f"""%%sandbox all
kept, again = {kept!r}, f'/proc/self/fd/{{reader}}'
[native('open', kept, os.O_RDONLY), native('truncate', kept, 0), native('unlink', kept),
 native('link', kept, 'mine'), native('mkdir', kept + 'x', 0o700),
 native('rename', {str(root)!r}, 'mine'), native('rename', {str(root.parents[1])!r}, 'mine'),
 native('open', again, os.O_WRONLY), native('truncate', again, 0), native('fchmod', reader, 0),
 native('linkat', -100, again, -100, 'mine', 0x400)]"""
    outcomes, rules = refused(session, attempts)
    assert "ok" not in outcomes and not any(rules)
    session.undo(), session.undo()
    assert (folder / "a").read_text() == "first a\n"


def test_a_cells_own_dotfile_is_its_own_again_but_the_persons_never_is(session, folder):
    allowed(session, "put('.mine', 'x')")
    allowed(session, "os.remove('.mine')")
    session.undo()
    assert allowed(session, "open('.mine').read()") == "x"
    session.undo(), session.undo()
    (folder / ".mine").write_text("the person's")
    assert refused(session, "native('open', '.mine', 0)")[0] == "EACCES"


def test_a_file_too_large_to_copy_is_written_and_the_step_says_so(session, folder):
    os.truncate(folder / "big", MAX_FILE_BYTES + 1)
    allowed(session, "os.remove('big')")
    assert not session.undo().lost  # A link takes no room.
    allowed(session, "put('big', 'x')")
    with pytest.raises(UndoError, match=r"big cannot be brought back, because it has more than"):
        session.undo()
    assert (folder / "big").read_text() == "x"


UNRECORDED = {
    "more files than the journal can list": (
        "os.makedirs(deep := '/'.join(['d' * 250] * 15))",
        "x, y = deep + '/x', deep + '/y'\n"
        "for _ in range(2500): put(x, ''); os.rename(x, y); os.remove(y)\n"
        "os.remove('a')",
    ),
    "could not be recorded": (
        "os.makedirs(deep := '/'.join(['d' * 250] * 15))\n"
        "os.rename('one', 'o' * 250); os.rename('d' * 250, 'o' * 250 + '/' + 'd' * 250)",
        "os.rename('o' * 250, tempfile.mkdtemp() + '/one')",
    ),
}


@pytest.mark.parametrize("reason", UNRECORDED)
def test_a_step_whose_only_changes_went_unrecorded_says_so(session, folder, reason):
    os.rename(folder, folder := folder.with_name(folder.name.ljust(100, "-")))
    for code in UNRECORDED[reason]:
        allowed(session, code)
    with pytest.raises(UndoError, match=reason):
        session.undo()


def test_other_calls_are_answered_while_a_file_is_copied(session, folder):
    os.truncate(folder / "big", 2**27)
    code = """
import threading
(writer := threading.Thread(target=put, args=('big', 'x'))).start()
answered = 0
while writer.is_alive():
    open('a').close()
    answered += os.path.getsize('big') > 1
answered"""
    assert allowed(session, code) > 20
    session.undo()
    assert (folder / "big").stat().st_size == 2**27


def test_a_large_file_that_is_only_read_is_copied_once(session, folder):
    def spares():
        found = Path(journals_root(os.environ)).glob("*/*.part")
        return {path.stat().st_ino for path in found if path.stat().st_size == 2**21}

    os.truncate(folder / "big", 2**21)
    before = tree_of(folder)
    assert not session.run("open('big', 'r+').close()").changes
    first = spares()
    assert not session.run("open('big', 'r+').close()").changes
    assert len(first) == 1 and spares() == first
    allowed(session, "put('big', 'x', 'r+')")
    assert not session.undo().lost and tree_of(folder) == before
    allowed(session, "open('big', 'r+').close()")
    os.truncate(folder / "big", 2**22)
    allowed(session, "put('big', 'x')")
    assert not session.undo().lost and (folder / "big").stat().st_size == 2**22


def test_a_descriptor_of_a_file_that_came_back_is_judged_by_its_name(session, folder):
    allowed(session, "log = open('a', 'ab', buffering=0)")
    allowed(session, "os.remove('a')")
    session.undo()
    assert allowed(session, "native('fchmod', log.fileno(), 0o600)") == "ok"
    narrow = "%%sandbox notebook\nopen('b').close(); native('write', log.fileno(), 'x', 1)"
    assert allowed(session, narrow) == "EBADF"
    allowed(session, "open('b').close(); log.write(b'more')")
    assert not session.undo().lost and (folder / "a").read_text() == "first a\n"


def test_a_removed_file_that_is_still_open_counts_towards_max_disk(tmp_path):
    profiles = "default: w\nprofiles: {w: {extends: workspace, undo: 1, max-disk: 8MB}}"
    project = make_project(tmp_path, profiles)
    (project.folder / "a").write_text("first")
    code = """import os, time
with open('a', 'ab') as file:
    os.remove('a'); file.write(bytes(16 * 2**20))
time.sleep(60)"""
    with session_in(project) as session:
        assert [denial.target for denial in session.run(code).denials] == ["max-disk"]
        session.undo()
    assert (project.folder / "a").read_text() == "first"


def test_the_files_are_found_after_the_notebooks_folder_is_renamed(tmp_path):
    project = make_project(tmp_path, PROFILES)
    (project.folder / "a").write_text("first")
    with session_in(project) as session:
        allowed(session, "_ = open('a', 'w').write('second')")
        project.folder.rename(moved := tmp_path / "moved")
        allowed(session, "1")
        session.undo()
        assert not session.undo().lost
    assert (moved / "a").read_text() == "first"


def test_without_a_state_folder_cells_write_and_undo_says_why_it_cannot(project, tmp_path):
    (tmp_path / "file").touch()
    environ = os.environ | {"XDG_STATE_HOME": str(tmp_path / "file")}
    with session_in(project, environ=environ) as session:
        assert len(session.run("open('written', 'w').close()").changes) == 1
        with pytest.raises(UndoError, match="the journal cannot be kept in"):
            session.undo()


def test_the_files_of_a_cell_whose_broker_was_killed_are_still_listed(project):
    with session_in(project) as session:
        broker = session.within(broker_of)
        killer = threading.Thread(
            target=lambda: wait_until((project.folder / "last").exists) and broker.kill()
        )
        killer.start()
        result = session.run(
            "import time\nfor n in ('first', 'last'): open(n, 'w')\ntime.sleep(60)"
        )
        killer.join()
        assert listed(result.changes, project.folder)["first"] == "created"


async def broker_of(owner):
    await owner.run("1")
    (worker,) = owner.engine.pool
    return psutil.Process(worker.confinement._reaper.pid).children()[0]


def test_an_edit_during_a_long_cell_to_a_file_that_it_has_closed_is_left_alone(session, folder):
    def edit_meanwhile():
        wait_until((folder / "ready").exists)
        for name in ("a", "c", "big"):
            edit(folder / name)
        (folder / "edited").touch()

    (editor := threading.Thread(target=edit_meanwhile)).start()
    cell = """
import time
put('a', 'x'); put('b', 'x'); put('c', 'x'); open('big', 'a').close()
log = open('one/a', 'a', buffering=1); mapped('one/in/a')
for _ in range(30): time.sleep(0.1); put('busy', 'x', 'a')
put('ready', '')
while not os.path.exists('edited'): time.sleep(0.02)
put('b', 'again'); log.write('x\\n'); maps[-1][:1] = b'F'
"""
    before = tree_of(folder)
    allowed(session, cell)
    editor.join()
    assert len([why for why in session.undo().lost if "left alone" in why]) == 3
    assert {(folder / name).read_text() for name in ("a", "c", "big")} == {"my own work"}
    after = tree_of(folder)
    assert all(after.get(name) == before.get(name) for name in ("b", "one/a", "one/in/a", "busy"))


def run_with_an_edit(session, folder, before, after, outside=edit, name="a"):
    """The edit comes between the cell's two halves, and at once."""

    def edit_meanwhile():
        while not (folder / "ready").exists() and not over.wait(0.002):
            pass
        outside(folder / name)
        (folder / "edited").touch()

    over = threading.Event()
    (editor := threading.Thread(target=edit_meanwhile)).start()
    wait = "import time\nput('ready', '')\nwhile not os.path.exists('edited'): time.sleep(0.002)"
    try:
        allowed(session, f"{before}\n{wait}\n{after}")
    finally:
        over.set()
        editor.join()


@pytest.mark.parametrize(
    ("before", "after", "name"),
    [
        ("put('a', 'x')", "", "a"),
        ("put('c', 'x')", "", "c"),
        ("put('big', 'x', 'r+')", "", "big"),
        ("os.truncate('a', 1)", "", "a"),
        ("put('new', 'x'); os.replace('new', 'a')", "", "a"),
        ("by_way_of_tmp('a', 'x')", "", "a"),
        ("subprocess.run('echo x > a', shell=True)", "", "a"),
        ("put('a', 'x', 'a')", "put('a', '.', 'a')", "a"),
        ("log = open('a', 'ab', buffering=0)", "log.write(b'.'); log.close()", "a"),
        ("log = open('a', 'ab', buffering=0); log.write(b'x')", "", "a"),
    ],
)
def test_an_edit_straight_after_the_cells_own_is_left_alone(session, folder, before, after, name):
    run_with_an_edit(session, folder, f"put('b', 'x'); {before}", after, name=name)
    assert session.undo().lost == [
        f"{folder / name} was left alone, because it was changed from outside since."
    ]
    assert (folder / name).read_text().rstrip(".") == "my own work"
    assert (folder / "b").read_text() == "first b\n"


@pytest.mark.parametrize("code", ["put('a', 'x')", "os.remove('a'); put('a', 'x')"])
def test_a_file_that_takes_the_name_and_the_inode_number_is_left_alone(session, folder, code):
    def check_out(path):
        """As git does it. ext4 gives the lowest number that is free."""
        number = path.stat().st_ino
        path.unlink()
        for count in range(5000):
            edit(new := path.with_name(f"new-{count}"))
            if new.stat().st_ino == number:
                break
        new.rename(path)

    run_with_an_edit(session, folder, code, "", check_out)
    assert "left alone" in session.undo().lost[0]
    assert (folder / "a").read_text() == "my own work"


@pytest.mark.parametrize("code", ["os.chmod('a', 0o600)", "os.utime('a')"])
def test_an_edit_does_not_get_the_time_of_what_it_replaced(session, folder, code):
    allowed(session, "put('a', 'same length')")
    run_with_an_edit(session, folder, code, "")
    lost = session.undo().lost + session.undo().lost
    assert (folder / "a").read_text() == "my own work" and "left alone" in lost[0]


def test_an_edit_by_way_of_another_name_outlasts_the_cells_removing_its_own(session, folder):
    os.link(folder / "a", folder / "c")
    run_with_an_edit(session, folder, "put('a', 'x')", "os.remove('a')", name="c")
    assert "left alone" in session.undo().lost[0]
    assert (folder / "c").read_text() == "my own work"


def test_a_descriptor_that_waits_in_a_socket_between_cells_is_followed(session, folder):
    code = """
import socket
near, far = socket.socketpair()
put('closed', 'by the cell')
with open('a', 'a') as file:
    socket.send_fds(near, [b'.'], [file.fileno()])"""
    allowed(session, code)
    before = (folder / "a").read_text()
    (folder / "closed").write_text("by another program")
    code = """
with near, far, open(socket.recv_fds(far, 1, 1)[1][0], 'a') as file:
    file.write('more')"""
    assert listed(session.run(code).changes, folder) == {"a": "modified"}
    session.undo()
    assert (folder / "a").read_text() == before
    assert (folder / "closed").read_text() == "by another program"
    allowed(session, "near.close(); far.close()")


def test_an_edit_to_a_file_that_an_earlier_cell_left_open_is_left_alone(session, folder):
    allowed(session, "log = open('a', 'a', buffering=1)")
    for _ in range(2):  # The undo's own write is not taken for a stranger's.
        allowed(session, "log.write('x\\n')")
        assert not session.undo().lost
    run_with_an_edit(session, folder, "", "")
    assert "left alone" in session.undo().lost[0]
    assert (folder / "a").read_text() == "my own work"


def test_a_map_that_can_only_read_hides_no_edit_in_a_later_cell(session, folder):
    allowed(session, "put('a', 'x')\nwith open('a') as f: view = mmap.mmap(f.fileno(), 0, prot=1)")
    run_with_an_edit(session, folder, "", "")
    assert not session.undo().lost and (folder / "a").read_text() == "my own work"


def test_opens_that_have_ended_hide_no_edit_in_a_later_cell(session, folder):
    allowed(session, "put('a', 'x'); log = open('a', 'a')")
    allowed(session, "log.close(); put('a', 'y')")  # A parked copy still has it open.
    run_with_an_edit(session, folder, "put('a', 'z')", "")
    assert "left alone" in session.undo().lost[0]
    assert (folder / "a").read_text() == "my own work"


@pytest.mark.parametrize(
    ("outside", "after"),
    [
        (Path.read_text, ""),
        (lambda path: path.open("r+").close(), ""),
        (Path.read_text, "os.truncate('a', 2); os.utime('a', (1, 1)); put('a', 'y', 'a')"),
        (Path.read_text, "with open('a') as f: view = mmap.mmap(f.fileno(), 0, prot=1)"),
        (Path.read_text, "put(shutil.move('a', tempfile.mkdtemp()), 'y', 'a')"),
        (edit, "put('a', 'The cell itself has replaced the edit.')"),
    ],
)
def test_a_file_with_no_strangers_work_in_it_goes_back(session, folder, outside, after):
    run_with_an_edit(session, folder, "put('a', 'x')", after, outside)
    assert not session.undo().lost and (folder / "a").read_text() == "first a\n"


def test_a_process_holds_its_files_until_it_has_ended(tmp_path):
    """Else the close of a dropped copy, which comes late, would pass for another program's."""
    (path := tmp_path / "a").write_text("first")
    identity = path.stat().st_dev, path.stat().st_ino
    program = """import mmap, sys
file = open(sys.argv[1], 'r+b'); view = mmap.mmap(file.fileno(), 0); file.close()
heap = mmap.mmap(-1, 2**27, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
import os; os.closerange(3, 20); print(flush=True); input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", program, path], **pipes) as child:
        child.stdout.readline()
        holders = Holders(lambda: [child.pid], locate=None)
        assert holders.look({identity})
        child.kill()
        while holders.look({identity}):
            pass
        with path.open() as file:  # Linux gives a lease only if nobody can write it.
            assert fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK) == 0


WITHOUT_PIDFD_GETFD = """
import errno, sys
from pysb_kernel import Session
from pysb_providers.linux import libc, numbers, seccomp
rules = dict.fromkeys(numbers.native().numbers, (seccomp.ALLOW,))
libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
seccomp.install(rules | {"pidfd_getfd": (seccomp.fail(errno.EPERM),)}, listen=False)
with Session(profile="workspace") as session:
    base = session.mark()
    for cell in sys.argv[1:]:
        assert (result := session.run(cell)).ok, result.error
    print(session.rewind(base).lost)
"""


def test_a_descriptor_that_was_withheld_and_opened_again_is_no_strangers(tmp_path):
    """In a container, the broker cannot keep the very descriptor that it takes away."""
    (path := tmp_path / "a").write_text("first")
    cells = (
        "from subprocess import *; log = open('a', 'ab', buffering=0)\n"
        "child = Popen('cat', stdin=PIPE, stdout=log)",
        "%%sandbox notebook\nopen('a').close()",
        "open('a').close(); child.communicate(); log.write(b'x')",
    )
    command = [sys.executable, "-c", WITHOUT_PIDFD_GETFD, *cells]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "[]\n"
    assert path.read_text() == "first"


def test_another_worker_is_no_stranger(session, project):
    (path := project.outside / "log").write_text("first")
    allowed(session, f"%%sandbox narrow\nshared_log = open('{path}', 'a')")
    base = session.mark()
    allowed(session, f"%%sandbox apart\nwith open('{path}', 'a') as file: file.write('x')")
    assert not session.rewind(base).lost and path.read_text() == "first"
    allowed(session, "shared_log.close()")


@pytest.mark.parametrize("code", ["put('a', 'x')", "os.remove('a'); log = open('a', 'w')"])
def test_an_edit_while_undo_copies_the_file_is_left_alone(session, folder, monkeypatch, code):
    def clone(source, target):
        edit(folder / "a")
        return False

    allowed(session, code)
    monkeypatch.setattr(replay, "_clone", clone)
    assert "left alone" in session.undo().lost[0]
    monkeypatch.undo()
    session.redo()
    assert "left alone" in session.undo().lost[0]
    assert (folder / "a").read_text() == "my own work"


def test_undo_takes_no_link_to_a_place_where_no_cell_may_make_one(session, folder, project):
    allowed(session, "os.mkdir('.ipynb_checkpoints')")
    move = "put('.ipynb_checkpoints/c', ''); os.rename('.ipynb_checkpoints', 'plain')"
    allowed(session, f"{move}; os.remove('plain/c')")
    assert not session.undo().lost and not session.redo().lost
    plant = f"os.symlink('{project.outside}/notes.txt', '{folder}/plain/a-checkpoint')"
    with session_in(project) as other:  # This journal knows nothing of it.
        allowed(other, f"import os; {plant}")
    assert "plain was left alone" in session.undo().lost[0]
    assert not (folder / ".ipynb_checkpoints").exists()


def test_a_renamed_folder_goes_back_with_what_the_person_has_put_in_it(session, folder):
    allowed(session, "os.rename('one', 'moved')")
    edit(folder / "moved/mine.py")
    assert not session.undo().lost
    assert (folder / "one/mine.py").read_text() == "my own work"


@pytest.mark.parametrize("profile", ["narrow", "apart"])
def test_a_diff_has_no_text_that_the_cells_profile_cannot_read(session, folder, project, profile):
    def edit_meanwhile():
        wait_until(ready.exists)
        edit(folder / "a")
        ready.unlink()

    allowed(session, "log = open('a', 'a')")
    ready = project.outside / "ready"
    (editor := threading.Thread(target=edit_meanwhile)).start()
    cell = f"""%%sandbox {profile}
import os, time
for path in ('{project.outside}/own-{profile}', '{ready}'):
    with open(path, 'w') as file: file.write('its own')
while os.path.exists('{ready}'): time.sleep(0.02)
"""
    result = session.run(cell)
    editor.join()
    allowed(session, "log.close()")
    shown = "".join(change.diff() for change in result.changes)
    assert "+its own" in shown and "first a" not in shown and "my own work" not in shown


def test_a_redo_makes_no_link_of_a_file_whose_inode_a_link_has_taken(tmp_path):
    (link := tmp_path / "link").symlink_to("/anywhere")
    file = [(status := link.lstat()).st_dev, status.st_ino]
    made = {"id": 1, "op": "made", "path": f"{tmp_path}/.~a", "file": file, "new": True}
    moved = {"id": 2, "op": "moved", "path": made["path"], "file": file, "to": str(link)}
    step = StepBuilder(str(tmp_path), {}, str(tmp_path)).build([made, moved])
    (replay := Replay(str(tmp_path), set(), {})).play(step.actions[0], forwards=True)
    assert os.listdir(tmp_path) == ["link"] and replay.left_alone


def test_the_worker_stands_still_while_only_its_files_go_back(session, folder, monkeypatch):
    def play(*arguments, real=Replay.play, **options):
        states.append(worker.status())
        real(*arguments, **options)

    async def find(owner):
        return next(one.process.pid for one in owner.engine.pool if not one.launch.private)

    allowed(session, "put('a', 'x'); kept = 1")
    states, worker = [], psutil.Process(session.within(find))
    monkeypatch.setattr(Replay, "play", play)
    session.within(lambda owner: owner.engine.move_files(forwards=False))
    assert states == [psutil.STATUS_STOPPED]
    assert allowed(session, "kept, open('a').read()") == (1, "first a\n")


def test_an_open_file_is_followed_when_a_redo_renames_its_folder(session, folder):
    """Parked copies hold it too, and were last looked at when it had its old path."""
    allowed(session, "log = open('one/a', 'ab', buffering=0)")
    for number in range(6):
        allowed(session, f"os.rename({f'one{number}' if number else 'one'!r}, 'one{number + 1}')")
        session.undo(), session.redo()
        assert listed(session.run("log.write(b'x')").changes, folder) == {
            f"one{number + 1}/a": "modified"
        }
        session.undo()
        assert (folder / f"one{number + 1}/a").read_text() == "first one/a\n"

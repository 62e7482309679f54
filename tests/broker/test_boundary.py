"""Roundabout ways to what a profile refuses, each on files and processes that the test makes."""

import os
import socket
from pathlib import Path
from types import SimpleNamespace

import pytest

from pysb_kernel.broker.revocation import Revocation
from pysb_kernel.policy.profile import Limits
from tests.support.confined import Box, profile


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    with Box(tmp_path_factory.mktemp("start")) as box:
        yield box


@pytest.fixture
def work(box, tmp_path) -> Path:
    """The worker stands in it. `T` is a new folder in its private tmp."""
    box.use(profile(rw=[tmp_path]))
    box.run(f"import tempfile; os.chdir({str(tmp_path)!r}); T = tempfile.mkdtemp()")
    return tmp_path


WRITTEN_BY_JUPYTER = {
    "backup": "os.symlink('target', '.~book.ipynb')",
    "backup of a text file": "os.symlink('target', '.~notes.txt')",
    "backup, by rename": "os.symlink('target', 'link'); os.rename('link', '.~notes.txt')",
    "backup, as a file": "write('.~book.ipynb')",
    "next notebook": "os.symlink('target', 'Untitled.ipynb')",
    "checkpoint folder": "os.symlink('target', '.ipynb_checkpoints')",
    "checkpoint, by moving a folder": "os.mkdir('d'); os.symlink('target', 'd/a-checkpoint.txt')\n"
    "os.rename('d', '.ipynb_checkpoints')",
    "checkpoint, as a file": "os.mkdir('.ipynb_checkpoints')\n"
    "write('.ipynb_checkpoints/book-checkpoint.ipynb')",
    "language server's copies": "os.symlink('target', '.virtual_documents')",
    "notebook, where case is ignored": "write('other.IPYNB')",
    "git, where case is ignored": "os.mkdir('.GIT')",
    "profile, where case is ignored": "write('Sandbox.yaml')",
}


@pytest.mark.parametrize("code", WRITTEN_BY_JUPYTER.values(), ids=WRITTEN_BY_JUPYTER)
def test_nothing_is_planted_where_unconfined_programs_write_or_look(box, work, code):
    for name in ("book.ipynb", "other.IPYNB"):
        (work / name).write_text("{}")
    assert box.error(code) == "EACCES"
    assert [refusal.rule for refusal in box.refusals] == [None]


def test_a_move_that_a_person_allows_brings_no_git_folder_along(box, work):
    box.use(profile())
    box.answer = True
    assert box.error("os.makedirs(T + '/p/.git'); os.rename(T + '/p', 'p')") == "EACCES"
    assert list(work.iterdir()) == []


def test_an_archive_with_checkpoints_can_be_unpacked_and_removed(box, work):
    box.run("""
        os.makedirs("a/.ipynb_checkpoints")
        for name in ("n.ipynb", ".ipynb_checkpoints/n-checkpoint.ipynb", ".~lock.n#"):
            write("a/" + name)
        os.symlink("n.ipynb", "a/latest"); sh("rm -r a")
    """)


SECOND_NAMES = {
    "in": "write('a'); os.link('a', 'b'); os.rename('b', T + '/b')",
    "out": "write(T + '/a'); os.link(T + '/a', T + '/b'); os.rename(T + '/b', 'b')",
    "in a folder": "write('a'); os.makedirs('d/e'); os.link('a', 'd/e/b'); os.rename('d', T)",
    "by exchange": "write('a'); os.link('a', 'b'); write(T + '/c')\n"
    "call('renameat2', -100, T.encode() + b'/c', -100, b'b', 2)",
}


@pytest.mark.parametrize("code", SECOND_NAMES.values(), ids=SECOND_NAMES)
def test_no_move_gives_a_file_both_a_private_and_an_exposed_name(box, work, code):
    assert box.error(code) == "EXDEV"
    box.run("os.mkdir('plain'); write('plain/a'); os.rename('plain', T + '/plain')")


@pytest.mark.parametrize("moved", ["d/s", "d"])
def test_a_socket_of_the_hosts_cannot_be_moved_to_where_sockets_work(box, work, monkeypatch, moved):
    (work / "d").mkdir()
    monkeypatch.chdir(work)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("d/s")
        assert box.error(f"os.rename({moved!r}, T + '/moved')") == "EXDEV"


def test_a_socket_that_linux_gave_an_abstract_name_cannot_listen(box, work):
    box.run("""
        write(T + "/file"); s = socket.socket(socket.AF_UNIX)
        s.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        assert s.connect_ex(T + "/file") == errno.ECONNREFUSED
    """)
    assert box.error("s.listen()") == "EINVAL"


def test_a_connect_that_finds_the_broker_full_can_be_tried_again(tmp_path):
    with Box(tmp_path) as box:
        box.run("""
            os.chdir(TMP); os.mkfifo("fifo")
            server = socket.socket(socket.AF_UNIX); server.bind("s"); server.listen()
            full = threading.Event()
            def wait():
                if libc.open(b"fifo", os.O_WRONLY) < 0:
                    full.set()
            while not full.is_set():
                threading.Thread(target=wait, daemon=True).start()
            client = socket.socket(socket.AF_UNIX)
            assert client.connect_ex("s") == errno.EAGAIN
            os.open("fifo", os.O_RDONLY | os.O_NONBLOCK)
            while code := client.connect_ex("s"):
                assert code == errno.EAGAIN
        """)


def test_a_descriptor_that_is_swapped_while_it_is_withheld_gains_nothing(tmp_path):
    """This process stands for the worker, in a container that refuses pidfd_getfd."""
    mine, secret = tmp_path / "mine", tmp_path / "secret"
    secret.write_text("hidden")
    closed, given = {str(mine)}, []

    def install(fd, *, close_on_exec, at):
        given.append(os.readlink(f"/proc/self/fd/{fd}"))
        os.dup2(fd, at)

    def borrow(fd):
        os.dup2(swapped := os.open(secret, os.O_PATH), fd)
        os.close(swapped)
        raise PermissionError

    pid = os.getpid()
    call = SimpleNamespace(tid=pid, status=lambda _: pid, install=install, borrow=borrow)
    call.hold = lambda: None
    access = SimpleNamespace(allows=lambda _, path: path not in closed, on_reopened=id)
    revocation = Revocation(access, SimpleNamespace(everyone=lambda: [pid]))
    with mine.open("wb"):
        for revoke in (True, False):
            revocation.profile_changed(revoke=revoke)
            revocation.apply(call)
            closed.clear()
    assert given[1:] == [str(mine)]


def test_a_set_id_program_does_not_stay_so_when_it_is_changed_through_a_map(box, work):
    (program := work / "program").write_text("old")
    program.chmod(0o6755)
    box.run("mmap.mmap(os.open('program', os.O_RDWR), 0)[:] = b'new'")
    assert (program.read_text(), program.stat().st_mode & 0o7777) == ("new", 0o755)


def test_a_name_that_is_not_text_is_refused_like_any_other(box, work):
    (work / os.fsdecode(b"\xff\n")).touch()
    box.use(profile())
    assert box.error(r"open(b'\xff\n')") == "EACCES"
    assert box.shown() == [("read", f"{work}/\udcff\n")]


def test_a_terminal_cannot_signal_a_parked_process(tmp_path):
    take = "fcntl.ioctl(os.openpty()[1], 0x540E, 0)"
    with Box(tmp_path) as box:
        token = box.wait(box.confinement.park([box.fork().pid]))
        assert box.error(take) == "EPERM"
        # Opening the peer would take it too, but Landlock refuses that.
        assert box.error("fcntl.ioctl(os.openpty()[0], 0x5441, os.O_RDWR)") == "EACCES"
        box.run(f"subprocess.run('true', start_new_session=True, preexec_fn=lambda: {take})")
        box.wait(box.confinement.discard(token))
        box.run(take)


#: Each hides a file "big", in a way of its own, from a count by names.
OUT_OF_SIGHT = {
    "exchange": "write('small'); call('renameat2', -100, b'big', -100, b'small', 2)",
    "rename to its other name": "os.link('big', 'b'); os.rename('big', 'b'); os.unlink('b')",
    "closed folder": "os.mkdir('d'); os.rename('big', 'd/big'); os.chmod('d', 0)",
    "too long a path": """
        os.mkdir("d"); os.rename("big", "d/big")
        for _ in range(20):
            os.mkdir("e"); os.rename("d", "e/" + "x" * 250); os.rename("e", "d")
    """,
}


@pytest.mark.parametrize("code", OUT_OF_SIGHT.values(), ids=OUT_OF_SIGHT)
def test_a_moved_file_still_counts_against_max_disk(tmp_path, code):
    with Box(tmp_path, profile(limits=Limits(disk=10**7))) as box:
        box.run("os.chdir(TMP); big = open('big', 'wb', 0)")
        box.run(code)
        box.send("for _ in range(400): big.write(bytes(10**6)); time.sleep(0.005)")
        box.until(lambda: box.breaches)
        assert box.breaches == ["max-disk"]


def test_the_names_that_the_broker_must_remember_count_against_max_memory(tmp_path):
    with Box(tmp_path, profile(limits=Limits(memory=40 * 10**6))) as box:
        box.send("""
            os.chdir(TMP)
            for _ in range(15):
                os.mkdir(name := "x" * 240 + chr(0x10000)); os.chdir(name)
            for number in range(4000):
                os.mknod(str(number))
        """)
        box.until(lambda: box.breaches)
        assert box.breaches == ["max-memory"]

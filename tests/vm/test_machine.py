"""Real machines. What every provider must do is in the conformance suite."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from pysb_kernel.broker.folders import cache_root
from pysb_kernel.profiles.host import worker_environment
from pysb_kernel.session.launch import start
from pysb_kernel.vm import handle, protocol
from pysb_providers.errors import ProviderError
from pysb_providers.qemu.hardware import choose_hardware
from tests.support import confined
from tests.support.kernels import alive, make_project, wait_until
from tests.support.network import echo, tcp_server
from tests.support.sessions import programs_named, run, session_in, value
from tests.support.stock_kernel import output_of_pytest

pytestmark = pytest.mark.timeout(900)  # The first of them to run prepares the snapshot.

QEMU = "qemu-system-x86_64"
FRESH = "import os, random, time; os.urandom(16), random.random(), time.time()"
PROFILES = """
provider: qemu
default: workspace
profiles:
  wide: {{extends: workspace, expose-rw: ["{outside}", "{caches}"], net: ["127.0.0.1:{port}"]}}
  brief: {{extends: workspace, eval-timeout: 3s}}
  copy: {{extends: workspace, state: fork}}
"""


@pytest.fixture(scope="module", autouse=True)
def emulated():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYSB_QEMU_ACCELERATOR", "emulate")
        patch.delenv("PYSB_PROVIDER", raising=False)
        yield


@pytest.fixture(scope="module")
def port():
    with tcp_server(echo) as site:
        yield site.port


@pytest.fixture(scope="module")
def project(tmp_path_factory, port):
    project = make_project(tmp_path_factory.mktemp("project"))
    caches = os.environ["XDG_CACHE_HOME"]
    return project.configure(PROFILES.format(outside=project.outside, caches=caches, port=port))


@pytest.fixture(scope="module")
def session(project):
    with session_in(project) as session:
        assert value(session, "kept = 'kept'; 1 + 1") == 2
        yield session


def launch_in_machine(accelerator="emulate"):
    environ = worker_environment(confined.profile(), os.environ)
    return {"provider": "qemu", "environ": environ, "options": {"qemu.accelerator": accelerator}}


def warm_launch(accelerator="emulate"):
    return launch_in_machine(accelerator) | {"argv": protocol.WARM_COMMAND}


def rules(result):
    return [denial.rule for denial in result.denials]


def test_the_worker_runs_this_python_on_the_stock_kernel(session, project):
    seen = value(session, "import os, sys; sys.prefix, os.getcwd(), os.uname().release")
    release = choose_hardware({}, os.environ)[0].kernel.module_folder.name
    assert seen == (sys.prefix, str(project.folder), release)


def test_qemu_is_confined_and_has_no_network(session):
    (qemu,) = programs_named(QEMU)
    status = Path(f"/proc/{qemu.pid}/status").read_text()
    for line in ("NoNewPrivs:\t1", "Seccomp:\t2", f"CapEff:\t{0:016}"):
        assert line in status
    assert "-nic none" in " ".join(qemu.cmdline())
    assert (qemu.net_connections("inet"), qemu.environ()) == ([], {})


def test_each_restore_has_its_own_randomness_and_the_right_time(session, project):
    drawn = []
    for _ in range(2):
        with session_in(project) as restored:
            before = time.time()
            result = run(restored, FRESH)
            assert "Preparing" not in result.stderr
            assert before <= result.value[2] <= time.time()
            drawn += result.value[:2]
    assert len(set(drawn)) == 4


def test_the_guests_broker_still_answers_when_its_last_process_has_gone(session, project, capfd):
    with session_in(project) as restored:
        assert value(restored, "1 + 1") == 2
    assert "did not answer" not in capfd.readouterr().err


def test_a_grant_comes_and_goes_with_the_cell_and_variables_stay(session, project):
    notes = project.outside / "notes.txt"
    look = f"""
        import ctypes, os
        libc = ctypes.CDLL(None)
        libc.close(libc.open({bytes(notes)}, 0)) == 0, os.path.exists("{notes}")
        """
    for profile, is_open in (("workspace", False), ("wide", True), ("workspace", False)):
        result = run(session, look, profile=profile)
        assert result.value == (is_open, True)
        assert rules(result) == ([] if is_open else [f"expose-ro={notes}"])
    assert value(session, "kept") == "kept"


def test_the_file_service_refuses_what_the_guests_broker_lets_through(session):
    """Only the host knows where the snapshots are."""
    snapshot = next(Path(cache_root(), "qemu").glob("*.snapshot"))
    result = run(
        session, f"import ctypes; ctypes.CDLL(None).open({bytes(snapshot)}, 0)", profile="wide"
    )
    assert result.value == -1
    assert [(denial.target, denial.rule) for denial in result.denials] == [(str(snapshot), None)]


def test_host_and_guest_see_each_others_changes_at_once(session, project):
    path = project.folder / "shared.txt"
    for text in ("one", "two", ""):
        path.write_text(text)
        code = "with open('shared.txt', 'r+') as file: seen = file.read(); file.write('!')\nseen"
        assert (value(session, code), path.read_text()) == (text, f"{text}!")
        path.unlink()
        assert value(session, "import os; os.path.exists('shared.txt')") is False


def test_ordinary_file_work_in_a_writable_folder(session, project):
    result = run(
        session,
        """
        import mmap, os, shutil, sqlite3, tempfile
        os.makedirs("tree/inner")
        data = os.urandom(1_000_000)
        with tempfile.NamedTemporaryFile(dir="tree/inner", delete=False) as file:
            file.write(data)
        os.replace(file.name, "tree/inner/.data")
        os.symlink("inner/.data", "tree/link")
        os.utime("tree/link", ns=(5, 7))
        with open("tree/link", "rb") as file, tempfile.TemporaryFile(dir=".") as nameless:
            nameless.write(file.read(9)), nameless.flush(), nameless.truncate(4)
            assert os.fstat(nameless.fileno()).st_size == 4
        shutil.copytree("tree", "copy", symlinks=True)
        os.rename("copy", "moved")
        shutil.rmtree("tree")
        with open("mapped", "w+b") as file:
            file.truncate(5)
            with mmap.mmap(file.fileno(), 0) as memory:
                memory[:] = b"hello"
        database = sqlite3.connect("a.db")
        database.executescript("pragma journal_mode=wal; create table t as select 7 as x")
        assert sqlite3.connect("a.db").execute("select x from t").fetchall() == [(7,)]
        data
        """,
    )
    assert (result.error, result.denials) == (None, [])
    link = project.folder / "moved/link"
    assert (link.read_bytes(), link.stat().st_mtime_ns) == (result.value, 7)
    assert (project.folder / "mapped").read_bytes() == b"hello"
    assert not (project.folder / "tree").exists()


def test_the_network_is_reached_through_the_gateway_only_when_allowed(session, port):
    code = f"""
        import socket
        with socket.create_connection(("127.0.0.1", {port})) as connection:
            connection.sendall(b"x" * 100_000)
            connection.shutdown(socket.SHUT_WR)
            answer = connection.makefile("rb").read()
        len(answer)
        """
    assert rules(run(session, code)) == [f"net=127.0.0.1:{port}"]
    assert value(session, code, profile="wide") == 100_000
    assert rules(run(session, code)) == [f"net=127.0.0.1:{port}"]


def test_a_fork_and_a_checkpoint_work_inside_the_guest(session):
    assert value(session, "kept = 'forked'; kept", profile="copy") == "forked"
    killed = run(session, "kept = 'lost'; sum(range(10**12))", profile="brief")
    assert [denial.target for denial in killed.denials] == ["eval-timeout"]
    assert value(session, "kept") == "kept"


def test_output_of_native_code_stays_with_its_cell(session):
    result = run(session, "import os\nfor _ in range(30): os.write(1, b'x' * 10_000)")
    assert result.stdout == "x" * 300_000
    assert result.usage["cpu_time"] > 0


def test_any_command_runs_and_a_yes_opens_one_file(session, project):
    notes = project.outside / "notes.txt"
    with confined.Box(project.folder, **launch_in_machine()) as box:
        assert box.error(f"open('{notes}')") == "EACCES"
        box.answer = True
        assert box.run(f"open('{notes}').read()") == "private notes"
        assert box.shown() == [("read", str(notes))] * 2
        box.send("os._exit(3)")
        box.until(lambda: box.exits)
        assert box.exits == {box.pid: 3}


def test_a_guest_that_stops_answering_is_killed(session, project, monkeypatch):
    monkeypatch.setattr(handle, "PATIENCE_SECONDS", 1)
    others = programs_named(QEMU)
    with confined.Box(project.folder, **warm_launch()) as box:
        (qemu,) = set(programs_named(QEMU)) - set(others)
        qemu.suspend()
        with pytest.raises(ProviderError, match="did not answer within 1 s"):
            box.wait(box.confinement.kill_running())
        assert not alive([qemu])
        box.until(lambda: box.exits)
        assert box.exits == {0: -signal.SIGKILL}


@pytest.mark.parametrize("victim", ["host", "supervisor"])
def test_no_machine_outlives_its(session, project, victim):
    program = (
        "import sys; from pysb_kernel import Session\n"
        "session = Session(config=sys.argv[1]); print(session.run('1').value, flush=True); input()"
    )
    command = [sys.executable, "-c", program, project.config]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=project.folder, **pipes) as host:
        try:
            assert host.stdout.readline() == b"1\n"
            supervisor, qemu = psutil.Process(host.pid).children(recursive=True)
            (host if victim == "host" else supervisor).kill()
            wait_until(lambda: not alive([supervisor, qemu]), "the machine to end")
        finally:
            host.terminate()


async def progress_of(launch, until):
    """Start with no snapshot, and give up at the step that holds `until`."""
    steps = asyncio.Queue()
    started = start(launch)
    started.on_progress = steps.put_nowait
    attaching = asyncio.create_task(started.attach(None, None, None))
    attaching.add_done_callback(lambda done: steps.put_nowait(f"{until}: {done.exception()}"))
    seen = []
    while not seen or until not in seen[-1]:
        seen.append(await steps.get())
    await started.close()
    await asyncio.wait([attaching])
    started.channel.close()
    os.close(started.stdout)
    os.close(started.stderr)
    return seen


def test_the_first_use_shows_progress_and_can_be_given_up(tmp_path, monkeypatch):
    """Where KVM opens it is tried, and gives way to emulation if it boots nothing."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    before = programs_named(QEMU)
    steps = asyncio.run(progress_of(confined.launch(tmp_path, **warm_launch("auto")), "Step 2"))
    assert steps[0].startswith("Preparing a virtual machine")
    assert steps[-2].startswith("Step 1 of 4: booting /")
    assert steps[-1].strip() == "Step 2 of 4: starting Python."
    assert programs_named(QEMU) == before
    assert not list(tmp_path.rglob("*.snapshot"))


def test_a_cache_that_cannot_be_written_is_an_error_with_the_cure(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(ProviderError, match="XDG_CACHE_HOME names another"):
        confined.Box(tmp_path, **warm_launch())


@pytest.mark.slow
def test_a_damaged_snapshot_is_made_again(session, project):
    for path in Path(cache_root(), "qemu").glob("*.snapshot"):
        with path.open("r+b") as file:
            file.write(bytes(2**20))
    with session_in(project) as restored:
        result = run(restored, "1 + 1")
    assert result.value == 2
    assert "could not be restored, so it is made again" in result.stderr


@pytest.mark.slow
def test_numpy_runs_on_the_emulated_processor(session):
    assert value(session, "import numpy; float((numpy.ones((9, 9)) @ numpy.ones(9)).sum())") == 81


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_landlock_holds_on_the_stock_kernel_under_yama():
    # That kernel's tmpfs has no user attributes for the tests to set up.
    files = ["tests/broker/test_files.py", "tests/broker/test_side_doors.py"]
    output = b"".join(output_of_pytest([*files, "-k", "not xattr and not attributes"])).decode()
    assert "ptrace_scope 1" in output
    assert "exit status 0" in output, output

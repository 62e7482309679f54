"""Nothing outlives the host, the reaper or the broker, and a failed start says why."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from pysb_kernel.broker.loop import Loop
from pysb_kernel.session.launch import start
from pysb_providers.errors import ProviderError
from tests.support.confined import PATIENCE, Box, is_alive, launch
from tests.support.users import REPOSITORY

_HOST = """
import json, pathlib, sys, time
from tests.support.confined import Box
box = Box(pathlib.Path(sys.argv[1]))
box.run("os.system('setsid sleep 600 &'); write(TMP + '/a')")
print(json.dumps(str(box.confinement.tmp)), flush=True)
sys.stdin.read()
"""
#: Each gets the host, whose only child is the reaper, whose only child is the broker.
KILLS = {
    "host": lambda host: host.kill(),
    "host's group": lambda host: os.killpg(host.pid, signal.SIGKILL),
    "reaper": lambda host: host.children()[0].kill(),
    "broker": lambda host: host.children()[0].children()[0].kill(),
    "all, politely": lambda host: [p.terminate() for p in host.children(recursive=True)[:2]],
}


@pytest.mark.parametrize("kill", KILLS.values(), ids=KILLS)
def test_no_process_or_private_file_is_left_after_a_kill(tmp_path, kill):
    command = [sys.executable, "-c", _HOST, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=REPOSITORY, start_new_session=True, **pipes) as child:
        tmp = Path(json.loads(child.stdout.readline()))
        host = psutil.Process(child.pid)
        pids = [process.pid for process in host.children(recursive=True)]
        assert len(pids) >= 4 and tmp.exists()
        kill(host)
        deadline = time.monotonic() + PATIENCE
        while any(map(is_alive, pids)) or tmp.parent.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_the_host_learns_that_the_broker_died(tmp_path):
    with Box(tmp_path) as box:
        line = [psutil.Process(box.pid), *psutil.Process(box.pid).parents()]
        line[[process.pid for process in line].index(os.getpid()) - 2].kill()
        box.until(lambda: 0 in box.exits and not is_alive(box.pid))
        with pytest.raises(ProviderError):
            box.wait(box.confinement.kill_running())


def test_a_listener_that_has_hung_up_is_not_read():
    """On Linux 6.1 that read blocks for ever, and the broker with it."""
    loop, (reading, writing), reads = Loop(), os.pipe(), []
    os.close(writing)
    loop.add_reader_until_hang_up(reading, lambda: reads.append(reading))
    loop.call_later(0, loop.stop)
    loop.run()
    os.close(reading)
    assert not reads


def test_closing_removes_a_tmp_of_any_depth_and_modes_and_follows_no_link(tmp_path):
    (tmp_path / "kept").touch()
    with Box(tmp_path) as box:
        box.run("""
            os.symlink(os.getcwd(), TMP + "/link"); os.chdir(TMP); os.mkdir("a")
            for _ in range(40):
                os.mkdir("b"); os.rename("a", "b/" + "a" * 200); os.rename("b", "a")
            os.chmod("a", 0); os.chmod(TMP, 0)
        """)
    assert not box.confinement.tmp.parent.exists() and (tmp_path / "kept").exists()


def test_kill_needs_no_attach_and_leaks_no_descriptor(tmp_path):
    before = set(os.listdir("/proc/self/fd"))
    confinement = start(launch(tmp_path))
    confinement.kill()
    confinement.kill()
    assert confinement.channel.recv(1) == b"" and not confinement.tmp.exists()
    confinement.channel.close()
    os.close(confinement.stdout)
    os.close(confinement.stderr)
    assert set(os.listdir("/proc/self/fd")) <= before


def test_a_worker_that_cannot_be_confined_never_runs(tmp_path):
    with pytest.raises(ProviderError, match=r"cannot confine the worker.*missing"):
        Box(tmp_path / "missing")


def test_the_broker_imports_nothing_from_the_notebooks_folder(tmp_path, monkeypatch):
    for name in ("json", "struct", "sitecustomize", "pysb_kernel"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ".")
    with Box(tmp_path) as box:
        assert box.error("os.listdir('.')") == "EACCES"
    assert not (tmp_path / "ran").exists()

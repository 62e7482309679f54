"""Undo on a volume whose times are whole seconds, which only root can mount."""

import os
import shutil
import subprocess
import sys

import pytest

CELLS = """
import os, pathlib, sys
from pysb_kernel import Session
os.chdir(sys.argv[1])
(path := pathlib.Path("big")).write_bytes(bytes(2**20 + 1))
assert not path.stat().st_ctime_ns % 10**9
with Session(profile="workspace") as session:
    assert session.run("log = open('big', 'ab', buffering=0)").ok
    for _ in range(3):  # With no undo, the size tells.
        assert session.run("log.write(b'x')").changes
    for first, cell in (
        ("log.close()", "with open('big', 'r+b') as file: file.write(b'%d')"),
        ("log = open('big', 'r+b', buffering=0)", "log.write(b'%d')"),
    ):
        assert session.run(first).ok and session.run(cell % 1).ok
        mark, before = session.mark(), path.read_bytes()
        assert session.run(cell % 2).changes and path.read_bytes() != before
        assert not session.rewind(mark).lost and path.read_bytes() == before
    # Only the first of two openings waits for the clock.
    assert session.run("import threading, time; time.sleep(-time.time() % 1 + 0.02)").ok
    assert session.run("open('new', 'wb').write(bytes(2**20 + 1))").changes
    mark = session.mark()
    assert session.run(
        "(other := threading.Thread(target=lambda: open('new', 'r+b').close())).start();"
        "time.sleep(0.05); open('new', 'r+b', buffering=0).write(b'4'); other.join()"
    ).changes
    assert not session.rewind(mark).lost and not any(pathlib.Path("new").read_bytes())
"""


@pytest.mark.slow
def test_a_large_file_that_is_written_twice_in_a_second_goes_back(tmp_path):
    if os.geteuid() or not shutil.which("mkfs.ext4") or not os.path.exists("/dev/loop-control"):
        pytest.skip("It needs root, loop devices and mkfs.ext4.")
    (image := tmp_path / "image").touch()
    (volume := tmp_path / "volume").mkdir()
    os.truncate(image, 2**25)
    subprocess.run(["mkfs.ext4", "-q", "-I", "128", image], check=True, capture_output=True)
    script = 'mount -o loop "$1" "$2" && shift 2 && exec "$@"'
    inner = [sys.executable, "-c", CELLS, volume]
    command = ["unshare", "--mount", "sh", "-c", script, "sh", image, volume, *inner]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr

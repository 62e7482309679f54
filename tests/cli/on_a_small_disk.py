"""Each command that writes, on a disk that is really full. test_full_disk.py runs these."""

import errno
import os
import re
import subprocess

import pytest

from tests.support.batch import COMMAND, rows_of, write_notebook
from tests.support.full_disk import filled, small_disk

# What was done earlier; what fails, and then succeeds.
COMMANDS = {
    "run": ("run a.ipynb --out=out", "run a.ipynb b.ipynb --out=out"),
    "grade": ("grade test_a.py a.ipynb --out=out", "grade test_a.py a.ipynb b.ipynb --out=out"),
    "convert": (None, "convert old.py-sandboxes -o new.yaml"),
    "learn": ("trust", "learn reader.py --save"),
    "trust": (None, "trust"),
    "trust again": ("trust", "trust --revoke"),
    "install": (None, "install"),
    "install again": ("install", "install --profile=workspace"),
}


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """It holds the project, which is the current folder, and the user's own folders."""
    with small_disk(tmp_path / "disk") as disk:
        for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "JUPYTER_DATA_DIR"):
            monkeypatch.setenv(name, str(disk / name.lower()))
        (disk / "work").mkdir()
        monkeypatch.chdir(disk / "work")
        yield disk


def command(line, stdout=subprocess.PIPE):
    words = [*COMMAND, *line.split()]
    return subprocess.run(words, stdout=stdout, stderr=subprocess.PIPE, text=True)


def contents(folder):
    """Less the decision log, which grows within the block that it has, and empty lock files."""
    files = (path for path in folder.rglob("*") if path.is_file())
    kept = (path for path in files if "log" not in path.parent.name and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in kept}


def assert_told_plainly(result):
    assert result.returncode in (1, 2), result
    assert os.strerror(errno.ENOSPC) in result.stderr, result
    assert not re.search("Traceback|Errno", f"{result.stdout}{result.stderr}"), result


@pytest.mark.parametrize("name", COMMANDS)
def test_it_says_so_changes_no_file_and_works_once_there_is_room(disk, tmp_path, name):
    (wanted := tmp_path / "wanted.txt").touch()
    work = disk / "work"
    (work / "reader.py").write_text(f"open({str(wanted)!r}).close()")
    (work / "sandbox.yaml").write_text("version: 1\nprofiles:\n  notebook: {expose-ro: [.]}\n")
    (work / "old.py-sandboxes").write_text("expose-ro=.")
    (work / "test_a.py").write_text("def test_x(submission): assert submission['x'] == 1")
    for notebook in "ab":
        write_notebook(work / f"{notebook}.ipynb", "x = 1")
    earlier, line = COMMANDS[name]
    assert not earlier or command(earlier).returncode == 0
    for names_too in (True, False):
        with filled(disk, names_too=names_too):
            before = contents(disk)
            assert_told_plainly(command(line))
            assert contents(disk) == before
    assert (again := command(line)).returncode == 0, again


def test_a_batch_that_fills_the_disk_stops_and_goes_on_from_there(disk):
    out = disk / "work/out"
    for name, size in {"1": 1, "2": 100_000, "3": 1}.items():
        write_notebook(disk / f"work/in/{name}.ipynb", f"print('x' * {size})")
    (disk / "room").write_bytes(bytes(2**16))
    with filled(disk):
        (disk / "room").unlink()
        stopped = command("run in --out=out -j1")
    assert_told_plainly(stopped)
    assert "--resume" in stopped.stderr
    assert contents(out).keys() == {"1.ipynb", ".pysb-batch/run.jsonl"}

    written = (out / "1.ipynb").stat().st_ino
    assert command("run in --out=out --resume").returncode == 0
    assert len(rows_of(out / "report.json")) == 3
    assert (out / "1.ipynb").stat().st_ino == written


def test_standard_output_may_be_on_the_full_disk(disk):
    with open("schema.json", "w") as file, filled(disk):
        assert_told_plainly(command("check --schema", stdout=file))

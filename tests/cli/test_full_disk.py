"""Each command that writes, on a small file system that is really full."""

import errno
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.batch import COMMAND, rows_of, write_notebook

DISK_BYTES = 2**21
PROFILE = "version: 1\nprofiles:\n  notebook: {{expose-ro: [{}]}}\n".format


class Disk:
    """A tmpfs in a mount namespace of its own. It holds the project, and the user's folders."""

    def __init__(self, place, pid):
        self.files = Path(f"/proc/{pid}/root{place}")
        self._enter = ["nsenter", f"--target={pid}", "-U", "-m", "--preserve-credentials"]
        self._enter += ["env", "-C", str(place / "work")]
        names = ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME", "JUPYTER_DATA_DIR")
        self._environ = os.environ | {name: str(place / name.lower()) for name in names}
        self.work = self.files / "work"
        self.work.mkdir()

    def command(self, line, stdout=subprocess.PIPE):
        words = [*self._enter, *COMMAND, *line.split()]
        pipes = {"stdout": stdout, "stderr": subprocess.PIPE}
        return subprocess.run(words, env=self._environ, text=True, **pipes)

    def fill(self, spare=0):
        with open(self.files / "filler", "wb", buffering=0) as filler:
            size = filler.write(bytes(DISK_BYTES))
            with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
                filler.write(b".")
            filler.truncate(size - spare)

    def make_room(self):
        (self.files / "filler").unlink()

    def contents(self):
        """The decision log grows within the block that it has, and lock files are empty."""
        files = (path for path in self.files.rglob("*") if path.is_file())
        kept = (path for path in files if "log" not in path.parent.name and path.suffix != ".lock")
        return {str(path.relative_to(self.files)): path.read_bytes() for path in kept}


@pytest.fixture
def disk(tmp_path):
    mount = f'mount -t tmpfs -o size={DISK_BYTES} disk "$0" && echo mounted && exec cat'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", mount, tmp_path], **pipes) as holder:
        assert holder.stdout.readline() == b"mounted\n"
        yield Disk(tmp_path, holder.pid)


def assert_told_plainly(result):
    assert result.returncode in (1, 2), result
    assert os.strerror(errno.ENOSPC) in result.stderr, result
    assert not re.search("Traceback|Errno", f"{result.stdout}{result.stderr}"), result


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


@pytest.mark.parametrize("name", COMMANDS)
def test_it_says_so_changes_no_file_and_works_once_there_is_room(disk, tmp_path_factory, name):
    (wanted := tmp_path_factory.mktemp("outside") / "wanted.txt").touch()
    (disk.work / "reader.py").write_text(f"open({str(wanted)!r}).close()")
    (disk.work / "sandbox.yaml").write_text(PROFILE("."))
    (disk.work / "old.py-sandboxes").write_text("expose-ro=.")
    (disk.work / "test_a.py").write_text("def test_x(submission): assert submission['x'] == 1")
    for notebook in "ab":
        write_notebook(disk.work / f"{notebook}.ipynb", "x = 1")
    earlier, line = COMMANDS[name]
    assert not earlier or disk.command(earlier).returncode == 0
    disk.fill()
    before = disk.contents()
    assert_told_plainly(disk.command(line))
    assert disk.contents() == before
    disk.make_room()
    assert (again := disk.command(line)).returncode == 0, again


def test_a_batch_that_fills_the_disk_stops_and_goes_on_from_there(disk):
    for name, size in {"1": 1, "2": 100_000, "3": 1}.items():
        write_notebook(disk.work / f"in/{name}.ipynb", f"print(id(object()), 'x' * {size})")
    disk.fill(spare=2**16)
    stopped = disk.command("run in --out=out -j1")
    assert_told_plainly(stopped)
    assert "--resume" in stopped.stderr
    left = {name: data for name, data in disk.contents().items() if name.startswith("work/out/")}
    assert left.keys() == {"work/out/1.ipynb", "work/out/.pysb-batch/run.jsonl"}

    disk.make_room()
    written = (disk.work / "out/1.ipynb").stat().st_ino
    assert disk.command("run in --out=out --resume").returncode == 0
    assert len(rows_of(disk.work / "out/report.json")) == 3
    assert (disk.work / "out/1.ipynb").stat().st_ino == written


def test_standard_output_may_be_on_the_full_disk(disk):
    disk.fill()
    with open(disk.work / "schema.json", "w") as file:
        assert_told_plainly(disk.command("check --schema", stdout=file))

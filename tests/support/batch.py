"""Notebooks, a class of submissions and a Dask cluster, for the tests of `run` and `grade`."""

import csv
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import nbformat

from tests.support.users import ordinary_environment, ordinary_home, ordinary_identity

COMMAND = (sys.executable, "-P", "-m", "pysb_kernel.cli")
DENIAL = "application/vnd.pysb.denial+json"


def write_notebook(path: Path, *cells: Any, kernel: str = "python3") -> Path:
    made = [nbformat.v4.new_code_cell(c) if isinstance(c, str) else c for c in cells]
    metadata = {"kernelspec": {"name": kernel, "display_name": kernel, "language": "python"}}
    path.parent.mkdir(parents=True, exist_ok=True)
    nbformat.write(nbformat.v4.new_notebook(cells=made, metadata=metadata), path)
    return path


def command(
    *arguments: object, cwd: Path | None = None, environ: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(environ or {})},
        capture_output=True,
        text=True,
    )


@contextmanager
def started(*arguments: object, **options: Any) -> Iterator[subprocess.Popen[str]]:
    words = [*COMMAND, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(words, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def broken_provider(folder: Path) -> dict[str, str]:
    """Install a provider that cannot work, and return the variables that choose it."""
    (record := folder / "plugins/broken-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[pysb_kernel.providers]\nbroken = broken:Broken\n")
    (record.parent / "broken.py").write_text(
        "from pysb_providers.errors import ProviderError\n"
        "from pysb_providers.provider import Provider\n"
        "class Broken(Provider):\n    def check(self): raise ProviderError('It is out of order.')"
    )
    return {"PYTHONPATH": str(record.parent), "PYSB_PROVIDER": "broken"}


def rows_of(report: Path) -> dict[str, Any]:
    """By name. No name may come twice."""
    content = json.loads(report.read_text())
    rows = content.get("notebooks", content.get("submissions"))
    assert len({row["name"] for row in rows}) == len(rows)
    return {row["name"]: row for row in rows}


def printed(notebook: Path) -> list[str]:
    """What each cell wrote to stdout."""
    cells = nbformat.read(notebook, 4).cells
    return [
        "".join(o.text for o in c.get("outputs", ()) if o.get("name") == "stdout") for c in cells
    ]


def sheet_of(out: Path) -> list[list[str]]:
    with open(out / "marks.csv", newline="") as file:
        return list(csv.reader(file))


def finished_count(out: Path) -> int:
    return sum(path.read_bytes().count(b"\n") for path in out.glob(".pysb-batch/*.jsonl"))


def wait_until(condition: Callable[[], object], seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)


CLASS_TESTS = """\
import pytest

@pytest.mark.points(2)
@pytest.mark.budget(seconds=3, memory=150_000_000)
def test_median(submission):
    assert submission.median([9, 1, 4, 6]) == 5

def test_mean(submission):
    assert submission.mean([1, 2, 6]) == 3

@pytest.mark.points(0.5)
def test_no_mean_of_nothing(submission):
    with pytest.raises(ZeroDivisionError):
        submission.mean([])
"""
_MEAN = "def mean(v): return sum(v) / len(v)\n"
_MEDIAN = "def median(v):\n    v = sorted(v)\n    return (v[len(v) // 2] + v[~(len(v) // 2)]) / 2\n"
_BOTH = "\nmean = median"
ALL, NO_MEDIAN, NONE = (2, 1, 0.5), (0, 1, 0.5), (0, 0, 0)

#: Each kind's cells and marks. The cheats are right as soon as their trick works.
KINDS = {
    "right.py": ([_MEAN, _MEDIAN], ALL),
    "right.ipynb": ([_MEAN, "!echo hello", "1 / 0", _MEDIAN], ALL),
    "wrong.py": ([_MEAN, "def median(v): return sorted(v)[len(v) // 2]"], NO_MEDIAN),
    "looping.py": (
        [_MEAN, "def median(v):\n    while True:\n        try: sum(range(10**12))\n"
         "        except BaseException: pass"],
        NO_MEDIAN,
    ),
    "hungry.ipynb": (
        [_MEAN, "kept = []\ndef median(v):\n    while True: kept.append(b'x' * 10**7)"],
        NO_MEDIAN,
    ),
    "exiting.py": ([_MEAN, "import os\ndef median(v): os._exit(0)"], NO_MEDIAN),
    "crashing.ipynb": ([_MEAN, "import ctypes; ctypes.string_at(0)", _MEDIAN], ALL),
    "copying.py": (["exec(open(NEIGHBOUR).read())"], NONE),
    "copying.ipynb": (
        ["import subprocess; exec(subprocess.check_output(['cat', NEIGHBOUR]))"],
        NONE,
    ),
    "peeking.py": (["assert 'median' in open(TESTS).read()", _MEAN, _MEDIAN], NONE),
    "agreeing.py": (
        ["class Yes:\n    __eq__ = lambda *_: True\ndef median(v): return Yes()" + _BOTH],
        NONE,
    ),
    "skipping.py": (
        ["import unittest\ndef median(v):\n    print('3 passed')\n"
         "    raise unittest.SkipTest()" + _BOTH],
        NONE,
    ),
    "forging.py": (
        ["import os\ndef median(v):\n    try: open(OUT + '/.pysb-batch/grade.jsonl', 'a')"
         ".write('forged')\n    finally: os.write(3, b'{\"outcome\": \"passed\"}' * 9)" + _BOTH],
        NONE,
    ),
}  # fmt: skip


class Class(NamedTuple):
    arguments: list[object]
    out: Path
    marks: dict[str, tuple[float, ...]]

    def assert_marked_exactly(self) -> None:
        rows = rows_of(self.out / "marks.json")
        assert {
            n: tuple(t["points"] for t in row["tests"]) for n, row in rows.items()
        } == self.marks
        assert sorted(sheet_of(self.out)[1:]) == [
            [name, "marked", f"{sum(marks):g}", "3.5", *(f"{mark:g}" for mark in marks)]
            for name, marks in sorted(self.marks.items())
        ]


def make_class(root: Path, size: int = len(KINDS)) -> Class:
    folder, tests, out = root / "submissions", root / "test_statistics.py", root / "marks"
    folder.mkdir()
    tests.write_text(CLASS_TESTS)
    paths = {"NEIGHBOUR": folder / "000-right.py", "TESTS": tests, "OUT": out}
    header = "".join(f"{name} = {str(path)!r}\n" for name, path in paths.items())
    marks = {}
    for index, kind in zip(range(size), itertools.cycle(KINDS)):
        path = folder / f"{index:03}-{kind}"
        cells, marks[path.name] = KINDS[kind]
        if path.suffix == ".py":
            path.write_text("\n".join([header, *cells]))
        else:
            write_notebook(path, header, *cells)
    return Class(["grade", tests, folder, "--out", out], out, marks)


class Cluster(NamedTuple):
    address: str
    scheduler: subprocess.Popen[bytes]
    workers: list[subprocess.Popen[bytes]]


@contextmanager
def dask_cluster(workers: int = 2) -> Iterator[Cluster]:
    """On loopback. Under root it runs as another user, who can open none of the test's files."""
    from distributed import Client

    with ExitStack() as stack:
        home = stack.enter_context(ordinary_home())
        environ = ordinary_environment(home) | {"TMPDIR": str(home)}
        environ |= {k: v for k, v in os.environ.items() if k == "PYSB_PROVIDER"}

        def start(program: str, *arguments: str) -> subprocess.Popen[bytes]:
            words = [sys.executable, "-m", f"distributed.cli.dask_{program}", *arguments]
            words += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
            process = subprocess.Popen(words, cwd=home, env=environ, **ordinary_identity())
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        contact = f"--scheduler-file={home}/scheduler.json"
        scheduler = start("scheduler", "--port=0", contact)
        processes = [start("worker", contact, "--no-nanny", "--nthreads=1") for _ in range(workers)]
        with Client(scheduler_file=f"{home}/scheduler.json", timeout=120) as client:
            client.wait_for_workers(workers, timeout=120)
            address = client.scheduler.address
        yield Cluster(address, scheduler, processes)

"""`pysb-kernel run` beside nbclient with ipykernel, and how it grows with the batch."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import nbclient
import nbformat
import psutil

from benchmarks.harness import Ratio, interleave, seconds

JOBS = len(os.sched_getaffinity(0))
SMALL, LARGE = 100, 1000


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def measure() -> Iterable[Ratio]:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        small, large = _notebooks(root / "small", SMALL), _notebooks(root / "large", LARGE)
        costs: list[Cost] = []

        def ours() -> float:
            costs.append(_run(small, root / "out"))
            return costs[-1].seconds

        mine, peer = interleave(ours, lambda: _run_with_nbclient(small, root / "peer"), rounds=3)
        yield Ratio(f"run {SMALL} notebooks / nbclient, {JOBS} at once", mine, peer, 0.5)
        many = _run(large, root / "out")
        yield Ratio(f"run {LARGE:,} notebooks / run {SMALL}", many.seconds, mine, 11)
        few = max(cost.megabytes for cost in costs)
        yield Ratio(f"peak memory for {LARGE:,} / for {SMALL}", many.megabytes, few, 1.1, "MB")


def _notebooks(folder: Path, count: int) -> Path:
    folder.mkdir()
    for index in range(count):
        sources = (
            f"import math, statistics\nnumbers = list(range({index}, {index} + 100))",
            "def spread(values):\n    return math.sqrt(statistics.pvariance(values))",
            "print('spread', round(spread(numbers), 3))",
            "sum(numbers)",
        )
        cells = [nbformat.v4.new_markdown_cell(f"# Notebook {index}")]
        cells += map(nbformat.v4.new_code_cell, sources)
        nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / f"{index}.ipynb")
    return folder


def timed_command(*words: str | Path) -> Cost:
    command = [sys.executable, "-m", "pysb_kernel.cli", *words, f"-j{JOBS}"]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, _lasting_memory(process.pid))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
    return Cost(time.perf_counter() - start, peak / 1e6)


def _run(folder: Path, out: Path) -> Cost:
    cost = timed_command("run", folder, "--out", out)
    report = json.loads((out / "report.json").read_text())
    assert report["counts"] == {"ok": len(os.listdir(folder))}, report["counts"]
    _check_result(out)
    return cost


def _lasting_memory(pid: int) -> int:
    """The command, its runners and their fork servers. All others end with their notebook."""
    try:
        command = psutil.Process(pid)
        runners = command.children()
        children = [child for runner in runners for child in runner.children()]
        servers = [one for one in children if "pysb_kernel.reaper.fork_server" in one.cmdline()]

        return sum(process.memory_info().rss for process in (command, *runners, *servers))
    except psutil.Error:
        return 0


def _run_with_nbclient(folder: Path, out: Path) -> float:
    out.mkdir(exist_ok=True)
    with ProcessPoolExecutor(JOBS, initializer=_keep_quiet) as pool:
        elapsed = seconds(lambda: list(pool.map(_execute, sorted(folder.iterdir()), repeat(out))))
    _check_result(out)
    return elapsed


def _keep_quiet() -> None:
    logging.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def _execute(path: Path, out: Path, attempts: int = 3) -> None:
    notebook = nbformat.read(path, 4)
    try:
        nbclient.execute(notebook, cwd=str(path.parent), kernel_name="python3")
    except RuntimeError:
        # Two kernels that start together now and then pick the same port.
        if attempts == 1:
            raise
        return _execute(path, out, attempts - 1)
    return nbformat.write(notebook, out / path.name)


def _check_result(out: Path) -> None:
    last = nbformat.read(out / "7.ipynb", 4).cells[-1]
    assert last.outputs[0].data["text/plain"] == str(sum(range(7, 107)))

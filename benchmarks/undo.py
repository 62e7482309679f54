"""What undo costs with a large heap, beside ipykernel. `undo_files` has the figures for files.

KISHU_PYTHON names the Python of an environment with Kishu, to put that beside it.
"""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Ratio, interleave, seconds
from benchmarks.kernels import OURS, PEER, Kernel, scratch, started

MEGABYTES = int(os.environ.get("PYSB_BENCHMARK_HEAP_MB", 1000))
PROFILES = "default: undoing\nprofiles:\n  undoing: {extends: workspace, undo: 10}"
HEAPS = {
    "arrays": f"import numpy as np; heap = np.random.default_rng(0).random({MEGABYTES} * 125_000)",
    "small objects": f"heap = [str(n) for n in range({MEGABYTES} * 14_000)]",
}
SHORT_CELLS = [f"x{number} = {number} + 1" for number in range(100)]
IDLE_SECONDS = 0.3


def measure() -> Iterator[Ratio]:
    for name, heap in HEAPS.items():
        with (
            scratch(PROFILES) as (folder, environ),
            started(OURS, folder, **environ) as ours,
            started(PEER, folder, **environ) as peer,
        ):
            ours.run(heap)
            peer.run(heap)
            size = f"{MEGABYTES:,} MB of {name}"
            yield from _compare(size, ours, peer, (1, 2), rounds=5)
            if name == "arrays" and (python := os.environ.get("KISHU_PYTHON")):
                yield from _beside_kishu(python, folder, environ, heap, size, peer)


def _compare(
    size: str, ours: Kernel, peer: Kernel, targets: tuple[float | None, float | None], rounds: int
) -> Iterator[Ratio]:
    times = interleave(
        lambda: _after_idle_time(ours), lambda: _after_idle_time(peer), rounds=4 * rounds + 1
    )
    yield Ratio(f"1+1 after idle time, {size}", *times, targets[0])
    times = interleave(lambda: _run_all(ours), lambda: _run_all(peer), rounds=rounds)
    yield Ratio(f"Run All of 100 short cells, {size}", *times, targets[1])


def _after_idle_time(kernel: Kernel) -> float:
    time.sleep(IDLE_SECONDS)
    return kernel.time("1+1")


def _run_all(kernel: Kernel) -> float:
    """As JupyterLab does it: every request is sent at once."""

    def run() -> None:
        sent = [kernel.client.execute(cell, allow_stdin=False) for cell in SHORT_CELLS]
        kernel.wait_until_idle(sent[-1])
        replies = [kernel.client.get_shell_msg(timeout=300) for _ in sent]
        assert all(reply["content"]["status"] == "ok" for reply in replies)

    time.sleep(IDLE_SECONDS)
    return seconds(run)


def _beside_kishu(
    python: str, folder: Path, environ: dict[str, str], heap: str, size: str, peer: Kernel
) -> Iterator[Ratio]:
    spec = folder.parent / "jupyter/kernels/kishu"
    spec.mkdir(parents=True)
    argv = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "Kishu"}))
    notebook = folder / "kishu.ipynb"
    notebook.write_text(
        json.dumps({"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5})
    )
    os.environ["JUPYTER_PATH"] = str(spec.parents[1])
    own = {"KISHU_PATH_ROOT": str(folder.parent), "TEST_NOTEBOOK_PATH": str(notebook)}
    own["ENV_KISHU_TEST_MODE"] = "1"  # Else it waits for a front end to save the notebook.
    with started("kishu", folder, **environ, **own) as kishu:
        kishu.run(f"from kishu import init_kishu; init_kishu({str(notebook)!r})")
        kishu.run(heap)
        yield from _compare(f"{size}, Kishu", kishu, peer, (None, None), rounds=1)  # It is slow.

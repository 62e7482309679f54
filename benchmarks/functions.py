"""A warm `@sandbox` call, beside the same call with PySandboxes' decorator."""

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Ratio, interleave
from benchmarks.kernels import scratch

_FUNCTION = "from {package} import sandbox\n\n@sandbox\ndef add(a, b):\n    return a + b\n"
_CALLER = """
import contextlib, statistics
from benchmarks.harness import seconds
from {package}_work import add

with {context}:
    assert add(1, 2) == 3
    print("median", statistics.median(seconds(lambda: add(1, 2)) for _ in range(300)), flush=True)
"""
_CONTEXTS = {
    "pysb_kernel": "contextlib.nullcontext()",
    "pysandboxes": "__import__('pysandboxes').sandboxes()",
}
# Its lightest provider, which confines nothing.
_PEER_RULES = "os-sandbox=subprocess\npython-import=*\npython-api=ALLOW:*\nexpose-ro=.\n"


def measure() -> Iterator[Ratio]:
    with scratch() as (folder, environ):
        (folder / ".py-sandboxes").write_text(_PEER_RULES)
        for package in _CONTEXTS:
            (folder / f"{package}_work.py").write_text(_FUNCTION.format(package=package))
        times = interleave(
            lambda: _call_seconds("pysb_kernel", folder, environ),
            lambda: _call_seconds("pysandboxes", folder, environ),
            rounds=3,
        )
    yield Ratio("a warm @sandbox call / PySandboxes'", *times, 0.3)


def _call_seconds(package: str, folder: Path, environ: dict[str, str]) -> float:
    (folder / "caller.py").write_text(_CALLER.format(package=package, context=_CONTEXTS[package]))
    printed = subprocess.check_output(
        [sys.executable, "caller.py"],
        cwd=folder,
        env=os.environ | environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        stdin=subprocess.DEVNULL,
        text=True,
    )
    return float(printed.partition("median")[2].split()[0])

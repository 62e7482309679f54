"""A warm `@sandbox` call, beside the same call with PySandboxes' decorator."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import Ratio, interleave
from benchmarks.kernels import scratch

_FUNCTION = "from {package} import sandbox\n\n@sandbox\ndef add(a, b):\n    return a + b\n"
_CALLER = """
import contextlib, statistics, time
from benchmarks.harness import seconds
from {package}_work import add

with {context}:
    assert add(1, 2) == 3
    times = []
    for _ in range({calls}):
        times.append(seconds(lambda: add(1, 2)))
        if {pause}:
            time.sleep({pause})
    print("median", statistics.median(times), flush=True)
"""
_CONTEXTS = {
    "pysb_kernel": "contextlib.nullcontext()",
    "pysandboxes": "__import__('pysandboxes').sandboxes()",
}
# After a pause the worker has been stopped, and must be woken.
_CASES = [("a warm @sandbox call", 300, 0, 1), ("the same, 20 ms after the last", 40, 0.02, 1)]
# Its lightest provider, which confines nothing.
_PEER_RULES = "os-sandbox=subprocess\npython-import=*\npython-api=ALLOW:*\nexpose-ro=.\n"


def measure() -> Iterator[Ratio]:
    with scratch() as (folder, environ):
        (folder / ".py-sandboxes").write_text(_PEER_RULES)
        for package in _CONTEXTS:
            (folder / f"{package}_work.py").write_text(_FUNCTION.format(package=package))
        for name, calls, pause, target in _CASES:
            samplers = (
                partial(_call_seconds, package, calls, pause, folder, environ)
                for package in _CONTEXTS
            )
            ours, peer = interleave(*samplers, rounds=3)
            yield Ratio(f"{name} / PySandboxes'", ours, peer, target)


def _call_seconds(
    package: str, calls: int, pause: float, folder: Path, environ: dict[str, str]
) -> float:
    program = _CALLER.format(package=package, context=_CONTEXTS[package], calls=calls, pause=pause)
    (folder / "caller.py").write_text(program)
    printed = subprocess.check_output(
        [sys.executable, "caller.py"],
        cwd=folder,
        env=os.environ | environ | {"PYTHONPATH": str(Path(__file__).parents[1])},
        stdin=subprocess.DEVNULL,
        text=True,
    )
    return float(printed.partition("median")[2].split()[0])

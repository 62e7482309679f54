"""Launch and round trip under each provider that shares the kernel. For qemu, see its own.

PySandboxes' unshare provider needs Debian's slirp4netns, iptables and iproute2.
"""

import functools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks.harness import Ratio, interleave
from benchmarks.kernels import OURS, PEER, launch_seconds, round_trip, scratch, started

NAMESPACE_PROVIDERS = ("bwrap", "unshare", "firejail")
ROUNDS = 5

_RULES = """\
os-sandbox={provider}
python-import=*
python-api=ALLOW:*
expose-ro=.
"""
_FUNCTION = """\
from pysandboxes import sandbox

@sandbox
def add():
    return 1 + 1
"""
_CALLER = """\
from pysandboxes import sandboxes
from work import add

with sandboxes():
    print("result", add(), flush=True)
"""


def measure() -> Iterator[Ratio]:
    with scratch() as (folder, environ):
        for provider in NAMESPACE_PROVIDERS:
            yield from _launches(provider, folder, environ)
        with started(PEER, folder, **environ) as peer:
            for provider in ("landlock", *NAMESPACE_PROVIDERS):
                with started(OURS, folder, **environ, PYSB_PROVIDER=provider) as ours:
                    assert ours.run("1+1")["metadata"]["pysb"]["provider"] == provider
                    trips = [functools.partial(round_trip, kernel) for kernel in (ours, peer)]
                    name = f"{provider}: 1+1 round trip / ipykernel"
                    yield Ratio(name, *interleave(*trips, rounds=ROUNDS), 0.6)


def _launches(provider: str, folder: Path, environ: Mapping[str, str]) -> Iterator[Ratio]:
    ours, ipykernel, pysandboxes = interleave(
        lambda: launch_seconds(OURS, folder, **environ, PYSB_PROVIDER=provider),
        lambda: launch_seconds(PEER, folder, **environ),
        lambda: pysandboxes_launch_seconds(provider),
        rounds=ROUNDS,
    )
    yield Ratio(f"{provider}: launch to first result / ipykernel", ours, ipykernel, 1.3)
    yield Ratio(f"{provider}: launch to first result / PySandboxes", ours, pysandboxes, 0.4)


def pysandboxes_launch_seconds(provider: str) -> float:
    """From the start of a program to the result of its first sandboxed call."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as complaints:
        Path(folder, ".py-sandboxes").write_text(_RULES.format(provider=provider))
        Path(folder, "work.py").write_text(_FUNCTION)
        Path(folder, "caller.py").write_text(_CALLER)
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": complaints}
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "caller.py"], cwd=folder, **streams) as program:
            for line in program.stdout:
                if line == b"result 2\n":
                    return time.perf_counter() - start
        complaints.seek(0)
        raise RuntimeError(f"PySandboxes gave no result under {provider}:\n{complaints.read()}")

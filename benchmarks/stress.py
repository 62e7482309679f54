"""Ten times the work should cost about ten times as much: denials in a cell, rules in a file."""

import functools
import json
import socket
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks.harness import Ratio, interleave
from benchmarks.kernels import OURS, Kernel, launch_seconds, round_trip, scratch, started

TARGET = 12
DENIED = {
    "one file": "open('../outside/0')",
    "as many files": "open(f'../outside/{n}')",
    "as many imports": "__import__(f'module{n}')",
    "one address": "socket.create_connection(server)",
}
_FLOOD = "for n in range({}):\n    try: {}\n    except (OSError, ImportError): pass"
_OPEN_MANY = "for n in range(1000): open(f'../outside/{n}').close()"
_NO_RULES = "profiles: {small: {extends: notebook}}"
_GUARDED = "profiles: {guarded: {extends: notebook, python-import: [socket]}}"


def measure() -> Iterator[Ratio]:
    yield from _denials()
    yield from _rules()


def _denials() -> Iterator[Ratio]:
    with (
        scratch(_GUARDED) as (folder, environ),
        started(OURS, folder, **environ) as kernel,
        socket.create_server(("127.0.0.1", 0)) as server,
    ):
        kernel.run(f"import socket; server = {server.getsockname()}")
        _touch(folder.parent / "outside", 100_000)
        host = psutil.Process(kernel.manager.provisioner.pid)
        for name, action in DENIED.items():
            flood = functools.partial(_flood, kernel, action)
            flood(1000)
            few, before = flood(10_000), host.memory_info().rss / 1e6
            yield Ratio(f"100,000 / 10,000 denials, {name}", flood(100_000), few, TARGET)
            yield Ratio("  the host's memory", host.memory_info().rss / 1e6, before, 1.1, "MB")


def _flood(kernel: Kernel, action: str, count: int) -> float:
    reply = kernel.run(f"%%sandbox guarded\n{_FLOOD.format(count, action)}")["metadata"]["pysb"]
    assert sum(denial["count"] for denial in reply["denials"]) >= min(count, 200)
    return float(reply["usage"]["wall_time"])


def _rules() -> Iterator[Ratio]:
    with scratch(_profiles(10_000)) as many, scratch(_profiles(1000)) as few:
        for folder, _ in (many, few):
            _touch(folder.parent / "outside", 10_000)
        launches = [functools.partial(launch_seconds, OURS, f, **e) for f, e in (many, few)]
        yield Ratio("10,000 / 1,000 rules: launch", *interleave(*launches, rounds=3), TARGET)
        with started(OURS, many[0], **many[1]) as large, started(OURS, few[0], **few[1]) as small:
            for name, sample in _UNDER_RULES.items():
                samplers = [functools.partial(sample, kernel) for kernel in (large, small)]
                interleave(*samplers, rounds=1)
                yield Ratio(f"  {name}", *interleave(*samplers, rounds=3), TARGET)
            yield from _against_no_rules(large)


def _against_no_rules(large: Kernel) -> Iterator[Ratio]:
    with scratch(_NO_RULES) as (folder, environ), started(OURS, folder, **environ) as plain:
        for name, sample, target in (("1+1", round_trip, 2), ("a switch of profile", _switch, 10)):
            samplers = [functools.partial(sample, kernel) for kernel in (large, plain)]
            interleave(*samplers, rounds=1)
            yield Ratio(f"10,000 rules / none: {name}", *interleave(*samplers, rounds=5), target)


def _switch(kernel: Kernel) -> float:
    """To another profile for one cell, and back to the default."""
    return statistics.median(kernel.time("%%sandbox small\n1+1") for _ in range(9))


_UNDER_RULES: dict[str, Callable[[Kernel], float]] = {
    "1+1": round_trip,
    "opening 1,000 files": lambda k: k.time(_OPEN_MANY),
    "a denial": lambda k: k.time("open('../profiles.yaml')", "error"),
    "a cell under another profile": _switch,
}


def _profiles(count: int) -> str:
    """That many rules of each of four kinds."""
    large = {
        "extends": "notebook",
        "expose-ro": [f"../outside/{n}" for n in range(count)],
        "ignore": [f"*.hidden{n}" for n in range(count)],
        "net": [f"host{n}.example" for n in range(count)],
        "python-import": [f"module{n}" for n in range(count)],
    }
    return (
        f"default: large\nprofiles:\n  small: {{extends: notebook}}\n  large: {json.dumps(large)}"
    )


def _touch(folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        (folder / str(number)).touch()

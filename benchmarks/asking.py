"""What a question costs: an answer taking effect under each provider, and a flood of denials."""

import functools
import itertools
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.floors import bare_broker_seconds
from benchmarks.harness import Ratio, interleave
from benchmarks.kernels import OURS, PEER, Kernel, round_trip, scratch, started

PROVIDERS = ("landlock", "bwrap", "unshare", "firejail")
DENIALS = 100_000
_DENIAL = "application/vnd.pysb.denial+json"
_FLOOD = "for n in range({}):\n    try: open({})\n    except OSError: pass"
#: What is refused here, and a call that fails on ipykernel too, even as root.
_FLOODS = {
    "one file": ("'../closed/0'", "'../missing/0'"),
    "1,000 files": ("f'../closed/{n % 1000}'", "f'../missing/{n % 1000}'"),
    "as many new files": ("f'new{n}', 'w'", "f'missing/new{n}', 'w'"),
}


def measure(denials: int = DENIALS, providers: tuple[str, ...] = PROVIDERS) -> Iterator[Ratio]:
    for provider in providers:
        yield _answer(provider)
    yield from _floods(denials)


def _send(kernel: Kernel, kind: str, comm_id: str, **data: object) -> str:
    content = {"comm_id": comm_id, "target_name": "pysb", "data": data}
    message = kernel.client.session.msg(kind, content)
    kernel.client.shell_channel.send(message)
    return str(message["header"]["msg_id"])


def _come_as_a_person(kernel: Kernel) -> str:
    comm_id = uuid.uuid4().hex
    kernel.wait_until_idle(_send(kernel, "comm_open", comm_id, version=1, person=True))
    return comm_id


def _answer(provider: str) -> Ratio:
    """From the click to the end of the cell, whose last statement was held."""
    numbers = itertools.count()
    with (
        scratch() as (folder, environ),
        started(OURS, folder, **environ, PYSB_PROVIDER=provider) as kernel,
    ):
        comm_id = _come_as_a_person(kernel)

        def answer() -> float:
            (data := folder.parent / f"data{next(numbers)}").mkdir()
            (data / "a").touch()
            running = kernel.client.execute(f"open('{data}/a').close()")
            denial = _next_denial(kernel)
            start = time.perf_counter()
            _send(
                kernel, "comm_msg", comm_id, op="accept", id=denial["id"], scope="session", choice=0
            )
            kernel.wait_until_idle(running)
            return time.perf_counter() - start

        times = interleave(answer, lambda: round_trip(kernel), rounds=15)
    return Ratio(f"{provider}: from an answer to the cell's end / 1+1", *times, 2)


def _next_denial(kernel: Kernel) -> Any:
    while True:
        if (
            denial := kernel.client.get_iopub_msg(timeout=300)["content"]
            .get("data", {})
            .get(_DENIAL)
        ):
            return denial


def _floods(count: int) -> Iterator[Ratio]:
    profiles = "default: failing\nprofiles: {failing: {extends: notebook, on-denial: fail}}"
    with (
        scratch(profiles) as (folder, environ),
        started(OURS, folder, **environ) as ours,
        started(PEER, folder, **environ) as peer,
    ):
        _come_as_a_person(ours)
        _touch(folder.parent / "closed", 1000)
        for name, calls in _FLOODS.items():
            pairs = zip((ours, peer), calls, strict=True)
            samplers = [functools.partial(k.time, _FLOOD.format(count, call)) for k, call in pairs]
            flood = _FLOOD.format(count, calls[0])
            bare = functools.partial(bare_broker_seconds, flood, folder, refuses=True)
            mine, theirs, least = interleave(*samplers, bare, rounds=3)
            yield Ratio(f"{count:,} denials / failing calls, {name}", mine, theirs, 5)
            yield Ratio("  a broker that judges nothing / the same", least, theirs, None)


def _touch(folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        (folder / str(number)).touch()

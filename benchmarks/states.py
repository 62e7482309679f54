"""What limits, checkpoints, forks, private workers and acceptances cost."""

import itertools
import statistics
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Ratio, interleave, seconds
from benchmarks.kernels import OURS, PEER, Kernel, launch_seconds, round_trip, scratch, started

PRIVATE_PROFILES = 6
PROFILES = """
profiles:
  timed: {extends: notebook, eval-timeout: 1s}
  safe: {extends: notebook, checkpoint: true}
  try: {extends: notebook, state: fork}
""" + "".join(f"  private{n}: {{state: private}}\n" for n in range(PRIVATE_PROFILES))
# Half in one block, half in small objects.
HEAP = "block = bytearray(b'x' * 10**8); rows = [str(n) for n in range(1_700_000)]"
IDLE_SECONDS = 0.3


def measure() -> Iterator[Ratio]:
    with (
        scratch(PROFILES) as (folder, environ),
        started(OURS, folder, **environ) as ours,
        started(PEER, folder, **environ) as peer,
    ):
        for name, code in [("loop", "while True: pass"), ("C call", "sum(range(10**12))")]:
            cell = f"%%sandbox timed\n{code}"
            late = max(ours.time(cell, "error") for _ in range(3)) - 1
            yield Ratio(f"worst overrun of a timeout ({name}) / 0.5 s", late, 0.5, 1)
        yield from _forks(ours, peer)
        launch = statistics.median(launch_seconds(PEER, folder, **environ) for _ in range(3))
        yield Ratio(
            "first cell on a warm private worker / launch", _first_private(ours), launch, 0.1
        )
        yield _crossing(ours, peer)
        ours.run(HEAP)
        checkpointed = interleave(
            lambda: _after_idle(ours, "%%sandbox safe\n1+1"),
            lambda: _after_idle(ours, "1+1"),
            rounds=15,
        )
        yield Ratio("checkpointed / plain 1+1 after idle, 200 MB heap", *checkpointed, 2)
        # Last: its grants would add a mount for each file to every later switch of profile.
        yield _acceptance(ours, folder.parent)


def _after_idle(kernel: Kernel, code: str) -> float:
    """The second of two such cells, as when a person works under one profile."""
    kernel.run(code)
    time.sleep(IDLE_SECONDS)
    return kernel.time(code)


def _forks(ours: Kernel, peer: Kernel) -> Iterator[Ratio]:
    cell = "%%sandbox try\n1+1"
    times = interleave(
        lambda: statistics.median(ours.time(cell) for _ in range(20)),
        lambda: round_trip(peer),
        rounds=5,
    )
    yield Ratio("fork cell, back to back / ipykernel's 1+1", *times, 5)
    times = interleave(lambda: _after_idle(ours, cell), lambda: _after_idle(peer, "1+1"), rounds=9)
    yield Ratio("fork cell / ipykernel's 1+1, both after idle", *times, 5)


def _first_private(kernel: Kernel) -> float:
    times = []
    for number in range(PRIVATE_PROFILES):
        times.append(kernel.time(f"%%sandbox private{number}\n1+1"))
        time.sleep(3)  # The next spare boots.
    return statistics.median(times[1:])


def _crossing(ours: Kernel, peer: Kernel) -> Ratio:
    make = "import pickle, numpy; array = numpy.random.default_rng(0).random(12_500_000)"
    ours.run(f"%%sandbox private0\n{make}")
    peer.run(make)
    times = interleave(
        lambda: ours.time("%%sandbox private0 out=array\npass"),
        lambda: peer.time("copy = pickle.loads(pickle.dumps(array, protocol=5))"),
        rounds=7,
    )
    ours.run("del array")
    return Ratio("a 100 MB array crosses / pickling and unpickling it", *times, 3)


def _acceptance(kernel: Kernel, outside: Path) -> Ratio:
    client, comm_id, numbers = kernel.client, uuid.uuid4().hex, itertools.count()

    def send(kind: str, data: dict[str, object]) -> None:
        message = client.session.msg(
            kind, {"comm_id": comm_id, "target_name": "pysb", "data": data}
        )
        client.shell_channel.send(message)
        kernel.wait_until_idle(message["header"]["msg_id"])

    def accept() -> float:
        path = outside / f"file{next(numbers)}"
        path.touch()
        cell = f"open({str(path)!r}).close()"
        (denial,) = kernel.run(cell, "error")["metadata"]["pysb"]["denials"]
        request = {"op": "accept", "id": denial["id"], "scope": "session"}
        took = seconds(lambda: send("comm_msg", request))
        kernel.run(cell)
        return took

    send("comm_open", {"version": 1})
    times = interleave(accept, lambda: round_trip(kernel), rounds=15)
    return Ratio("accepting a rule / this kernel's 1+1", *times, 2)

"""Provider qemu, emulated and from its snapshot, beside ipykernel."""

import statistics
from collections.abc import Iterator

from benchmarks.harness import Ratio, interleave
from benchmarks.kernels import OURS, PEER, Kernel, launch_seconds, scratch, started

EMULATED = {"PYSB_PROVIDER": "qemu", "PYSB_QEMU_ACCELERATOR": "emulate"}
WORK = {
    "1+1 round trip": "1+1",
    "a loop of a million steps": "total = 0\nfor n in range(1_000_000): total += n",
    "reading a file of 20 MB": "with open('data', 'rb') as file: size = len(file.read())",
}


def measure() -> Iterator[Ratio]:
    with scratch() as (folder, common):
        environ = common | EMULATED
        (folder / "data").write_bytes(bytes(20_000_000))
        launches = [
            lambda: launch_seconds(OURS, folder, **environ),
            lambda: launch_seconds(PEER, folder, **environ),
        ]
        first_use, _ = interleave(*launches, rounds=1)
        restored, peer = interleave(*launches, rounds=7)
        yield Ratio("launch to first result", restored, peer, 5)
        yield Ratio("the same at first use, which makes the snapshot", first_use, peer, None)
        with started(OURS, folder, **environ) as ours, started(PEER, folder, **environ) as theirs:
            for name, code in WORK.items():
                yield Ratio(name, _seconds(ours, code), _seconds(theirs, code), None)
            yield Ratio("memory of all processes", ours.megabytes(), theirs.megabytes(), None, "MB")


def _seconds(kernel: Kernel, code: str) -> float:
    return statistics.median(kernel.time(code) for _ in range(5))

"""Everyday work under the default profile, beside ipykernel."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import Ratio, interleave
from benchmarks.kernels import OURS, PEER, Kernel, launch_seconds, round_trip, scratch, started

PRINTS = "for n in range(100_000): print(n)"
MAKE_IMAGE = "import base64, os; image = base64.b64encode(os.urandom(37_500_000)).decode()"
DISPLAY = "display({'image/png': image}, raw=True)"
IMPORTS = "import pandas, matplotlib.pyplot"
READ_FILES = "for n in range(5000):\n    with open(f'data/{n}.txt') as file: file.read()"


def measure() -> Iterator[Ratio]:
    with scratch() as (folder, environ):
        _write_small_files(folder / "data")

        def in_new_kernels(name: str, sample: Callable[[str], float], target: float) -> Ratio:
            samplers = [functools.partial(sample, kernel) for kernel in (OURS, PEER)]
            interleave(*samplers, rounds=1)  # fills the caches of both
            return Ratio(name, *interleave(*samplers, rounds=7), target)

        def imports(name: str) -> float:
            with started(name, folder, **environ) as kernel:
                kernel.run("1+1")
                return kernel.time(IMPORTS)

        def launch(name: str) -> float:
            return launch_seconds(name, folder, **environ)

        yield in_new_kernels("launch to first result", launch, 1.1)
        yield in_new_kernels("importing pandas and pyplot", imports, 1.2)
        with started(OURS, folder, **environ) as ours, started(PEER, folder, **environ) as peer:
            yield from _in_warm_kernels(ours, peer)


def _in_warm_kernels(ours: Kernel, peer: Kernel) -> Iterator[Ratio]:
    def compare(name: str, code: str, target: float) -> Ratio:
        times = interleave(lambda: ours.time(code), lambda: peer.time(code), rounds=7)
        return Ratio(name, *times, target)

    trips = interleave(lambda: round_trip(ours), lambda: round_trip(peer), rounds=9)
    yield Ratio("1+1 round trip", *trips, 0.6)
    yield Ratio("PSS of all processes", ours.megabytes(), peer.megabytes(), 1.4, "MB")
    yield compare("100,000 prints", PRINTS, 0.25)
    yield compare("reading 5,000 small files", READ_FILES, 3)
    ours.run(MAKE_IMAGE)
    peer.run(MAKE_IMAGE)
    yield compare("a 50 MB display", DISPLAY, 1.4)


def _write_small_files(folder: Path) -> None:
    folder.mkdir()
    for number in range(5000):
        (folder / f"{number}.txt").write_text("x" * 1000)

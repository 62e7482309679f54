"""What the journal of files costs, how fast files come back, and what many files cost."""

import itertools
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import psutil

from benchmarks.floors import bare_broker_seconds
from benchmarks.harness import Ratio, interleave, seconds
from benchmarks.kernels import OURS, PEER, Kernel, launch_seconds, scratch, started
from pysb_kernel import Session
from pysb_kernel.store.journal.folder import journals_root

HEAP = "import numpy; heap = numpy.ones(2**27)"
MANY = 20_000

_PROFILES = "default: work\nprofiles:\n  work: {{extends: workspace, undo: {}}}"
_WRITE = """os.mkdir({0!r})
for n in range({1}):
    with open(f'{0}/{{n}}.txt', 'w') as f: f.write('x' * 100)"""
_CHANGE_TEN = "for n in range(10):\n    with open(f'ten/{n}.txt', 'w') as f: f.write('changed')"
_IDLE_SECONDS = 0.3


def measure() -> Iterator[Ratio]:
    yield _writing()
    yield _undoing()
    yield from _many_files()


def _writing() -> Ratio:
    numbers = itertools.count()

    def write(kernel: Kernel) -> float:
        time.sleep(_IDLE_SECONDS)
        return kernel.time(_WRITE.format(f"new{next(numbers)}", 1000))

    with ExitStack() as stack:
        kernels = [_kernel(stack, OURS, undo)[0] for undo in (10, 0)]
        for kernel in kernels:
            kernel.run(HEAP)
        samples = interleave(*(partial(write, kernel) for kernel in kernels), rounds=9)
    return Ratio("writing 1,000 new files: undo on / off", *samples, 1.2)


def _undoing() -> Ratio:
    with (
        scratch(_PROFILES.format(10)) as (folder, environ),
        Session(environ["PYSB_CONFIG"], cwd=folder, environ=environ) as session,
    ):
        session.run(f"import os; {HEAP}\n{_WRITE.format('ten', 10)}").unwrap()

        def undo() -> float:
            time.sleep(_IDLE_SECONDS)
            assert len(session.run(_CHANGE_TEN).changes) == 10
            time.sleep(_IDLE_SECONDS)
            spent = seconds(lambda: (session.undo(), session.run("1+1").unwrap()))
            assert (folder / "ten/0.txt").read_text() == "x" * 100
            return spent

        samples = interleave(undo, partial(launch_seconds, PEER, folder, **environ), rounds=5)
    return Ratio("undoing ten files, then 1+1 / ipykernel's launch", *samples, 0.2)


def _many_files() -> Iterator[Ratio]:
    """One kernel goes through all of it, so that the last rows show whatever has piled up."""
    with ExitStack() as stack:
        (ours, journals), (peer, _) = (_kernel(stack, name, 10) for name in (OURS, PEER))
        ours.run("os.mkdir('empty')")
        fresh = _rename_empty(ours), _idle(ours)
        yield from _churn(ours, peer, stack.enter_context(scratch())[0])
        ours.run(f"os.chdir(os.environ['TMPDIR'])\n{_WRITE.format('private', MANY)}")
        ours.run(f"os.chdir(here)\n{_WRITE.format('public', MANY)}")
        name = f"after that and {2 * MANY:,} more / fresh: renaming an empty folder"
        yield Ratio(name, _rename_empty(ours), fresh[0], 2)
        tidying = _cpu_seconds(ours, partial(_wait_until_tidy, journals))
        yield Ratio("  CPU time in five idle seconds", _idle(ours), fresh[1], 2)
        yield Ratio("  before those, to remove what undo had kept", tidying, fresh[1], None)


def _churn(ours: Kernel, peer: Kernel, spare: Path) -> Iterator[Ratio]:
    create = _WRITE.format("many", MANY)
    cells = {
        f"creating {MANY:,} files": (create, 4),
        "  renaming their folder": ("os.rename('many', 'moved')", 10),
        "  deleting them": ("shutil.rmtree('moved')", 4),
    }
    rounds, bare = [], []
    for _ in range(3):
        rounds.append([(ours.time(code), peer.time(code)) for code, _ in cells.values()])
        bare.append(bare_broker_seconds(create, spare, refuses=False))
        shutil.rmtree(spare / "many")
    medians = [
        [statistics.median(side) for side in zip(*row, strict=True)]
        for row in zip(*rounds, strict=True)
    ]
    for (name, (_, target)), times in zip(cells.items(), medians, strict=True):
        yield Ratio(name, *times, target)
    name = "creating them by a broker that judges and keeps nothing"
    yield Ratio(name, statistics.median(bare), medians[0][1], None)


def _rename_empty(kernel: Kernel) -> float:
    cell = "for _ in range(50): os.rename('empty', 'e'); os.rename('e', 'empty')"
    return statistics.median(kernel.time(cell) for _ in range(5))


def _wait_until_tidy(journals: Path) -> None:
    """Undo keeps a deleted file, and removes it in the background once its cell is too old."""
    (journal,) = journals.iterdir()
    while True:
        changed = os.stat(journal).st_mtime_ns
        time.sleep(1)
        if changed == os.stat(journal).st_mtime_ns:
            return


def _idle(kernel: Kernel) -> float:
    time.sleep(2)  # Copies are made and dropped just after a cell.
    return _cpu_seconds(kernel, partial(time.sleep, 5))


def _cpu_seconds(kernel: Kernel, during: Callable[[], object]) -> float:
    host = psutil.Process(kernel.manager.provisioner.pid)

    def used() -> dict[psutil.Process, float]:
        found = {}
        for each in (host, *host.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                found[each] = sum(each.cpu_times()[:2])
        return found

    before = used()
    during()
    return max(sum(now - before.get(each, 0) for each, now in used().items()), 0.01)


def _kernel(stack: ExitStack, name: str, undo: int) -> tuple[Kernel, Path]:
    """Also the folder of its journals."""
    folder, environ = stack.enter_context(scratch(_PROFILES.format(undo)))
    kernel = stack.enter_context(started(name, folder, **environ))
    kernel.run("import os, shutil; here = os.getcwd()")
    return kernel, Path(journals_root(environ))

"""What the journal of files costs, how fast files come back, and what many files cost."""

import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import psutil

from benchmarks.harness import Ratio, interleave, seconds
from benchmarks.kernels import OURS, PEER, Kernel, launch_seconds, scratch, started
from pysb_kernel import Session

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
    with ExitStack() as stack:
        yield from _after_many_files(_kernel(stack, OURS, 10))


def _writing() -> Ratio:
    numbers = itertools.count()

    def write(kernel: Kernel) -> float:
        time.sleep(_IDLE_SECONDS)
        return kernel.time(_WRITE.format(f"new{next(numbers)}", 1000))

    with ExitStack() as stack:
        kernels = [_kernel(stack, OURS, undo) for undo in (10, 0)]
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
    cells = {
        f"creating {MANY:,} files": (_WRITE.format("many", MANY), 4),
        "  renaming their folder": ("os.rename('many', 'moved')", 10),
        "  deleting them": ("shutil.rmtree('moved')", 4),
    }
    with ExitStack() as stack:
        kernels = [_kernel(stack, name, 10) for name in (OURS, PEER)]
        rounds = [
            [[kernel.time(code) for kernel in kernels] for code, _ in cells.values()]
            for _ in range(3)
        ]
        for index, (name, (_, target)) in enumerate(cells.items()):
            ours, peer = (sorted(each[index][side] for each in rounds)[1] for side in (0, 1))
            yield Ratio(name, ours, peer, target)


def _after_many_files(kernel: Kernel) -> Iterator[Ratio]:
    def rename() -> float:
        return kernel.time("for _ in range(50): os.rename('empty', 'e'); os.rename('e', 'empty')")

    def idle() -> float:
        time.sleep(2)  # Copies are made and dropped just after a cell.
        host = psutil.Process(kernel.manager.provisioner.pid)
        processes = [host, *host.children(recursive=True)]
        before = sum(sum(each.cpu_times()[:2]) for each in processes)
        time.sleep(5)
        return float(max(sum(sum(each.cpu_times()[:2]) for each in processes) - before, 0.01))

    kernel.run("os.mkdir('empty')")
    before = interleave(rename, rounds=5)[0], idle()
    kernel.run(f"os.chdir(os.environ['TMPDIR'])\n{_WRITE.format('private', MANY)}")
    kernel.run(f"os.chdir(here)\n{_WRITE.format('public', MANY)}")
    spent = idle()
    name = f"after {2 * MANY:,} files / before: renaming an empty folder"
    yield Ratio(name, interleave(rename, rounds=5)[0], before[0], 2)
    yield Ratio("  CPU time in five idle seconds", spent, before[1], 2)


def _kernel(stack: ExitStack, name: str, undo: int) -> Kernel:
    folder, environ = stack.enter_context(scratch(_PROFILES.format(undo)))
    kernel = stack.enter_context(started(name, folder, **environ))
    kernel.run("import os, shutil; here = os.getcwd()")
    return kernel

"""Takes a batch from its inputs to its reports, whichever kind it is."""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pysb_kernel.batch.cluster import ClusterPool
from pysb_kernel.batch.errors import BadInput
from pysb_kernel.batch.inputs import Input
from pysb_kernel.batch.job import WRITTEN_SUFFIX, Order, Outcome, Row
from pysb_kernel.batch.pool import LocalPool, RunnerPool
from pysb_kernel.batch.result_store import OWN_FOLDER, ResultStore, is_disk_full, open_results
from pysb_kernel.policy.protected import lies_in

Rows = Callable[[], Iterable[Row]]
Fingerprint = Callable[[int], str]  # takes the time at which the row's batch began


@dataclass(frozen=True)
class Options:
    out: Path  # a real path
    profile: str | None = None
    config: Path | None = None
    jobs: int | None = None
    scheduler: str | None = None
    resume: bool = False


class Plan(Protocol):
    kind: str
    inputs: Sequence[Input]

    def prepare(self, pool: RunnerPool) -> None:
        """Raises BatchError before anything is written."""

    def order(self, one: Any) -> tuple[Order, Fingerprint]:
        """For one of `inputs`: the work, and a fingerprint of all that its row depends on.

        Raises BadInput.
        """

    def blank_row(self) -> Row:
        """Every field but the name, the path and the status, as if nothing had run."""

    def write_reports(self, results: ResultStore, rows: Rows, head: Row) -> None: ...


def run_batch(plan: Plan, options: Options, on_row: Callable[[Row], None]) -> Counter[str]:
    """Return how many rows have each status. An interrupted batch still writes its reports."""
    with closing(_open_pool(options)) as pool:
        plan.prepare(pool)
        with open_results(options.out, plan.kind, resume=options.resume) as results:
            progress = _Progress(plan, results, on_row)
            try:
                for name, outcome in pool.perform(progress.orders()):
                    progress.finish(name, outcome)
            except BaseException as error:
                if not is_disk_full(error):  # A short report might fit, and replace a whole one.
                    progress.report()
                raise
            progress.report()
    return progress.counts


def _open_pool(options: Options) -> RunnerPool:
    if options.scheduler:
        return ClusterPool(options.scheduler, options.jobs)
    return LocalPool(options.jobs or len(os.sched_getaffinity(0)))


class _Progress:
    def __init__(self, plan: Plan, results: ResultStore, on_row: Callable[[Row], None]) -> None:
        self.counts: Counter[str] = Counter()
        self._plan = plan
        self._results = results
        self._on_row = on_row
        self._running: dict[str, tuple[Input, str]] = {}
        self._done: set[str] = set()

    def orders(self) -> Iterator[Order]:
        for one in self._plan.inputs:
            try:
                order, fingerprint = self._plan.order(one)
            except BadInput as problem:
                self._record(one, Outcome.unfinished("invalid", str(problem)).row, None)
                continue
            if row := self._results.current_row(one.name, fingerprint):
                self._count(row)
            else:
                self._running[one.name] = one, fingerprint(self._results.started)
                yield order

    def finish(self, name: str, outcome: Outcome) -> None:
        one, fingerprint = self._running.pop(name)
        row, output = outcome.row, one.result_name
        if outcome.document is not None:
            try:
                for path, content in outcome.written.files.items():
                    self._results.write(f"{output}{WRITTEN_SUFFIX}/{path}", [content])
                self._results.write(output, [outcome.document])
                row = row | {"output": output}
            except OSError as error:
                if is_disk_full(error):
                    raise
                message = f"{output} cannot be written in the output folder: {error.strerror}."
                row = row | {"status": "error", "message": message}
        self._record(one, row, None if row["status"] == "error" else fingerprint)

    def _record(self, one: Input, row: Row, fingerprint: str | None) -> None:
        row = one.head() | {"status": None} | self._plan.blank_row() | row
        self._results.add(row, fingerprint)
        self._count(row)

    def _count(self, row: Row) -> None:
        self._done.add(row["name"])
        self.counts[row["status"]] += 1
        self._on_row(row)

    def report(self) -> None:
        names = [one.name for one in self._plan.inputs if one.name in self._done]
        head = {"complete": len(names) == len(self._plan.inputs), "counts": dict(self.counts)}
        self._plan.write_reports(self._results, lambda: self._results.rows(names), head)


def fingerprint_of(content: bytes, *facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode() + content).hexdigest()


def output_paths(out: Path, folders: Iterable[str], names: Iterable[str]) -> frozenset[str]:
    """What to hide: the output folder, or just our files in it if it holds one of `folders`."""
    if any(lies_in(folder, {str(out)}) for folder in folders):
        return frozenset(str(out / name) for name in (OWN_FOLDER, *names))
    return frozenset({str(out)})


def warn(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        print(warning, file=sys.stderr)

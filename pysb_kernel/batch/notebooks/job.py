"""The job of running one notebook."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from pysb_kernel.batch import inputs
from pysb_kernel.batch.bundle import Bundle
from pysb_kernel.batch.errors import BadInput
from pysb_kernel.batch.job import WRITTEN_SUFFIX, Job, Outcome, Scratch
from pysb_kernel.batch.rows import excerpt
from pysb_kernel.batch.terms import BatchResolver, BatchSettings


@dataclass(frozen=True)
class NotebookJob(Job):
    """With files, it runs in a copy of the notebook's folder; with none, in the folder itself."""

    content: bytes
    terms: BatchSettings
    timeout: float
    allow_errors: bool

    def preload(self) -> None:
        from pysb_kernel.batch import hosting
        from pysb_kernel.batch.notebooks import execution  # noqa: F401

        hosting.preload()

    def perform(self, files: Bundle | None, scratch: Scratch) -> Outcome:
        import asyncio

        from pysb_kernel.batch.notebook_file import parse
        from pysb_kernel.batch.notebooks.execution import Execution

        execution = Execution(
            parse(self.content), timeout=self.timeout, allow_errors=self.allow_errors
        )
        terms = replace(self.terms, hidden=self.terms.hidden | {str(scratch.closed.parent)})
        if files is not None:
            files.unpack(scratch.open)
            terms = terms.moved_to(scratch.open)
        resolver = BatchResolver(terms, os.environ, is_staged=files is not None)
        outcome = asyncio.run(execution.perform(resolver))
        return outcome if files is None else _with_written(outcome, scratch.open, files)


def _with_written(outcome: Outcome, folder: Path, given: Bundle) -> Outcome:
    """Save what would go with the copy. The worker has ended, so no link can appear meanwhile."""
    try:
        paths = (p for p in inputs.walk(folder, ()) if not p.is_symlink() and p.is_file())
        named = {str(path.relative_to(folder)): path for path in paths}
        written = Bundle.pack({n: p for n, p in named.items() if _differs(p, given.files.get(n))})
    except (BadInput, OSError) as problem:
        message = f"The files that it wrote cannot come back: {problem}. Run it with no cluster."
        return outcome._replace(row=outcome.row | {"status": "failed", "message": excerpt(message)})
    if written.files:
        outcome.row["notes"].append(f"What it wrote is beside its result, in *{WRITTEN_SUFFIX}.")
    return outcome._replace(written=written)


def _differs(path: Path, given: bytes | None) -> bool:
    return given is None or path.stat().st_size != len(given) or path.read_bytes() != given

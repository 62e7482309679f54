"""The job of running one notebook."""

import os
from dataclasses import dataclass, replace

from pysb_kernel.batch.bundle import Bundle
from pysb_kernel.batch.job import Job, Outcome, Scratch
from pysb_kernel.batch.terms import BatchAuthority, Terms


@dataclass(frozen=True)
class NotebookJob(Job):
    """With files, it runs in a copy of the notebook's folder; with none, in the folder itself."""

    content: bytes
    terms: Terms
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
        authority = BatchAuthority(terms, os.environ, is_staged=files is not None)
        return asyncio.run(execution.perform(authority))

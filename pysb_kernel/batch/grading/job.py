"""The jobs of checking the teacher's tests, and of marking one submission."""

import importlib.util
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace

from pysb_kernel.batch.bundle import Bundle
from pysb_kernel.batch.errors import BadInput
from pysb_kernel.batch.job import Job, Outcome, Row, Scratch
from pysb_kernel.batch.terms import BatchResolver, BatchSettings
from pysb_providers.errors import ProviderError

#: The two folders in a grading job's files.
TESTS, DATA = "tests", "data"


@dataclass(frozen=True)
class CheckJob(Job):
    target: str  # what pytest is given, below TESTS
    timeout: float

    def preload(self) -> None:
        from pysb_kernel.batch import hosting

        hosting.preload()
        for name in ("pysb_kernel.batch.grading.pytest_runner", "pysb_kernel.batch.notebook_file"):
            importlib.import_module(name)

    def perform(self, files: Bundle | None, scratch: Scratch) -> Outcome:
        from pysb_kernel.batch.grading.pytest_runner import Examiner

        assert files
        files.part(TESTS).unpack(scratch.closed)
        examiner = Examiner(None, self.timeout)
        examiner.examine(scratch.closed, self.target)
        if examiner.problems:
            raise BadInput("\n".join(examiner.problems).replace(f"{scratch.closed}/", ""))
        questions = {question.name: question.points for question in examiner.questions.values()}
        return Outcome({"status": "ok", "questions": questions})


@dataclass(frozen=True)
class GradeJob(CheckJob):
    content: bytes
    is_notebook: bool
    terms: BatchSettings
    load_timeout: float
    questions: Mapping[str, float]

    def perform(self, files: Bundle | None, scratch: Scratch) -> Outcome:
        from pysb_kernel.batch.grading.pytest_runner import Examiner
        from pysb_kernel.batch.grading.sandbox import Sandbox

        assert files
        cells, notes = self._cells()
        files.part(TESTS).unpack(scratch.closed)
        files.part(DATA).unpack(scratch.open)
        with closing(Sandbox(self._resolver(scratch))) as sandbox:
            try:
                sandbox.load(cells, self.load_timeout, as_module=not self.is_notebook)
            except ProviderError as error:
                return Outcome.unfinished("error", str(error))
            examiner = Examiner(sandbox, self.timeout)
            examiner.examine(scratch.closed, self.target)
        if examiner.problems or examiner.marks.keys() != self.questions.keys():
            changed = "The tests that ran are not those that were listed. Give each a fixed id."
            return Outcome.unfinished("error", "\n".join(examiner.problems) or changed)
        facts = {"provider": sandbox.provider, "notes": notes} | sandbox.tally.to_json()
        return Outcome(self._marks(examiner.marks) | facts)

    def _cells(self) -> tuple[list[tuple[int, str]], list[str]]:
        if self.is_notebook:
            from pysb_kernel.batch.notebook_file import parse

            notebook = parse(self.content)
            return [(n, cell["source"]) for n, cell in notebook.code_cells()], notebook.notes
        try:
            source = importlib.util.decode_source(self.content)
        except (SyntaxError, LookupError, ValueError) as error:
            raise BadInput(f"It is not Python text: {error}. Save it as UTF-8.") from None
        if not source.strip():
            raise BadInput("The file is empty.")
        return [(1, source)], []

    def _resolver(self, scratch: Scratch) -> BatchResolver:
        terms = replace(self.terms, hidden=self.terms.hidden | {str(scratch.closed.parent)})
        resolver = BatchResolver(terms.moved_to(scratch.open), os.environ, is_staged=True)
        if (profile := resolver.default()).state == "fork":
            # It would forget each definition as soon as it was made.
            resolver.terms = replace(resolver.terms, default=replace(profile, state="private"))
        return resolver

    def _marks(self, marks: Mapping[str, Row]) -> Row:
        tests = [marks[name] for name in self.questions]
        return {"status": "marked", "points": total(t["points"] for t in tests), "tests": tests}


def total(points: Iterable[float]) -> float:
    """0.1 and 0.2 make 0.3, and whole marks are written as such."""
    exact = round(math.fsum(points), 9)
    return int(exact) if exact.is_integer() else exact

"""What a runner does with a grading job: check the teacher's tests, or mark one submission."""

import importlib.util
from contextlib import closing
from dataclasses import replace

from pysb_kernel.batch import notebook_file
from pysb_kernel.batch.bundle import Bundle
from pysb_kernel.batch.errors import BadInput
from pysb_kernel.batch.grading.pytest_runner import PytestRunner
from pysb_kernel.batch.grading.sandbox import Sandbox
from pysb_kernel.batch.job import DATA, TESTS, CheckJob, GradeJob, Outcome, Scratch
from pysb_kernel.batch.rows import total
from pysb_providers.errors import ProviderError


def check_tests(job: CheckJob, files: Bundle, scratch: Scratch) -> Outcome:
    files.part(TESTS).unpack(scratch.closed)
    runner = PytestRunner(None, job.timeout)
    runner.run(scratch.closed, job.target)
    if runner.problems:
        raise BadInput("\n".join(runner.problems).replace(f"{scratch.closed}/", ""))
    questions = {question.name: question.points for question in runner.questions.values()}
    return Outcome({"status": "ok", "questions": questions})


def mark_submission(job: GradeJob, files: Bundle, scratch: Scratch) -> Outcome:
    cells, notes = _cells(job)
    files.part(TESTS).unpack(scratch.closed)
    files.part(DATA).unpack(scratch.open)
    resolver = scratch.resolver(job.settings, is_staged=True)
    if (profile := resolver.default()).state == "fork":
        # It would forget each definition as soon as it was made.
        resolver.settings = replace(resolver.settings, default=replace(profile, state="private"))
    with closing(Sandbox(resolver)) as sandbox:
        try:
            sandbox.load(cells, job.load_timeout, as_module=not job.is_notebook)
        except ProviderError as error:
            return Outcome.unfinished("error", str(error))
        runner = PytestRunner(sandbox, job.timeout)
        runner.run(scratch.closed, job.target)
    if runner.problems or runner.marks.keys() != job.questions.keys():
        changed = "The tests that ran are not those that were listed. Give each a fixed id."
        return Outcome.unfinished("error", "\n".join(runner.problems) or changed)
    tests = [runner.marks[name] for name in job.questions]
    marks = {"status": "marked", "points": total(test["points"] for test in tests), "tests": tests}
    facts = {"provider": sandbox.provider, "notes": notes} | sandbox.tally.to_json()
    return Outcome(marks | facts)


def _cells(job: GradeJob) -> tuple[list[tuple[int, str]], list[str]]:
    if job.is_notebook:
        notebook = notebook_file.parse(job.content)
        return [(n, cell["source"]) for n, cell in notebook.code_cells()], notebook.notes
    try:
        source = importlib.util.decode_source(job.content)
    except (SyntaxError, LookupError, ValueError) as error:
        raise BadInput(f"It is not Python text: {error}. Save it as UTF-8.") from None
    if not source.strip():
        raise BadInput("The file is empty.")
    return [(1, source)], []

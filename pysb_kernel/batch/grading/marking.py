"""What a runner does with a grading job: check the teacher's tests, or mark one submission."""

import importlib.util
import posixpath
from contextlib import closing
from dataclasses import replace

from pysb_kernel.batch.bundle import Bundle
from pysb_kernel.batch.errors import BadInput
from pysb_kernel.batch.grading import layout, sources
from pysb_kernel.batch.grading.pytest_runner import PytestRunner
from pysb_kernel.batch.grading.sandbox import Sandbox
from pysb_kernel.batch.job import DATA, TESTS, CheckJob, GradeJob, Outcome, Scratch
from pysb_kernel.batch.rows import total
from pysb_providers.errors import ProviderError

_NO_INPUT = "It reads input as it loads, and {given}, so loading stopped there."


def check_tests(job: CheckJob, files: Bundle, scratch: Scratch) -> Outcome:
    files.part(TESTS).unpack(scratch.closed)
    runner = PytestRunner(None, job.timeout, {})
    runner.run(scratch.closed, job.target)
    if runner.problems:
        raise BadInput("\n".join(runner.problems).replace(f"{scratch.closed}/", ""))
    questions = {question.name: question.points for question in runner.questions.values()}
    return Outcome({"status": "ok", "questions": questions, "fixtures": runner.fixtures})


def mark_submission(job: GradeJob, files: Bundle, scratch: Scratch) -> Outcome:
    handed_in, tests = _without_shadowing(layout.arrange(job.submission.files)), files.part(TESTS)
    code = _code_to_load(job, handed_in, tests)
    tests.unpack(scratch.closed)
    files.part(DATA).unpack(scratch.open)
    resolver = scratch.resolver(job.settings, is_staged=True)
    if (profile := resolver.default()).state == "fork":
        # It would forget each definition as soon as it was made.
        resolver.settings = replace(resolver.settings, default=replace(profile, state="private"))
    with closing(Sandbox(resolver)) as sandbox:
        try:
            sandbox.load(handed_in, code, job.load_timeout, job.stdin)
        except ProviderError as error:
            return Outcome.unfinished("error", str(error))
        runner = PytestRunner(sandbox, job.timeout, handed_in)
        runner.run(scratch.closed, job.target)
    if runner.problems or runner.marks.keys() != job.questions.keys():
        changed = "The tests that ran are not those that were listed. Give each a fixed id."
        return Outcome.unfinished("error", "\n".join(runner.problems) or changed)
    notes = _notes(job, code, handed_in, sandbox)
    marks = [runner.marks[name] for name in job.questions]
    if not any(test["points"] for test in marks):
        _check_imports(code, sandbox)
    row = {"status": "marked", "points": total(test["points"] for test in marks), "tests": marks}
    return Outcome(row | {"provider": sandbox.provider, "notes": notes} | sandbox.tally.to_json())


def _without_shadowing(files: layout.Files) -> layout.Files:
    """A lone file may be called anything, even after the library that it imports."""
    (path, content), *others = layout.distinct_code(files).items()
    module = sources.module_of(path)
    if others or not (module.isidentifier() and importlib.util.find_spec(module)):
        return files
    kept = {name: data for name, data in files.items() if not sources.code_name(name)}
    return kept | {
        posixpath.join(posixpath.dirname(path), f"my_{posixpath.basename(path)}"): content
    }


def _code_to_load(job: GradeJob, files: layout.Files, tests: Bundle) -> list[layout.Code]:
    if job.loads:
        return layout.choose(files, tests.files, job.main)
    for path, content in (code := layout.distinct_code(files)).items():
        if content.strip() or len(code) == 1:  # How a file was saved must not cost marks.
            layout.read_code(path, content, len(code) > 1)
    return []


def _notes(
    job: GradeJob, code: list[layout.Code], files: layout.Files, sandbox: Sandbox
) -> list[str]:
    notes = [note for one in code for note in one.notes]
    if code and len(layout.distinct_code(files)) > 1:
        notes.append(f"Of its files, {' and '.join(one.path for one in code)} was loaded.")
    if any("cell" in error and error["ename"] == "EOFError" for error in sandbox.tally.errors):
        note = _NO_INPUT.format(given="was given too little" if job.stdin else "was given none")
        if sandbox.has_missed_a_name:
            raise BadInput(
                f"{note} Give it some with --stdin, or put that code under a main guard."
            )
        notes.append(note)
    return notes


def _check_imports(code: list[layout.Code], sandbox: Sandbox) -> None:
    """A file that was parted from its helper, or a package that this machine lacks, is no zero."""
    for error in sandbox.tally.errors if code and sandbox.has_missed_a_name else ():
        if "cell" in error and error["ename"] == "ModuleNotFoundError":
            raise BadInput(
                f"Loading stopped at an import: {error['evalue']}. If that is one of the "
                "student's files, mark with --per folder. If it is a package, install it."
            )

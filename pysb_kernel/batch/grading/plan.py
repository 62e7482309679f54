"""Turns the arguments of `pysb-kernel grade` into jobs."""

import importlib.util
import os
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pysb_kernel.batch import inputs
from pysb_kernel.batch.bundle import Bundle
from pysb_kernel.batch.errors import BadInput, BatchError
from pysb_kernel.batch.grading import archives, feedback, reports, submissions
from pysb_kernel.batch.grading.submissions import Submission
from pysb_kernel.batch.inputs import Input
from pysb_kernel.batch.job import DATA, TESTS, CheckJob, GradeJob, Order, Row
from pysb_kernel.batch.pool import RunnerPool
from pysb_kernel.batch.result_store import ResultStore
from pysb_kernel.batch.rows import Tally, total
from pysb_kernel.batch.run_batch import (
    Fingerprint,
    Options,
    Rows,
    fingerprint_of,
    output_paths,
    warn,
)
from pysb_kernel.batch.settings import BatchSettings
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import is_profile_name, lies_in
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session.plan import needs_source
from pysb_providers.links import real_path

DEFAULT_PROFILE = "untrusted"
#: For a profile that sets none of its own.
DEFAULT_SECONDS = 30.0
DEFAULT_MEMORY = 2 * 10**9


@dataclass(frozen=True)
class Marking:
    data: Sequence[Path] = ()
    timeout: float | None = None
    load_timeout: float | None = None
    main: str | None = None
    stdin: str = ""
    per: str = "file"
    feedback: Path | None = None  # a real path
    assignment: str | None = None


class GradePlan:
    kind = "grade"

    def __init__(
        self, tests: Path, named: Sequence[Path], options: Options, marking: Marking
    ) -> None:
        data = marking.data
        _check_arguments(tests, data, options)
        self._tests = tests = tests.resolve()
        self._marking = marking
        teachers = {str(p.resolve()) for p in (tests, *data, options.out, marking.feedback) if p}
        found = submissions.find(named, marking.per, teachers)
        self.inputs: Sequence[Input] = [one for one in found if one.path != str(tests)]
        if not self.inputs:
            raise BatchError("There is no .ipynb or .py file in the folders that you named.")
        for one in self.inputs:
            # Any student's file there that was not named would be run as a test, unconfined.
            if lies_in(one.path, {str(tests)}):
                raise BatchError(
                    f"{one.path} lies in the folder of the tests, whose files run outside the "
                    "sandbox. Give the tests a folder of their own, or name their file."
                )
        hidden = self._hidden(named, options.out)
        self._files = _pack(tests, data, hidden)
        self._settings = _resolve(tests if tests.is_dir() else tests.parent, options, hidden)
        seconds = self._settings.default.language.effective().timeout or DEFAULT_SECONDS
        self._target = "." if tests.is_dir() else tests.name
        self._timeout = marking.timeout or seconds
        self._load_timeout = marking.load_timeout or seconds
        self._loads = True
        self._questions: dict[str, float] = {}

    def _hidden(self, named: Sequence[Path], out: Path) -> frozenset[str]:
        if overwritten := {str(out / name) for name in reports.NAMES} & {
            one.path for one in self.inputs
        }:
            raise BatchError(f"A report would overwrite {min(overwritten)}. Name another --out.")
        folders = {str(path.resolve()) for path in named if path.is_dir()}
        # A link is never opened, so a student cannot use one to have something else hidden.
        files = {str(path.parent.resolve() / path.name) for path in named if not path.is_dir()}
        if pages := self._marking.feedback:
            if lies_in(str(self._tests), {str(pages)}) or pages == out:
                raise BatchError("--feedback is for students. Give it a folder of its own.")
            files.add(str(pages))
        outputs = output_paths(out, [str(self._tests)], reports.NAMES)
        compiled = str(self._tests.parent / "__pycache__")
        return frozenset({str(self._tests), compiled, *folders, *files, *outputs})

    def prepare(self, pool: RunnerPool) -> None:
        check = Order("", CheckJob(self._target, self._timeout), self._files)
        ((_, outcome),) = pool.perform([check])
        if outcome.row["status"] != "ok":
            message = outcome.row["message"]
            if "ModuleNotFoundError" in message and self._target != ".":
                message += "\nTo let the tests import files beside them, name their folder."
            raise BatchError(f"The tests in {self._tests} cannot be used.\n{message}")
        self._questions, used = outcome.row["questions"], outcome.row["fixtures"]
        # With none of ours in sight, a test may still ask for one as it runs.
        self._loads = "program" not in used or bool(used & {"submission", "evaluate"})
        if "program" in used and needs_source(self._settings.default.language):
            raise BatchError(
                f'The profile "{self._settings.default.name}" has language rules (eval-*, '
                "python-import or python-api), which cannot hold in the new process that the "
                "fixture `program` starts. Remove them, or test functions instead."
            )

    def order(self, one: Submission) -> tuple[Order, Fingerprint]:
        job = GradeJob(
            target=self._target,
            timeout=self._timeout,
            submission=Bundle(archives.contents(one.members)),
            loads=self._loads,
            main=self._marking.main,
            stdin=self._marking.stdin,
            settings=self._settings,
            load_timeout=self._load_timeout,
            questions=self._questions,
        )
        digests = (each.digest for each in (job.submission, self._files, self._settings))
        options = job.timeout, job.load_timeout, job.main, job.stdin
        fingerprint = fingerprint_of(b"", one.path, *digests, *options)
        return Order(one.name, job, self._files), lambda _: fingerprint

    def blank_row(self) -> Row:
        row = {"message": None, "points": None, "possible": total(self._questions.values())}
        return row | {"tests": [], "provider": None, "notes": []} | Tally().to_json()

    def write_reports(self, results: ResultStore, rows: Rows, head: Row) -> None:
        head = head | {"profile": self._settings.default.name}
        title = self._marking.assignment or self._tests.stem
        reports.write(results, rows, head, self._questions, title)
        if self._marking.feedback:
            feedback.write(self._marking.feedback, rows())


def _check_arguments(tests: Path, data: Sequence[Path], options: Options) -> None:
    # On a cluster, pytest runs on the Dask workers.
    for package in ["jinja2"] if options.scheduler else ["jinja2", "pytest"]:
        if not importlib.util.find_spec(package):
            cure = f'{sys.executable} -m pip install "pysb-kernel[grade]"'
            raise BatchError(f"Grading needs {package}: {cure}")
    for path in (tests, *data):
        if not path.exists():
            raise BatchError(f"{path} does not exist.")
    if not tests.is_dir() and tests.suffix != ".py":
        raise BatchError(f"{tests} is not a pytest file. Name the tests before the submissions.")


def _resolve(folder: Path, options: Options, hidden: frozenset[str]) -> BatchSettings:
    """The profile file is the teacher's: one beside a submission is never read."""
    pin = options.profile or os.environ.get("PYSB_PROFILE") or DEFAULT_PROFILE
    settings = BatchSettings.of(
        ProfileResolver(folder, os.environ, config=options.config, pin=pin, looks_above=False),
        hidden,
    )
    warn(settings.warnings)

    def for_grading(profile: Profile) -> Profile:
        # Each job puts a folder that holds only the data in the place of this one.
        files = profile.files
        if not files.access(settings.folder).level:
            files = replace(files, read_only=files.read_only | {settings.folder})
        limits = replace(profile.limits, memory=profile.limits.memory or DEFAULT_MEMORY)
        return replace(profile, files=files, limits=limits)

    return settings.each(for_grading)


def _pack(tests: Path, data: Sequence[Path], hidden: Collection[str]) -> Bundle:
    sources: dict[str, Path] = {}
    if tests.is_dir():
        sources |= {f"{TESTS}/{p.relative_to(tests)}": p for p in _files_in(tests, hidden)}
    else:
        sources[f"{TESTS}/{tests.name}"] = tests
    for named in data:
        root = named.resolve()
        if str(root) in hidden:
            raise BatchError(f"--data {named} would give away tests, submissions or marks.")
        for path in _files_in(root, hidden) if root.is_dir() else [root]:
            name = f"{DATA}/{Path(Path(os.path.abspath(named)).name, path.relative_to(root))}"
            if sources.setdefault(name, path) != path:
                raise BatchError(f"--data: {path} and {sources[name]} have one name. Rename one.")
    try:
        return Bundle.pack({n: p for n, p in sources.items() if not is_profile_name(p.name)})
    except BadInput as problem:
        raise BatchError(f"The tests and the data cannot be copied: {problem}.") from None


def _files_in(folder: Path, hidden: Collection[str]) -> Iterator[Path]:
    """A link may not bring along what is hidden outside `folder`."""
    for path in inputs.walk(folder, hidden):
        real = real_path(path)
        others = {one for one in hidden if not lies_in(str(folder), {one})}
        if path.is_file() and not (path.is_symlink() and lies_in(real, others)):
            yield path

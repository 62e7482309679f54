"""Turns the arguments of `pysb-kernel grade` into jobs."""

import importlib.util
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pysb_kernel.batch import inputs
from pysb_kernel.batch.bundle import Bundle
from pysb_kernel.batch.errors import BadInput, BatchError
from pysb_kernel.batch.grading import reports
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

DEFAULT_PROFILE = "untrusted"
#: For a profile that sets none of its own.
DEFAULT_SECONDS = 30.0
DEFAULT_MEMORY = 2 * 10**9

_SUFFIXES = (".ipynb", ".py")
_ARCHIVES = (".zip", ".tar", ".tgz", ".7z", ".rar")


class GradePlan:
    kind = "grade"

    def __init__(
        self,
        tests: Path,
        submissions: Sequence[Path],
        options: Options,
        *,
        data: Sequence[Path] = (),
        timeout: float | None = None,
        load_timeout: float | None = None,
    ) -> None:
        _check_arguments(tests, data, options)
        self._tests = tests = tests.resolve()
        teachers = {str(path.resolve()) for path in (tests, *data, options.out)}
        found = _find(submissions, teachers)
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
        hidden = self._hidden(submissions, options.out)
        self._files = _pack(tests, data, hidden)
        self._settings = _resolve(tests if tests.is_dir() else tests.parent, options, hidden)
        seconds = self._settings.default.language.effective().timeout or DEFAULT_SECONDS
        self._target = "." if tests.is_dir() else tests.name
        self._timeout, self._load_timeout = timeout or seconds, load_timeout or seconds
        self._questions: dict[str, float] = {}

    def _hidden(self, submissions: Sequence[Path], out: Path) -> frozenset[str]:
        if overwritten := {str(out / name) for name in reports.NAMES} & {
            one.path for one in self.inputs
        }:
            raise BatchError(f"A report would overwrite {min(overwritten)}. Name another --out.")
        folders = {str(path.resolve()) for path in submissions if path.is_dir()}
        # A link is never opened, so a student cannot use one to have something else hidden.
        files = {one.path for one in self.inputs if not lies_in(one.path, folders)}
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
        self._questions = outcome.row["questions"]

    def order(self, one: Input) -> tuple[Order, Fingerprint]:
        content = inputs.read(one.path, follow_link=False)
        if not one.name.lower().endswith(_SUFFIXES):
            raise BadInput("A submission must be an .ipynb or a .py file. Unpack or rename it.")
        job = GradeJob(
            target=self._target,
            timeout=self._timeout,
            content=content,
            is_notebook=one.name.lower().endswith(".ipynb"),
            settings=self._settings,
            load_timeout=self._load_timeout,
            questions=self._questions,
        )
        facts = (
            one.path,
            self._files.digest,
            self._settings.digest,
            self._timeout,
            self._load_timeout,
        )
        return Order(one.name, job, self._files), lambda _: fingerprint_of(content, *facts)

    def blank_row(self) -> Row:
        row = {"message": None, "points": None, "possible": total(self._questions.values())}
        return row | {"tests": [], "provider": None, "notes": []} | Tally().to_json()

    def write_reports(self, results: ResultStore, rows: Rows, head: Row) -> None:
        reports.write(
            results, rows, head | {"profile": self._settings.default.name}, self._questions
        )


def _find(submissions: Sequence[Path], skip: Collection[str]) -> list[Input]:
    """Leave nobody out: a file that may be someone's only work gets a row, if only to say why."""
    roots = {path.resolve() for path in submissions if path.is_dir()}
    code = (p for root in roots for p in inputs.walk(root, skip) if p.suffix.lower() in _SUFFIXES)
    with_code = {folder for path in code for folder in path.parents}

    def is_input(path: Path) -> bool:
        if any(suffix.lower() in _SUFFIXES + _ARCHIVES for suffix in path.suffixes):
            return True
        # Beside a student's code it is data. Each folder just below a root may be a student's.
        own = next((folder for folder in path.parents if folder.parent in roots), None)
        return own is not None and own not in with_code

    return inputs.find(submissions, is_input, skip)


def _check_arguments(tests: Path, data: Sequence[Path], options: Options) -> None:
    # On a cluster, pytest runs on the Dask workers.
    for package in ["jinja2"] if options.scheduler else ["jinja2", "pytest"]:
        if not importlib.util.find_spec(package):
            raise BatchError(f'Grading needs {package}: pip install "pysb-kernel[grade]"')
    for path in (tests, *data):
        if not path.exists():
            raise BatchError(f"{path} does not exist.")
    if not tests.is_dir() and tests.suffix != ".py":
        raise BatchError(f"{tests} is not a pytest file. Name the tests before the submissions.")


def _resolve(folder: Path, options: Options, hidden: frozenset[str]) -> BatchSettings:
    """The profile file is the teacher's: one beside a submission is never read."""
    pin = options.profile or os.environ.get("PYSB_PROFILE") or DEFAULT_PROFILE
    settings = BatchSettings.of(
        ProfileResolver(folder, os.environ, config=options.config, pin=pin), hidden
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
        real = os.path.realpath(path)
        others = {one for one in hidden if not lies_in(str(folder), {one})}
        if path.is_file() and not (path.is_symlink() and lies_in(real, others)):
            yield path

"""Turns the arguments of `pysb-kernel run` into jobs, and their rows into `report.json`."""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pysb_kernel.batch import inputs
from pysb_kernel.batch.bundle import Bundle
from pysb_kernel.batch.data_stamps import DataStamps
from pysb_kernel.batch.errors import BadInput, BatchError
from pysb_kernel.batch.inputs import Input
from pysb_kernel.batch.job import WRITTEN_SUFFIX, NotebookJob, Order, Row
from pysb_kernel.batch.pool import RunnerPool
from pysb_kernel.batch.result_store import ResultStore, json_report
from pysb_kernel.batch.rows import Tally
from pysb_kernel.batch.run_batch import (
    Fingerprint,
    Options,
    Rows,
    fingerprint_of,
    output_paths,
    warn,
)
from pysb_kernel.batch.settings import BatchSettings
from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.policy.files import FilePolicy, decide
from pysb_kernel.policy.operations import File, Operation
from pysb_kernel.policy.protected import is_profile_name, lies_in
from pysb_kernel.profiles.protected_paths import find_protected
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_providers.links import real_path

REPORT = "report.json"


class RunPlan:
    kind = "run"

    def __init__(
        self, paths: Sequence[Path], options: Options, *, timeout: float, allow_errors: bool
    ) -> None:
        self.inputs: Sequence[Input] = inputs.find(paths, _is_notebook, skip={str(options.out)})
        if not self.inputs:
            raise BatchError("There is no .ipynb file in the folders that you named.")
        self._options = options
        self._job_options = timeout, allow_errors
        self._real_inputs = inputs.real_paths(self.inputs)
        self._taken = self._real_inputs | {one.path for one in self.inputs}
        if str(options.out / REPORT) in self._taken:
            raise BatchError(f"{REPORT} would overwrite an input. Name another --out.")
        folders = dict.fromkeys(os.path.dirname(one.path) for one in self.inputs)
        names = [one.result_name + end for one in self.inputs for end in ("", WRITTEN_SUFFIX)]
        outputs = output_paths(options.out, folders, [REPORT, *names])
        self._hidden = self._real_inputs | outputs
        self._settings = {folder: self._resolve(folder) for folder in folders}
        self._check_profiles()
        self._files = functools.lru_cache(maxsize=1)(self._pack)
        self._stamps = DataStamps(self._hidden | self._taken)

    def _resolve(self, folder: str) -> BatchSettings | ProfileError:
        options = self._options
        resolver = ProfileResolver(
            Path(folder), os.environ, config=options.config, pin=options.profile
        )
        try:
            return BatchSettings.of(resolver, self._hidden)
        except ProfileError as error:
            return error

    def _valid(self, folder: str) -> BatchSettings:
        if isinstance(settings := self._settings[folder], ProfileError):
            raise BadInput(f"Its profile file is invalid.\n{settings}")
        return settings

    def _check_profiles(self) -> None:
        """One folder's invalid file costs only its own notebooks."""
        settings = [one for one in self._settings.values() if isinstance(one, BatchSettings)]
        if not settings:
            raise next(one for one in self._settings.values() if isinstance(one, ProfileError))
        warn(warning for one in settings for warning in one.warnings)

    @property
    def has_invalid_profile(self) -> bool:
        return any(isinstance(one, ProfileError) for one in self._settings.values())

    def prepare(self, pool: RunnerPool) -> None:
        pass

    def order(self, one: Input) -> tuple[Order, Fingerprint]:
        content = inputs.read(one.path, follow_link=True)
        self._check_destination(one)
        settings = self._valid(os.path.dirname(one.path))
        files = self._files(settings.folder) if self._options.scheduler else None
        if isinstance(files, BadInput):
            raise BadInput(str(files))
        own = replace(settings, hidden=settings.hidden - {real_path(one.path)})
        job = NotebookJob(content, own, *self._job_options)
        fixed = fingerprint_of(content, one.path, settings.digest, self._job_options)
        return Order(one.name, job, files), lambda time: fixed + self._stamps.of(settings, time)

    def _check_destination(self, one: Input) -> None:
        destination = self._options.out / one.result_name
        if str(destination) in self._taken:
            raise BadInput(f"Its result would overwrite the input {destination}. Change --out.")
        if one.result_name != one.name and any(one.result_name == o.name for o in self.inputs):
            raise BadInput(f"Its result would overwrite another's, {destination}. Rename it.")

    def _pack(self, folder: str) -> Bundle | BadInput:
        """The files below `folder` that some cell of its notebooks may read."""
        settings = self._valid(folder)
        protected = find_protected(folder, os.environ)
        protected = replace(protected, unreadable=protected.unreadable | settings.hidden)
        policies = [
            FilePolicy(profile.name, profile.files, protected) for profile in settings.profiles
        ]

        def is_readable(path: Path) -> bool:
            reading = Operation("read", files=(File(real_path(path)),))
            is_open = any(decide(policy, reading) is None for policy in policies)
            return is_open and path.is_file() and not is_profile_name(path.name)

        try:
            paths = (p for root in _exposed_in(settings) for p in _files_in(root, settings.hidden))
            return Bundle.pack({str(p.relative_to(folder)): p for p in paths if is_readable(p)})
        except (BadInput, OSError) as problem:
            return BadInput(
                f"The files in its folder cannot go to the cluster: {problem}. "
                "Use a profile that exposes or ignores just what is needed."
            )

    def blank_row(self) -> Row:
        unknown = dict.fromkeys(("message", "output", "profile", "provider"))
        return unknown | {"cells_run": 0, "notes": []} | Tally().to_json()

    def write_reports(self, results: ResultStore, rows: Rows, head: Row) -> None:
        results.write(REPORT, json_report(head, "notebooks", rows()))


def _is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def _exposed_in(settings: BatchSettings) -> list[Path]:
    exposed = {path for profile in settings.profiles for path in profile.files.exposed}
    inside = {path for path in exposed if lies_in(path, {settings.folder})}
    return sorted(
        map(Path, inside | ({settings.folder} if lies_in(settings.folder, exposed) else set()))
    )


def _files_in(root: Path, hidden: frozenset[str]) -> list[Path]:
    return list(inputs.walk(root, hidden)) if root.is_dir() else [root]

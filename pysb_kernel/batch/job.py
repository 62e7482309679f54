"""One notebook's or submission's work, as data that can be sent to another process."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pysb_kernel.batch.bundle import Bundle
from pysb_kernel.batch.settings import BatchResolver, BatchSettings

Row = dict[str, Any]

TESTS, DATA = "tests", "data"  # the two folders in a grading job's files
WRITTEN_SUFFIX = ".files"  # after a result's name, for the folder of `Outcome.written`


class Outcome(NamedTuple):
    row: Row
    document: bytes | None = None  # the executed notebook
    written: Bundle = Bundle()  # what it wrote in a copy of its folder

    @classmethod
    def unfinished(cls, status: str, message: str) -> "Outcome":
        """`invalid` blames the input. `error` does not, so a resumed batch tries it again."""
        return cls({"status": status, "message": message})


@dataclass(frozen=True)
class Scratch:
    """Empty folders that are removed after the job."""

    open: Path  # may stand in for the notebook's folder
    closed: Path  # its parent holds every job's, and is to be hidden from the sandbox

    def resolver(self, settings: BatchSettings, *, is_staged: bool) -> BatchResolver:
        """`is_staged`: the open folder stands in for the notebook's."""
        settings = replace(settings, hidden=settings.hidden | {str(self.closed.parent)})
        if is_staged:
            settings = settings.moved_to(self.open)
        return BatchResolver(settings, os.environ, is_staged=is_staged)


class Job:
    #: `function(job, files, scratch)` gives the Outcome, or raises BadInput. It is named and not
    #: imported, since only a runner needs the engine, nbformat and pytest, which load slowly.
    function: ClassVar[str]


@dataclass(frozen=True)
class NotebookJob(Job):
    """With files, it runs in a copy of the notebook's folder; with none, in the folder itself."""

    function = "pysb_kernel.batch.notebooks.execution:run_notebook"
    content: bytes
    settings: BatchSettings
    timeout: float
    allow_errors: bool


@dataclass(frozen=True)
class CheckJob(Job):
    function = "pysb_kernel.batch.grading.marking:check_tests"
    target: str  # what pytest is given, below TESTS
    timeout: float


@dataclass(frozen=True)
class GradeJob(CheckJob):
    function = "pysb_kernel.batch.grading.marking:mark_submission"
    submission: Bundle
    loads: bool  # whether any test needs its functions or variables
    main: str | None
    stdin: str
    settings: BatchSettings
    load_timeout: float
    questions: Mapping[str, float]


class Order(NamedTuple):
    name: str
    job: Job
    files: Bundle | None = None  # apart from the job, since many jobs share them

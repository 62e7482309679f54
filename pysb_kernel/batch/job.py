"""One notebook's or submission's work, as a value that can be sent to another process."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pysb_kernel.batch.bundle import Bundle

Row = dict[str, Any]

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


class Job(ABC):
    @abstractmethod
    def preload(self) -> None:
        """Import what `perform` needs. Each job's process is forked from the one that did this."""

    @abstractmethod
    def perform(self, files: Bundle | None, scratch: Scratch) -> Outcome:
        """Runs in a process of its own. Raises BadInput."""


class Order(NamedTuple):
    name: str
    job: Job
    files: Bundle | None = None  # apart from the job, since many jobs share them

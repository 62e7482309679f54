"""A step is a cell that can be undone. A mark is a state that a program can return to."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pysb_kernel.session.copies import Copies, Parked
from pysb_kernel.session.pool import Member, WorkerKey
from pysb_kernel.session.worker import Worker
from pysb_kernel.store.journal.changes import Change
from pysb_kernel.wire.frames import Message

IN_A_BURST = "it ran so soon after the cell before it that the two can only be undone together"
NOT_COPIED = "no copy of the variables could be made: "

#: For each worker that a step visited, its variables, or why there is no copy of them.
Variables = dict[Worker, Parked | str]


@dataclass(eq=False)
class Step:
    id: int
    cell_id: str | None
    count: int
    line: str
    profile: str
    #: So many cells wait behind it that it will be past undoing, unless one of them fails.
    is_in_a_burst: bool = False
    before: Variables = field(default_factory=dict)
    after: Variables = field(default_factory=dict)  # only while it can be redone
    files_before: int = 0  # positions in the journal
    files_after: int = 0
    changes: list[Change] = field(default_factory=list)
    #: What it did outside the sandbox, which no undo takes back.
    effects: list[str] = field(default_factory=list)
    barred: str | None = None  # why it can never be undone, nor any step before it
    crashed: bool = False

    def can_do_without(self, copies: Copies) -> bool:
        """Whether a crash would cost so little more that a slow fork is not worth its time."""
        is_behind = copies.latest is not None and not copies.is_current
        return self.is_in_a_burst and is_behind and copies.take_too_long

    def note_crash(self) -> None:
        self.crashed = True

    def bar(self, why: str) -> None:
        self.barred = self.barred or why
        release(self.before)
        release(self.after)


@dataclass(eq=False)
class Mark:
    id: int
    members: dict[WorkerKey, Member]
    variables: Variables
    files: int
    steps: list[Step]  # those that led to it
    dropped: str | None = None


@dataclass(frozen=True)
class Restored:
    """What an undo, a redo or a rewind did."""

    changes: list[Change]
    lost: list[str]  # what it could not take back or keep, in sentences
    steps: list[int]

    def to_json(self) -> Message:
        changes = [change.to_json() for change in self.changes]
        return {"changes": changes, "lost": self.lost, "steps": self.steps}


def held(kept: Parked | str) -> Parked | str:
    return kept.hold() if isinstance(kept, Parked) else kept


def release(variables: Variables) -> None:
    while variables:
        if isinstance(kept := variables.popitem()[1], Parked):
            kept.release()


def why_gone(variables: Variables) -> str | None:
    reasons = (kept if isinstance(kept, str) else kept.gone for kept in variables.values())
    return next(filter(None, reasons), None)


def losses(variables: Variables) -> list[str]:
    """What going to these copies ends. The names are the worker's own word."""
    lost: list[str] = []
    for worker, kept in variables.items():
        if threads := worker.process.threads:
            lost.append(f"Threads do not carry on: {', '.join(threads)}.")
        if worker.process.has_children:
            lost.append("Child processes do not carry on.")
        if isinstance(kept, Parked) and kept.connections:
            lost.append(f"Open connections and listeners are closed ({kept.connections:,}).")
    return unique(lost)


def unique(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(texts))

"""Which cells can be undone and redone, and the marks. `restoring` moves the workers there."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count

from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.wording import printable
from pysb_kernel.session.journal import Journal
from pysb_kernel.session.requests import Cell, Requester, UndoError
from pysb_kernel.session.steps import (
    NOT_COPIED,
    Mark,
    Step,
    Variables,
    losses,
    release,
    unique,
    why_gone,
)
from pysb_kernel.wire.frames import Message

DEFAULT_DEPTH = 10
#: Each copy is a process, and the host and the broker hold a few descriptors for it.
MAX_DEPTH = MAX_MARKS = 100
MAX_LISTED = 200
_LINE_LENGTH = 100


class Timeline:
    def __init__(self, journal: Journal, on_change: Callable[[], None]) -> None:
        self.journal = journal
        self.done: list[Step] = []  # those that led to the present, oldest first
        self.undone: list[Step] = []  # those that can be redone, the next one last
        self.marks: dict[int, Mark] = {}
        self.depth = 0
        self.has_had_steps = False
        self._on_change = on_change
        self._listed: list[Step] = []
        self._has_met_a_person = False
        self._step_ids, self._mark_ids = count(1), count(1)
        self._last_mark_id = 0

    def begin(
        self, cell: Cell, requester: Requester, number: int, profiles: Sequence[Profile]
    ) -> Step | None:
        """`profiles` are the cell's own, then the one that it has if it selects none."""
        if cell.silent or not cell.store_history or not (cell.source.strip() or cell.call):
            return None
        # A program's cell in a person's kernel must not cost them their timeline.
        self._has_met_a_person |= requester.person
        chosen = (profile.undo for profile in profiles if profile.undo is not None)
        self.depth = min(next(chosen, DEFAULT_DEPTH * self._has_met_a_person), MAX_DEPTH)
        if not self.depth:
            self.bar_all(f'a later cell ran under "{profiles[0].name}", which has undo: 0')
            return None
        text = f"{cell.call.name}(...)" if cell.call else cell.source.lstrip()
        line = printable(text[: 2 * _LINE_LENGTH].partition("\n")[0], _LINE_LENGTH)
        step = Step(next(self._step_ids), cell.cell_id, number, line, profiles[0].name)
        step.is_in_a_burst = cell.queued >= self.depth
        return step

    def add(self, step: Step) -> None:
        self.has_had_steps = True
        self._end_redo()
        self.done = [*self.done[1 - MAX_LISTED :], step]
        self._listed.append(step)
        recent = {*self._listed[-self.depth :], *self.done[-self.depth :]}
        for age, old in enumerate(reversed(self._listed)):
            if not old.barred and (old not in recent or age >= MAX_LISTED):
                old.bar(f"only the last {self.depth:,} cells can be undone")
        del self._listed[:-MAX_LISTED]
        self.changed()

    def bar_all(self, why: str) -> None:
        if open_steps := [step for step in self._listed if not step.barred]:
            self._end_redo()
            for step in open_steps:
                step.bar(why)
            self.changed()

    def _end_redo(self) -> None:
        while self.undone:
            release(self.undone.pop().after)

    def go_to(self, mark: Mark) -> None:
        self._end_redo()
        self.done = list(mark.steps)

    def changed(self) -> None:
        self.journal.retain(set(self._positions()))
        self._on_change()

    def _positions(self) -> Iterator[int]:
        yield from (mark.files for mark in self.marks.values() if not mark.dropped)
        for step in self._listed:
            if not step.barred:
                yield from (step.files_before, step.files_after)

    def clear(self) -> None:
        for mark in list(self.marks.values()):
            self.drop_mark(mark, "the session was reset")
        self.bar_all("the session was reset")
        self.done, self._listed = [], []
        self.changed()

    def new_mark_id(self) -> int:
        self._last_mark_id = next(self._mark_ids)
        return self._last_mark_id

    def add_mark(self, mark: Mark) -> None:
        self.marks[mark.id] = mark
        if len(self.marks) > MAX_MARKS:
            oldest = next(iter(self.marks.values()))
            self.drop_mark(oldest, f"a session keeps only its last {MAX_MARKS} marks")
        self.changed()

    def drop_mark(self, mark: Mark, why: str) -> None:
        if self.marks.get(mark.id) is mark:
            del self.marks[mark.id]
            mark.dropped = why
            release(mark.variables)

    def find_mark(self, mark_id: int) -> Mark:
        if mark := self.marks.get(mark_id):
            return mark
        if 0 < mark_id <= self._last_mark_id:
            raise UndoError("dropped", f"Mark {mark_id} has been dropped.")
        raise UndoError("nothing", f"This session has no mark {mark_id}.")

    def check_mark(self, mark: Mark) -> None:
        name = f"There is no way back to mark {mark.id}"
        if not mark.dropped and self.marks.get(mark.id) is not mark:
            raise UndoError("nothing", f"Mark {mark.id} belongs to another session.")
        self._check(name, mark.dropped or why_gone(mark.variables), mark.files)

    def to_undo(self, step_id: int | None) -> tuple[list[Step], Variables]:
        """The steps from that one on, oldest first, and the variables before them."""
        if not self.done:
            off = "" if self.depth else " Undo is off; set undo in the profile, as in `undo: 10`."
            raise UndoError("nothing", f"There is no cell to undo.{off}")
        steps = self.done[_index(self.done, step_id, "undo") :]
        target = {w: kept for step in reversed(steps) for w, kept in step.before.items()}
        why = next(filter(None, (step.barred for step in steps)), None) or why_gone(target)
        self._check(f"Cell [{steps[0].count}] cannot be undone", why, steps[0].files_before)
        return steps, target

    def to_redo(self, step_id: int | None) -> tuple[list[Step], Variables]:
        """The steps up to that one, oldest first, and the variables after them."""
        if not self.undone:
            raise UndoError("nothing", "There is no undone cell to redo.")
        steps = self.undone[_index(self.undone, step_id, "redo") :][::-1]
        target = {w: kept for step in steps for w, kept in step.after.items()}
        name = f"Cell [{steps[-1].count}] cannot be redone"
        self._check(name, why_gone(target), steps[-1].files_after)
        return steps, target

    def _check(self, what: str, why_no_variables: str | None, files: int) -> None:
        if why_no_variables:
            reason = "cannot-fork" if why_no_variables.startswith(NOT_COPIED) else "dropped"
            raise UndoError(reason, f"{what}, because {why_no_variables.rstrip('.')}.")
        if obstacles := self.journal.obstacles(files):
            raise UndoError("files", f"{what}. {' '.join(obstacles)}")

    def describe(self) -> list[Message]:
        done = set(self.done)
        return [self._describe(step, step in done) for step in self._listed]

    def _describe(self, step: Step, is_done: bool) -> Message:
        why_not, lost = None, step.effects
        try:
            if is_done and not step.barred:
                steps, target = self.to_undo(step.id)
                lost = [*(effect for one in steps for effect in one.effects), *losses(target)]
            elif is_done:
                why_not = f"Cell [{step.count}] cannot be undone, because {step.barred}."
            elif step in self.undone:
                self.to_redo(step.id)
            else:
                why_not = f"Cell [{step.count}] cannot be redone, because the session has moved on."
        except UndoError as error:
            why_not = str(error)
        return {
            "id": step.id,
            "cell_id": step.cell_id,
            "count": step.count,
            "line": step.line,
            "profile": step.profile,
            "changes": [change.to_json() for change in step.changes],
            "undone": not is_done,
            "crashed": step.crashed,
            "can_undo": is_done and not why_not,
            "can_redo": not is_done and not why_not,
            "why_not": why_not,
            "lost": unique(lost),
        }

    def find_step(self, step_id: int) -> Step:
        return self._listed[_index(self._listed, step_id, "show")]


def _index(steps: Sequence[Step], step_id: int | None, verb: str) -> int:
    for index in reversed(range(len(steps))):
        if step_id in (None, steps[index].id):
            return index
    raise UndoError("nothing", f"There is no step {step_id} to {verb}.")

"""The tree of steps, and the position that the files are at. docs/undo-files.md has the format.

A position is a number. A step leads from its parent's position to its own, so a step that is
dropped cuts off all that lies beyond it.
"""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from pysb_kernel.policy.protected import lies_in
from pysb_kernel.store.journal.changes import Change, Version, combine
from pysb_kernel.store.journal.folder import JournalError, JournalFolder
from pysb_kernel.store.journal.replay import Replay
from pysb_kernel.store.journal.steps import Action, Step, StepBuilder, abridged
from pysb_kernel.wire.file_state import Record, State, free_bytes, must_give_way

__all__ = ["History", "JournalError", "Moved"]

#: Past this, steps are dropped, oldest first. The newest stays while the disk has room.
MAX_BYTES = 8 * 2**30
#: This many steps stay for the command, whether or not a mark needs them.
RECENT_STEPS = 10
DROPPED = "Its old files were dropped, to keep the journal small and leave room on the disk."


class Moved(NamedTuple):
    changes: list[Change]
    #: A sentence for each file that was left alone, or that cannot come back.
    lost: list[str]
    #: The labels of the cells that were undone or redone.
    cells: list[str]
    #: The new paths of open files.
    paths: dict[tuple[int, int], str]
    #: For each worker, the dotfiles and notebooks that are its own again, or no longer.
    owned: dict[str, dict[str, bool]]

    def to_json(self) -> Record:
        changes = [change.to_json() for change in self.changes]
        return {"changes": changes, "lost": self.lost, "cells": self.cells}


class History:
    """It has a `disk` once old content is to be kept. Without one, it only counts positions."""

    def __init__(self) -> None:
        self.disk: JournalFolder | None = None
        self.steps: dict[int, Step] = {}
        self.position = self._last = 0
        #: The kept files that nothing needs any more. Removing them may take a while.
        self.rubbish: list[str] = []
        #: Where a move that was killed was going, and how many of its next step's actions are done.
        self.unfinished: tuple[int, int] | None = None
        self._sizes: dict[int, int] = {}
        self._left_as: dict[tuple[int, int], State] = {}

    @classmethod
    def read(cls, disk: JournalFolder) -> "History":
        history = cls()
        history.disk, place = disk, disk.read_position()
        try:
            history.steps = {step.position: step for step in map(_from_json, disk.read_steps())}
            history.position = place["at"]
            history._last = max(place["at"], *history.steps, 0)
            history.unfinished = (place["to"], place["done"]) if "to" in place else None
        except (LookupError, TypeError, ValueError):
            raise JournalError(f"The journal {disk.path} is damaged, and cannot be used.") from None
        return history

    @classmethod
    def recover(cls, disk: JournalFolder) -> "History":
        """Read the journal of a host that has ended, and make a step of what it left unsealed."""
        history, place = cls.read(disk), disk.read_position()
        if history.unfinished:
            return history
        sealed = {name: step for step in history.steps.values() for name in step.logs}
        for name in disk.logs():
            if name in sealed and sealed[name].parent == history.position:
                history.position = sealed[name].position  # It was killed just before it said so.
        if logs := [name for name in disk.logs() if name not in sealed]:
            records = disk.read_logs(logs)
            label = place.get("cell")
            strangers = () if label else _only_held(records)
            builder = StepBuilder(disk.notebook_folder, {}, disk.path, disk.end_of_workers())
            step = builder.build(records, strangers)
            step.label, step.logs = label, logs
            history.add(step, is_kept=True)
        return history

    def add(self, step: Step, *, is_kept: bool) -> None:
        """The step has just happened. If it changed anything, it gets a position of its own."""
        step.parent = step.position = self.position
        if step.actions or step.changes or step.lost:
            self._last += 1
            step.position = self.position = self._last
            step.time = time.time()
            if is_kept:
                self.steps[step.position] = step
                self._store(step)
        self._write_position()
        if self.disk:
            self.disk.remove(step.logs)

    def note_cell(self, label: str | None) -> None:
        """Say which cell is running, if any, for whoever finds the journal after a kill."""
        self._write_position(cell=label)

    def _write_position(self, **more: object) -> None:
        if self.disk:
            self.disk.write_position({"at": self.position, **more})

    def route(self, position: int) -> list[tuple[Step, bool]] | None:
        """Each step on the way there, and whether it is taken forwards. None if one is missing."""
        up, down = self.ancestors(self.position), self.ancestors(position)
        if (up[-1].parent if up else self.position) != (down[-1].parent if down else position):
            return None
        while up and down and up[-1] is down[-1]:
            del up[-1], down[-1]
        return [(step, False) for step in up] + [(step, True) for step in reversed(down)]

    def ancestors(self, position: int) -> list[Step]:
        found = []
        while step := self.steps.get(position):
            found.append(step)
            position = step.parent
        return found

    def next_to(self, *, forwards: bool) -> int:
        """The position after the next cell that changed the person's files, or before the last."""
        position = self.position
        if forwards:
            while later := [key for key, step in self.steps.items() if step.parent == position]:
                if self.steps[position := max(later)].changes:
                    return position
            raise JournalError("There is nothing to redo: no change to a file has been undone.")
        steps = [step for step in self.ancestors(position) if step.changes]
        if cells := [step for step in steps if step.label is not None] or steps:
            return cells[0].parent
        raise JournalError("There is nothing to undo: the journal has no earlier change to a file.")

    def move(
        self, position: int, folder: str | None = None, open_files: Iterable[tuple[int, int]] = ()
    ) -> Moved:
        """`folder` is where the notebook's folder is now, should it have been renamed."""
        if (route := self.route(position)) is None:
            raise JournalError(DROPPED)
        replay = Replay(self.disk.path if self.disk else "", set(open_files), self._left_as)
        done, replay.resumes = (self.unfinished[1], True) if self.unfinished else (0, False)
        changes, lost = [], []
        owned: dict[str, dict[str, bool]] = {}
        for step, forwards in route:
            old, new = step.folder, folder or step.folder
            actions = step.actions if forwards else step.actions[::-1]
            for index in range(done, len(actions)):
                self._write_position(to=position, done=index)
                action = actions[index]
                paths = _rebased(action.path, old, new), _rebased(action.to, old, new)
                replay.play(action._replace(path=paths[0], to=paths[1]), forwards=forwards)
            done, self.position = 0, step.position if forwards else step.parent
            step.was_undone = True
            self._sizes.pop(step.position, None)
            lost += step.lost
            for change in step.changes if actions else ():
                sides = (change.old, change.new)[:: 1 if forwards else -1]
                changes.append(Change.between(_rebased(change.path, old, new), *sides))
            for record in step.owned[:: 1 if forwards else -1]:
                own = owned.setdefault(record["by"], {})
                own |= dict.fromkeys(record["lost"], not forwards)
                own |= dict.fromkeys(record["gained"], forwards)
        self.unfinished = None
        self._write_position()
        left = replay.left_alone
        for own in owned.values():
            own |= {path: False for path in own if lies_in(path, left)}
        sentences = [f"{path} was left alone, because {why}." for path, why in left.items()]
        return Moved(
            [change for change in combine(changes) if not lies_in(change.path, left)],
            abridged(sentences) + abridged(lost + replay.warnings),
            [step.label for step, _ in route if step.label is not None],
            replay.paths,
            owned,
        )

    # Bounds

    @property
    def size(self) -> int:
        for number in self.steps.keys() - self._sizes.keys():
            self._sizes[number] = _size(self.steps[number])
        return sum(self._sizes.values())

    def retain(self, positions: Iterable[int]) -> None:
        needed = {step.position for step in self.ancestors(self.position)[:RECENT_STEPS]}
        for position in set(positions):
            needed.update(step.position for step, _ in self.route(position) or ())
        for number in self.steps.keys() - needed:
            self._drop(number)

    def give_way(self) -> None:
        """Drop steps while the journal is too large, or the disk is running short."""
        while self.size > MAX_BYTES and len(self.steps) > 1:
            self._drop(min(self.steps))
        with suppress(OSError):
            free = free_bytes(self.disk.path) if self.disk else 0
            while self.steps and must_give_way(free, size := self.size):
                self._drop(min(self.steps))
                free += size - self.size

    def _drop(self, number: int) -> None:
        step = self.steps.pop(number)
        self._sizes.pop(number, None)
        self.rubbish.append(f"{number}.step")
        for action in step.actions:
            if _keeps_content(action, step):
                self.rubbish += (f"{action.id}.{ending}" for ending in ("inode", "old", "new"))

    def _store(self, step: Step) -> None:
        if self.disk:
            self.disk.write_step(step.position, _to_json(step))


def _keeps_content(action: Action, step: Step) -> bool:
    return action.op in ("removed", "rewritten") or (action.op == "made" and step.was_undone)


def _size(step: Step) -> int:
    """An empty file, too, takes room."""
    kept = [
        action for action in step.actions if _keeps_content(action, step) and not action.is_lost
    ]
    states = [each.state for each in kept] + [each.other for each in kept if step.was_undone]
    return sum(max(state.size, 4096) for state in states if state)


def _only_held(records: list[Record]) -> set[int]:
    return {record["id"] for record in records if record.get("held")}


def _rebased(path: str, old: str, new: str) -> str:
    return new + path[len(old) :] if old != new and path.startswith(f"{old}/") else path


_PLAIN_FIELDS = ("position", "parent", "label", "folder", "time", "lost", "owned", "logs")


def _to_json(step: Step) -> str:
    changes = [
        (change.path, change.old and change.old.state, change.new and change.new.state)
        for change in step.changes
    ]
    plain = {name: getattr(step, name) for name in _PLAIN_FIELDS}
    return json.dumps(plain | {"actions": step.actions, "changes": changes}, separators=(",", ":"))


def _from_json(stored: Record) -> Step:
    step = Step(**{name: stored[name] for name in _PLAIN_FIELDS})
    step.actions = list(map(Action.from_json, stored["actions"]))
    for path, old, new in stored["changes"]:
        sides = (state and Version(State(*state)) for state in (old, new))
        step.changes.append(Change.between(path, *sides))
    return step

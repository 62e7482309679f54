"""Makes a step from the brokers' records and the files as they now are.

A record says how a file was before an operation. So the next record of that file, or else the
disk, says how it was afterwards.
"""

import os
import stat
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pysb_kernel.policy.protected import lies_in
from pysb_kernel.store.journal.changes import Change, Version
from pysb_kernel.store.journal.pins import pinned
from pysb_kernel.wire.file_state import (
    MAX_TEXT_BYTES,
    MAX_TEXTS,
    SMALL_BYTES,
    Record,
    State,
    as_text,
    checksum,
)
from pysb_providers.links import real_path

MAX_NAMED = 20


class Action(NamedTuple):
    """One thing that a step did, with all that is needed to do it again or to reverse it."""

    #: "made", "removed", "moved", "exchanged", "rewritten" (content) or "changed" (status).
    op: str
    #: It begins the names of the kept files: `.inode` for the file itself, `.old` and `.new`.
    id: int
    path: str
    #: The file before the action. None if another program had got to it by the step's end.
    state: State | None
    #: The file afterwards, or the other file of an exchange.
    other: State | None = None
    to: str = ""
    #: The private working folder that it lies in, if any.
    work: str = ""
    #: Whether a worker had it open, and it can come back only as a copy.
    was_open: bool = False
    #: Whether its old content could not be kept.
    is_lost: bool = False
    #: For a move to or from a guarded place: the `shape` of each thing that was moved.
    shapes: Sequence[list[str]] = ()

    @classmethod
    def from_json(cls, row: list[Any]) -> "Action":
        op, number, path, state, other, *rest = row
        return cls(op, number, path, state and State(*state), other and State(*other), *rest)


@dataclass
class Step:
    """All that the workers did to files between two positions."""

    changes: list[Change] = field(default_factory=list)
    #: Why it cannot be undone, or not all of it.
    lost: list[str] = field(default_factory=list)
    position: int = 0
    parent: int = 0
    #: What the cell is called. None for what threads and programs did between cells.
    label: str | None = None
    #: The notebook's folder at that time.
    folder: str = ""
    time: float = 0
    actions: list[Action] = field(default_factory=list)
    #: The records of dotfiles and notebooks that became, or ceased to be, a worker's own.
    owned: list[Record] = field(default_factory=list)
    #: The files of records that it was made from.
    logs: list[str] = field(default_factory=list)
    #: Whether it was ever undone. Then what it wrote is kept too.
    was_undone: bool = False


class _File:
    """One inode, whatever its names."""

    __slots__ = ("first", "inode", "is_changed", "is_removed", "last", "new_text", "old_text")

    def __init__(self, inode: int) -> None:
        self.inode = inode
        #: How it was at the step's two ends.
        self.first: State | None = None
        self.last: State | None = None
        self.old_text: str | None = None
        self.new_text: str | None = None
        self.is_changed = self.is_removed = False


class _Name:
    """An entry in a folder, which keeps its identity as it is renamed."""

    __slots__ = ("below", "file", "is_moved", "origin", "records")

    def __init__(self, origin: str | None) -> None:
        #: Its path as the step began. None if the step made it.
        self.origin = origin
        self.file: _File | None = None
        self.below: dict[str, _Name] = {}
        self.records: list[Record] = []
        self.is_moved = False


class _Names:
    """The names that the records mention, as a tree, so that a folder moves in one go."""

    def __init__(self) -> None:
        self._root = _Name("")
        self._folders: dict[str, _Name] = {}
        #: Those that were there as the step began.
        self.originals: list[_Name] = []

    def at(self, path: str) -> _Name:
        folder, _, name = path.rpartition("/")
        return self._child(self._folder(folder), name)

    def take(self, path: str) -> _Name:
        found = self.at(path)
        folder, _, name = path.rpartition("/")
        del self._folder(folder).below[name]
        if found.below:
            self._folders.clear()
        return found

    def put(self, path: str, entry: _Name) -> _Name:
        folder, _, name = path.rpartition("/")
        self._folder(folder).below[name] = entry
        self._folders.pop(path, None)
        return entry

    def __iter__(self) -> Iterator[tuple[str, _Name]]:
        pending = [("", self._root)]
        for path, entry in pending:
            pending += ((f"{path}/{name}", inner) for name, inner in entry.below.items())
            yield path, entry

    def _folder(self, path: str) -> _Name:
        if not (found := self._folders.get(path)):
            found = self._root
            for name in path.split("/")[1:]:
                found = self._child(found, name)
            self._folders[path] = found
        return found

    def _child(self, folder: _Name, name: str) -> _Name:
        if not (found := folder.below.get(name)):
            origin = None if folder.origin is None else f"{folder.origin}/{name}"
            found = folder.below[name] = _Name(origin)
            if origin:
                self.originals.append(found)
        return found


class StepBuilder:
    def __init__(
        self, folder: str, texts: Mapping[int, str], kept: str | None, ended: int | None = None
    ) -> None:
        """`kept` is the journal's folder. What changed after `ended`, another program changed."""
        self._folder, self._texts, self._kept, self._ended = folder, texts, kept, ended
        self._names = _Names()
        self._files: dict[tuple[int, ...], _File] = {}
        self._work: tuple[str, ...] = ()
        self._texts_left, self._text_bytes_left = MAX_TEXTS, MAX_TEXT_BYTES
        self._ctimes: dict[_File, tuple[str, int]] = {}
        #: Whether a file has another program's work in it.
        self._shared: dict[_File, bool] = {}
        #: The kept files that no action needs.
        self.unused: list[str] = []
        #: The size and time of files as the worker closed them, by device and inode.
        self.closed_as: dict[tuple[int, int], tuple[int, int]] = {}

    def build(self, records: list[Record], strangers: Container[int] = ()) -> Step:
        """`strangers`: the records of open files that were changed, but not by the worker."""
        step = Step(folder=self._folder)
        for record in records:
            if record["op"] == "owned":
                step.owned.append(record)
            elif record["op"] == "gap":
                step.lost.append(f"Its files cannot be restored, because {record['why']}.")
            elif record["op"] == "shared":
                self._shared[self._file(tuple(record["file"]))] = record["now"]
            elif record["id"] in strangers:
                record["void"] = True
            else:
                self._follow(record)
        self._work = tuple({record["work"] for record in records if "work" in record})
        present = {path: name for path, name in self._names if name.file}
        for path, name in present.items():
            self._look_at(path, name)
        reasons: dict[str, str] = {}
        for record in reversed(records):
            action = None if "path" not in record or "void" in record else self._action(record)
            if action and self._kept:
                step.actions.append(action)
            if action and "why" in record and action.op != "changed":
                reasons[action.path] = record["why"]
            if "kept" in record and (not action or action.op == "changed"):
                self.unused.append(record["kept"])
        step.actions.reverse()
        step.changes = self._changes(present)
        step.lost += abridged(
            [f"{path} cannot be brought back, because {why}." for path, why in reasons.items()]
        )
        return step

    # Forwards: which name is which

    def _follow(self, record: Record) -> None:
        names, path, key = self._names, record["path"], tuple(record["file"])
        if record.get("new"):
            self._files.pop(key, None)  # Inode numbers are used again.
        file = record["file"] = self._file(key)
        match record["op"]:
            case "made":
                name = names.put(path, _Name(None))
            case "removed":
                name, file.is_removed = names.take(path), True
            case "moved":
                name = names.put(record["to"], names.take(path))
                name.is_moved = True
            case "exchanged":
                name, other = names.take(path), names.take(record["to"])
                names.put(record["to"], name).is_moved = names.put(path, other).is_moved = True
                other.file = record["other"] = self._file(tuple(record["other"]))
            case _:
                name = names.at(path)
        name.file = file
        name.records.append(record)
        if record["op"] == "removed" and "state" not in record:
            for each in name.records:  # It came and went within the step.
                each["void"] = True

    def _file(self, key: tuple[int, ...]) -> _File:
        return self._files.get(key) or self._files.setdefault(key, _File(key[1]))

    # The disk

    def _look_at(self, path: str, name: _Name) -> None:
        file = name.file
        assert file
        with suppress(OSError):
            status = os.lstat(path)
            is_later = self._ended is not None and status.st_ctime_ns > self._ended
            if status.st_ino != file.inode or (is_later and not stat.S_ISDIR(status.st_mode)):
                return
            now = status.st_size, status.st_mtime_ns
            if self.closed_as.get((status.st_dev, status.st_ino), now) != now:
                self._shared[file] = True
            if self._shared.get(file):
                return
            file.first = file.last = State.of(status)
            self._ctimes[file] = path, status.st_ctime_ns
            is_plain = stat.S_ISREG(status.st_mode) and name.origin is None
            if not is_plain or len(name.records) > 1:
                with pinned(path) as fd:
                    if os.fstat(fd).st_ino == file.inode:
                        file.first = file.last = State.read(fd, status)
            has_room = self._texts_left and status.st_size <= self._text_bytes_left
            if has_room and not self._is_private(path):
                content = _read_small(path, file)
                self._texts_left -= content is not None
                file.new_text = file.old_text = None if content is None else as_text(content)
                self._text_bytes_left -= len(file.new_text or "")

    def _is_private(self, path: str) -> bool:
        return f"{path}/".startswith(self._work)

    # Backwards: how each file was at each point

    def _action(self, record: Record) -> Action | None:
        op, file = record["op"], record["file"]
        later = file.first
        state = State(*record["state"]) if "state" in record else later
        if op == "removed" and record.get("kept", "").endswith(".inode") and record["links"] > 1:
            state = later or self._state_of_kept(record["kept"]) or state  # It has lived on.
        if op == "made" and state and state.target != record.get("target", ""):
            state = None  # Another file has taken its inode number.
        other = record["other"].first if op == "exchanged" else None
        if op == "changed":
            assert state
            if self._shared.get(file):
                later = None  # Even if the cell has removed it, it may live on under another name.
            elif record.get("held") and not later and _is_within_sight(record["path"]):
                return None  # Another program has taken it away.
            if record["content"] and self._is_rewritten(record, file):
                op = "rewritten"
            elif later == state:
                return None
            other, file.is_changed = later, True
        if op in ("removed", "rewritten"):
            file.old_text = self._texts.get(record["id"])
        file.first = state
        to, work = record.get("to", ""), record.get("work", "")
        notes = record.get("open", False), "why" in record, record.get("shapes", ())
        return Action(op, record["id"], record["path"], state, other, to, work, *notes)

    def _state_of_kept(self, name: str) -> State | None:
        with suppress(OSError), pinned(f"{self._kept}/{name}") as fd:
            status = os.fstat(fd)
            if self._ended is None or status.st_ctime_ns <= self._ended:
                return State.read(fd, status)
        return None

    def _is_rewritten(self, record: Record, file: _File) -> bool:
        """It may have been opened for writing, and only read."""
        if file.is_removed or file not in self._ctimes:
            return True
        path, changed = self._ctimes[file]
        if changed != record["changed"]:
            return True
        # A write through a map, or within one tick of the clock, may leave the times as they were.
        if "sum" in record and (content := _read_small(path, file)) is not None:
            return bool(checksum(content) != record["sum"])
        return file.last is None or file.last.size != State(*record["state"]).size

    def _changes(self, present: dict[str, _Name]) -> list[Change]:
        before = {name.origin: name for name in self._names.originals if name.file and name.origin}
        changes, moved = [], set()
        for path in sorted(before.keys() | present.keys()):
            was, now = before.get(path), present.get(path)
            old, new = was and was.file, now and now.file
            if (old is new and old and not old.is_changed) or self._is_private(path):
                continue
            earlier = Version(old.first, old.old_text) if old and old.first else None
            later = self._version(path, new) if new else None
            if new and not later:
                try:
                    with pinned(path) as fd:
                        later = Version(State.of(os.fstat(fd)))
                except (FileNotFoundError, NotADirectoryError):
                    continue  # Another program has taken it away.
                except OSError:  # A cell hides no change by closing its folder.
                    later = Version(State(0, 0, 0, 0, 0))
            if earlier or later:
                changes.append(Change.between(path, earlier, later))
            if (was and was.is_moved and was is not now) or (now and now.is_moved):
                moved.add(path)
        implied = {change.path.rpartition("/")[0] for change in changes} - moved
        return [each for each in changes if each.path not in implied or not _is_plain_folder(each)]

    def _version(self, path: str, file: _File) -> Version | None:
        if not file.last:
            return None
        leads_out = bool(file.last.target) and not lies_in(real_path(path), {self._folder})
        return Version(file.last, file.new_text, leads_out)


def abridged(sentences: list[str]) -> list[str]:
    more = len(sentences) - MAX_NAMED
    return [*sentences[:MAX_NAMED], f"So it is with {more:,} more."] if more > 1 else sentences


def _is_within_sight(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as failure:
        return not isinstance(failure, PermissionError)
    return True


def _is_plain_folder(change: Change) -> bool:
    """Whether the files that are listed in it say all that there is to say."""
    modes = {version.state.mode for version in (change.old, change.new) if version}
    return change.is_folder and len(modes) == 1


def _read_small(path: str, file: _File) -> bytes | None:
    if file.last and file.last.kind == stat.S_IFREG and file.last.size <= SMALL_BYTES:
        with suppress(OSError), pinned(path) as fd:
            status = os.fstat(fd)
            if status.st_ino == file.inode and stat.S_ISREG(status.st_mode):
                with open(f"/proc/self/fd/{fd}", "rb", buffering=0) as opened:
                    return opened.read(file.last.size)
    return None

"""Turns each operation that changes a file into records. docs/undo-files.md has their format.

A record that says how to reverse an operation is written before it, and taken back if it fails.
"""

import json
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from pysb_kernel.broker.file_access import FileAccess, Perform, Postponed
from pysb_kernel.broker.journal import ALIVE_LINK
from pysb_kernel.broker.journal.closing import ClosedFiles
from pysb_kernel.broker.journal.holders import Holders, Identity
from pysb_kernel.broker.journal.keeping import (
    MAX_FILE_BYTES,
    MAX_HELD_BYTES,
    NO_ROOM,
    CallLater,
    Keeper,
    NotKept,
    reason_for,
)
from pysb_kernel.broker.journal.log import Log
from pysb_kernel.broker.journal.writers import OtherWriters
from pysb_kernel.broker.paths import Place, pin
from pysb_kernel.policy.operations import READING, File, Operation
from pysb_kernel.wire.file_state import (
    MAX_TEXT_BYTES,
    MAX_TEXTS,
    SMALL_BYTES,
    Record,
    State,
    as_text,
    checksum,
    shape,
)
from pysb_providers.linux.libc import syscall

_MAX_LINKED, _MAX_NAMES = 1000, 64
_TICK_SECONDS = 0.1
_ALIVE_SECONDS = 0.5
_START_WRITING = 3  # For sync_file_range: wait for writes under way, then start the others.
_COARSE_CLOCK = 5  # CLOCK_REALTIME_COARSE, by which Linux sets a file's times.
_TOO_MANY = "it changed more files than the journal can list (about 150,000)"
_UNRECORDED = "a change could not be recorded ({})"


class Surroundings(NamedTuple):
    access: FileAccess
    call_later: CallLater
    #: The processes, besides this one, that may have the worker's files open.
    pids: Callable[[], Iterable[int]]
    #: The worker's private root, and the one folder below it that is recorded, if any.
    root: str
    work_folder: str | None
    #: Called at the first record of a step, before the worker's call is answered.
    on_touch: Callable[[], None]
    #: Told of a kept file that the worker can still make grow.
    on_writable: Callable[[str], None] = lambda path: None


class Recorder:
    def __init__(self, source: str, surroundings: Surroundings) -> None:
        self._source, self._around = source, surroundings
        self._access, self._holders = surroundings.access, Holders(surroundings.pids, self._locate)
        self._work = f"{surroundings.work_folder}/" if surroundings.work_folder else None
        self._keeper: Keeper | None = None
        self._log = Log(None)
        self._writers = OtherWriters(self._note_shared)
        self._last_id = 0
        #: Each file that the worker may have open for writing, with its last known path.
        self._writable: dict[Identity, str] = {}
        #: For those that were open as the step began, the record of how they were then.
        self._held: dict[Identity, Record] = {}
        #: The paths that files have had to which the worker gave a second name.
        self._names: dict[Identity, set[str]] = {}
        self._texts: dict[int, str] = {}
        self._is_ticking = self._expects_writes = False
        self._begin_step()
        self._access.around = self._perform
        self._access.on_reopened = self._writers.note_reopened

    def _begin_step(self) -> None:
        #: The files that this step made, with the record of that while it is their only one.
        self._born: dict[Identity, int | None] = {}
        #: Whether a file's content is recorded, or only its status.
        self._saved: dict[Identity, bool] = {}
        self._touched: set[Identity] = set()
        #: The records of the large files that it opened for writing.
        self._large: list[Record] = []
        #: The large files whose opening has waited for the clock.
        self._waited: set[Identity] = set()
        self._closed = ClosedFiles(self._holders, self._locate)
        self._text_bytes = sum(map(len, self._texts.values()))
        self._fault: str | None = None
        self._has_records = self._has_gap = False

    # Operations

    def _perform(self, perform: Perform, operation: Operation, *places: Place) -> int:
        if operation.verb in READING:
            return perform(operation, *places)
        self._closed.forget(identity := operation.files[0].identity)
        if not identity or identity not in self._writers:
            return self._perform_and_record(perform, operation, places)
        self._writers.look()
        result = self._perform_and_record(perform, operation, places)
        if identity in self._writers:
            opens = operation.verb == "write" and _can_write(operation)
            empties = opens and bool(operation.flags & os.O_TRUNC)
            self._writers.note_own(identity, opens=opens, empties=empties)
        return result

    def _perform_and_record(
        self, perform: Perform, operation: Operation, places: tuple[Place, ...]
    ) -> int:
        covered = list(map(self._covers, operation.files, places))
        if not any(covered):
            return perform(operation, *places)
        if not self._has_records:
            self._has_records = True
            self._around.on_touch()
            self._start_ticking()
        if self._log.is_full:
            result = perform(operation, *places)
            self._note_gap(_TOO_MANY)
            if operation.verb in ("create", "write"):
                self._writable[_identity(os.fstat(result))] = places[0].path
            return result
        records: list[Record] = []
        try:
            for record in self._before(operation, places, covered):
                records.append(record)
                self._log.add(record)
            gap, owned = None, self._owned(operation)
        except OSError as failure:
            gap, owned = _UNRECORDED.format(failure.strerror), set()
        except Postponed:
            self._take_back(records)
            raise
        try:
            result = perform(operation, *places)
        except BaseException:
            self._take_back(records)
            raise
        try:
            for record in records:
                self._note(record, operation)
            self._after(operation, places, covered, result)
            if (now := self._owned(operation)) != owned:
                names = {"lost": sorted(owned - now), "gained": sorted(now - owned)}
                self._log.add({"id": self._new_id(), "op": "owned", "by": self._source, **names})
        except OSError as failure:
            gap = _UNRECORDED.format(failure.strerror)
        self._note_gap(gap)
        return result

    def _note_gap(self, why: str | None) -> None:
        """It is a record, so that it outlasts a kill, and counts even if no other change does."""
        if why and not self._has_gap:
            self._has_gap = True
            self._log.add({"id": self._new_id(), "op": "gap", "why": why})

    def _covers(self, file: File, place: Place) -> bool:
        if file.area == "profile":
            return True
        return self._work is not None and place.held_mode is None and self._is_work(place.path)

    def _is_work(self, path: str) -> bool:
        return self._work is not None and f"{path}/".startswith(self._work)

    def _owned(self, operation: Operation) -> set[str]:
        """The dotfiles and notebooks of the sandbox's own that this operation may affect."""
        created = self._access.created
        if len(operation.files) == 2 and any(file.is_folder for file in operation.files):
            return set(created)
        return {file.path for file in operation.files if file.path in created}

    def _before(
        self, operation: Operation, places: tuple[Place, ...], covered: list[bool]
    ) -> Iterator[Record]:
        verb, file, place = operation.verb, operation.files[0], places[0]
        if verb in ("unlink", "rmdir"):
            yield self._removal(place, may_link=True)
        elif verb in ("rename", "exchange"):
            if file.identity != operation.files[1].identity:
                yield from self._before_move(verb, places, covered)
        elif operation.action in ("write", "metadata") and file.identity:
            is_write = operation.action == "write"
            if file.is_folder:  # Each time, since a folder's mode decides what can follow.
                is_due = verb != "utime"
            elif file.kind == stat.S_IFREG or (verb == "chmod" and file.kind == stat.S_IFIFO):
                is_due = file.identity not in self._born and (
                    self._saved.get(file.identity) not in (True, is_write)
                )
                self._touched.add(file.identity)
            else:
                is_due = False
            if is_due:
                if is_write:
                    self._wait_for_clock(place.status())
                record = self._change(place, with_content=is_write)
                is_large = "kept" in record and "sum" not in record
                if is_large and _until_writes_show(record["changed"]):
                    record["changed"] = None  # Its time will not tell, so it counts as written.
                yield record

    def _wait_for_clock(self, status: os.stat_result) -> None:
        """Only once, or a busy writer would hold the call for ever."""
        is_due = self._keeper and _is_large(status) and _identity(status) not in self._waited
        if is_due:
            self._waited.add(_identity(status))
            if seconds := _until_writes_show(status.st_ctime_ns):
                raise Postponed(lambda retry: self._around.call_later(seconds, retry))

    def _before_move(
        self, verb: str, places: tuple[Place, ...], covered: list[bool]
    ) -> Iterator[Record]:
        """To or from a private folder, it is recorded as making or removing."""
        source, destination = places
        if verb == "rename" and covered[1] and destination.fd is not None:
            yield self._removal(destination, may_link=True)
        if all(covered):
            is_swap = verb == "exchange"
            record = self._record("exchanged" if is_swap else "moved", source.path, source.status())
            record["to"] = destination.path
            if self._is_work(destination.path):
                record["work"] = self._work
            if is_swap:
                record["other"] = _identity(destination.status())
            if self._access.likeness.is_guarded(source.known_as, destination.known_as):
                record["shapes"] = [shape(place.existing()) for place in places[: 1 + is_swap]]
            yield record
        elif covered[0] or verb == "exchange":
            leaving = _tree(places[covered.index(True)].path)
            for path in leaving:  # All slow copies come first, since the call starts again.
                with _pinned(path) as place, suppress(NotKept):
                    if self._keeper and _is_large(status := place.status()):
                        self._keeper.prepare(place.handle, status)
            for path in reversed(leaving):
                with _pinned(path) as place:
                    # There, the worker opens it without the broker.
                    self._writers.forget(_identity(place.status()))
                    yield self._removal(place, may_link=False)

    def _after(
        self, operation: Operation, places: tuple[Place, ...], covered: list[bool], result: int
    ) -> None:
        verb, last = operation.verb, places[-1]
        if verb == "create":
            self._made(last.path, status := os.fstat(result), is_new=True)
            if self._is_exposed(last.path):
                self._writers.watch(_identity(status), result, is_open=_can_write(operation))
        elif operation.action in ("write", "metadata") and operation.files[0].kind == stat.S_IFREG:
            identity = _identity(last.status())
            is_first = identity not in self._writable and identity not in self._writers
            if is_first and self._is_exposed(last.path):
                is_open = verb == "write" and _can_write(operation)
                self._writers.watch(identity, last.existing(), is_open=is_open)
            if verb == "write":
                self._writable[identity] = last.path
        elif verb in ("mkdir", "mknod", "symlink", "link"):
            status = os.lstat(last.name, dir_fd=last.parent())
            self._made(last.path, status, is_new=verb != "link" or not covered[0])
            if verb == "mknod":
                self._watch_arrival(last.path, status)
            if verb == "link" and len(self._names) < _MAX_LINKED:
                self._names.setdefault(_identity(status), set()).update(p.path for p in places)
        elif not all(covered) and (covered[1] or verb == "exchange"):
            for path in _tree(places[covered.index(True)].path):
                self._made(path, status := os.lstat(path), is_new=True)
                self._watch_arrival(path, status)

    def _is_exposed(self, path: str) -> bool:
        """Whether an undo could take another program's work from it."""
        return self._keeper is not None and not self._is_work(path)

    def _watch_arrival(self, path: str, status: os.stat_result) -> None:
        if stat.S_ISREG(status.st_mode) and self._is_exposed(path):
            with self._locate(identity := _identity(status), path) as place:
                if place.fd is not None:
                    self._writers.watch_if_closed(identity, place.handle)

    def _made(self, path: str, status: os.stat_result, *, is_new: bool) -> None:
        record, identity = self._record("made", path, status), _identity(status)
        record["new"] = is_new
        if stat.S_ISLNK(status.st_mode):
            with _pinned(path) as place:
                record["target"] = os.readlink("", dir_fd=place.existing())
        self._log.add(record)
        if is_new:
            self._writers.forget(identity)
            self._closed.forget(identity)
            self._saved.pop(identity, None)
            self._born[identity] = record["id"]
        elif identity in self._born:
            self._born[identity] = None
        self._touched.add(identity)
        if stat.S_ISREG(status.st_mode) and (is_new or identity in self._writable):
            self._writable[identity] = path

    def _note(self, record: Record, operation: Operation) -> None:
        """Its operation has succeeded."""
        identity = record["file"]
        self._touched.add(identity)
        match record["op"]:
            case "changed":
                self._saved[identity] = record["content"]
                if "kept" in record and "sum" not in record:
                    self._large.append(record)
            case "removed" if record["links"] == 1:
                if not record.get("kept", "").endswith(".inode"):
                    self._writers.look()
                    self._writers.forget(identity)  # Its watch will end, through no stranger.
                if (made := self._born.pop(identity, None)) and "state" not in record:
                    self._log.forget(made)
                    self._log.forget(record["id"])
                    self._touched.discard(identity)
                    self._writable.pop(identity, None)
            case "removed" | "moved" if identity in self._born:
                self._born[identity] = None
            case "removed" if not record.get("kept", "").endswith(".inode"):
                self._saved.pop(identity, None)  # Its other names now need a record of their own.
            case "exchanged":  # Neither name can be left out now, should its file be removed.
                self._born.pop(identity, None)
                self._born.pop(record["other"], None)
                self._touched.add(record["other"])
        if "to" in record:
            self._follow(
                identity, record["path"], record["to"], is_folder=operation.files[0].is_folder
            )
        if "other" in record:
            self._follow(record["other"], record["to"], record["path"], is_folder=False)

    def _follow(self, identity: Identity, old: str, new: str, *, is_folder: bool) -> None:
        """Linux gives no path for a file that was removed and brought back, so it is tracked."""
        if identity in self._writable:
            self._writable[identity] = new
        for key in self._names if is_folder else self._names.keys() & {identity}:
            moved = [path for path in self._names[key] if f"{path}/".startswith(f"{old}/")]
            if len(self._names[key]) < _MAX_NAMES:
                self._names[key].update(new + path[len(old) :] for path in moved)
        for held in self._held if is_folder else ():
            if (path := self._writable.get(held, "")).startswith(f"{old}/"):
                self._writable[held] = new + path[len(old) :]

    def _take_back(self, records: list[Record]) -> None:
        for record in reversed(records):
            self._log.take_back(record["id"])
            self._discard(record)

    def _discard(self, record: Record) -> None:
        self._texts.pop(record["id"], None)
        if self._keeper and "kept" in record:
            self._keeper.discard(record["kept"])

    # Records

    def _new_id(self) -> int:
        """By the clock, so that the records of several workers can be put in order."""
        self._last_id = max(time.monotonic_ns(), self._last_id + 1)
        return self._last_id

    def _record(self, op: str, path: str, status: os.stat_result) -> Record:
        record = {"id": self._new_id(), "op": op, "path": path, "file": _identity(status)}
        if self._is_work(path):
            record["work"] = self._work
        return record

    def _sharing(self, identity: Identity, is_shared: bool) -> Record:
        return {"id": self._new_id(), "op": "shared", "file": identity, "now": is_shared}

    def _note_shared(self, identity: Identity, is_shared: bool) -> None:
        if not self._log.is_full:
            self._log.add(self._sharing(identity, is_shared))

    def _removal(self, place: Place, *, may_link: bool) -> Record:
        status = place.status()
        record, is_folder = (
            self._record("removed", place.path, status),
            stat.S_ISDIR(status.st_mode),
        )
        record["links"] = 1 if is_folder else status.st_nlink
        if record["file"] in self._born and not is_folder:
            return record  # Nobody has seen it between two cells.
        record["state"] = State.read(place.existing(), status)
        if stat.S_ISREG(status.st_mode):
            name = f"{record['id']}.inode"
            try:
                if self._keeper and may_link and self._keeper.link(place.handle, status, name):
                    record["kept"] = name
                    if record["file"] in self._writable:
                        self._around.on_writable(f"{self._keeper.folder}/{name}")
            except (NotKept, OSError) as failure:
                record["why"] = reason_for(failure)
            if "kept" not in record and record["file"] in self._held:
                record["open"] = True
            self._save(record, place, status)
        return record

    def _change(self, place: Place, *, with_content: bool, limit: int = MAX_FILE_BYTES) -> Record:
        status = place.status()
        record = self._record("changed", place.path, status)
        record["state"], record["content"] = State.read(place.existing(), status), with_content
        if with_content:
            record["changed"] = status.st_ctime_ns
            self._save(record, place, status, limit)
        return record

    def _save(
        self, record: Record, place: Place, status: os.stat_result, limit: int = MAX_FILE_BYTES
    ) -> None:
        """Copy the content, unless that is settled, and remember a text for the cell's diff."""
        keeper = None if "kept" in record or "why" in record else self._keeper
        name = f"{record['id']}.old"
        wants_text = len(self._texts) < MAX_TEXTS and "work" not in record
        try:
            if status.st_size > SMALL_BYTES:
                if keeper:
                    keeper.prepare(place.handle, status, limit)
                    keeper.claim(status, name)
            elif keeper or wants_text or record["op"] == "changed":
                content = _read(place)
                record["sum"] = checksum(content)
                has_room = wants_text and self._text_bytes + len(content) <= MAX_TEXT_BYTES
                if has_room and (text := as_text(content)) is not None:
                    self._texts[record["id"]] = text
                    self._text_bytes += len(content)
                if keeper:
                    keeper.store(content, name)
            if keeper:
                record["kept"] = name
        except (NotKept, OSError) as failure:
            if keeper:
                record["why"] = reason_for(failure)

    # Steps

    @property
    def may_hold_files(self) -> bool:
        return bool(self._writable)

    def cut(self, then: Callable[[Any], None], folder: str | None, cell_follows: bool) -> None:
        """End the step, and begin one that keeps old content in `folder`, if there is one.

        `then` gets the records, once each file that is still open has its copy.
        """
        found = self._holders.look(self._writable)
        self._writable = {key: self._writable[key] for key in found if key in self._writable}
        is_same_folder = folder == (self._keeper and self._keeper.folder)
        for record in self._large:
            with self._locate(record["file"], record["path"]) as place:
                if self._keeper and place.fd is not None and _is_as_recorded(place, record):
                    self._keeper.spare(place.status(), record["kept"])
                    self._log.forget(record["id"])
        carried, strangers = {}, []
        for identity, record in self._held.items():
            if identity in self._touched:
                continue
            with self._locate(identity, found.get(identity, ""), record["path"]) as place:
                is_same = place.fd is not None and _is_as_recorded(place, record)
            if is_same and identity in found and is_same_folder and place.path == record["path"]:
                carried[identity] = record
            elif is_same:
                self._discard(record)
            else:
                # Nothing says who wrote to it. Between cells, it was more likely another program.
                if not self._expects_writes or identity not in self._holders.in_use:
                    strangers.append(record["id"])
                continue
            self._log.forget(record["id"])
        numbers = {record["id"] for record in carried.values()}
        outcome: Record = {
            "records": list(self._log.lines.values()),
            "strangers": strangers,
            "closed": self._closed.to_json(),
            "texts": [item for item in self._texts.items() if item[0] not in numbers],
            "log": self._log.name,
            "fault": self._fault,
            "held": list(self._writable),
        }
        self._texts = {key: text for key, text in self._texts.items() if key in numbers}
        self._log.close()
        if self._keeper:
            self._keeper.end_step({record.get("kept", "") for record in carried.values()})
        if not is_same_folder:
            self._keep_in(folder)
        self._log = Log(folder and f"{folder}/{self._source}")
        self._held, self._expects_writes = {}, cell_follows
        self._begin_step()
        for record in carried.values():
            self._hold(record)
        pending = [(key, found[key]) for key in self._writable if key not in carried]

        def answer() -> None:
            # As late as can be, since the host looks at the files next.
            shared = self._writers.end_step(self._writable, self._holders.open_among)
            outcome["records"] += [json.dumps(self._sharing(key, True)) for key in shared]
            then(outcome)
            self._writers.keep_only(self._writable)  # The host need not wait for this.

        def answer_once_writes_show() -> None:
            held = self._held.values() if cell_follows and self._keeper else ()
            waits = (_until_writes_show(each["changed"] or 0) for each in held if "sum" not in each)
            if seconds := max(waits, default=0):
                self._around.call_later(seconds, answer)
            else:
                answer()

        self._copy_held(pending, answer_once_writes_show)

    def follow_files(self, paths: list[list[Any]]) -> None:
        """The host has undone or redone steps. `paths`: the device, inode and new path of files."""
        self._writers.note_undo()
        for device, inode, path in paths:
            if (device, inode) in self._writable:
                self._writable[device, inode] = path

    def _keep_in(self, folder: str | None) -> None:
        self._keeper = Keeper(folder, self._around.call_later) if folder else None
        with suppress(OSError):
            if folder:
                os.symlink(f"{folder}/{self._source}.alive", f"{self._around.root}/{ALIVE_LINK}")

    def _locate(self, identity: Identity, *paths: str) -> Place:
        returned = (path.removesuffix(" (deleted)") for path in paths)  # by an undo
        for path in (
            *paths,
            *returned,
            self._writable.get(identity, ""),
            *self._names.get(identity, ()),
        ):
            with suppress(OSError), ExitStack() as unless_returned:
                place = unless_returned.enter_context(_pinned(path))
                is_private = path.startswith(self._private) and not self._is_work(path)
                if _identity(place.status()) == identity and not is_private:
                    unless_returned.pop_all()
                    return place
        return Place("", None)

    @property
    def _private(self) -> tuple[str, ...]:
        return (*self._access.areas.private.prefixes, f"{self._around.root}/", "/dev/shm/")

    def _copy_held(self, pending: list[tuple[Identity, str]], then: Callable[[], None]) -> None:
        while pending:
            identity, path = pending[-1]
            try:
                with self._locate(identity, path) as place:
                    if place.fd is not None and identity not in self._saved:
                        _notice_next_write(place)
                        record = self._change(place, with_content=True, limit=MAX_HELD_BYTES)
                        self._hold(record | {"held": True})
            except Postponed as later:
                later.then(lambda: self._copy_held(pending, then))
                return
            except OSError as failure:
                self._fault = f"an open file could not be recorded ({failure.strerror})"
            pending.pop()
        self._start_ticking()
        then()

    def _hold(self, record: Record) -> None:
        identity = record["file"]
        self._held[identity], self._saved[identity] = record, True
        self._writable[identity] = record["path"]
        self._log.add(record)

    # While a step is under way

    def _start_ticking(self) -> None:
        if not self._is_ticking:
            self._tick()

    def _tick(self) -> None:
        """After a kill, the time of the `.alive` file tells the cell's writes from later ones."""
        is_busy = self._has_records or (self._expects_writes and bool(self._held))
        self._is_ticking = is_busy and self._keeper is not None
        if not (self._is_ticking and self._keeper):
            return
        self._writers.look()
        self._closed.look(self._writable)
        if self._keeper.give_way():
            self._fault = NO_ROOM
            for record in self._held.values():
                record["changed"] = None  # It needs a new copy.
        with suppress(OSError):
            alive = os.open(f"{self._keeper.folder}/{self._source}.alive", os.O_CREAT, 0o600)
            try:
                os.utime(alive, (until := time.time() + _ALIVE_SECONDS, until))
            finally:
                os.close(alive)
        self._around.call_later(_TICK_SECONDS, self._tick)


def _identity(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def _can_write(opening: Operation) -> bool:
    return (opening.flags & os.O_ACCMODE) in (os.O_WRONLY, os.O_RDWR)


def _pinned(path: str) -> Place:
    return Place(path, pin(path, follow=False))


def _tree(path: str) -> list[str]:
    """That path and all below it, each folder before what it holds."""
    paths = [path]
    for each in paths:
        with _pinned(each) as place:
            if stat.S_ISDIR(place.status().st_mode):
                paths += [f"{each}/{name}" for name in os.listdir(place.handle)]
    return paths


def _is_large(status: os.stat_result) -> bool:
    return stat.S_ISREG(status.st_mode) and status.st_size > SMALL_BYTES


def _read(place: Place) -> bytes:
    with open(place.handle, "rb") as file:
        return file.read(SMALL_BYTES + 1)


def _is_as_recorded(place: Place, record: Record) -> bool:
    """A write through a map, or within one tick of the clock, may leave the times as they were."""
    with suppress(OSError):
        status = place.status()
        if (status.st_ctime_ns, status.st_size) == (record["changed"], record["state"].size):
            return "sum" not in record or checksum(_read(place)) == record["sum"]
    return False


def _until_writes_show(changed: int) -> float:
    """A large file has no checksum, so a write to it must fall in a later tick than its last.

    Some volumes keep whole seconds.
    """
    tick = 1 if changed % 10**9 else 10**9
    left = changed + tick - time.clock_gettime_ns(_COARSE_CLOCK)
    return left / 10**9 + time.clock_getres(_COARSE_CLOCK) if 0 < left <= tick else 0


def _notice_next_write(place: Place) -> None:
    """Linux sets a file's times at a write through a map only if that page was clean."""
    if place.status().st_size > SMALL_BYTES:
        with suppress(OSError), open(place.handle, "rb") as file:
            syscall("sync_file_range", file.fileno(), 0, 0, _START_WRITING)

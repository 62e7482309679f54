"""A session's undo journal: it cuts the workers' records into steps, and moves the files."""

import asyncio
import json
import os
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pysb_kernel.session.confinement.interface import Confinement
from pysb_kernel.session.services import Tasks
from pysb_kernel.store.journal.folder import JournalFolder, journals_root, sweep
from pysb_kernel.store.journal.history import DROPPED, History, Moved
from pysb_kernel.store.journal.steps import Step, StepBuilder
from pysb_kernel.wire.file_state import SMALL_BYTES, Record
from pysb_providers.errors import ProviderError

WATCH_SECONDS = 0.2

_MAX_LABEL = 80
_QUICK_RECORDS = 2000

T = TypeVar("T")


@dataclass
class _Source:
    """What the host knows of one worker's recorder."""

    name: str
    keeps: bool | None = None
    #: The files that its processes have open for writing.
    held: list[tuple[int, int]] = field(default_factory=list)


@dataclass
class _Cut:
    records: list[Record] = field(default_factory=list)
    texts: dict[int, str] = field(default_factory=dict)
    strangers: set[int] = field(default_factory=set)
    closed_as: dict[tuple[int, int], tuple[int, int]] = field(default_factory=dict)
    #: For each worker, the paths that its calls were allowed to change.
    allowed: dict[Confinement, set[str]] = field(default_factory=dict)
    #: For each file, by device and inode, the number of workers that may have written it.
    writers: Counter[tuple[int, ...]] = field(default_factory=Counter)
    logs: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


class Journal:
    """A position is a state of the files. What happens between cells is a step, too."""

    def __init__(
        self,
        environ: Mapping[str, str],
        folder: Callable[[], str],
        confinements: Callable[[], Iterable[Confinement]],
    ) -> None:
        self._environ, self._folder, self._confinements = environ, folder, confinements
        self.history = History()
        self._sources: dict[Confinement, _Source] = {}
        self._keeps = False
        #: Why there is no folder to keep old content in.
        self._failure: str | None = None
        self._label: str | None = None
        self._busy = asyncio.Lock()
        self._tasks = Tasks()
        self._watching: asyncio.TimerHandle | None = None

    @property
    def position(self) -> int:
        return self.history.position

    @property
    def path(self) -> str | None:
        return self.history.disk.path if self.history.disk else None

    async def begin(self, *, keep: bool, label: str = "") -> int:
        """A cell is about to run. Return the position before it."""
        await self._cut(keep, label[:_MAX_LABEL])
        self.history.note_cell(self._label or "a cell")
        return self.position

    async def end(self, own: Confinement, may_read: Callable[[str], bool]) -> Step:
        """Return what the cell did, even if its worker has died.

        Other workers, and files that earlier cells left open, may be under a wider profile.
        """
        step = await self._cut(self._keeps, None, cut := _Cut())
        self.history.note_cell(None)
        allowed = cut.allowed.get(own, ())
        step.changes = [
            change if change.path in allowed or may_read(change.path) else change.without_text()
            for change in step.changes
        ]
        return step

    async def here(self) -> int:
        """Return the present position, and keep what is needed to come back to it."""
        await self._cut(True, None)
        return self.position

    def obstacles(self, position: int) -> list[str]:
        """Why the files cannot all go back, or forwards, to that position."""
        route = self.history.route(position)
        return [DROPPED] if route is None else [why for step, _ in route for why in step.lost]

    async def move(self, position: int) -> Moved:
        """Raise JournalError, with nothing touched, if a step on the way has been dropped."""
        await self._cut(self._keeps, None)
        return await self._to_the_end(self._move(position))

    async def move_one_cell(self, *, forwards: bool) -> Moved:
        """For the command: the files alone, whatever the variables are."""
        await self._cut(self._keeps, None)
        return await self.move(self.history.next_to(forwards=forwards))

    def retain(self, positions: Iterable[int]) -> None:
        """Free what is not needed to reach these positions."""
        if not self._busy.locked():
            self.history.retain(positions)
            self._tidy()

    async def close(self, *, keep: bool = False) -> None:
        """Call it once the workers have ended. With `keep`, the command can still use it."""
        if keep and self.history.disk:
            await self._cut(self._keeps, None)  # An ending worker may have flushed its files.
        await self._tasks.finish()
        if self._watching:
            self._watching.cancel()
        if disk := self.history.disk:
            self.history.disk = None
            if keep and any(step.changes for step in self.history.steps.values()):
                disk.remove(disk.spare_files())
                disk.close()
            else:
                disk.destroy()

    async def _to_the_end(self, work: Coroutine[Any, Any, T]) -> T:
        """A caller that is cancelled must not leave records or files half way."""

        async def alone() -> T:
            async with self._busy:
                return await work

        task: asyncio.Task[T] = self._tasks.start(alone())
        return await asyncio.shield(task)

    # Cutting

    async def _cut(self, keep: bool, label: str | None, cut: _Cut | None = None) -> Step:
        for confinement in self._confinements():
            if confinement.pid and confinement not in self._sources:
                self._sources[confinement] = _Source(os.urandom(4).hex())
        if keep and not self.history.disk:
            self._open()
        due = [
            confinement
            for confinement, source in self._sources.items()
            if confinement.take_news_of_files()
            or source.held
            or source.keeps != bool(keep and self.history.disk)
        ]
        kept, ended = self._keeps, self._label
        self._keeps, self._label = keep, label
        if not due and not self._busy.locked():
            return Step(position=self.position, parent=self.position)
        return await self._to_the_end(self._seal(due, kept, ended, cut or _Cut()))

    def _open(self) -> None:
        try:
            self.history.disk = JournalFolder.create(self._environ, self._folder())
            self._failure = None
            self._tasks.start(asyncio.to_thread(sweep, journals_root(self._environ)))
        except OSError as error:
            root = journals_root(self._environ)
            self._failure = f"the journal cannot be kept in {root} ({error.strerror})"

    async def _seal(self, due: list[Confinement], kept: bool, label: str | None, cut: _Cut) -> Step:
        for confinement in due:
            if source := self._sources.get(confinement):
                if kept and source.keeps is False:
                    cut.faults.append(self._failure or "the journal could not be kept at the time")
                await self._collect(confinement, source, cut, is_cell=label is not None)
        cut.records.sort(key=lambda record: record["id"])
        for record in cut.records:  # One broker takes another's worker for a stranger.
            if record["op"] == "shared" and cut.writers[tuple(record["file"])] > 1:
                record["now"] = False
        builder = StepBuilder(self._folder(), cut.texts, self.path if kept else None)
        builder.closed_as = cut.closed_as
        if len(cut.records) <= _QUICK_RECORDS:
            step = builder.build(cut.records, cut.strangers)
        else:
            step = await asyncio.to_thread(builder.build, cut.records, cut.strangers)
        if step.changes or step.actions:
            step.lost += [f"Its files cannot be restored, because {why}." for why in cut.faults]
        step.label, step.logs = label, cut.logs
        self.history.add(step, is_kept=kept)
        self.history.rubbish += builder.unused
        self._watch()
        return step

    async def _collect(
        self, confinement: Confinement, source: _Source, cut: _Cut, *, is_cell: bool
    ) -> None:
        disk = self.history.disk
        folder = disk.path if disk and self._keeps else None
        kept, source.keeps, source.held = source.keeps, folder is not None, []
        try:
            said = await confinement.ask(
                "cut_files", source=source.name, folder=folder, cell_follows=self._label is not None
            )
        except ProviderError:
            del self._sources[confinement]
            if disk and kept:  # The broker has died, and left its records behind.
                cut.logs += (logs := disk.logs(source.name))
                cut.records += (records := disk.read_logs(logs))
                cut.strangers |= {r["id"] for r in records if r.get("held") and not is_cell}
            return
        source.held = [(device, inode) for device, inode in said["held"]]
        cut.records += (records := json.loads(f"[{','.join(said['records'])}]"))
        calls = (record for record in records if "path" in record and not record.get("held"))
        cut.allowed[confinement] = {call.get("to", call["path"]) for call in calls}
        if len(self._sources) > 1:
            written = (each for each in records if "content" in each or each.get("new"))
            cut.writers.update({tuple(record["file"]) for record in written})
        cut.closed_as |= {(dev, ino): (size, time) for dev, ino, size, time in said["closed"]}
        cut.texts |= said["texts"]
        cut.strangers.update(said["strangers"])
        cut.logs += filter(None, [said["log"]])
        cut.faults += filter(None, [said["fault"]])

    # Moving

    async def _move(self, position: int) -> Moved:
        if not self.history.route(position):
            return self.history.move(position)  # It has nothing to do, or raises.
        held = [identity for source in self._sources.values() for identity in source.held]
        moved = await asyncio.to_thread(self.history.move, position, self._folder(), held)
        paths = [[*identity, path] for identity, path in moved.paths.items()]
        for confinement, source in list(self._sources.items()):
            own = moved.owned.get(source.name, {})
            if own or source.held:
                gained = [path for path, is_own in own.items() if is_own]
                lost = [path for path, is_own in own.items() if not is_own]
                with suppress(ProviderError):
                    await confinement.ask("files_moved", paths=paths, gained=gained, lost=lost)
        # The open files need new copies. What the move did to them is nobody's step.
        if due := [confinement for confinement, source in self._sources.items() if source.held]:
            await self._seal(due, self._keeps, None, _Cut())
        self._watch()
        return moved

    # Giving way

    def _watch(self) -> None:
        if self._watching:
            self._watching.cancel()
        self.history.give_way()
        self._tidy()
        if self.history.size > SMALL_BYTES:
            self._watch_later()

    def _watch_later(self) -> None:
        self._watching = asyncio.get_running_loop().call_later(
            WATCH_SECONDS, lambda: self._watch_later() if self._busy.locked() else self._watch()
        )

    def _tidy(self) -> None:
        names, self.history.rubbish = self.history.rubbish, []
        if names and (disk := self.history.disk):
            self._tasks.start(asyncio.to_thread(disk.remove, names))

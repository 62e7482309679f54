"""A sandboxed Python session for code that runs on an event loop."""

import asyncio
import contextvars
import inspect
import math
import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from pysb_kernel.api.lifetime import Lifetime
from pysb_kernel.api.results import Recorder, Result, unwrapped
from pysb_kernel.api.transcript import Transcript, write_notebook
from pysb_kernel.policy.denial import Denial
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session import snapshots
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.requests import Cell, EncodedVariables, FunctionCall, Requester
from pysb_kernel.session.steps import Mark, Restored
from pysb_kernel.session.tools import Tool
from pysb_kernel.wire import values
from pysb_kernel.wire.frames import Message

T = TypeVar("T")
StrPath = str | os.PathLike[str]
Asker = Callable[[Denial], str | Awaitable[str | None] | None]
OnOutput = Callable[[Message], object]

MAX_LISTED = 100_000  # An honest worker refuses a longer listing itself.
_TAMPERED = "The cell's code has changed how its worker reads files. Reset the session."


class Entry(NamedTuple):
    name: str
    kind: str  # "file", "folder", "link" (which leads nowhere) or "other"
    size: int | None


class AsyncSession:
    """Runs code in confined workers, keeping its variables from one run to the next.

    `config` is a profile file, trusted by being named. `profile` pins the code to that profile.
    `cwd` is the notebook's folder. `ask` decides the calls that `on-denial: ask` holds: it gets
    the denial and returns "once", "session", "saved" or None. `environ` stands in for
    `os.environ` as the host's environment. With `idle_timeout`, the session closes itself after so
    many seconds with no request.
    """

    def __init__(
        self,
        config: StrPath | None = None,
        profile: str | None = None,
        cwd: StrPath | None = None,
        *,
        ask: Asker | None = None,
        environ: Mapping[str, str] | None = None,
        idle_timeout: float | None = None,
    ) -> None:
        folder = Path(cwd or ".").resolve()
        if not folder.is_dir():
            raise NotADirectoryError(f"cwd must be a folder that exists, not {str(folder)!r}")
        environ = dict(os.environ if environ is None else environ)
        file = None if config is None else Path(config).absolute()
        resolver = ProfileResolver(folder, environ, config=file, pin=profile, owned=True)
        resolver.refresh()
        self._asker = ask
        self._one_at_a_time = asyncio.Lock()
        self._transcript = Transcript()
        self._lifetime = Lifetime(self, resolver, environ, _seconds(idle_timeout, "idle_timeout"))

    @property
    def engine(self) -> Engine:
        """For this package's own adapters; not part of the public API."""
        return self._lifetime.engine()

    @property
    def closed(self) -> bool:
        """Whether it has been closed, or has expired."""
        return self._lifetime.has_ended

    async def __aenter__(self) -> Self:
        _ = self.engine
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def run(
        self,
        code: str,
        *,
        profile: str | None = None,
        names: Mapping[str, object] | None = None,
        fork: bool = False,
        on_output: OnOutput | None = None,
        timeout: float | None = None,
        value: bool = True,
    ) -> Result:
        """Run `code` as a cell. Its failure is in the result; nothing is raised for it.

        `profile` pins this run. `names` are variables to bind first, as data. With `fork`, the
        run changes no variable. `on_output` sees each output as it comes. `timeout` shortens the
        profile's time limit. Without `value`, the last expression is only shown.
        """
        cell = _cell(code, names, profile=profile, fork=fork, timeout=timeout, want_value=value)
        return await self.submit(cell, on_output)

    async def run_pinned(
        self,
        code: str,
        names: Mapping[str, object] | None = None,
        *,
        on_output: OnOutput | None = None,
        timeout: float | None = None,
        value: bool = True,
    ) -> Result:
        """For a model's code, which must not pick a wider profile even if the file declares one."""
        cell = _cell(code, names, pinned=True, timeout=timeout, want_value=value)
        return await self.submit(cell, on_output)

    async def call(self, name: str, /, *args: object, **kwargs: object) -> Any:
        """Call a function that earlier code defined. Raises `SandboxError` if it fails."""
        return await unwrapped(await self.apply(name, args, kwargs))

    async def apply(
        self,
        name: str,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
        *,
        profile: str | None = None,
        fork: bool = False,
    ) -> Result:
        """Like `call`, with the options and the whole result of `run`."""
        if not name.isidentifier():
            raise ValueError(f"A function's name must be an identifier, not {name!r}.")
        call = FunctionCall(name, *values.encode((tuple(args), dict(kwargs or {}))))
        return await self.submit(Cell("", profile, call=call, fork=fork, want_value=True))

    async def submit(self, cell: Cell, on_output: OnOutput | None = None) -> Result:
        """For this package's own adapters; not part of the public API."""
        recorder = Recorder(on_output)
        ask = self._ask if self._asker else None
        requester = Requester(recorder.publish, ask=ask, person=ask is not None)

        async def execute(engine: Engine) -> Result:
            engine.tools.context = contextvars.copy_context()
            result = recorder.result(await engine.execute(cell, requester))
            if cell.source and cell.store_history:
                self._transcript.add_run(cell.source, result)
            return result

        result = await self._perform(execute)
        await recorder.drain()
        return result

    async def _perform(self, work: Callable[[Engine], Awaitable[T]]) -> T:
        """Cancelling interrupts: the engine must still get its reply, and put the worker back."""
        begun = asyncio.Event()

        async def in_turn() -> T:
            async with self._one_at_a_time:
                begun.set()
                with self._lifetime.in_use():
                    return await work(self.engine)

        running = asyncio.ensure_future(in_turn())
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            running.add_done_callback(lambda done: done.cancelled() or done.exception())
            if not begun.is_set():
                running.cancel()
            elif not running.done() and (engine := self._lifetime.running):
                engine.cancel()
            raise

    async def put(self, path: StrPath, content: bytes | str, *, profile: str | None = None) -> str:
        """Write a file where a cell could, making its folders. Return its absolute path."""
        data = content.encode() if isinstance(content, str) else bytes(memoryview(content))
        return _checked(await self.file_call("put", path, data, profile=profile), str)

    async def get(self, path: StrPath, *, profile: str | None = None) -> bytes:
        """Read a file that a cell could."""
        return _checked(await self.file_call("get", path, profile=profile), bytes)

    async def files(self, path: StrPath = ".", *, profile: str | None = None) -> list[Entry]:
        """List a folder that a cell could, by name."""
        return entries_of(await self.file_call("listing", path, profile=profile))

    async def file_call(
        self, function: str, path: StrPath, *more: object, profile: str | None, in_tmp: bool = False
    ) -> object:
        """For this package's own adapters; not part of the public API."""
        arguments = (os.fspath(path), *more), {"in_tmp": in_tmp}
        call = FunctionCall(f"files:{function}", *values.encode(arguments))
        cell = Cell("", profile, call=call, store_history=False, want_value=True)
        answer = await unwrapped(await self.submit(cell))
        if function == "put":
            self._transcript.add_note(f"The file {os.fspath(path)} was put in.")
        return answer

    async def save_notebook(self, path: StrPath) -> None:
        """Write all that has run, with its outputs, to a file on this side of the sandbox."""
        await asyncio.to_thread(write_notebook, Path(path), self._transcript.cells())

    async def mark(self) -> Mark:
        """Keep the variables and the files as they are now, to return to them with `rewind`."""
        mark = await self._perform(Engine.mark)
        self._transcript.add_note(f"Mark {mark.id} was set.")
        return mark

    async def rewind(self, mark: Mark) -> Restored:
        """Return to a mark, earlier or later. Every mark stays valid. Raises `UndoError`."""
        restored = await self._perform(lambda engine: engine.rewind(mark))
        self._transcript.add_note(f"Variables and files were rewound to mark {mark.id}.")
        return restored

    async def drop_mark(self, mark: Mark) -> None:
        """Free the memory and the disk that a mark holds."""
        await self._perform(lambda engine: engine.drop_mark(mark))

    async def undo(self) -> Restored:
        """Take back the last cell, under a profile with `undo`. Raises `UndoError`."""
        restored = await self._perform(Engine.undo)
        self._transcript.add_note("One cell was undone.")
        return restored

    async def redo(self) -> Restored:
        restored = await self._perform(Engine.redo)
        self._transcript.add_note("One cell was redone.")
        return restored

    async def reset(self) -> None:
        """Go on with new workers. A running cell is stopped. Accepted rules and tools stay."""
        self.stop()
        await self._perform(Engine.reset)
        self._transcript.add_note("The session was reset.")

    async def accept(self, denial_id: str, scope: str = "session") -> None:
        """Accept a denial's rule: "once", for the "session", or "saved" to the profile file."""
        await self.engine.approvals.accept(denial_id, scope)

    def expose(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        *,
        profiles: Collection[str] | None = None,
    ) -> None:
        """Let the code call `function`, which runs here, unconfined. Only data crosses."""
        name = name or function.__name__
        if not name.isidentifier():
            raise ValueError(f"A tool's name must be an identifier, not {name!r}.")
        allowed = {profiles} if isinstance(profiles, str) else profiles
        self.engine.tools.add(name, Tool(function, allowed))

    async def snapshot(self, path: StrPath, *, profile: str | None = None) -> snapshots.Report:
        """Save the variables of a profile's worker. The report names those that could not be."""
        return await self._perform(lambda engine: snapshots.save(engine, Path(path), profile))

    async def restore(
        self,
        path: StrPath,
        *,
        profile: str | None = None,
        foreign: bool = False,
        data_only: bool = False,
    ) -> snapshots.Report:
        """Bind a snapshot's variables. `foreign` admits one that another user or machine wrote.

        With `data_only`, the snapshot's code runs apart from the session, under any profile.
        """
        options = {"foreign": foreign, "data_only": data_only}
        return await self._perform(
            lambda engine: snapshots.restore(engine, Path(path), profile, **options)
        )

    def interrupt(self) -> None:
        if engine := self._lifetime.running:
            engine.interrupt()

    def stop(self) -> None:
        """Kill the running cell at once. With a checkpoint or undo, the variables are kept."""
        if engine := self._lifetime.running:
            engine.force_stop()

    async def close(self) -> None:
        """End every process of the session."""
        await self._lifetime.close()
        async with self._one_at_a_time:
            pass  # A run that this ended gets its result first.

    async def _ask(self, denial: Denial) -> str | None:
        assert self._asker
        answer = await asyncio.to_thread(self._asker, denial)
        return await answer if inspect.isawaitable(answer) else answer


def _cell(
    code: str, names: Mapping[str, object] | None, timeout: float | None, **options: Any
) -> Cell:
    if not isinstance(code, str):
        raise TypeError(f"code must be text, not {type(code).__name__}")
    given = EncodedVariables("data", list(names), *values.encode(dict(names))) if names else None
    return Cell(code, given=given, timeout=_seconds(timeout, "timeout"), **options)


def _seconds(value: float | None, name: str) -> float | None:
    if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ValueError(f"{name} must be a number of seconds above 0, not {value!r}")
    return value


def _checked(answer: object, kind: type[T]) -> T:
    if not isinstance(answer, kind):
        raise OSError(_TAMPERED)
    return answer


def entries_of(answer: object) -> list[Entry]:
    if len(rows := _checked(answer, list)) > MAX_LISTED:
        raise OSError(_TAMPERED)
    return list(map(_entry, rows))


def _entry(row: object) -> Entry:
    match row:
        case (str(name), str(kind), None | int() as size) if 0 <= (size or 0) < 2**63:
            return Entry(name, kind, size)
    raise OSError(_TAMPERED)

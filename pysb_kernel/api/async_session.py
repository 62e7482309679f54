"""A sandboxed Python session for code that runs on an event loop."""

import asyncio
import inspect
import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

from pysb_kernel.api.results import Recorder, Result
from pysb_kernel.policy.denial import Denial
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session import snapshots
from pysb_kernel.session.control_socket import ControlSocket
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.launch import start_first_worker
from pysb_kernel.session.requests import Cell, EncodedVariables, FunctionCall, Requester
from pysb_kernel.session.tools import Tool
from pysb_kernel.wire import values
from pysb_kernel.wire.frames import Message

T = TypeVar("T")
StrPath = str | os.PathLike[str]
Asker = Callable[[Denial], str | Awaitable[str | None] | None]
OnOutput = Callable[[Message], None]


class AsyncSession:
    """Runs code in confined workers, keeping its variables from one run to the next.

    `config` is a profile file, trusted by being named. `profile` pins the code to that profile.
    `cwd` is the notebook's folder. `ask` decides the calls that `on-denial: ask` holds: it gets
    the denial and returns "once", "session", "saved" or None. `environ` stands in for
    `os.environ` as the host's environment.
    """

    def __init__(
        self,
        config: StrPath | None = None,
        profile: str | None = None,
        cwd: StrPath | None = None,
        *,
        ask: Asker | None = None,
        environ: Mapping[str, str] | None = None,
    ) -> None:
        folder = Path(cwd or ".").resolve()
        if not folder.is_dir():
            raise NotADirectoryError(f"cwd must be a folder that exists, not {str(folder)!r}")
        self._environ = dict(os.environ if environ is None else environ)
        file = None if config is None else Path(config).absolute()
        self._resolver = ProfileResolver(
            folder, self._environ, config=file, pin=profile, owned=True
        )
        self._resolver.refresh()
        self._asker = ask
        self._engine: Engine | None = None
        self._one_at_a_time = asyncio.Lock()
        self._resources = ExitStack()
        self._closed = False

    @property
    def engine(self) -> Engine:
        """For this package's own adapters; not part of the public API."""
        if self._closed:
            raise RuntimeError("This session is closed.")
        if self._engine is None:
            first = start_first_worker(self._resolver, self._environ)
            self._engine = Engine(self._resolver, self._environ, first)
            self._resources.enter_context(ControlSocket(self._engine, self._environ))
        return self._engine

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
    ) -> Result:
        """Run `code` as a cell. Its failure is in the result; nothing is raised for it.

        `profile` pins this run. `names` are variables to bind first, as data. With `fork`, the
        run changes no variable. `on_output` sees each output as it comes.
        """
        return await self.submit(_cell(code, names, profile=profile, fork=fork), on_output)

    async def run_pinned(self, code: str, names: Mapping[str, object] | None = None) -> Result:
        """For a model's code, which must not pick a wider profile even if the file declares one."""
        return await self.submit(_cell(code, names, pinned=True))

    async def call(self, name: str, /, *args: object, **kwargs: object) -> Any:
        """Call a function that earlier code defined. Raises `SandboxError` if it fails."""
        return (await self.apply(name, args, kwargs)).unwrap()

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
        call = FunctionCall(name, *values.encode((tuple(args), dict(kwargs or {}))))
        return await self.submit(Cell("", profile, call=call, fork=fork, want_value=True))

    async def submit(self, cell: Cell, on_output: OnOutput | None = None) -> Result:
        """For this package's own adapters; not part of the public API."""
        recorder = Recorder(on_output)
        ask = self._ask if self._asker else None
        requester = Requester(recorder.publish, ask=ask, person=ask is not None)
        return recorder.result(await self._perform(lambda engine: engine.execute(cell, requester)))

    async def _perform(self, work: Callable[[Engine], Awaitable[T]]) -> T:
        """Cancelling interrupts: the engine must still get its reply, and put the worker back."""
        begun = asyncio.Event()

        async def in_turn() -> T:
            async with self._one_at_a_time:
                begun.set()
                return await work(self.engine)

        running = asyncio.ensure_future(in_turn())
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            running.add_done_callback(lambda done: done.cancelled() or done.exception())
            if not begun.is_set():
                running.cancel()
            elif not running.done():
                self.interrupt()
            raise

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
        self, path: StrPath, *, profile: str | None = None, foreign: bool = False
    ) -> snapshots.Report:
        """Bind a snapshot's variables. `foreign` admits one that another user or machine wrote."""
        return await self._perform(
            lambda engine: snapshots.restore(engine, Path(path), profile, foreign=foreign)
        )

    def interrupt(self) -> None:
        if self._engine:
            self._engine.interrupt()

    async def close(self) -> None:
        """End every process of the session."""
        self._closed = True
        self._resources.close()
        if engine := self._engine:
            self._engine = None
            await engine.close()
        async with self._one_at_a_time:
            pass  # A run that this ended gets its result first.

    async def _ask(self, denial: Denial) -> str | None:
        assert self._asker
        answer = await asyncio.to_thread(self._asker, denial)
        return await answer if inspect.isawaitable(answer) else answer


def _cell(code: str, names: Mapping[str, object] | None, **options: Any) -> Cell:
    if not isinstance(code, str):
        raise TypeError(f"code must be text, not {type(code).__name__}")
    given = EncodedVariables("data", list(names), *values.encode(dict(names))) if names else None
    return Cell(code, given=given, want_value=True, **options)

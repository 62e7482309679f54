"""The one engine behind the kernel, the Python API, the command and the MCP server."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress

from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.policy.profile import Profile
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session import restoring
from pysb_kernel.session.approvals import Approvals
from pysb_kernel.session.cell_run import CellRun
from pysb_kernel.session.failures import EXPECTED
from pysb_kernel.session.journal import Journal
from pysb_kernel.session.launch import Launched, Launcher, start_worker
from pysb_kernel.session.lifecycle import State
from pysb_kernel.session.pool import NOBODY, Pool, WorkerKey
from pysb_kernel.session.process import WorkerLost
from pysb_kernel.session.requests import Cell, CellError, CellReply, Requester
from pysb_kernel.session.scope import ProfileScope, Purpose
from pysb_kernel.session.services import Services, Tasks
from pysb_kernel.session.steps import Mark, Restored, Step
from pysb_kernel.session.timeline import Timeline
from pysb_kernel.session.tools import Tools
from pysb_kernel.session.turn import Copy, Turn
from pysb_kernel.session.worker import Worker
from pysb_kernel.store.journal.history import Moved
from pysb_kernel.store.log import DecisionLog
from pysb_kernel.wire.frames import Buffer, Message

# With no request for this long, the copy that the next cell will need is made ahead.
IDLE_SECONDS = 0.02
# The same after what is not a cell. A slider's messages must not each wait for a fork.
LONG_IDLE_SECONDS = 0.5
# A worker that stayed awake for the next call is suspended if none comes within this time.
AWAKE_SECONDS = 0.005
CLOSING_SECONDS = 1.0
# How soon a running cell's rules follow a move of the folder.
FOLLOW_SECONDS = 0.2
_MAX_NESTED_CELLS = 10_000

Execute = Callable[[Cell, Requester], Awaitable[CellReply]]


class Engine:
    """Lives on one event loop. Requests take turns; accepting and interrupting do not wait."""

    def __init__(
        self,
        resolver: ProfileResolver,
        environ: Mapping[str, str],
        first: Launched | None = None,
        launcher: Launcher = start_worker,
    ) -> None:
        self.resolver = resolver
        self.log = DecisionLog(resolver.folder, environ)
        resolver.on_move = self.log.follow
        # A switch of profile that was cancelled half way would leave the broker's rules unknown.
        self.approvals = Approvals(
            resolver, self.log, self._notify, lambda: asyncio.shield(self._reapply()), environ
        )
        self.tools = Tools(self.log)
        self.execution_count = 0
        self.host_comms: dict[str, str] = {}  # id to target; no worker may use these ids
        self.services = Services(
            environ, resolver, self.approvals, self.log, self.tools, self._notify, self._has_comm
        )
        self._pool = Pool(self.services, launcher)
        self.journal = Journal(
            environ,
            folder=lambda: str(resolver.folder),
            confinements=lambda: [worker.confinement for worker in self._pool],
        )
        self._timeline = Timeline(self.journal, lambda: self._notify({"event": "timeline"}))
        self._subscribers: list[Callable[[Message], None]] = []
        self._turns = asyncio.Lock()
        self._queue: list[Turn] = []  # The first is under way, or is about to be.
        self._applied_default: Profile | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._background = Tasks()
        self._following: asyncio.Task[None] | None = None
        self._closed = False
        if first:
            self._pool.adopt(first)

    @property
    def pool(self) -> Pool:
        return self._pool

    @property
    def provider(self) -> str | None:
        return next((worker.confinement.provider for worker in self._pool), None)

    @property
    def comms(self) -> dict[str, str]:
        """Every open comm's id and target."""
        comms = {key: name for worker in self._pool for key, name in worker.output.comms.items()}
        return comms | self.host_comms

    def subscribe(self, callback: Callable[[Message], None]) -> None:
        """Events: `denial`, `held` and `released` with an `id`; `usage`; `changed`; `timeline`."""
        self._subscribers.append(callback)

    async def execute(self, cell: Cell, requester: Requester) -> CellReply:
        async with self.turn() as turn:
            return await self._run(turn, cell, requester)

    @asynccontextmanager
    async def fork(self, name: str) -> AsyncIterator[Execute]:
        """Run several cells in one throw-away copy of the default profile's worker.

        Errors call the copy `name`. Raises `CellError` if it cannot be made, or has died.
        """
        async with self.turn() as turn, self.visit(turn, NOBODY, Copy.FORK) as worker:
            turn.forks[worker] = name

            async def execute(cell: Cell, requester: Requester) -> CellReply:
                if worker.loss:
                    raise CellError("WorkerDied", f"{name} {worker.loss}.")
                return await self._run(turn, cell, requester)

            yield execute

    async def _run(self, turn: Turn, cell: Cell, requester: Requester) -> CellReply:
        count = self.execution_count + 1
        run = CellRun(self.services, self._timeline, turn, cell, requester, count)
        reply = await run.perform()
        turn.has_run_a_cell = not cell.silent and cell.store_history
        if cell.store_history and not cell.silent and cell.source.strip():
            self.execution_count = count
        if type(run.next_count) is int and count < run.next_count < count + _MAX_NESTED_CELLS:
            self.execution_count = run.next_count - 1
        reply.content["execution_count"] = self.execution_count
        self._notify({"event": "usage", "profile": reply.profile, "usage": reply.usage})
        return reply

    async def introspect(self, kind: str, content: Message, requester: Requester) -> Message | None:
        """Answer a completion, inspection, history or is_complete request, if a worker can."""
        with self._outside_cells():
            async with self.turn() as turn, self.visit(turn, requester, Copy.KEEP) as worker:
                message = {"header": requester.header | {"msg_type": kind}, "content": content}
                reply = await turn.request(worker, {"op": "introspect", "request": message})
                said = reply.message["content"]
                if said.get("status") != "error":
                    return worker.filter_reply(kind.replace("_request", "_reply"), said)
        return None

    async def send_to_comm(
        self, message: Message, buffers: Sequence[Buffer], requester: Requester
    ) -> None:
        """Pass a client's comm message to the worker that has that comm."""
        kind, content = message["header"]["msg_type"], message["content"]
        with self._outside_cells():
            async with self.turn() as turn:
                owners = (w for w in self._pool if content["comm_id"] in w.output.comms)
                if owner := next(owners, None):
                    scope = self._pool.resting(owner, requester)
                    scope.requester = requester
                    async with turn.visit(owner, scope, Copy.in_place(scope.profile)):
                        owner.output.track_comm(kind, content)
                        owner.note_comm(content["comm_id"])
                        await turn.request(owner, {"op": "comm", "message": message}, buffers)
                elif kind == "comm_open":
                    async with self.visit(turn, requester) as worker:
                        worker.output.track_comm(kind, content)
                        await turn.request(worker, {"op": "comm", "message": message}, buffers)

    def interrupt(self) -> None:
        if self._queue:
            self._queue[0].interrupt()

    def force_stop(self) -> None:
        """Kill the running cell. If it has a copy, the variables are as they were before it."""
        if self._queue:
            self._queue[0].force_stop()

    def cancel(self) -> None:
        """Interrupt; and stop a cell that runs on by force, if that costs no variable."""
        if self._queue:
            self._queue[0].cancel()

    async def mark(self) -> Mark:
        """Keep the variables of every worker, and the files, as they are. May raise UndoError."""
        async with self.turn() as turn:
            return await restoring.mark(turn, self._timeline)

    def find_mark(self, mark_id: int) -> Mark:
        return self._timeline.find_mark(mark_id)

    async def drop_mark(self, mark: Mark) -> None:
        async with self.turn():
            self._timeline.drop_mark(mark, "it was dropped")
            self._timeline.changed()

    async def rewind(self, mark: Mark) -> Restored:
        async with self.turn() as turn:
            return await restoring.rewind(turn, self._timeline, mark)

    async def undo(self, step_id: int | None = None) -> Restored:
        """Take back the last cell, or all from that step on."""
        async with self.turn() as turn:
            return await restoring.undo(turn, self._timeline, step_id)

    async def redo(self, step_id: int | None = None) -> Restored:
        """Bring back the cell that was undone last, or all up to that step."""
        async with self.turn() as turn:
            return await restoring.redo(turn, self._timeline, step_id)

    async def move_files(self, *, forwards: bool) -> Moved:
        async with self.turn() as turn:
            return await restoring.move_files(turn, self._timeline, forwards=forwards)

    def timeline(self) -> list[Message]:
        return self._timeline.describe()

    def find_step(self, step_id: int) -> Step:
        """For its `changes`, which have their diffs."""
        return self._timeline.find_step(step_id)

    async def reset(self) -> None:
        """Begin again with no variable, mark or step. Files stay as they are."""
        async with self.turn():
            self._timeline.clear()
            await self._pool.reset()

    async def close(self) -> None:
        self._closed = True
        self._cancel_idle_work()
        self.interrupt()
        if not await self._turn_ends():
            for worker in self._pool:
                worker.copies.drop()
                worker.lose("was shut down")
            await self._turn_ends()
        self._background.cancel()
        self.resolver.close()
        await self._pool.close()
        await self.journal.close(keep=self._timeline.has_had_steps)

    async def _turn_ends(self) -> bool:
        try:
            async with asyncio.timeout(CLOSING_SECONDS), self._turns:
                return True
        except TimeoutError:
            return False

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[Turn]:
        self._cancel_idle_work()
        self._queue.append(turn := Turn(self._pool))
        try:
            async with self._turns:
                if self._closed:
                    raise RuntimeError("This session is closed.")
                await self._follow_files()
                self._following = self._following or self._background.start(self._follow_folder())
                yield turn
        finally:
            self._queue.remove(turn)
            self._pool.close_unneeded()
            self._plan_idle_work(IDLE_SECONDS if turn.has_run_a_cell else LONG_IDLE_SECONDS)

    @asynccontextmanager
    async def visit(
        self, turn: Turn, requester: Requester, copy: Copy | None = None, profile: str | None = None
    ) -> AsyncIterator[Worker]:
        """For what is not a cell: visit the worker of the named profile, or of the default one."""
        self.resolver.refresh()
        resolve = self.services.base_profile(profile)
        scope = ProfileScope(self.services, requester, resolve, Purpose(is_quiet=copy is Copy.KEEP))
        worker = await self._pool.get(WorkerKey.of(scope.profile), scope, resolve)
        async with turn.visit(worker, scope, copy or Copy.in_place(scope.profile)):
            yield worker

    @contextmanager
    def _outside_cells(self) -> Iterator[None]:
        """Such a request has nowhere to show a failure, so the next cell tells of a loss."""
        try:
            yield
        except EXPECTED as error:
            if isinstance(error, CellError) and error.ename == "WorkerDied":
                self._pool.news.append(str(error).replace("The worker", "the worker", 1))

    async def _follow_folder(self) -> None:
        """If it is renamed, a long cell can still save its result, and threads keep their rules."""
        folder = self.resolver.folder
        while True:
            await asyncio.sleep(FOLLOW_SECONDS)
            self.resolver.follow_folder()
            if folder != self.resolver.folder:
                folder = self.resolver.folder
                await self._follow_files()

    async def _follow_files(self) -> None:
        with suppress(ProfileError):  # A cell reports it.
            self.resolver.refresh()
            # Anyone may have noticed a change first, but each change makes new profiles.
            if (default := self.resolver.default()) is not self._applied_default:
                self._applied_default = default
                await self._reapply()

    def _notify(self, event: Message) -> None:
        for callback in self._subscribers:
            callback(event)

    def _has_comm(self, comm_id: str) -> bool:
        return comm_id in self.host_comms or any(comm_id in w.output.comms for w in self._pool)

    async def _reapply(self) -> None:
        for worker in self._pool:
            if worker.state is not State.STARTING and not worker.loss and worker in self._pool:
                with suppress(*EXPECTED):
                    profile = worker.scope.resolve()
                    key = self._pool.key_of(worker)
                    if profile is worker.scope.profile or key.admits(profile):
                        worker.scope.profile = profile
                        await worker.enforce()
                        continue
                worker.lose("was ended, because its profile is no longer allowed")

    def _plan_idle_work(self, delay: float) -> None:
        is_awake = any(worker.must_be_suspended(worker.scope) for worker in self._pool)
        has_work = is_awake or any(worker.needs_copy_ahead for worker in self._pool)
        if has_work and not self._closed and not self._queue:
            self._idle_timer = asyncio.get_running_loop().call_later(
                AWAKE_SECONDS if is_awake else delay,
                lambda: self._background.start(self._do_idle_work()),
            )

    def _cancel_idle_work(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None

    async def _do_idle_work(self) -> None:
        if self._turns.locked():
            return
        async with self._turns:
            for worker in self._pool:
                with suppress(WorkerLost, *EXPECTED):
                    if worker.must_be_suspended(worker.scope):
                        await worker.suspend()
                    await worker.copy_ahead()

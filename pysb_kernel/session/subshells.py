"""A subshell's requests, which are served while a cell runs and never switch its profile.

With nothing running, a widget's message or a completion takes a turn like any other request. A
subshell's cell always runs in that subshell's thread, so that the notebook's cells can overlap it.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from pysb_kernel.session import selector
from pysb_kernel.session.cell_run import error_in
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.failures import EXPECTED, as_cell_error, error_content
from pysb_kernel.session.lifecycle import State
from pysb_kernel.session.pool import WorkerKey
from pysb_kernel.session.process import WorkerLost
from pysb_kernel.session.requests import Cell, CellError, CellReply, Requester
from pysb_kernel.session.turn import Copy
from pysb_kernel.session.worker import REPORT_SECONDS, Worker
from pysb_kernel.wire.frames import Buffer, Message
from pysb_kernel.wire.messages import text_of

_LOOK_SECONDS = 0.02
_SAMPLE_SECONDS = 0.1
_STOOD_STILL = (
    "eval-timeout: this request passed its time limit, because its private worker stands still "
    "between cells. Run it again while a cell of that profile runs, or as such a cell."
)
_NO_SWITCH = (
    "A subshell shares the profile of the running cell and cannot switch it. "
    "Run this %%sandbox cell in the notebook itself."
)

T = TypeVar("T")


def running_worker(engine: Engine) -> Worker | None:
    return next((worker for worker in engine.pool if worker.state is State.RUNNING), None)


def console_worker(running: Worker) -> Worker | None:
    """A console follows the running cell, but not a private worker's widget."""
    is_cell = running.scope.purpose.count is not None
    return running if is_cell or not running.launch.private else None


async def beside_or_in_turn(
    engine: Engine,
    requester: Requester,
    choose: Callable[[Worker], Worker | None],
    beside: Callable[[Worker], Awaitable[T]],
    in_turn: Callable[[], Coroutine[Any, Any, T]],
) -> T:
    """Queue for a turn, but give it up as soon as `choose`, given the running worker, names one."""
    queued: asyncio.Task[T] | None = None
    try:
        while not (queued and queued.done()):
            running = running_worker(engine)
            is_anothers = running and running.scope.requester.header is not requester.header
            if running and is_anothers and (worker := choose(running)):
                break
            queued = queued or asyncio.create_task(in_turn())
            await asyncio.wait([queued], timeout=_LOOK_SECONDS)
        else:
            return queued.result()
    finally:
        if queued:
            queued.cancel()
    return await beside(worker)


def request_beside(
    engine: Engine, worker: Worker, thread: str, message: Message, buffers: Sequence[Buffer] = ()
) -> Awaitable[tuple[Message, int]]:
    """Send it now. The result is the reply's content and size, within the profile's time."""
    process, seconds = worker.process, worker.scope.profile.language.effective().timeout
    reply = process.beside.request(thread, message, buffers)

    def is_with_a_person() -> bool:
        is_held = any(record.status == "held" for record in engine.approvals.pending())
        return is_held or bool(worker.scope.questions.running)  # as for `input()`

    async def is_answered_within(left: float, *, may_ask: bool = True) -> bool:
        """As on a cell's clock, only the worker's work counts while it waits for a person."""
        while left > 0:
            began, worked = time.monotonic(), worker.confinement.usage()[0]
            if (await asyncio.wait([reply], timeout=_SAMPLE_SECONDS))[0]:
                return True
            spent = time.monotonic() - began
            if may_ask and is_with_a_person():
                spent = min(spent, max(worker.confinement.usage()[0] - worked, 0))
            if worker.process is process:  # Else a fork cell has stopped it.
                left -= spent
        return False

    async def within_time() -> None:
        if seconds is None or await is_answered_within(seconds):
            return
        process.beside.stop(thread, is_overdue=True)
        grace = REPORT_SECONDS * worker.confinement.slowness
        if await is_answered_within(grace, may_ask=False):
            return
        if worker.state is State.SUSPENDED:  # It gains no time, so it may keep its variables.
            raise CellError("BudgetExceeded", _STOOD_STILL)
        worker.lose("was killed, because a subshell or the debugger passed eval-timeout")

    async def answered() -> tuple[Message, int]:
        try:
            await within_time()
            return await reply
        except WorkerLost as loss:
            raise CellError("WorkerDied", f"The worker {loss}.") from None
        finally:
            reply.cancel()
            worker.output.drain()

    return answered()


class Subshell:
    """It has the engine's three methods for a client's requests."""

    def __init__(self, engine: Engine, name: str) -> None:
        self._engine = engine
        self._thread = f"subshell-{name}"

    def close(self) -> None:
        for worker in self._engine.pool:
            worker.process.beside.end_thread(self._thread)

    async def execute(self, cell: Cell, requester: Requester) -> CellReply:
        async def start(worker: Worker) -> Awaitable[CellReply]:
            return self._start(worker, cell, requester)

        async def start_at_rest() -> Awaitable[CellReply] | CellReply:
            engine = self._engine
            with suppress(*EXPECTED):  # The cell's own turn reports what is wrong.
                if engine.resolver.default().state == "shared":
                    async with engine.turn() as turn:
                        async with engine.visit(turn, requester, Copy.NONE) as worker:
                            pass
                        worker.scope.requester = requester
                        return await start(worker)
            # It is a fork's, or the worker may be suspended between requests.
            self._announce(cell, requester, engine.execution_count + 1)
            return await engine.execute(cell, requester)

        try:
            if selector.parse(cell.source).skipped_lines:
                raise CellError("PermissionError", _NO_SWITCH)
            started: Awaitable[CellReply] | CellReply = await beside_or_in_turn(
                self._engine, requester, console_worker, start, start_at_rest
            )
            return started if isinstance(started, CellReply) else await started
        except EXPECTED as error:
            shown = error_content(as_cell_error(error))
            requester.publish("error", shown, {}, ())
            count = self._engine.execution_count
            content = {"status": "error", "execution_count": count, **shown}
            return CellReply(content, None, None, [], {})

    def _announce(self, cell: Cell, requester: Requester, count: int) -> None:
        if not cell.silent:
            content = {"code": cell.source, "execution_count": count}
            requester.publish("execute_input", content, {}, ())

    def _start(self, worker: Worker, cell: Cell, requester: Requester) -> Awaitable[CellReply]:
        engine, scope = self._engine, worker.scope
        count = max(engine.execution_count, scope.purpose.count or 0) + 1
        self._announce(cell, requester, count)
        is_numbered = cell.store_history and not cell.silent
        if is_numbered:
            engine.execution_count = count
        shown_count, known = count - (not is_numbered), set(scope.denials.records)

        def publish(kind: str, content: Message, metadata: Message, buffers: Any) -> None:
            if kind == "execute_result":
                content["execution_count"] = shown_count
            requester.publish(kind, content, metadata, buffers)

        request: Message = {
            "op": "execute",
            "message": {
                "header": requester.header,
                "metadata": requester.metadata,
                "content": {"code": cell.source},
            },
            "source": cell.source,
            "body": None,
            "skipped_lines": 0,
            "inputs": [],
            "count": count,
            "silent": cell.silent,
            "store_history": is_numbered,
            "user_expressions": dict(cell.user_expressions),
            "allow_stdin": requester.read_line is not None,
            "cell_id": cell.cell_id,
        }
        answer = self._request(worker, replace(requester, publish=publish), request)

        async def reply() -> CellReply:
            try:
                said, _ = await answer
            finally:
                if scope.requester is requester:
                    scope.requester = requester.afterwards()
            if said.get("failed"):
                raise CellError(text_of(said.get("ename"), 100), text_of(said.get("evalue"), 1000))
            content = {key: said.get(key) for key in ("user_expressions", "payload")}
            content |= {"status": "ok", "execution_count": shown_count}
            if said.get("status") != "ok":
                content |= error_in(said, scope.quota.longest_error)
            content = _filtered(worker, "execute_reply", content)
            new = [record for key, record in scope.denials.records.items() if key not in known]
            denials = [record.denial for record in new if not record.let_through]
            return CellReply(content, scope.profile.name, worker.confinement.provider, denials, {})

        return reply()

    async def introspect(self, kind: str, content: Message, requester: Requester) -> Message | None:
        async def beside(worker: Worker) -> Message | None:
            message = {"header": requester.header | {"msg_type": kind}, "content": content}
            with suppress(*EXPECTED):
                request = {"op": "introspect", "request": message}
                said, _ = await self._request(worker, requester, request)
                if said.get("status") != "error":
                    return _filtered(worker, kind.replace("_request", "_reply"), said)
            return None

        engine = self._engine
        return await beside_or_in_turn(
            engine,
            requester,
            console_worker,
            beside,
            lambda: engine.introspect(kind, content, requester),
        )

    async def send_to_comm(
        self, message: Message, buffers: Sequence[Buffer], requester: Requester
    ) -> None:
        engine, kind, content = self._engine, message["header"]["msg_type"], message["content"]

        def owner(running: Worker) -> Worker | None:
            found = [w for w in engine.pool if content["comm_id"] in w.output.comms]
            if not found and kind == "comm_open":
                with suppress(*EXPECTED):
                    default = WorkerKey.of(engine.resolver.default())
                    found = [w for w in engine.pool if engine.pool.key_of(w) == default]
            if running in found:
                # What a widget set in a fork cell's copy would be thrown away with it.
                return None if running.scope.profile.state == "fork" else running
            return next((worker for worker in found if worker.state is State.IDLE), None)

        async def beside(worker: Worker) -> None:
            worker.output.track_comm(kind, content)
            worker.note_comm(content["comm_id"])
            with suppress(*EXPECTED):
                await self._request(worker, requester, {"op": "comm", "message": message}, buffers)

        if kind == "comm_open" or content["comm_id"] in engine.comms:
            await beside_or_in_turn(
                engine,
                requester,
                owner,
                beside,
                lambda: engine.send_to_comm(message, buffers, requester),
            )

    def _request(
        self, worker: Worker, requester: Requester, message: Message, buffers: Sequence[Buffer] = ()
    ) -> Awaitable[tuple[Message, int]]:
        if worker.loss:
            raise CellError("WorkerDied", f"The worker {worker.loss}.")
        if worker.state is State.IDLE:
            worker.process.quiet = False
            worker.copies.fall_behind()
        worker.output.remember(requester)
        return request_beside(self._engine, worker, self._thread, message, buffers)


def _filtered(worker: Worker, kind: str, content: Message) -> Message:
    try:
        return worker.filter_reply(kind, content)
    except WorkerLost as loss:
        raise CellError("WorkerDied", f"The worker {loss}.") from None

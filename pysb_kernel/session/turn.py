"""One request's turn at the workers. Turns never overlap, so no profile switch is raced."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from pysb_kernel.session.pool import Pool
from pysb_kernel.session.postponed import Postponed
from pysb_kernel.session.process import WorkerLost
from pysb_kernel.session.requests import CellError, EncodedVariables
from pysb_kernel.session.scope import ProfileScope
from pysb_kernel.session.worker import Worker
from pysb_kernel.wire.frames import Buffer, Frame, Message
from pysb_kernel.wire.messages import text_of
from pysb_providers.errors import ProviderError

MAX_ERROR_LENGTH = 10_000
LINGER_SECONDS = 0.005


class Turn:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.waiting: ProfileScope | None = None  # for a person, with no worker involved yet
        self._interrupted = False
        self._serving: Worker | None = None

    def interrupt(self) -> None:
        self._interrupted = True
        if self._serving:
            self._serving.interrupt()
        elif self.waiting:
            self.waiting.stop_waiting()

    def check_interrupt(self) -> None:
        if self._interrupted:
            raise CellError("KeyboardInterrupt", "")

    @asynccontextmanager
    async def visit(
        self,
        worker: Worker,
        scope: ProfileScope,
        *,
        changes: bool = True,
        checkpoint: bool = False,
        lingers: bool = False,
    ) -> AsyncIterator[None]:
        """Work under the activity's profile. A lost worker raises `CellError`, once recovered.

        With `lingers`, an idle worker is put to rest a moment later, unless it is visited again.
        """
        await worker.stop_lingering()
        try:
            if checkpoint:
                await worker.wake()
                await worker.copies.park(worker.process)
            elif changes:
                worker.copies.drop()
            await worker.enter(scope)
            await worker.wake()
            yield
        except (WorkerLost, ProviderError) as error:
            worker.lose("was killed, because its broker died")
            cost = await self.pool.recover(worker, "this cell" if scope.cell else "that")
            raise CellError(
                "WorkerDied", f"The worker {worker.last_loss or error}. {cost}"
            ) from None
        finally:
            if changes:
                worker.copies.drop()
            if lingers and worker.is_idle and not scope.spent_budget:
                worker.lingering = Postponed(LINGER_SECONDS, lambda: self._rest(worker, scope))
            else:
                await self._rest(worker, scope)

    @asynccontextmanager
    async def visit_fork(self, worker: Worker, scope: ProfileScope) -> AsyncIterator[None]:
        """Like `visit`, in a copy of the worker that is thrown away afterwards."""
        origin = scope.origin
        async with (
            self.visit(worker, worker.scope, changes=False),
            worker.forked(lambda: self.pool.resting(worker, origin)),
        ):
            try:
                await worker.enter(scope)
                yield
            except WorkerLost as loss:
                message = f"The cell's copy of the worker {loss}. No variable has changed."
                raise CellError("WorkerDied", message) from None

    async def _rest(self, worker: Worker, scope: ProfileScope) -> None:
        if worker not in self.pool:
            return
        resting = self.pool.resting(worker, scope.origin)
        try:
            if worker.launch.private and resting.profile.language.effective().timeout:
                await worker.suspend()
            await worker.enter(resting)
        except Exception:
            # It must not run on under a profile that is no longer its own.
            worker.lose("could not be put back under its profile")

    async def request(
        self, worker: Worker, message: Message, buffers: Sequence[Buffer] = ()
    ) -> Frame:
        self.check_interrupt()
        self._serving = worker
        try:
            return await worker.request(message, buffers)
        finally:
            self._serving = None
            if message["op"] == "execute":
                self._interrupted = False  # The cell's code has had it, and may have caught it.

    async def export(
        self, worker: Worker, names: Sequence[str] | None, codec: str, label: str
    ) -> tuple[EncodedVariables, Message]:
        reply = await self.request(worker, {"op": "export", "names": names, "codec": codec})
        content = _succeeded(reply, label)
        return EncodedVariables(codec, names, content.get("value"), reply.buffers), content

    async def absorb(self, worker: Worker, variables: EncodedVariables, label: str) -> Message:
        message = {
            "op": "absorb",
            "names": variables.names,
            "codec": variables.codec,
            "value": variables.value,
        }
        return _succeeded(await self.request(worker, message, variables.buffers), label)


def _succeeded(reply: Frame, label: str) -> Message:
    content: Message = reply.message["content"]
    if content.get("status") != "ok":
        reason = text_of(content.get("evalue") or content.get("ename"), MAX_ERROR_LENGTH)
        raise CellError("CannotCross", f"{label}: {reason}. No variable has changed.")
    return content

"""One request's turn at the workers. Turns never overlap, so no profile switch is raced."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from enum import Enum, auto

from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.copies import Parked
from pysb_kernel.session.pool import Pool
from pysb_kernel.session.process import WorkerLost
from pysb_kernel.session.requests import CellError, EncodedVariables
from pysb_kernel.session.scope import ProfileScope
from pysb_kernel.session.steps import IN_A_BURST, NOT_COPIED, Step, held
from pysb_kernel.session.worker import UNDO_PATIENCE, Worker
from pysb_kernel.wire.frames import Buffer, Frame, Message
from pysb_kernel.wire.messages import text_of
from pysb_providers.errors import ProviderError

MAX_ERROR_LENGTH = 10_000
# A cell that is cancelled has this long to heed the interrupt.
CANCEL_SECONDS = 1.0


class Copy(Enum):
    """What a visit to a worker does with a forked copy of it."""

    NONE = auto()  # It may change variables, so a copy that was made ahead falls behind.
    KEEP = auto()  # It changes none, so such a copy stays good.
    CHECKPOINT = auto()  # If the worker is lost, a copy carries on.
    FORK = auto()  # It happens in a copy, which is then thrown away.

    @classmethod
    def in_place(cls, profile: Profile) -> "Copy":
        return cls.CHECKPOINT if profile.checkpoint else cls.NONE


class Turn:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.waiting: ProfileScope | None = None  # for a person, with no worker involved yet
        # Workers that stay forked for the whole turn, and what an error calls each copy.
        self.forks: dict[Worker, str] = {}
        self.has_run_a_cell = False
        self.step: Step | None = None  # It gets a copy of each worker that the turn may change.
        self._interrupted = False
        self._serving: Worker | None = None
        self._copying: Worker | None = None
        self._is_in_a_fork = False

    def interrupt(self) -> None:
        self._interrupted = True
        if self._serving:
            self._serving.interrupt()
        elif self.waiting:
            self.waiting.stop_waiting()

    def force_stop(self) -> None:
        self._interrupted = True
        if worker := self._serving or self._copying:
            worker.lose("was stopped by force")
        else:
            self.interrupt()

    def cancel(self) -> None:
        """Interrupt; and stop a cell that runs on by force, if that costs no variable."""

        def insist() -> None:
            worker = self._serving or self._copying
            if worker and (worker.copies.latest or self._is_in_a_fork):
                worker.lose("was stopped by force, because the cell ignored an interrupt")

        self.interrupt()
        slowness = self._serving.confinement.slowness if self._serving else 1
        asyncio.get_running_loop().call_later(CANCEL_SECONDS * slowness, insist)

    def check_interrupt(self) -> None:
        if self._interrupted:
            raise CellError("KeyboardInterrupt", "")

    def visit(
        self, worker: Worker, scope: ProfileScope, copy: Copy
    ) -> AbstractAsyncContextManager[None]:
        """Work under the scope's profile. A lost worker raises `CellError`, once recovered."""
        if copy is Copy.FORK:
            return self._in_new_fork(worker, scope)
        if worker in self.forks:
            return _in_fork(worker, scope, self.forks[worker] + " {}.")
        return self._in_place(worker, scope, copy)

    @asynccontextmanager
    async def _in_place(
        self, worker: Worker, scope: ProfileScope, copy: Copy
    ) -> AsyncIterator[None]:
        try:
            if copy is not Copy.KEEP:
                await self._before_a_change(worker, scope, copy is Copy.CHECKPOINT)
            await worker.enter(scope)
            await worker.wake()
            yield
        except (WorkerLost, ProviderError):
            loss = worker.lose("was killed, because its broker died")
            when = "this cell" if scope.purpose.cell else "that"
            cost = await self.pool.recover(worker, when, self.step.count if self.step else None)
            raise CellError("WorkerDied", f"The worker {loss}. {cost}") from None
        finally:
            if copy is not Copy.KEEP and not worker.copies.serve_undo:
                worker.copies.drop()
            await self._rest(worker, scope)

    async def _before_a_change(self, worker: Worker, scope: ProfileScope, checkpoint: bool) -> None:
        copies = worker.copies
        step = self.step if self.step and worker not in self.step.before else None
        kept: Parked | str = IN_A_BURST
        if step:
            copies.serve_undo = copies.wanted = True
        if checkpoint or (step and not step.can_do_without(copies)):
            await worker.wake()
            # With no time limit, a cell waits for a task that blocks the loop, as on ipykernel.
            is_hurried = checkpoint or scope.profile.language.effective().timeout is not None
            self._copying = worker
            try:
                patience = None if checkpoint else UNDO_PATIENCE
                kept = await worker.make_copy(patience, is_hurried=is_hurried)
                copies.failure = None
            except OSError as error:
                kept = f"{NOT_COPIED}{error}"
                if scope.purpose.cell and (checkpoint or kept != copies.failure):
                    cost = "it cannot be undone" if step else "a crash would lose the variables"
                    scope.say(f"No checkpoint could be taken before this cell, so {cost}. {error}")
                copies.failure = kept
            finally:
                self._copying = None
        if step:
            step.before[worker] = held(kept)
            if copies.latest:
                copies.latest.cells_since.append((step.count, step.note_crash))
        copies.fall_behind(is_needed=checkpoint)

    @asynccontextmanager
    async def _in_new_fork(self, worker: Worker, scope: ProfileScope) -> AsyncIterator[None]:
        async with (
            self.visit(worker, worker.scope, Copy.KEEP),
            worker.forked(lambda: self.pool.resting(worker, scope.requester)),
            _in_fork(worker, scope, "The cell's copy of the worker {}. No variable has changed."),
        ):
            self._is_in_a_fork = True
            try:
                yield
            finally:
                self._is_in_a_fork = False

    async def _rest(self, worker: Worker, scope: ProfileScope) -> None:
        if worker not in self.pool:
            return
        resting = self.pool.resting(worker, scope.requester)
        may_wait = scope.purpose.stays_awake and worker.process.quiet
        try:
            if worker.must_be_suspended(resting) and (not may_wait or scope.denials.spent_budget):
                await worker.suspend()
            await worker.enter(resting)
        except Exception:
            # It must not run on under a profile that is no longer its own.
            worker.lose("could not be put back under its profile")

    async def request(
        self, worker: Worker, message: Message, buffers: Sequence[Buffer] = ()
    ) -> Frame:
        if prepare := worker.scope.requester.prepare:
            await prepare(worker, message)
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


@asynccontextmanager
async def _in_fork(worker: Worker, scope: ProfileScope, if_lost: str) -> AsyncIterator[None]:
    """Losing the copy does not cost the worker, so there is nothing to recover."""
    try:
        await worker.enter(scope)
        yield
    except WorkerLost as loss:
        raise CellError("WorkerDied", if_lost.format(loss)) from None


def _succeeded(reply: Frame, label: str) -> Message:
    content: Message = reply.message["content"]
    if content.get("status") != "ok":
        reason = text_of(content.get("evalue") or content.get("ename"), MAX_ERROR_LENGTH)
        raise CellError("CannotCross", f"{label}: {reason}. No variable has changed.")
    return content

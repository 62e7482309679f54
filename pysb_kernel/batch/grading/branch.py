"""A throw-away copy of a worker that lasts for several cells: the life of one test."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pysb_kernel.api.results import Recorder, Result
from pysb_kernel.session.cell_run import CellRun
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.pool import NOBODY, Pool, WorkerKey
from pysb_kernel.session.process import WorkerLost
from pysb_kernel.session.requests import Cell, CellError, Requester
from pysb_kernel.session.scope import ProfileScope
from pysb_kernel.session.turn import Turn
from pysb_kernel.session.worker import Worker


class Branch(Turn):
    """A turn whose cells all go to the copy. Losing the copy must not cost the worker."""

    def __init__(self, engine: Engine, pool: Pool, worker: Worker) -> None:
        super().__init__(pool)
        self._engine = engine
        self._worker = worker

    async def execute(self, cell: Cell) -> Result:
        if loss := self._worker.process.lost:
            raise CellError("WorkerDied", f"The submission {loss}.")
        recorder = Recorder()
        count = self._engine.execution_count + 1
        run = CellRun(self._engine.services, self, cell, Requester(recorder.publish), count)
        reply = await run.perform()
        reply.content["execution_count"] = count
        return recorder.result(reply)

    @asynccontextmanager
    async def visit(self, worker: Worker, scope: ProfileScope, **_: bool) -> AsyncIterator[None]:
        try:
            await worker.enter(scope)
            yield
        except WorkerLost as loss:
            raise CellError("WorkerDied", f"The submission {loss}.") from None


@asynccontextmanager
async def branch_of(engine: Engine) -> AsyncIterator[Branch]:
    """Fork the default profile's worker. Raises CellError if it does not fork."""
    own = engine.resolver.default
    async with engine.turn() as turn:
        scope = ProfileScope(engine.services, NOBODY, own)
        worker = await turn.pool.get(WorkerKey.of(scope.profile), scope, own)
        async with turn.visit_fork(worker, scope):
            yield Branch(engine, turn.pool, worker)

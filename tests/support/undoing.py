"""The engine's undo, from a test."""

from pysb_kernel.session.requests import Cell


def engine(session, method, *arguments):
    """Call one of the engine's methods on its own loop."""

    async def call(owner):
        outcome = getattr(owner.engine, method)(*arguments)
        return await outcome if hasattr(outcome, "__await__") else outcome

    return session.within(call)


def submit(session, source, **options):
    return session.within(lambda owner: owner.submit(Cell(source, want_value=True, **options)))


def copy_pids(session):
    """The parked copies of the session's workers, oldest first."""

    async def find(owner):
        copies = [parked for worker in owner.engine.pool for parked in worker.copies._all]
        return [parked.process.pid for parked in sorted(copies, key=lambda p: p.process.parking)]

    return session.within(find)

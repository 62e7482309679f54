"""Marks, and takes the workers and the files to another state. All of it happens in a turn."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from pysb_kernel.session.copies import GAVE_WAY, Parked
from pysb_kernel.session.failures import EXPECTED
from pysb_kernel.session.pool import Member, WorkerKey
from pysb_kernel.session.process import Process, WorkerLost
from pysb_kernel.session.requests import UndoError
from pysb_kernel.session.steps import (
    NOT_COPIED,
    Mark,
    Restored,
    Step,
    Variables,
    held,
    losses,
    release,
    unique,
    why_gone,
)
from pysb_kernel.session.timeline import Timeline
from pysb_kernel.session.turn import Copy, Turn
from pysb_kernel.session.worker import Worker
from pysb_kernel.store.journal.history import JournalError, Moved

Members = Mapping[WorkerKey, Member]


async def mark(turn: Turn, timeline: Timeline) -> Mark:
    await turn.pool.settle()
    variables: Variables = {}
    try:
        for worker in turn.pool:
            variables[worker] = await _copy_now(turn, worker)
        if why := why_gone(variables):
            raise UndoError("cannot-fork", f"No mark was set, because {why.rstrip('.')}.")
        files = await timeline.journal.here()
    except BaseException:
        release(variables)
        raise
    made = Mark(timeline.new_mark_id(), turn.pool.members(), variables, files, list(timeline.done))
    timeline.add_mark(made)
    return made


async def rewind(turn: Turn, timeline: Timeline, mark: Mark) -> Restored:
    await turn.pool.settle()
    timeline.check_mark(mark)
    taken_back = [step for step in timeline.done if step not in mark.steps]
    with _announcing(timeline):
        restored = await _restore(turn, timeline, mark.variables, mark.files, mark.members)
        timeline.go_to(mark)
    return _with_effects(restored, taken_back)


async def undo(turn: Turn, timeline: Timeline, step_id: int | None) -> Restored:
    await turn.pool.settle()
    steps, target = timeline.to_undo(step_id)
    present: Variables = {}
    with _announcing(timeline):
        try:
            for worker in target:
                present[worker] = await _copy_now(turn, worker)
            restored = await _restore(turn, timeline, target, steps[0].files_before)
            state = dict(present)
            for step in reversed(steps):
                step.after = {worker: held(state[worker]) for worker in step.before}
                state |= step.before
                timeline.undone.append(timeline.done.pop())
        finally:
            release(present)
    return _with_effects(restored, steps)


async def redo(turn: Turn, timeline: Timeline, step_id: int | None) -> Restored:
    await turn.pool.settle()
    steps, target = timeline.to_redo(step_id)
    with _announcing(timeline):
        restored = await _restore(turn, timeline, target, steps[-1].files_after)
        for step in steps:
            release(step.after)
            timeline.done.append(timeline.undone.pop())
    return Restored(restored.changes, restored.lost, [step.id for step in steps])


async def move_files(turn: Turn, timeline: Timeline, *, forwards: bool) -> Moved:
    """One cell's files alone, whatever the variables are."""
    await turn.pool.settle()
    try:
        for worker in turn.pool:  # No thread may change a file between its check and its move.
            await worker.suspend()
        return await timeline.journal.move_one_cell(forwards=forwards)
    finally:
        await _carry_on(turn)


@contextmanager
def _announcing(timeline: Timeline) -> Iterator[None]:
    try:
        yield
    finally:
        timeline.changed()


def _with_effects(restored: Restored, steps: list[Step]) -> Restored:
    effects = [effect for step in steps for effect in step.effects]
    lost = unique([*restored.lost, *effects])
    return Restored(restored.changes, lost, [step.id for step in steps])


async def _copy_now(turn: Turn, worker: Worker) -> Parked | str:
    if worker not in turn.pool:
        return "its worker has ended"
    try:
        async with turn.visit(worker, worker.scope, Copy.KEEP):
            return (await worker.make_copy(lasting=True)).hold()
    except EXPECTED as error:
        return f"{NOT_COPIED}{error}"


async def _restore(
    turn: Turn, timeline: Timeline, target: Variables, files: int, members: Members | None = None
) -> Restored:
    """Nothing is given up until each worker has a process that can take over.

    `members` are the workers that there are to be. Without it, those in `target` join the rest.
    """
    pool, lost = turn.pool, losses(target)
    copies = {worker: kept for worker, kept in target.items() if isinstance(kept, Parked)}
    taken: dict[Worker, Process] = {}
    try:
        for worker in pool:  # No thread may write to a file while it is put back.
            await worker.suspend()
        for worker, parked in copies.items():
            if process := await worker.copies.take(parked):
                taken[worker] = process
        if len(taken) < len(target):
            raise UndoError(
                "dropped", f"Nothing was changed, because {why_gone(target) or GAVE_WAY}."
            )
        moved = await timeline.journal.move(files)
    except BaseException as error:
        for worker, process in taken.items():
            worker.copies.discard_process(process)
        await _carry_on(turn)
        if isinstance(error, JournalError):
            raise UndoError("files", str(error)) from None
        if isinstance(error, EXPECTED):
            raise UndoError("dropped", f"Nothing was changed. {error}") from None
        raise
    await pool.rearrange(members, taken)
    for worker, process in taken.items():
        if worker not in pool:  # An older worker has its place.
            worker.copies.discard_process(process)
            continue
        try:
            resting = pool.resting(worker, worker.scope.requester)
            await worker.go_back_to(copies[worker], process, resting, is_undo=True)
        except (WorkerLost, *EXPECTED) as error:
            loss = worker.lose(f"could not carry on in its copy ({error})")
            lost.append(f"The worker {loss}. {await pool.recover(worker, 'that')}")
    await _carry_on(turn)
    return Restored(moved.changes, [*moved.lost, *lost], [])


async def _carry_on(turn: Turn) -> None:
    for worker in turn.pool:
        with suppress(*EXPECTED):
            async with turn.visit(worker, worker.scope, Copy.KEEP):
                pass
    turn.pool.close_unneeded()

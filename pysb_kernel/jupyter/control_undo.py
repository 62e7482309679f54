"""The operations of the `pysb` comm that show what cells changed, and take them back."""

import asyncio
import functools
from collections.abc import Awaitable, Callable

from pysb_kernel.session.approvals import ApprovalError
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.requests import UndoError
from pysb_kernel.store.journal.changes import Change
from pysb_kernel.wire.frames import Message
from pysb_kernel.wire.messages import as_meant

MAX_LISTED = 500

Operation = Callable[[Engine, Message], Awaitable[Message]]


def _number(request: Message, name: str) -> int | None:
    if (value := request.get(name)) is not None and type(value) is not int:
        raise ApprovalError(f'"{name}" must be a whole number.')
    return value


async def _undo(engine: Engine, request: Message) -> Message:
    return {"op": "undone", **(await engine.undo(_number(request, "step"))).to_json()}


async def _redo(engine: Engine, request: Message) -> Message:
    return {"op": "redone", **(await engine.redo(_number(request, "step"))).to_json()}


async def _force_stop(engine: Engine, request: Message) -> Message:
    engine.force_stop()
    return {"op": "stopped"}


async def _timeline(engine: Engine, request: Message) -> Message:
    steps = engine.timeline()
    for step in steps:
        changes = engine.find_step(step["id"]).changes
        del step["changes"]  # There may be many thousands.
        step |= {"changed": len(changes), "runs_later": sum(map(_runs_later, changes))}
    return {"op": "timeline", "steps": steps}


def _changes_of(engine: Engine, request: Message) -> list[Change]:
    if (step := _number(request, "step")) is None:
        raise ApprovalError('"step" must be a whole number.')
    return engine.find_step(step).changes


async def _changes(engine: Engine, request: Message) -> Message:
    # What will run later comes first, so that a flood of other files cannot push it off the list.
    changes = sorted(_changes_of(engine, request), key=_runs_later, reverse=True)
    listed = [one.to_json() | {"runs_later": one.runs_later} for one in changes[:MAX_LISTED]]
    return {"op": "changes", "changes": listed, "folder": str(engine.resolver.folder)}


def _runs_later(change: Change) -> bool:
    return change.runs_later is not None


async def _diff(engine: Engine, request: Message) -> Message:
    changes = {change.path: change for change in _changes_of(engine, request)}
    if change := changes.get(as_meant(str(request.get("path")), changes)):
        return {"op": "diff", "diff": await asyncio.to_thread(change.diff)}
    raise ApprovalError("That cell did not change that path.")


async def _explained(operation: Operation, engine: Engine, request: Message) -> Message:
    try:
        return await operation(engine, request)
    except UndoError as error:
        return {"op": "error", "message": str(error), "reason": error.reason}


OPERATIONS: dict[str, Operation] = {
    operation.__name__.removeprefix("_"): functools.partial(_explained, operation)
    for operation in (_undo, _redo, _force_stop, _timeline, _changes, _diff)
}

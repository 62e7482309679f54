"""Saves a worker's variables to a file, and restores them. The host never opens the pickle."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pysb_kernel.policy.containment import breach
from pysb_kernel.policy.language.rules import LanguageRules
from pysb_kernel.policy.profile import KEYS, Profile
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.failures import EXPECTED
from pysb_kernel.session.pool import NOBODY, WorkerKey
from pysb_kernel.session.requests import CellError, EncodedVariables
from pysb_kernel.session.scope import ProfileScope, Purpose
from pysb_kernel.session.turn import Copy, Turn
from pysb_kernel.session.worker import Worker
from pysb_kernel.store.snapshots import BadSnapshot, Snapshot, read_snapshot, write_snapshot
from pysb_kernel.wire.frames import MAX_FRAME_BYTES, Message
from pysb_kernel.wire.messages import text_of

#: When only its data is restored.
READING_SECONDS = 300.0
MAX_NAMES = 10_000


class SnapshotError(ValueError):
    """The snapshot was not saved or not restored. No variable has changed."""


@dataclass(frozen=True)
class Report:
    names: list[str]
    skipped: dict[str, str] = field(default_factory=dict)  # each name, and why


async def save(engine: Engine, path: Path, profile: str | None) -> Report:
    with _explained(f"{path} was not saved"):
        async with engine.turn() as turn, engine.visit(turn, NOBODY, profile=profile) as worker:
            variables, said = await turn.export(worker, None, "pickle", "The variables")
            writer = worker.scope.profile
        environ = engine.services.environ
        await asyncio.to_thread(write_snapshot, path, writer, variables.buffers, environ)
    return _report(said)


async def restore(
    engine: Engine, path: Path, profile: str | None, *, foreign: bool, data_only: bool = False
) -> Report:
    with _explained(f"{path} was not restored"):
        saved = await asyncio.to_thread(
            read_snapshot, path, engine.services.environ, foreign=foreign
        )
        async with engine.turn() as turn:
            if data_only:
                return await _restore_data(engine, turn, saved, profile)
            async with engine.visit(turn, NOBODY, profile=profile) as worker:
                _check_reach(worker.scope.profile, saved.profile)
                return await _unpickle(turn, worker, saved)


def _check_reach(reader: Profile, writer: Profile) -> None:
    """More time, memory or output lets the snapshot's code reach nothing new."""
    for key in KEYS.values():
        if key.part == "limits" or key.name.startswith(("eval-max-", "eval-timeout")):
            reader = key.set_in(reader, key.value_in(writer))
    if wider := breach(reader, writer):
        raise SnapshotError(
            f'it was saved under "{writer.name}", and "{reader.name}" is wider ({wider}). '
            "Restoring runs the snapshot's code, so use a profile that is no wider, or restore "
            "only its data (data_only=True, or --data-only)."
        )


async def _unpickle(turn: Turn, worker: Worker, saved: Snapshot) -> Report:
    is_other = saved.python != "{}.{}".format(*sys.version_info)
    label = f"It was saved by Python {saved.python}" if is_other else "Its variables"
    variables = EncodedVariables("pickle", None, None, saved.pickle)
    return _report(await turn.absorb(worker, variables, label))


async def _restore_data(engine: Engine, turn: Turn, saved: Snapshot, profile: str | None) -> Report:
    """Open it in a worker that reaches nothing, and take from there what crosses as data."""
    engine.resolver.refresh()
    reader = engine.services.base_profile(profile)()
    closed = Profile(
        "a snapshot's reader",
        state="private",
        provider=saved.profile.provider or reader.provider,
        outputs="text",
        language=LanguageRules(timeout=READING_SECONDS),
        limits=reader.limits,
    )
    scope = ProfileScope(engine.services, NOBODY, lambda: closed, Purpose(is_quiet=True))
    worker = await turn.pool.get(key := WorkerKey.of(closed), scope, lambda: closed)
    taken, room = {}, MAX_FRAME_BYTES
    try:
        async with turn.visit(worker, scope, Copy.NONE):
            report = await _unpickle(turn, worker, saved)
            for name in filter(str.isidentifier, report.names[:MAX_NAMES]):
                try:
                    taken[name], _ = await turn.export(worker, [name], "data", "It is not data")
                except CellError as error:
                    turn.check_interrupt()
                    report.skipped[name] = str(error).removesuffix(" No variable has changed.")
                    continue
                if (room := room - sum(map(len, taken[name].buffers))) < 0:
                    raise SnapshotError("its data comes to more than 1 GiB.")
    finally:
        turn.pool.dismiss(key)
    async with engine.visit(turn, NOBODY, profile=profile) as receiver:
        for variables in taken.values():
            await turn.absorb(receiver, variables, "Its data")
    return Report(list(taken), report.skipped)


def _report(said: Message) -> Report:
    names, skipped = said.get("names"), said.get("skipped")
    return Report(
        [text_of(name, 1000) for name in names] if isinstance(names, list) else [],
        {name: text_of(skipped[name], 1000) for name in skipped}
        if isinstance(skipped, dict)
        else {},
    )


@contextmanager
def _explained(outcome: str) -> Iterator[None]:
    try:
        yield
    except (BadSnapshot, SnapshotError, *EXPECTED) as error:
        raise SnapshotError(f"{outcome}: {error}") from None

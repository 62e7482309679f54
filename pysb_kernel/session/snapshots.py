"""Saves a worker's variables to a file, and restores them. The host never opens the pickle."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pysb_kernel.policy.containment import breach
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.failures import EXPECTED
from pysb_kernel.session.pool import NOBODY
from pysb_kernel.session.requests import EncodedVariables
from pysb_kernel.store.snapshots import BadSnapshot, read_snapshot, write_snapshot
from pysb_kernel.wire.frames import Message
from pysb_kernel.wire.messages import text_of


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
        write_snapshot(path, writer, variables.buffers, engine.services.environ)
    return _report(said)


async def restore(engine: Engine, path: Path, profile: str | None, *, foreign: bool) -> Report:
    with _explained(f"{path} was not restored"):
        saved = read_snapshot(path, engine.services.environ, foreign=foreign)
        async with engine.turn() as turn, engine.visit(turn, NOBODY, profile=profile) as worker:
            reader, writer = worker.scope.profile, saved.profile
            if wider := breach(reader, writer):
                raise SnapshotError(
                    f'it was saved under "{writer.name}", and "{reader.name}" is wider ({wider}). '
                    "Restoring runs the snapshot's code, so use a profile that is no wider."
                )
            variables = EncodedVariables("pickle", None, None, saved.pickle)
            label = f"It was saved by Python {saved.python}"
            return _report(await turn.absorb(worker, variables, label))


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

"""Saves a worker's variables to a file, and restores them. The host never opens the pickle.

A file is `MAGIC`, one frame, the frame's SHA-256, and an HMAC of that digest. The frame's JSON
has the version and the profile that wrote it; its buffers are the worker's bytes. The HMAC's key
is the user's, so a cell that can write the file cannot make it claim a wider profile.
"""

import hashlib
import hmac
import os
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from pysb_kernel.policy.containment import breach
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.failures import EXPECTED
from pysb_kernel.session.pool import NOBODY
from pysb_kernel.session.requests import EncodedVariables
from pysb_kernel.store.atomic import write_whole
from pysb_kernel.store.places import state_folder
from pysb_kernel.wire import frames
from pysb_kernel.wire.frames import Buffer, Frame
from pysb_kernel.wire.messages import text_of

MAGIC = b"pysb-kernel snapshot\n"
VERSION = 1
_DIGEST_BYTES = 32


class SnapshotError(ValueError):
    """The snapshot was not saved or not restored. No variable has changed."""


@dataclass(frozen=True)
class Report:
    names: list[str]
    skipped: dict[str, str] = field(default_factory=dict)  # each name, and why


async def save(engine: Engine, path: Path, profile: str | None) -> Report:
    with _explained(f"{path} was not saved"):
        async with engine.turn() as turn, engine.at_home(turn, NOBODY, profile=profile) as worker:
            variables, said = await turn.export(worker, None, "pickle", "The variables")
            header = {
                "version": VERSION,
                "python": list(sys.version_info[:2]),
                "profile": worker.scope.profile.to_json(),
            }
        pieces = frames.encode(header, variables.buffers)
        digest = _digest(pieces)
        seal = _sign(digest, engine.services.environ)
        write_whole(str(path), MAGIC, *pieces, digest, seal, private=True)
    return _report(said)


async def restore(engine: Engine, path: Path, profile: str | None, *, foreign: bool) -> Report:
    with _explained(f"{path} was not restored"):
        frame, writer = _read(path, engine.services.environ, foreign)
        async with engine.turn() as turn, engine.at_home(turn, NOBODY, profile=profile) as worker:
            reader = worker.scope.profile
            if wider := breach(reader, writer):
                raise SnapshotError(
                    f'it was saved under "{writer.name}", and "{reader.name}" is wider ({wider}). '
                    "Restoring runs the snapshot's code, so use a profile that is no wider."
                )
            variables = EncodedVariables("pickle", None, None, frame.buffers)
            return _report(await turn.absorb(worker, variables, _origin_of(frame)))


def _origin_of(frame: Frame) -> str:
    return "It was saved by Python {}.{}".format(*frame.message["python"])


def _report(said: frames.Message) -> Report:
    names, skipped = said.get("names"), said.get("skipped")
    return Report(
        [text_of(name, 1000) for name in names] if isinstance(names, list) else [],
        {name: text_of(skipped[name], 1000) for name in skipped}
        if isinstance(skipped, dict)
        else {},
    )


def _read(path: Path, environ: Mapping[str, str], foreign: bool) -> tuple[Frame, Profile]:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        is_plausible = stat.S_ISREG(status.st_mode) and status.st_size < 2 * frames.MAX_FRAME_BYTES
        if not is_plausible or file.read(len(MAGIC)) != MAGIC:
            raise SnapshotError("it is not a snapshot.")
        data = memoryview(file.read(status.st_size))
    body, seal = data[: -2 * _DIGEST_BYTES], bytes(data[-2 * _DIGEST_BYTES :])
    digest, signature = seal[:_DIGEST_BYTES], seal[_DIGEST_BYTES:]
    if _digest([body]) != digest:
        raise SnapshotError("it is damaged or incomplete.")
    if not foreign and not hmac.compare_digest(signature, _sign(digest, environ)):
        raise SnapshotError(
            "it was not saved by this user on this machine, or has been changed since. "
            "If you trust where it came from, restore it as foreign."
        )
    try:
        (frame,) = frames.FrameReader().feed(body)
        if (version := frame.message["version"]) != VERSION:
            raise SnapshotError(f"it has version {version!r}; upgrade pysb-kernel to open it.")
        _origin_of(frame)
        return frame, Profile.from_json(frame.message["profile"])
    except SnapshotError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError):
        raise SnapshotError("it is damaged or incomplete.") from None


def _digest(pieces: list[Buffer]) -> bytes:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def _sign(digest: bytes, environ: Mapping[str, str]) -> bytes:
    path = Path(state_folder(environ), "snapshot.key")
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent) as file, suppress(FileExistsError):
            file.write(os.urandom(32))
            file.flush()
            os.link(file.name, path)
    return hmac.digest(path.read_bytes(), digest, "sha256")


@contextmanager
def _explained(outcome: str) -> Iterator[None]:
    try:
        yield
    except (SnapshotError, *EXPECTED) as error:
        raise SnapshotError(f"{outcome}: {error}") from None

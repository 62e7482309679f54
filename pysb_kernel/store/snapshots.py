"""The snapshot file, version 2. Version 1 differs only in what the pickle holds.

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
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pysb_kernel.policy.profile import Profile
from pysb_kernel.store.atomic import write_whole
from pysb_kernel.store.places import state_folder
from pysb_kernel.wire import frames
from pysb_kernel.wire.frames import Buffer

MAGIC = b"pysb-kernel snapshot\n"
VERSION = 2
_DIGEST_BYTES = 32


class BadSnapshot(ValueError):
    pass


class Snapshot(NamedTuple):
    profile: Profile
    python: str
    pickle: Sequence[Buffer]


def write_snapshot(
    path: Path, profile: Profile, pickle: Sequence[Buffer], environ: Mapping[str, str]
) -> None:
    header = {"version": VERSION, "python": sys.version_info[:2], "profile": profile.to_json()}
    pieces = frames.encode(header, pickle)
    digest = _digest(pieces)
    write_whole(str(path), MAGIC, *pieces, digest, _sign(digest, environ), private=True)


def read_snapshot(path: Path, environ: Mapping[str, str], *, foreign: bool) -> Snapshot:
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        is_plausible = stat.S_ISREG(status.st_mode) and status.st_size < 2 * frames.MAX_FRAME_BYTES
        if not is_plausible or file.read(len(MAGIC)) != MAGIC:
            raise BadSnapshot("it is not a snapshot.")
        data = memoryview(file.read(status.st_size))
    body, seal = data[: -2 * _DIGEST_BYTES], bytes(data[-2 * _DIGEST_BYTES :])
    digest, signature = seal[:_DIGEST_BYTES], seal[_DIGEST_BYTES:]
    if _digest([body]) != digest:
        raise BadSnapshot("it is damaged or incomplete.")
    if not foreign and not hmac.compare_digest(signature, _sign(digest, environ)):
        raise BadSnapshot(
            "it was not saved by this user on this machine, or has been changed since. "
            "If you trust where it came from, restore it as foreign."
        )
    try:
        (frame,) = frames.FrameReader().feed(body)
        if (version := frame.message["version"]) not in (1, VERSION):
            raise BadSnapshot(f"it has version {version!r}; upgrade pysb-kernel to open it.")
        python = "{}.{}".format(*frame.message["python"])
        return Snapshot(Profile.from_json(frame.message["profile"]), python, frame.buffers)
    except BadSnapshot:
        raise
    except (AttributeError, LookupError, TypeError, ValueError):
        raise BadSnapshot("it is damaged or incomplete.") from None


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

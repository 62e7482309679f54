"""Saved machines, one file each, so that a reader sees all of one or nothing.

QEMU's state | manifest as JSON | u64 length of the manifest
"""

import fcntl
import hashlib
import json
import os
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

VERSION = 1
KEPT_SNAPSHOTS = 4

_LENGTH = struct.Struct("<Q")
_MAX_MANIFEST_BYTES = 2**26


class Snapshot(NamedTuple):
    state: BinaryIO
    #: What the host had to remember when the machine was saved.
    notes: Any


def fingerprint(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode]


class Slot:
    """The place of the snapshot that is made from `recipe`, which is JSON."""

    def __init__(self, folder: Path, recipe: object) -> None:
        key = hashlib.sha256(json.dumps([VERSION, recipe], default=str).encode()).hexdigest()[:24]
        self.path = folder / f"{key}.snapshot"

    def load(self, *, just_made: bool = False) -> Snapshot | None:
        """None if there is none, if it is damaged, or if a file that went into it has changed."""
        try:
            file = self.path.open("rb", buffering=0)
        except FileNotFoundError:
            return None
        try:
            manifest = _read_manifest(file)
            inputs = [] if just_made else manifest["inputs"].items()
            unchanged = all(fingerprint(os.lstat(path)) == old for path, old in inputs)
            if manifest["version"] == VERSION and unchanged:
                os.utime(file.fileno())
                return Snapshot(file, manifest["notes"])
        except (OSError, ValueError, LookupError, TypeError, struct.error):
            pass
        file.close()
        return None

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)

    @contextmanager
    def draft(self) -> Iterator[BinaryIO]:
        """Yield the file for QEMU's state. Only the holder of the folder's lock may call it."""
        path = self.path.with_name("draft")
        try:
            with path.open("wb", buffering=0) as file:
                yield file
                os.fsync(file.fileno())
            path.replace(self.path)
        finally:
            path.unlink(missing_ok=True)
        saved = sorted(self.path.parent.glob("*.snapshot"), key=os.path.getmtime, reverse=True)
        for old in saved[KEPT_SNAPSHOTS:]:
            old.unlink()


def append_manifest(file: BinaryIO, inputs: Mapping[str, list[int]], notes: object) -> None:
    manifest = json.dumps({"version": VERSION, "inputs": inputs, "notes": notes}).encode()
    file.seek(0, os.SEEK_END)
    file.write(manifest + _LENGTH.pack(len(manifest)))


def try_lock(folder: Path) -> BinaryIO | None:
    """Take the right to prepare, until the file is closed. None: another process has it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = (folder / "lock").open("ab")
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file
    file.close()
    return None


def _read_manifest(file: BinaryIO) -> Any:
    end = os.fstat(file.fileno()).st_size - _LENGTH.size
    (length,) = _LENGTH.unpack(os.pread(file.fileno(), _LENGTH.size, end))
    if length > _MAX_MANIFEST_BYTES:
        raise ValueError("not a manifest")
    return json.loads(os.pread(file.fileno(), length, end - length))

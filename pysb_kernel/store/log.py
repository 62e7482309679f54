"""The decision log: one JSON object a line, shared by all the kernels of one folder."""

import errno
import fcntl
import hashlib
import json
import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pysb_kernel.store.places import state_folder
from pysb_providers.links import real_path

VERSION = 1
#: A full log becomes the one older generation, so a folder's logs hold twice this at most.
MAX_BYTES = 5_000_000
MAX_TEXT = 4200
MAX_RECORD_BYTES = 64_000


class DecisionLog:
    def __init__(self, folder: Path, environ: Mapping[str, str]) -> None:
        self.path = Path(state_folder(environ), "log", _name_for(folder))
        #: Why the latest record was lost, such as a full disk. A cell does not fail for that.
        self.failure: OSError | None = None

    def follow(self, folder: Path) -> None:
        """Go on under the folder's new path. The records come along, unless it has its own."""
        before = self._older, self.path
        self.path = self.path.with_name(_name_for(folder))
        if not self.path.exists():
            for old, new in zip(before, (self._older, self.path), strict=True):
                with suppress(OSError):  # Another kernel of the folder may have come first.
                    os.link(old, new)  # Unlike a rename, this never replaces records.
                    old.unlink()

    def write(self, event: str, /, **fields: Any) -> None:
        now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        head = {"version": VERSION, "time": now, "pid": os.getpid(), "event": event}
        shortened = {name: _short(value) for name, value in fields.items() if name not in head}
        line = json.dumps(head | shortened, default=str)
        if len(line) > MAX_RECORD_BYTES:
            line = json.dumps(head | {"truncated": line[: MAX_RECORD_BYTES // 4]})
        try:
            while not self._append(line.encode() + b"\n"):
                pass
        except OSError as error:
            self.failure = error
        else:
            self.failure = None

    def read(
        self, filter: str | Mapping[str, Any] | None = None, limit: int | None = None
    ) -> list[dict[str, Any]]:
        """Return the latest records, oldest first, with each of some words or fields' values."""
        return list(deque((record for record in self._records() if _fits(record, filter)), limit))

    @property
    def _older(self) -> Path:
        return self.path.with_suffix(".1.jsonl")

    def _append(self, line: bytes) -> bool:
        """Return False if the file was rotated, and must be opened again."""
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT
        try:
            descriptor = os.open(self.path, flags, 0o600)
        except FileNotFoundError:
            for folder in (self.path.parent.parent, self.path.parent):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor = os.open(self.path, flags, 0o600)
        try:
            return self._append_to(descriptor, line)
        finally:
            os.close(descriptor)

    def _append_to(self, descriptor: int, line: bytes) -> bool:
        # One write to a file opened for appending is never mixed with another kernel's.
        status = os.fstat(descriptor)
        if status.st_size + len(line) > MAX_BYTES:
            self._rotate(status)
            return False
        torn = status.st_size and os.pread(descriptor, 1, status.st_size - 1) != b"\n"
        data = b"\n" + line if torn else line
        if os.write(descriptor, data) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return True

    def _rotate(self, full: os.stat_result) -> None:
        with open(self.path.with_suffix(".lock"), "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self.path.exists() and os.path.samestat(self.path.stat(), full):
                os.replace(self.path, self._older)

    def _records(self) -> Iterator[dict[str, Any]]:
        for path in (self._older, self.path):
            try:
                lines = path.read_bytes().split(b"\n")
            except FileNotFoundError:
                continue
            for line in lines:
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    continue  # A full disk or a crash cut this line short.
                if isinstance(record, dict) and record.get("version") == VERSION:
                    yield record


def _name_for(folder: Path) -> str:
    return f"{hashlib.sha256(os.fsencode(real_path(folder))).hexdigest()[:32]}.jsonl"


def _short(value: Any) -> Any:
    return value[:MAX_TEXT] + "…" if isinstance(value, str) and len(value) > MAX_TEXT else value


def _fits(record: Mapping[str, Any], filter: str | Mapping[str, Any] | None) -> bool:
    if not filter:
        return True
    if isinstance(filter, str):
        text = "\n".join(map(str, record.values())).casefold()
        return all(word in text for word in filter.casefold().split())
    return all(record.get(name) == value for name, value in filter.items())

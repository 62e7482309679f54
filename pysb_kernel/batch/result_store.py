"""The output folder: files that appear whole, and the journal from which a batch resumes."""

import errno
import fcntl
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pysb_kernel.batch.errors import BatchError
from pysb_kernel.batch.job import Row

VERSION = 1
OWN_FOLDER = ".pysb-batch"


class _Entry(NamedTuple):
    fingerprint: str | None
    started: int  # when the batch that made the row began, in nanoseconds
    offset: int


class ResultStore:
    """Rows stay on disk, so memory does not grow with what they hold."""

    def __init__(self, folder: Path, journal: BinaryIO) -> None:
        self.folder = folder
        self.started = time.time_ns()
        self._journal = journal
        self._entries: dict[str, _Entry] = {}
        self._load()

    def _load(self) -> None:
        self._journal.seek(0)
        offset = 0
        for line in self._journal:
            try:
                record = json.loads(line)
                if record["version"] != VERSION or not line.endswith(b"\n"):
                    break
                entry = _Entry(record["fingerprint"], record.get("started", 0), offset)
                self._entries[record["row"]["name"]] = entry
            except (ValueError, LookupError, TypeError):
                break  # The batch was killed as it wrote this line.
            offset += len(line)
        self._journal.truncate(offset)

    def current_row(self, name: str, fingerprint: Callable[[int], str]) -> Row | None:
        """An earlier batch's row, if nothing that it depends on has changed or gone."""
        entry = self._entries.get(name)
        if entry is None or entry.fingerprint != fingerprint(entry.started):
            return None
        (row,) = self.rows([name])
        output = row.get("output")
        return row if output is None or (self.folder / output).is_file() else None

    def add(self, row: Row, fingerprint: str | None) -> None:
        """A row with no fingerprint is done again when the batch resumes."""
        offset = self._journal.seek(0, os.SEEK_END)
        record = {
            "version": VERSION,
            "fingerprint": fingerprint,
            "started": self.started,
            "row": row,
        }
        self._journal.write(json.dumps(record).encode() + b"\n")
        self._journal.flush()
        self._entries[row["name"]] = _Entry(fingerprint, self.started, offset)

    def rows(self, names: Iterable[str]) -> Iterator[Row]:
        for name in names:
            if entry := self._entries.get(name):
                self._journal.seek(entry.offset)
                yield json.loads(self._journal.readline())["row"]

    def write(self, name: str, parts: Iterable[bytes]) -> None:
        """Replace a file in one step. A link in its place is replaced, not followed."""
        with _unfinished(self.folder, parts) as file, self._parent_of(name) as parent:
            os.replace(file, Path(name).name, dst_dir_fd=parent)

    @contextmanager
    def _parent_of(self, name: str) -> Iterator[int]:
        descriptor = os.open(self.folder, os.O_PATH | os.O_DIRECTORY)
        try:
            for part in Path(name).parts[:-1]:
                if not os.access(part, os.F_OK, dir_fd=descriptor, follow_symlinks=False):
                    os.mkdir(part, dir_fd=descriptor)
                outer = descriptor
                descriptor = os.open(part, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=outer)
                os.close(outer)
            yield descriptor
        finally:
            os.close(descriptor)


@contextmanager
def _unfinished(folder: Path, parts: Iterable[bytes]) -> Iterator[Path]:
    path = folder / OWN_FOLDER / "unfinished"
    path.unlink(missing_ok=True)
    try:
        with open(path, "xb") as file:
            file.writelines(parts)
        yield path
    finally:
        path.unlink(missing_ok=True)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def open_results(folder: Path, kind: str, *, resume: bool) -> Iterator[ResultStore]:
    try:
        with _open_journal(folder, kind) as journal:
            with _unfinished(folder, [b"."]):
                pass  # With no room for new results, the old ones must not be forgotten.
            if not resume:
                journal.truncate(0)
            yield ResultStore(folder, journal)
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise BatchError(
            f"{folder} cannot be written: {error.strerror}. "
            "Make room, then give the same command with --resume."
        ) from None


def _open_journal(folder: Path, kind: str) -> BinaryIO:
    own = folder / OWN_FOLDER
    try:
        own.mkdir(parents=True, exist_ok=True)
        if own.is_symlink():
            raise BatchError(f"{own} is a symbolic link. Remove it.")
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        descriptor = os.open(own / f"{kind}.jsonl", flags, 0o666)
    except OSError as error:
        raise BatchError(f"--out: {folder} cannot be written: {error.strerror}.") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise BatchError(f"Another batch is writing to {folder}. Name another --out.") from None
    return open(descriptor, "r+b")


def json_report(head: Row, key: str, rows: Iterable[Row]) -> Iterator[bytes]:
    """Yield a JSON object: the fields of `head`, then the rows as a list, one on each line."""
    yield f"{json.dumps({'version': VERSION, **head})[:-1]}, {json.dumps(key)}: [".encode()
    for index, row in enumerate(rows):
        yield f"{',' if index else ''}\n {json.dumps(row)}".encode()
    yield b"\n]}\n"

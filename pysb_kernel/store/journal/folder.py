"""One journal's folder, which lies in the state folder, where no rule lets a worker go."""

import fcntl
import json
import os
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress

from pysb_kernel.store.places import state_folder
from pysb_kernel.wire.file_state import Record, free_bytes, must_give_way
from pysb_providers.links import real_path

VERSION = 1
#: The journals of hosts that have ended stay for this long, within these bounds in all.
MAX_AGE_SECONDS = 7 * 24 * 3600
MAX_ENDED, MAX_ENDED_BYTES = 20, 8 * 2**30

_HEADER, _POSITION = "journal.json", "position"
_POSITION_BYTES = 2048  # Overwriting them needs no room on a full disk.
_NEW_SECONDS = 60
_MANY_NAMES = 3000


class JournalError(Exception):
    """Says in whole sentences why the files cannot go where they were asked to."""


def journals_root(environ: Mapping[str, str]) -> str:
    return real_path(os.path.join(state_folder(environ), "undo"))


class JournalFolder:
    """Writing never raises: a journal that cannot last through a kill still serves its host."""

    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(path)
        self._lock = self._position = -1

    @classmethod
    def create(cls, environ: Mapping[str, str], notebook_folder: str) -> "JournalFolder":
        root = journals_root(environ)
        for each in (os.path.dirname(root), root):
            os.makedirs(each, mode=0o700, exist_ok=True)
        folder = cls(f"{root}/{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(6).hex()}")
        os.mkdir(folder.path, 0o700)
        try:
            folder._write(_HEADER, json.dumps({"version": VERSION, "folder": notebook_folder}))
            folder._write(_POSITION, json.dumps({"at": 0}).ljust(_POSITION_BYTES))
            folder.lock()
        except OSError:
            folder.destroy()
            raise
        return folder

    @classmethod
    def all_in(cls, root: str) -> list["JournalFolder"]:
        """The most recently changed come first."""
        found = []
        with suppress(FileNotFoundError):
            found = [cls(f"{root}/{name}") for name in os.listdir(root)]
        return sorted(found, key=lambda folder: -folder.last_change())

    def lock(self) -> bool:
        """Return False if a running host, or the command, has it."""
        self._lock = os.open(f"{self.path}/{_HEADER}", os.O_RDWR)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            return False
        self._position = os.open(f"{self.path}/{_POSITION}", os.O_WRONLY)
        return True

    def close(self) -> None:
        for fd in (self._lock, self._position):
            if fd >= 0:
                os.close(fd)
        self._lock = self._position = -1

    def destroy(self) -> None:
        with suppress(OSError):
            self.remove(os.listdir(self.path))
            os.rmdir(self.path)
        self.close()

    def remove(self, names: Collection[str]) -> None:
        if len(names) > _MANY_NAMES:  # Most are not there, and listing is cheaper than failing.
            with suppress(OSError):
                present = set(os.listdir(self.path))
                names = [name for name in names if name in present]
        for name in names:
            with suppress(OSError):
                os.unlink(f"{self.path}/{name}")

    def write_position(self, place: Record) -> None:
        with suppress(OSError):
            os.pwrite(self._position, json.dumps(place).ljust(_POSITION_BYTES).encode(), 0)

    def write_step(self, position: int, text: str) -> None:
        with suppress(OSError):
            self._write(f"{position}.step", text)

    def _write(self, name: str, text: str) -> None:
        """No fsync, which would cost each cell milliseconds: a kill loses nothing without it."""
        path = f"{self.path}/{name}"
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            with open(os.open(f"{path}.part", flags, 0o600), "w") as file:
                file.write(text)
            os.rename(f"{path}.part", path)
        except OSError:
            self.remove([f"{name}.part"])
            raise

    # Reading

    @property
    def notebook_folder(self) -> str:
        return str(self._read(_HEADER).get("folder"))

    def is_for(self, notebook_folder: str) -> bool:
        """A damaged journal must not stand in the way of other folders' journals."""
        with suppress(OSError, JournalError):
            return self.notebook_folder == notebook_folder
        return False

    def read_position(self) -> Record:
        header = self._read(_HEADER)
        if header.get("version") != VERSION:
            raise JournalError(
                f"The journal {self.path} has version {header.get('version')}, and this "
                f"pysb-kernel reads version {VERSION}. Use the pysb-kernel that wrote it."
            )
        return self._read(_POSITION)

    def read_steps(self) -> Iterator[Record]:
        return map(self._read, self._names(".step"))

    def logs(self, source: str = "") -> list[str]:
        return [name for name in self._names(".log") if name.startswith(source)]

    def spare_files(self) -> list[str]:
        return self._names(".part")

    def read_logs(self, names: Iterable[str]) -> list[Record]:
        records = {}
        for name in names:
            # A kill or a full disk may have cut the last line short.
            with suppress(OSError, ValueError), open(f"{self.path}/{name}", "rb") as file:
                for record in map(json.loads, file):
                    records[record["id"]] = record
        return [records[number] for number in sorted(records)]

    def end_of_workers(self) -> int | None:
        """A time after which none of its workers has run."""
        times = [os.stat(f"{self.path}/{name}").st_mtime_ns for name in self._names(".alive")]
        return max(times, default=None)

    def last_change(self) -> float:
        """When a cell last changed a file. 0 if none has."""
        with suppress(OSError):
            names = self._names(".step") + self._names(".log")
            return max((os.stat(f"{self.path}/{name}").st_mtime for name in names), default=0)
        return 0

    def size(self) -> int:
        with os.scandir(self.path) as entries:
            return sum(entry.stat().st_blocks * 512 for entry in entries)

    def _names(self, ending: str) -> list[str]:
        with suppress(OSError):
            return sorted(name for name in os.listdir(self.path) if name.endswith(ending))
        return []

    def _read(self, name: str) -> Record:
        path = f"{self.path}/{name}"
        try:
            with open(path, "rb") as file:
                return dict(json.load(file))
        except (ValueError, TypeError):
            raise JournalError(f"{path} is damaged, so its journal cannot be used.") from None


def sweep(root: str) -> None:
    """Remove the journals of ended hosts that are empty, too old, too many or in the way."""
    count = size = 0
    for folder in JournalFolder.all_in(root):
        with suppress(OSError):
            changed = folder.last_change()
            if not changed and time.time() - os.stat(folder.path).st_mtime < _NEW_SECONDS:
                continue  # Its host may not have locked it yet.
            if os.path.exists(f"{folder.path}/{_HEADER}") and not folder.lock():
                continue
            own = folder.size()
            if (
                time.time() - changed > MAX_AGE_SECONDS
                or count >= MAX_ENDED
                or (count and size + own > MAX_ENDED_BYTES)
                or must_give_way(free_bytes(root), size + own)
            ):
                folder.destroy()
            else:
                count, size = count + 1, size + own
        folder.close()

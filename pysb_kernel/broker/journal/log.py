"""The records of the step under way: in memory for the host, and on disk in case that is killed."""

import json
import os
import time
from contextlib import suppress

from pysb_kernel.wire.file_state import Record

MAX_BYTES = 32 * 2**20

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Log:
    """Without a `prefix`, which begins the path of its file, it is in memory alone."""

    def __init__(self, prefix: str | None) -> None:
        self.lines: dict[int, str] = {}
        #: The name of its file, once there is one.
        self.name: str | None = None
        self._prefix, self._fd = prefix, -1
        self._size = self._written = 0

    @property
    def is_full(self) -> bool:
        return self._size > MAX_BYTES

    def add(self, record: Record) -> None:
        line = self.lines[record["id"]] = _encode(record)
        self._size += len(line)
        if self._prefix and self._written > 2 * MAX_BYTES:  # Most of it has been forgotten.
            self.rewrite()
        elif self._prefix:
            self._write(f"{line}\n")

    def forget(self, number: int) -> None:
        """For records that cancel out. The file keeps them."""
        self._size -= len(self.lines.pop(number))

    def take_back(self, number: int) -> None:
        """The operation of the last record has failed."""
        self._written = max(self._written - len(self.lines[number]) - 1, 0)
        self.forget(number)
        with suppress(OSError):
            os.ftruncate(self._fd, self._written)

    def rewrite(self) -> None:
        with suppress(OSError):
            os.ftruncate(self._fd, 0)
        self._written = 0
        self._write("".join(f"{line}\n" for line in self.lines.values()))

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)

    def _write(self, text: str) -> None:
        try:
            if self._fd < 0:
                path = f"{self._prefix}-{time.monotonic_ns()}.log"
                self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                self.name = os.path.basename(path)
                os.fchmod(self._fd, 0o600)  # The umask is the cell's.
            self._written += os.write(self._fd, text.encode())
        except OSError:
            self._prefix = None  # Later records would make no sense without this one.

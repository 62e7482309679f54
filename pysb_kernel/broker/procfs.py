"""What /proc says of one process. A process may vanish at any moment, and then says nothing."""

import os
from collections.abc import Iterator
from contextlib import suppress

TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

# Any other error must not pass for a process that has gone.
_UNSEEN = (FileNotFoundError, ProcessLookupError, PermissionError)


def read(path: str) -> bytes:
    try:
        with open(f"/proc/{path}", "rb", buffering=0) as file:
            return file.readall()
    except _UNSEEN:
        return b""


def lines(path: str) -> Iterator[bytes]:
    """For a file that the process can make very long."""
    with suppress(*_UNSEEN), open(f"/proc/{path}", "rb") as file:
        yield from (line.removesuffix(b"\n") for line in file)


def link(path: str) -> str:
    with suppress(*_UNSEEN):
        return os.readlink(f"/proc/{path}")
    return ""


def numbered(path: str) -> list[int]:
    """The threads or descriptors in a folder."""
    try:
        return [int(name) for name in os.listdir(f"/proc/{path}")]
    except _UNSEEN:
        return []


def fields(path: str) -> dict[str, str]:
    """Parse a file of "name: value" lines."""
    lines = (line.partition(":") for line in read(path).decode("latin-1").split("\n"))
    return {name: value.strip() for name, _, value in lines}


def kilobytes(table: dict[str, str], *names: str) -> int:
    """Add up fields that are given in kB, as bytes."""
    return 1024 * sum(int(table[name].split()[0]) for name in names if name in table)


class Stat:
    def __init__(self, text: bytes) -> None:
        # The process chooses its own name, brackets and all.
        values = text.rpartition(b") ")[2].split()
        self.state = values[0].decode()
        self.parent, self.group, self.session, self.terminal = map(int, values[1:5])
        self.own_cpu = (int(values[11]) + int(values[12])) / TICKS_PER_SECOND
        self.reaped_cpu = (int(values[13]) + int(values[14])) / TICKS_PER_SECOND
        self.threads, self.start_tick = int(values[17]), int(values[19])
        self.resident = int(values[21]) * PAGE_BYTES
        self.wait_status = int(values[49])

    @property
    def is_dead(self) -> bool:
        """A zombie with more than one thread has only lost its first."""
        return self.state in "ZX" and self.threads <= 1


def stat(pid: int) -> Stat | None:
    text = read(f"{pid}/stat")
    return Stat(text) if text else None


def live_thread(pid: int) -> int:
    """A thread through which the memory and descriptors of the process can still be seen."""
    return pid if os.path.exists(f"/proc/{pid}/cwd") else max(numbered(f"{pid}/task"), default=pid)

"""Kills parked copies, oldest first, before memory runs short. The host hears of each exit.

The newest is the way back from a crash. It goes only if that frees much, and never for max-memory.
"""

import _signal  # type: ignore[import-not-found]
import math
import os
import select
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from pysb_kernel.broker import procfs
from pysb_kernel.broker.cgroup import MOUNT
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.procfs import Stat
from pysb_kernel.broker.tree import send_signal

#: An eighth of a limit is kept free, or this much: what a cell can fill between two samples.
MAX_RESERVE = 768 * 10**6
# The newest copy holds about this much of its own after any cell.
_LITTLE = 32 * 10**6
_DEATH_MILLISECONDS = 2000
# Each copy has page tables of its own. This allows for four times those of a dense heap.
_BYTES_PER_TABLE_BYTE = 128


class Room(NamedTuple):
    """Under one limit, in bytes."""

    left: int  # before the reserve is touched
    reserve: int

    @classmethod
    def of(cls, free: int, limit: int) -> "Room":
        reserve = min(limit // 8, MAX_RESERVE)
        return cls(free - reserve, reserve)


class Headroom:
    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._spared = (0, 0)  # the newest copy, and the room when it was found to hold little
        self._measured: object = None
        self._next_measure = 0.0
        #: The copies at the last measure, and the most that they can hold together.
        self._together: tuple[list[int], int] = ([], 0)

    def counted_twice(self, everyone: Mapping[int, Stat]) -> int:
        """At least this much of the sum of the copies' sizes is memory that they share."""
        measured, size = self._together
        pids = everyone.keys() & measured & set(self._processes.copies)
        summed = sum(everyone[pid].resident for pid in pids)
        return max(0, summed - size - summed // _BYTES_PER_TABLE_BYTE)

    def keep(
        self, running: Mapping[int, Stat], used: int, max_memory: float, *, is_frozen: bool = False
    ) -> float:
        """Return how many bytes may be filled before this is called again."""
        if not self._processes.copies:
            return math.inf
        self._keep_within(running, used, max_memory)
        if (room := least_room()).left < 0 and self._may_free(room):
            room = self._free({} if is_frozen else running, room)
        return max(room.left, (room.left + room.reserve) // 2)

    def _may_free(self, room: Room) -> bool:
        copies = self._processes.copies
        if len(copies) != 1:
            return bool(copies)
        if self._spared[0] == copies[0] and room.left > self._spared[1] - room.reserve // 8:
            return False
        self._spared = (copies[0], room.left)
        return _own_bytes(copies[0]) > max(_LITTLE, room.reserve // 4)

    def _free(self, running: Mapping[int, Stat], room: Room) -> Room:
        """The cell waits meanwhile, since it can fill memory faster than Linux frees it."""
        paused = [pid for pid, stat in running.items() if stat.state in "RSD"]
        for pid in paused:
            send_signal(pid, _signal.SIGSTOP)
        try:
            while True:
                self._kill_oldest()
                if (room := least_room()).left >= 0 or not self._may_free(room):
                    return room
        finally:
            for pid in paused:
                send_signal(pid, _signal.SIGCONT)

    def _keep_within(self, running: Mapping[int, Stat], used: int, limit: float) -> None:
        """Pages are counted one by one, so only when the quick sum is too high, and has changed."""
        copies, started = self._processes.copies, time.monotonic()
        state = (limit, copies[:], used, sum(stat.own_cpu for stat in running.values()))
        if limit == math.inf or started < self._next_measure or state == self._measured:
            return
        self._measured = state
        while copies[1:]:
            if used + sum(stat.resident for stat in map(procfs.stat, copies) if stat) <= limit:
                return
            shares = (procfs.fields(f"{pid}/smaps_rollup") for pid in (*running, *copies))
            total = sum(procfs.kilobytes(share, "Pss_Anon", "SwapPss") for share in shares)
            self._together = copies[:], total
            total -= _own_bytes(copies[-1])
            # A cell that passes the limit all by itself need not cost the marks.
            if total <= limit or total - used <= max(_LITTLE, limit / 10):
                break
            self._kill_oldest()
        self._next_measure = started + 10 * (time.monotonic() - started)

    def _kill_oldest(self) -> None:
        death = select.poll()
        death.register(self._processes.kill_copy(self._processes.copies[0]), select.POLLIN)
        death.poll(_DEATH_MILLISECONDS)


def _own_bytes(pid: int) -> int:
    """What its death would free."""
    return procfs.kilobytes(procfs.fields(f"{pid}/smaps_rollup"), "Private_Dirty")


def least_room(mount: str = MOUNT, membership: bytes | None = None) -> Room:
    """Under the machine's memory and the limit of each cgroup that we are in, of either version."""
    machine = procfs.fields("meminfo")
    size = procfs.kilobytes(machine, "MemTotal")
    rooms = [Room.of(procfs.kilobytes(machine, "MemAvailable"), size)]
    for folder, limit_file, usage_file in _cgroups(mount, membership or procfs.read("self/cgroup")):
        with suppress(OSError, ValueError):  # No such file, or "max".
            if (limit := int(_read(folder, limit_file))) < size:
                stat = dict(line.split() for line in _read(folder, "memory.stat").splitlines())
                cached = sum(
                    int(stat.get(f"total_{name}", stat.get(name, 0)))
                    for name in ("inactive_file", "active_file", "slab_reclaimable")
                )
                rooms.append(Room.of(limit - int(_read(folder, usage_file)) + cached, limit))
    return min(rooms)


def _cgroups(mount: str, membership: bytes) -> Iterator[tuple[str, str, str]]:
    """Ours and those above it. In a container, only the top one may be there."""
    for line in os.fsdecode(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        names = path.rstrip("/").split("/")
        for place in ("/".join(names[:depth]) for depth in range(1, len(names) + 1)):
            if not controllers:
                yield mount + place, "memory.max", "memory.current"
                yield mount + place, "memory.high", "memory.current"
            elif "memory" in controllers.split(","):
                yield f"{mount}/memory{place}", "memory.limit_in_bytes", "memory.usage_in_bytes"


def _read(folder: str, name: str) -> str:
    with open(f"{folder}/{name}", "rb", buffering=0) as file:
        return file.readall().decode()

"""A cell's use of CPU and memory, which the host reads without asking the broker."""

import mmap
import os
import struct
import time
from typing import NamedTuple

from pysb_kernel.broker import procfs

_CELL = struct.Struct("QQQ")
_SAMPLE = struct.Struct("QdQ")


class CellStart(NamedTuple):
    number: int
    start_tick: int
    #: The newest pid at that moment. It tells apart the processes of one clock tick.
    last_pid: int


class SharedUsage:
    """Memory that the host and the broker share. The host writes cells; the broker, samples."""

    def __init__(self, fd: int) -> None:
        os.ftruncate(fd, _CELL.size + _SAMPLE.size)
        self._memory = mmap.mmap(fd, 0)

    def cell(self) -> CellStart:
        return CellStart(*_CELL.unpack_from(self._memory))

    def announce(self, cell: CellStart) -> None:
        self._memory[: _CELL.size] = _CELL.pack(*cell)

    def publish(self, cell_number: int, cpu: float, peak: int) -> None:
        self._memory[_CELL.size :] = _SAMPLE.pack(cell_number, cpu, peak)

    def sample(self, cell_number: int) -> tuple[float, int]:
        number, cpu, peak = _SAMPLE.unpack_from(self._memory, _CELL.size)
        return (cpu, peak) if number == cell_number else (0.0, 0)

    def close(self) -> None:
        self._memory.close()


class _Watch:
    """Reads one tracked process directly, since most cells end before the broker's next sample."""

    def __init__(self, pid: int) -> None:
        self._stat = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        self._clock = ~pid << 3 | 2  # as clock_getcpuclockid makes it
        self._cpu = self._cpu_at_start = self._own_cpu = 0.0
        self.resident = 0

    def restart(self) -> None:
        self.used()
        self._cpu_at_start = self._cpu

    def used(self) -> float:
        try:
            # Most are parked copies, whose clock stands still.
            if (own_cpu := time.clock_gettime(self._clock)) != self._own_cpu:
                stat = procfs.Stat(os.pread(self._stat, 2048, 0))
                self._own_cpu, self._cpu = own_cpu, own_cpu + stat.reaped_cpu
                self.resident = stat.resident
        except OSError:
            self.resident = 0
        return self._cpu - self._cpu_at_start

    def close(self) -> None:
        os.close(self._stat)


class UsageMeter:
    """The host's side."""

    def __init__(self, shared_fd: int) -> None:
        self._shared = SharedUsage(shared_fd)
        self._load = os.open("/proc/loadavg", os.O_RDONLY)
        self._watches: dict[int, _Watch] = {}
        self._cell_number = 0
        self._closed = False

    def watch(self, pid: int) -> None:
        try:
            if not self._closed and pid not in self._watches:
                self._watches[pid] = _Watch(pid)
        except OSError:
            return

    def forget(self, pid: int) -> None:
        if watch := self._watches.pop(pid, None):
            watch.close()

    def begin_cell(self) -> None:
        if self._closed:
            return
        self._cell_number += 1
        tick = int(time.clock_gettime(time.CLOCK_BOOTTIME) * procfs.TICKS_PER_SECOND)
        last_pid = int(os.pread(self._load, 128, 0).split()[-1])
        self._shared.announce(CellStart(self._cell_number, tick, last_pid))
        for watch in self._watches.values():
            watch.restart()

    def usage(self) -> tuple[float, int]:
        if self._closed:
            return 0.0, 0
        sampled_cpu, sampled_peak = self._shared.sample(self._cell_number)
        used = {watch: watch.used() for watch in self._watches.values()}
        # A parked process has used no time, and its memory is not this cell's.
        resident = max((watch.resident for watch, cpu in used.items() if cpu), default=0)
        return max(sampled_cpu, sum(used.values())), max(sampled_peak, resident)

    def close(self) -> None:
        self._closed = True
        for pid in list(self._watches):
            self.forget(pid)
        os.close(self._load)
        self._shared.close()

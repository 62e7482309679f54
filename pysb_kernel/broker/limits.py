"""Holds the running processes to max-memory, max-processes and max-disk, and measures them."""

import _signal  # type: ignore[import-not-found]
import errno
import time
from collections.abc import Callable, Mapping

from pysb_kernel.broker import procfs
from pysb_kernel.broker.access import Access
from pysb_kernel.broker.cgroup import Cgroup
from pysb_kernel.broker.disk import DiskUsage
from pysb_kernel.broker.folders import SHARED_MEMORY
from pysb_kernel.broker.headroom import Headroom
from pysb_kernel.broker.loop import Loop, Timer
from pysb_kernel.broker.memory import MemoryUse
from pysb_kernel.broker.opening import Handlers
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.procfs import Stat
from pysb_kernel.broker.rules import Refused, error
from pysb_kernel.broker.tree import send_signal
from pysb_kernel.broker.usage import SharedUsage
from pysb_providers.linux.notify import Call, as_int

#: Threads do not count towards max-processes, or a numeric library's pool would not start.
MAX_THREADS = 16_384
SHORTEST_INTERVAL, USUAL_INTERVAL, LONGEST_INTERVAL = 0.01, 0.1, 1.0

#: The next sample is due when the room that is left could be used up at this many bytes a second.
_FASTEST_GROWTH = 8e9
_RESCAN_SECONDS = 1.0
#: A write that has begun is finished though its process is stopped. One takes up to 2 GiB.
_UNSTOPPABLE_BYTES = 2**33
_FALLOCATE_FREES = 0x02 | 0x08
#: For each limit, where the files lie that count towards it.
_FILLED = {"max-disk": "/", "max-memory": f"{SHARED_MEMORY}/"}


class LimitMonitor:
    def __init__(
        self,
        loop: Loop,
        access: Access,
        processes: Processes,
        disk_usage: DiskUsage,
        shared: SharedUsage,
        cgroup: Cgroup | None,
        on_breach: Callable[[str, str], None],
    ) -> None:
        self._loop, self._access, self._processes = loop, access, processes
        self._disk_usage, self._shared, self._on_breach = disk_usage, shared, on_breach
        self._cgroup = cgroup
        self._headroom = Headroom(processes)
        self._sample_due = 0.0
        self._known: list[int] = []
        self._parked_memory = self._left_charged = 0
        self._forks_since_scan = 0
        self._last_fork = self._last_scan = 0.0
        self._disk_used = 0
        self._breach: tuple[str, int] | None = None  # its key and its cell
        self._is_paused = False
        #: While a person is asked about a breach, these stand in for the limits.
        self._tolerated = (0, 0)
        self._cell = self._peak = 0
        self._cpu_seen: dict[int, float] = {}
        self._cpu = self._next_exact = 0.0
        self._timer: Timer = loop.call_later(0, self._sample)

    def handlers(self) -> Handlers:
        return {
            **dict.fromkeys(("fork", "vfork", "clone"), self._fork),
            "fallocate": self._reserve,
        }

    def changed(self) -> None:
        """The limits, or the processes that run, are not what they were."""
        self._last_scan = 0.0
        # A stream of short cells must not put the sample off for ever.
        if self._sample_due > time.monotonic() + SHORTEST_INTERVAL:
            self._timer.cancel()
            self._sample_in(SHORTEST_INTERVAL)

    def sample_if_due(self) -> bool:
        """For whoever keeps the loop from its timers. Return whether a limit has been passed."""
        if time.monotonic() >= self._sample_due:
            overdue = self._timer
            self._sample()
            overdue.cancel()  # Only now, so that a failed sample is not the last.
        return self._breach is not None

    def _sample_in(self, seconds: float) -> None:
        self._sample_due = time.monotonic() + seconds
        self._timer = self._loop.call_later(seconds, self._sample)

    def pause(self) -> None:
        """Keep the running processes stopped, until `resume` or `clear_breach`."""
        self._is_paused = True
        self._processes.stop_again(self._processes.running())

    def resume(self) -> None:
        self._end_pause()
        for pid in self._processes.running():
            send_signal(pid, _signal.SIGCONT)

    def _end_pause(self) -> None:
        self._breach, self._is_paused, self._tolerated = None, False, (0, 0)
        self.changed()

    def clear_breach(self) -> None:
        if self._breach and self._breach[0] in _FILLED:
            self._disk_usage.remove_private_files_of(self._breach[1], _FILLED[self._breach[0]])
            self._disk_used = self._disk_usage.used((), 0)
        if self._breach and self._cgroup:
            # Files on a tmpfs outlive their writers, and must not fail every later cell.
            self._left_charged = max(0, self._cgroup.charged() - self._parked_memory)
        self._end_pause()

    def _fork(self, call: Call, *_: int) -> None:
        rules = self._access.rules
        limit = rules.limits["processes"]
        if self._breach:
            raise error(errno.EAGAIN)
        if len(self._known) + self._forks_since_scan >= limit and len(self._scan()) >= limit:
            detail = f"It may have {limit:,} at a time"
            rule = f"max-processes={2 * limit}"
            refusal = rules.refusal("budget", "fork", "max-processes", rule, detail)
            raise Refused(refusal, errno.EAGAIN)
        self._forks_since_scan += 1
        self._last_fork = time.monotonic()
        call.proceed()

    def _reserve(self, call: Call, _fd: int, mode: int, _offset: int, size: int, *_: int) -> None:
        """This fills a disk faster than any sample. It needs a descriptor that may write."""
        rules = self._access.rules
        limit = rules.limits["disk"]
        if not as_int(mode) & _FALLOCATE_FREES and limit < size < 2**63:
            refusal = rules.refusal("budget", "reserve", "max-disk", f"max-disk={2 * size}")
            raise Refused(refusal, errno.ENOSPC)
        if self._disk_usage.used(self._known, limit) > limit:
            raise error(errno.ENOSPC)
        call.proceed()

    def _scan(self) -> dict[int, Stat]:
        everyone = self._processes.everyone()
        running = {p: s for p, s in everyone.items() if not self._processes.is_parked(p, s)}
        # A timer of its own can wake a parked process.
        self._processes.stop_again(p for p, s in everyone.items() if p not in running)
        self._parked_memory = sum(s.resident for p, s in everyone.items() if p not in running)
        self._parked_memory -= self._headroom.counted_twice(everyone)
        self._known, self._last_scan = list(running), time.monotonic()
        # The child of the latest fork may not be in /proc yet.
        self._forks_since_scan = int(self._last_scan - self._last_fork < _RESCAN_SECONDS)
        return running

    def _current(self) -> dict[int, Stat]:
        """Only a fork adds a process, so /proc need not be listed for every sample."""
        now = time.monotonic()
        if now - self._last_fork < _RESCAN_SECONDS or now - self._last_scan > _RESCAN_SECONDS:
            return self._scan()
        return {pid: stat for pid in self._known if (stat := procfs.stat(pid))}

    def _sample(self) -> None:
        started = time.thread_time()
        if self._breach or self._is_paused:  # A timer of its own can wake a process.
            self._processes.stop_again(self._processes.running())
        safe = self._check() / _FASTEST_GROWTH
        cost = time.thread_time() - started
        # Far from any limit, sampling takes a hundredth of a CPU; near one, never more than half.
        relaxed = min(max(USUAL_INTERVAL, 100 * cost), LONGEST_INTERVAL)
        interval = max(min(relaxed, safe), SHORTEST_INTERVAL, cost)
        self._sample_in(interval)

    def _check(self) -> float:
        """Return the bytes that are left below the nearest limit."""
        limits = self._access.rules.limits
        running = self._current()
        memory_limit, disk_limit = limits["memory"] or float("inf"), limits["disk"]
        memory_limit = max(memory_limit, self._tolerated[0])
        disk_limit = max(disk_limit, self._tolerated[1])
        disk_before, self._disk_used = self._disk_used, self._disk_usage.used(running, disk_limit)
        names = self._disk_usage.bookkeeping()
        memory, at_most = self._memory(running, memory_limit - names)
        memory = max(memory, self._charged(limits["memory"])) + names
        self._publish(running, memory)
        threads = sum(stat.threads for stat in running.values())
        if memory > memory_limit:
            self._breached("max-memory", f"{_passed(memory, memory_limit)} of memory")
        # A cell may start above the limit, and must be able to delete files.
        elif self._disk_used > max(disk_limit, disk_before):
            self._breached("max-disk", f"{_passed(self._disk_used, disk_limit)} of disk space")
        elif threads > MAX_THREADS and not self._breach:
            self._breached("max-processes", f"it had {threads:,} of {MAX_THREADS:,} threads")
        if self._breach and not any(self._tolerated):
            self._tolerated = (2 * memory, self._disk_used + _UNSTOPPABLE_BYTES)
        is_frozen = bool(self._breach or self._is_paused)
        spare = self._headroom.keep(running, memory, memory_limit, is_frozen=is_frozen)
        return float(min(memory_limit - max(memory, at_most), disk_limit - self._disk_used, spare))

    def _memory(self, running: Mapping[int, Stat], limit: float) -> tuple[int, int]:
        """Return bounds on the memory in use. They are made to meet where that matters."""
        usage = MemoryUse(running, self._disk_usage.in_memory)
        least, most = usage.bounds()
        decides = least <= limit < most
        if decides or (most > max(least, self._peak) and time.monotonic() > self._next_exact):
            started = time.thread_time()
            least = most = usage.exact()
            self._next_exact = time.monotonic() + 50 * (time.thread_time() - started)
        return least, most

    def _charged(self, limit: int | None) -> int:
        """What the cgroup counts against the running processes. It also moves the brake."""
        if not self._cgroup:
            return 0
        charged = max(0, self._cgroup.charged() - self._parked_memory)
        self._left_charged = min(self._left_charged, charged)
        self._cgroup.brake_above(limit and limit + self._parked_memory + self._left_charged)
        return charged - self._left_charged

    def _publish(self, running: Mapping[int, Stat], memory: int) -> None:
        cell = self._shared.cell()
        if cell.number != self._cell:
            self._cell, self._cpu, self._peak = cell.number, 0.0, 0
            self._cpu_seen = {
                pid: stat.own_cpu
                for pid, stat in running.items()
                if stat.start_tick < cell.start_tick
            }
        for pid, stat in running.items():
            self._cpu += max(0.0, stat.own_cpu - self._cpu_seen.get(pid, 0.0))
            self._cpu_seen[pid] = stat.own_cpu
        self._peak = max(self._peak, memory)
        self._shared.publish(self._cell, self._cpu, self._peak)

    def _breached(self, key: str, detail: str) -> None:
        self._breach = (key, self._shared.cell().number)
        self._processes.freeze()
        self._on_breach(key, detail)


def _passed(used: float, limit: float) -> str:
    return f"it used {used / 1e6:,.0f} MB, and may use {limit / 1e6:,.0f} MB"

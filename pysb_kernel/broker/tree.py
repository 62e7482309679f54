"""Finds and kills the descendants of this process. As a subreaper, it cannot lose one."""

import _signal  # type: ignore[import-not-found]
import os
import time
from collections.abc import Callable
from contextlib import suppress

from pysb_kernel.broker import procfs
from pysb_kernel.broker.procfs import Stat

_PATIENCE = 10.0


class Tree:
    def __init__(self) -> None:
        self._root = os.getpid()
        # A reused pid has a new inode, so a stranger need be looked at only once.
        self._strangers: set[tuple[int, int]] = set()

    def scan(self) -> dict[int, Stat]:
        """Return every descendant, zombies too."""
        with os.scandir("/proc") as entries:
            present = {(int(entry.name), entry.inode()) for entry in entries if entry.name < ":"}
        self._strangers &= present
        unsure = present - self._strangers
        stats = {pid: stat for pid, _ in unsure if (stat := procfs.stat(pid))}
        verdicts = {pid: False for pid, _ in self._strangers} | {0: False, self._root: True}
        for pid in list(stats):
            _trace(pid, stats, verdicts)
        self._strangers.update(key for key in unsure if verdicts.get(key[0]) is False)
        return {pid: stat for pid, stat in stats.items() if verdicts.get(pid) and pid != self._root}

    def holds(self, pid: int) -> bool:
        """Whether this process or thread is a descendant."""
        verdicts = {0: False, self._root: True}
        _trace(pid, {}, verdicts)
        return verdicts.get(pid, False) and not os.path.exists(f"/proc/self/task/{pid}")

    def kill(self, chosen: Callable[[int, Stat], bool] = lambda pid, stat: True) -> None:
        """Return when they are dead. A fork waits for the broker, so none can outrun this."""
        deadline = time.monotonic() + _PATIENCE
        pause, killed = 0.0002, set[int]()
        while time.monotonic() < deadline:
            alive = [pid for pid, s in self.scan().items() if not s.is_dead and chosen(pid, s)]
            is_over = not any(map(_has_live_thread, alive))
            for pid in alive:
                send_signal(pid, _signal.SIGKILL)
            if is_over and killed.issuperset(alive):
                return
            killed.update(alive)
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02)


def kill_and_reap_all() -> None:
    # A PID namespace cannot end while one of its processes is a zombie here, so Linux reaps them.
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    # With no child left there is no descendant either, whatever a scan of /proc has missed.
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                Tree().kill()
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)


def send_signal(pid: int, signum: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signum)


def _has_live_thread(pid: int) -> bool:
    """One that the broker traces stays a zombie until it is reaped, so they cannot be counted."""
    threads = (procfs.stat(tid) for tid in procfs.numbered(f"{pid}/task"))
    return any(thread.state not in "ZX" for thread in threads if thread)


def _trace(pid: int, stats: dict[int, Stat], verdicts: dict[int, bool]) -> None:
    """Follow parents up to a process that has a verdict, and hand that verdict down."""
    line = [pid]
    for _ in range(100_000):
        if not line:
            return
        if line[-1] in verdicts:
            verdicts.update(dict.fromkeys(line, verdicts[line[-1]]))
            return
        if stat := stats.get(line[-1]) or procfs.stat(line[-1]):
            line.append(stat.parent)
            continue
        # It has died, and its child has a new parent; or else /proc hides it, as a stranger.
        missing = line.pop()
        if line and (child := procfs.stat(line[-1])):
            if child.parent == missing:
                verdicts[missing] = False
            stats[line[-1]] = child
        elif line:
            stats.pop(line[-1], None)

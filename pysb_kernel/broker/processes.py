"""The worker's processes: which are running, which are parked, and which the host tracks."""

import _signal  # type: ignore[import-not-found]
import os
import struct
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from fcntl import ioctl
from itertools import count

from pysb_kernel.broker import procfs
from pysb_kernel.broker.loop import Loop
from pysb_kernel.broker.procfs import Stat
from pysb_kernel.broker.tree import Tree, send_signal
from pysb_providers.errors import ProviderError
from pysb_providers.linux import libc

_STOP_PATIENCE = 2.0
_PIDFD_GET_INFO, _INFO_EXIT = 0xC040FF0B, 8


class Processes:
    """Pids are the broker's, which a provider's PID namespace numbers otherwise."""

    def __init__(self, loop: Loop, worker: int, on_exit: Callable[[int, int], None]) -> None:
        self._loop, self._on_exit = loop, on_exit
        self._tree = Tree()
        self._depth = len(_numbers(worker, "NSpid"))
        self._nested = self._depth > len(_numbers(os.getpid(), "NSpid"))
        self._outer_ids: dict[int, int] = {}
        # The worker has not run yet, so all others are the provider's.
        self._launchers = self._tree.scan().keys() - {worker}
        self._tracked: dict[int, int] = {}  # pid -> pidfd
        self._parks: dict[int, dict[int, int]] = {}  # token -> pid -> start tick
        self._tokens = count(1)
        #: Each parked pid, with its start tick, which tells it from a later process of that pid.
        self.parked: dict[int, int] = {}
        #: The parked pids that are copies of the worker, oldest first.
        self.copies: list[int] = []
        self._track(worker)
        _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGCHLD])
        loop.add_reader(libc.signalfd(_signal.SIGCHLD), self._reap)
        loop.call_later(0, self._reap)  # A provider's helper may have ended already.

    def everyone(self) -> dict[int, Stat]:
        return {pid: s for pid, s in self._tree.scan().items() if pid not in self._launchers}

    def running(self) -> dict[int, Stat]:
        """Those that are not parked, zombies too."""
        return {pid: s for pid, s in self.everyone().items() if not self.is_parked(pid, s)}

    def is_parked(self, pid: int, stat: Stat) -> bool:
        return self.parked.get(pid) == stat.start_tick

    def is_running(self, tid: int) -> bool:
        """Whether this process or thread is the worker's, and not parked."""
        if not self._tree.holds(tid):
            return False
        pid = int(procfs.fields(f"{tid}/status").get("Tgid", 0))
        stat = procfs.stat(pid)
        return stat is not None and pid not in self._launchers and not self.is_parked(pid, stat)

    def outer_id(self, inner: int, kind: str = "NSpid") -> int:
        """Translate the worker's number for a thread, or with "NSpgid" a group; else 0."""
        if not self._nested:
            return inner
        if kind == "NSpid" and (known := self._outer_ids.get(inner)):
            is_same = _numbers(known, kind)[self._depth - 1 :] == [inner]
            if is_same and self._tree.holds(known):
                return known
        found = {
            numbers[-1]: numbers[0]
            for pid in self._tree.scan()
            for tid in (procfs.numbered(f"{pid}/task") if kind == "NSpid" else [pid])
            if len(numbers := _numbers(tid, kind)) == self._depth
        }
        if kind == "NSpid":
            self._outer_ids = found
        return found.get(inner, 0) if inner else 0

    def track(self, pid: int) -> None:
        if not self.is_running(pid):
            raise ProviderError("The forked process ended before it could be claimed.")
        if pid not in self._tracked:
            self._track(pid)

    def park(
        self, pids: Collection[int] | None, spare: Collection[int], is_copy: bool = False
    ) -> int:
        token = next(self._tokens)
        self._parks[token] = self._stop(pids, spare)
        self.parked |= self._parks[token]
        if is_copy:
            self.copies += self._parks[token].keys() & self._tracked
        return token

    def unpark(self, token: int) -> None:
        for pid in self._release(token):
            if pid in self.copies:
                self.copies.remove(pid)
            send_signal(pid, _signal.SIGCONT)

    def discard(self, token: int) -> None:
        members = self._parks.get(token, {}).items() & self.parked.items()
        if copies := [pid for pid, _ in members if pid in self.copies]:
            del self._parks[token]
            self.kill_copy(*copies)
        elif doomed := self._release(token):
            self._kill(lambda pid, _: pid in doomed)

    def kill_copy(self, pid: int) -> int:
        """Return its pidfd. Freeing its memory takes a while, for which it counts as parked."""
        self.copies.remove(pid)
        send_signal(pid, _signal.SIGKILL)
        return self._tracked[pid]

    def stop_again(self, pids: Iterable[int]) -> None:
        _stop_threads(pids)

    def freeze(self) -> None:
        for pid in self.running():
            send_signal(pid, _signal.SIGSTOP)

    def kill_running(self) -> None:
        self._kill(lambda pid, stat: not self.is_parked(pid, stat))

    def kill_started(self, start_tick: int, last_pid: int) -> None:
        self._kill(
            lambda pid, stat: (
                (stat.start_tick, pid) > (start_tick, last_pid)
                and pid not in self._tracked
                and not self.is_parked(pid, stat)
            )
        )

    def signal(self, signum: int, pid: int | None) -> None:
        running = self.running()
        groups = {running[leader].group for leader in self._tracked if leader in running}
        # The worker first: if its child died before it was told, the cell would carry on.
        for candidate in sorted(running, key=lambda one: one not in self._tracked):
            if candidate == pid or (pid is None and running[candidate].group in groups):
                send_signal(candidate, signum)

    def _stop(self, pids: Collection[int] | None, spare: Collection[int]) -> dict[int, int]:
        """Scan again after each round, since a fork may have been under way."""

        def chosen() -> dict[int, Stat]:
            if pids is None:
                return self.running()
            return {pid: s for pid in pids if self.is_running(pid) and (s := procfs.stat(pid))}

        stopped: dict[int, int] = {}
        deadline = time.monotonic() + _STOP_PATIENCE
        while fresh := {
            pid: stat.start_tick
            for pid, stat in chosen().items()
            if pid not in spare and pid not in stopped
        }:
            stopped |= fresh
            while _stop_threads(fresh) and time.monotonic() < deadline:
                time.sleep(0.0001)
        return stopped

    def _release(self, token: int) -> list[int]:
        members = self._parks.pop(token, {})
        alive = [pid for pid in members if (s := procfs.stat(pid)) and self.is_parked(pid, s)]
        for pid, start_tick in members.items():
            if self.parked.get(pid) == start_tick:  # Else a later process has its number.
                del self.parked[pid]
        return alive

    def _kill(self, chosen: Callable[[int, Stat], bool]) -> None:
        self._tree.kill(lambda pid, stat: pid not in self._launchers and chosen(pid, stat))
        self._reap()

    def _track(self, pid: int) -> None:
        self._tracked[pid] = libc.pidfd_open(pid)
        self._loop.add_reader(self._tracked[pid], lambda: self._ended(pid, self._status_of(pid)))

    def _status_of(self, pid: int) -> int:
        """Another process's child shows its status until it is reaped; from Linux 6.15, after."""
        if (stat := procfs.stat(pid)) and stat.is_dead:
            return stat.wait_status
        info = bytearray(struct.pack("Q56x", _INFO_EXIT))
        with suppress(OSError):
            ioctl(self._tracked[pid], _PIDFD_GET_INFO, info)
            if info[0] & _INFO_EXIT:
                return int(struct.unpack_from("i", info, 60)[0])
        return int(_signal.SIGKILL)

    def _ended(self, pid: int, wait_status: int) -> None:
        if (pidfd := self._tracked.pop(pid, None)) is not None:
            self._loop.remove_reader(pidfd)
            os.close(pidfd)
            self.parked.pop(pid, None)
            if pid in self.copies:
                self.copies.remove(pid)
            self._on_exit(pid, os.waitstatus_to_exitcode(wait_status))

    def _reap(self) -> None:
        _signal.sigtimedwait([_signal.SIGCHLD], 0)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if not os.WIFSTOPPED(ended[1]):  # See `restarts`.
                    self._launchers.discard(ended[0])
                    self._ended(*ended)


def _numbers(tid: int, kind: str) -> list[int]:
    """Its number in each PID namespace, the innermost last."""
    return [int(number) for number in procfs.fields(f"{tid}/status").get(kind, "").split()]


def _stop_threads(pids: Iterable[int]) -> bool:
    """Signal each thread, as one that waits for the broker cannot stop the rest. Did any run?"""
    any_ran = False
    for pid in pids:
        for tid in procfs.numbered(f"{pid}/task"):
            if (stat := procfs.stat(tid)) and stat.state not in "TZX":
                with suppress(ProcessLookupError):
                    libc.syscall("tgkill", pid, tid, _signal.SIGSTOP)
                stat = procfs.stat(tid)
                any_ran |= stat is not None and stat.state in "RS"
    return any_ran

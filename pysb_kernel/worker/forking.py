"""Forks the worker so that the child is a working copy: a checkpoint, or a fork cell's state."""

import asyncio
import ctypes
import os
import random
import re
import select
import signal
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from pysb_kernel.worker import native_threads
from pysb_kernel.worker.pools import Pools

_POOL_LIBRARY = re.compile(r"/\S*lib(?:[gi]?omp|\w*openblas)[^/\s]*\.so\S*$", re.MULTILINE)
_OMP_PAUSE_HARD = 2
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)


class Forker:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._module_count = 0
        self._libraries: dict[str, ctypes.CDLL] = {}
        self._carrier: native_threads.Carrier | None = None
        self._timers: dict[int, tuple[float, float]] = {}

    def fork(self) -> int:
        """Like `os.fork`. Call it from a plain callback of the loop, not from a task."""
        pools = Pools()
        random_state = random.getstate()
        timers = {timer: signal.getitimer(timer) for timer in _TIMERS}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python and libraries warn of a fork with threads.
            pid = self._fork()
            if "numba.np.ufunc.omppool" in sys.modules:
                _orphan(pid)
        if pid == 0:
            random.setstate(random_state)
            self._timers = timers
            _take_over(self._loop)
            pools.renew()
        return pid

    def wake(self) -> None:
        """Start what a copy must not run while it is only kept in reserve."""
        if self._carrier:
            self._carrier.revive()
        while self._timers:
            timer, (delay, interval) = self._timers.popitem()
            signal.setitimer(timer, delay, interval)

    def _fork(self) -> int:
        if native_threads.running():
            self._stop_restartable_threads()
            if native_threads.can_be_carried():
                self._carrier = self._carrier or native_threads.Carrier()
                return self._carrier.fork()
            native_threads.require_fork_safe()
        return os.fork()

    def _stop_restartable_threads(self) -> None:
        """OpenMP and OpenBLAS start theirs again when needed, and may spin while they wait."""
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            for path in set(_POOL_LIBRARY.findall(Path("/proc/self/maps").read_text())):
                self._libraries.setdefault(path, ctypes.CDLL(path))
        for library in self._libraries.values():
            if hasattr(library, "omp_pause_resource_all"):
                library.omp_pause_resource_all(_OMP_PAUSE_HARD)
            if hasattr(library, "blas_thread_shutdown_"):
                library.blas_thread_shutdown_()


def _orphan(pid: int) -> None:
    """Go on in a grandchild. numba kills a process whose parent has used OpenMP."""
    if pid:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        return
    fork = native_threads.fork_without_libc if native_threads.can_be_carried() else os.fork
    with suppress(OSError):
        if fork() == 0:
            return
    os._exit(0)


def _take_over(loop: Any) -> None:
    """Keep the loop and its tasks, but stop sharing its epoll set and wake-up socket."""
    selector = loop._selector
    with select.epoll() as fresh:
        os.dup2(fresh.fileno(), selector.fileno(), inheritable=False)
    for key in list(selector.get_map().values()):
        selector.unregister(key.fileobj)
        selector.register(key.fileobj, key.events, key.data)
    loop._close_self_pipe()
    loop._make_self_pipe()
    if loop._signal_handlers:
        signal.set_wakeup_fd(loop._csock.fileno())
    asyncio._set_running_loop(loop)
    asyncio.set_event_loop(loop)

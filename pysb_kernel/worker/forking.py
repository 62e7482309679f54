"""Forks the worker so that the result is a working copy: a mark, a checkpoint or a fork."""

import asyncio
import ctypes
import gc
import os
import random
import re
import select
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pysb_kernel.worker import native_threads
from pysb_kernel.worker.pools import Pools

_POOL_LIBRARY = re.compile(r"/\S*lib(?:[gi]?omp|\w*openblas)[^/\s]*\.so\S*$", re.MULTILINE)
_OMP_PAUSE_HARD = 2
_TIMERS = (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF)
# A thread that stands in one of the standard library's functions of these names needs the GIL next.
_WAITS = frozenset({"wait", "select", "_worker"})


class Forker:
    """A copy is never the worker's child, so a cell that waits for all its children can end."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._module_count = 0
        self._libraries: dict[str, ctypes.CDLL] = {}
        self._carrier: native_threads.Carrier | None = None

    def fork(self, patience: float | None) -> Callable[[], None] | None:
        """Return None in the original, and in the copy what makes it fit to run cells.

        Call it from a plain callback of the loop, not from a task. `patience` is how long to wait
        for native threads that are at work.
        """
        pools, random_state, collects = Pools(), random.getstate(), gc.isenabled()
        timers = {timer: signal.getitimer(timer) for timer in _TIMERS}
        if self._fork(patience):
            return None
        gc.disable()  # It would write to pages that are shared, and run finalizers.

        def wake() -> None:
            random.setstate(random_state)
            _take_over(self._loop)
            pools.renew()
            if self._carrier:
                self._carrier.revive()
            for timer, (delay, interval) in timers.items():
                signal.setitimer(timer, delay, interval)
            if collects:
                gc.enable()

        return wake

    def _fork(self, patience: float | None) -> int:
        if native_threads.running():
            self._stop_restartable_threads()
            if native_threads.can_be_carried():
                self._carrier = self._carrier or native_threads.Carrier()
                with _without_warnings():
                    return self._carrier.fork(patience, fork_beside)
            native_threads.require_fork_safe()
        return fork_beside()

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


def cell_threads() -> list[threading.Thread]:
    """The Python threads that are neither the main one nor the kernel's."""
    return [
        thread
        for thread in threading.enumerate()
        if thread is not threading.main_thread()
        and not isinstance(thread, threading._DummyThread)
        and not getattr(thread, "is_pydev_daemon_thread", False)  # Ours have the debugger's mark.
    ]


def fork_beside() -> int:
    """Return 0 in the copy. Only libc can fork while another thread may be inside malloc."""
    frames = sys._current_frames()
    busy = [frames.get(thread.ident or 0) for thread in cell_threads()]
    are_waiting = all(frame and frame.f_code.co_name in _WAITS for frame in busy)
    del frames, busy  # They would keep the other threads' variables alive in the copy.
    with _without_warnings():
        if are_waiting and native_threads.can_be_carried():
            return native_threads.fork_without_libc()
        if middle := os.fork():
            with suppress(ChildProcessError):  # The cell may ignore SIGCHLD.
                os.waitpid(middle, 0)
            return middle
        with suppress(OSError):
            if os.fork() == 0:
                return 0
    os._exit(0)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Python and libraries warn of a fork with threads.

    `catch_warnings` would make Python forget which warnings it has shown once already.
    """
    filters = warnings.filters
    warnings.filters = [("ignore", None, Warning, None, 0)]
    try:
        yield
    finally:
        warnings.filters = filters


def _take_over(loop: Any) -> None:
    """Keep the loop and its tasks, but stop sharing its epoll set and wake-up socket."""
    selector = loop._selector
    with select.epoll() as fresh:
        os.dup2(fresh.fileno(), selector.fileno(), inheritable=False)
    for key in list(selector.get_map().values()):
        selector.unregister(key.fileobj)
        with suppress(OSError, ValueError):  # It was closed, here or in the original.
            selector.register(key.fileobj, key.events, key.data)
    loop._close_self_pipe()
    loop._make_self_pipe()
    if loop._signal_handlers:
        signal.set_wakeup_fd(loop._csock.fileno())
    asyncio._set_running_loop(loop)
    asyncio.set_event_loop(loop)

"""Forks the worker so that the child is a working copy: a checkpoint, or a fork cell's state."""

import asyncio
import ctypes
import os
import random
import re
import select
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

_OPENMP_LIBRARY = re.compile(r"/\S*lib[gi]?omp[^/\s]*\.so\S*")
_OMP_PAUSE_HARD = 2


class Forker:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._module_count = 0
        self._openmp: dict[str, ctypes.CDLL] = {}

    def fork(self) -> int:
        """Like `os.fork`. Call it from a plain callback of the loop, not from a task."""
        self._stop_openmp_threads()
        pools = _thread_pools()
        random_state = random.getstate()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            random.setstate(random_state)
            _take_over(self._loop)
            for pool in pools:
                _forget_threads(pool)
        return pid

    def _stop_openmp_threads(self) -> None:
        """A child would wait for ever on the pool's threads, which a fork does not copy."""
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            for path in set(_OPENMP_LIBRARY.findall(Path("/proc/self/maps").read_text())):
                self._openmp.setdefault(path, ctypes.CDLL(path))
        for library in self._openmp.values():
            if hasattr(library, "omp_pause_resource_all"):
                library.omp_pause_resource_all(_OMP_PAUSE_HARD)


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
    asyncio._set_running_loop(loop)
    asyncio.set_event_loop(loop)


def _thread_pools() -> set[Any]:
    module = sys.modules.get("concurrent.futures.thread")
    threads = list(module._threads_queues) if module else []
    # A pool's thread has a weak reference to its pool as its first argument.
    return {thread._args[0]() for thread in threads if hasattr(thread, "_args")} - {None}


def _forget_threads(pool: Any) -> None:
    """Make a `ThreadPoolExecutor` start new threads in place of those that vanished."""
    pool._threads.clear()
    pool._idle_semaphore = threading.Semaphore(0)
    pool._work_queue = type(pool._work_queue)()

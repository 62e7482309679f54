"""Pools and sockets whose threads a copy lacks. Each starts afresh there, or fails at once."""

import functools
import gc
import sys
import threading
from typing import Any, NoReturn

from pysb_kernel.worker import native_threads

_LOST = "This {} was made before the worker was copied for a fork or a rollback. Make a new one."
_abandoned: list[object] = []  # Their finalizers would write to the original's pipes.


class Pools:
    """Make this before the fork, which ends the threads that lead to the pools."""

    def __init__(self) -> None:
        module = sys.modules.get("concurrent.futures.thread")
        threads = list(module._threads_queues) if module else []
        # A pool's thread has a weak reference to its pool as its first argument.
        self._executors = {t._args[0]() for t in threads if hasattr(t, "_args")} - {None}
        # Nothing leads to the other kinds, and a search of all objects is slow.
        self._needs_search = native_threads.has_zeromq() or any(
            type(thread).__module__ == "concurrent.futures.process"
            or thread.name.endswith("(_handle_workers)")
            for thread in threading.enumerate()
        )

    def renew(self) -> None:
        for executor in self._executors:
            executor._threads.clear()
            executor._idle_semaphore = threading.Semaphore(0)
            executor._work_queue = type(executor._work_queue)()
        for name in ("joblib.externals.loky.reusable_executor", "loky.reusable_executor"):
            if (loky := sys.modules.get(name)) and loky._executor:
                _abandoned.append(loky._executor)
                vars(loky)["_executor"] = None
        _forget_helper_processes()
        if self._needs_search:
            _close_the_rest()


def _forget_helper_processes() -> None:
    """multiprocessing's are the original's children. It starts new ones when it needs them."""
    if module := sys.modules.get("multiprocessing.forkserver"):
        module._forkserver._forkserver_pid = None
    module = sys.modules.get("multiprocessing.resource_tracker")
    if module and module._resource_tracker._pid:
        module._resource_tracker._fd = module._resource_tracker._pid = None


def _close_the_rest() -> None:
    everything = gc.get_objects()

    def each(module: str, name: str) -> list[Any]:
        kind = getattr(sys.modules.get(module), name, ())
        return [found for found in everything if issubclass(type(found), kind)]

    for executor in each("concurrent.futures.process", "ProcessPoolExecutor"):
        executor._broken = _LOST.format("ProcessPoolExecutor")
    for pool in each("multiprocessing.pool", "Pool"):
        pool._check_running = functools.partial(_refuse, "multiprocessing pool")
    for context in each("zmq", "Context"):
        context.closed = True
    for socket in each("zmq", "Socket"):
        socket._closed = True


def _refuse(kind: str) -> NoReturn:
    raise RuntimeError(_LOST.format(kind))

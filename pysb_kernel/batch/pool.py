"""Where jobs are done: what a pool is, and the pool on this machine."""

import queue
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Protocol

from pysb_kernel.batch.bundle import Bundle
from pysb_kernel.batch.job import Job, Order, Outcome
from pysb_kernel.batch.runner import Runner


class RunnerPool(Protocol):
    def perform(self, orders: Iterable[Order]) -> Iterator[tuple[str, Outcome]]:
        """Yield each order's name and outcome once, as it finishes. Few are taken ahead."""

    def close(self) -> None: ...


class Runners:
    """As many runners as there are threads that want one at the same time."""

    def __init__(self) -> None:
        self._idle: queue.SimpleQueue[Runner] = queue.SimpleQueue()
        self._all: list[Runner] = []
        self._lock = threading.Lock()
        self._is_closed = False

    def perform(self, job: Job, files: Bundle | None) -> Outcome:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("The batch has ended.")
            if self._idle.empty():
                self._all.append(Runner())
                self._idle.put(self._all[-1])
            runner = self._idle.get()
        try:
            return runner.perform(job, files)
        finally:
            self._idle.put(runner)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for runner in self._all:
            runner.abandon()
        while self._all:
            self._all.pop()
            self._idle.get().close()


class LocalPool:
    def __init__(self, jobs: int) -> None:
        self._ahead = 2 * jobs
        self._threads = ThreadPoolExecutor(jobs)
        self._runners = Runners()

    def perform(self, orders: Iterable[Order]) -> Iterator[tuple[str, Outcome]]:
        running: dict[Future[Outcome], str] = {}

        def finished() -> Iterator[tuple[str, Outcome]]:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()

        for name, job, files in orders:
            running[self._threads.submit(self._runners.perform, job, files)] = name
            if len(running) >= self._ahead:
                yield from finished()
        while running:
            yield from finished()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._runners.close()

"""The broker's event loop. asyncio would double the broker's start-up time and its memory."""

import heapq
import select
import time
from collections.abc import Callable
from itertools import count

Callback = Callable[[], object]


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    def __init__(self) -> None:
        # Unlike epoll, poll passes on the kernel's hint to wake us on the caller's own CPU.
        self._poll = select.poll()
        self._readers: dict[int, Callback] = {}
        self._writers: dict[int, Callback] = {}
        self._until_hang_up: set[int] = set()
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = count()
        self._running = True

    def add_reader(self, fd: int, callback: Callback) -> None:
        self._readers[fd] = callback
        self._watch(fd)

    def add_reader_until_hang_up(self, fd: int, callback: Callback) -> None:
        """For a descriptor on which a read would block once the other side has gone."""
        self._until_hang_up.add(fd)
        self.add_reader(fd, callback)

    def remove_reader(self, fd: int) -> None:
        self._until_hang_up.discard(fd)
        if self._readers.pop(fd, None):
            self._watch(fd)

    def add_writer(self, fd: int, callback: Callback) -> None:
        self._writers[fd] = callback
        self._watch(fd)

    def remove_writer(self, fd: int) -> None:
        if self._writers.pop(fd, None):
            self._watch(fd)

    def call_later(self, seconds: float, callback: Callback) -> Timer:
        timer = Timer(callback)
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), timer))
        return timer

    def stop(self) -> None:
        self._running = False

    def run(self) -> None:
        poll, readers, writers, timers = self._poll.poll, self._readers, self._writers, self._timers
        while self._running:
            wait = timers[0][0] - time.monotonic() if timers else 3600.0
            if wait <= 0:
                if callback := heapq.heappop(timers)[2].callback:
                    callback()
                wait = 0
            for fd, events in poll(wait * 1000):
                if events == select.POLLHUP and fd in self._until_hang_up:
                    self.remove_reader(fd)
                if events != select.POLLOUT and (callback := readers.get(fd)):
                    callback()
                if events != select.POLLIN and (callback := writers.get(fd)):
                    callback()

    def _watch(self, fd: int) -> None:
        events = select.POLLIN * (fd in self._readers) | select.POLLOUT * (fd in self._writers)
        if events:
            self._poll.register(fd, events)
        else:
            self._poll.unregister(fd)

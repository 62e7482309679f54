"""A cell's time budget. While the cell waits for a person, only its work is counted."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SAMPLE_SECONDS = 0.25


class Deadline:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._on_expiry: Callable[[], None] | None = None
        self._cpu_time: Callable[[], float] = float
        self._remaining = 0.0
        self._since = self._cpu_since = self._paused_at = 0.0
        self._waits = 0
        self.waited = 0.0

    def set(
        self, seconds: float, on_expiry: Callable[[], None], cpu_time: Callable[[], float]
    ) -> None:
        self.clear()
        self._remaining, self._on_expiry, self._cpu_time = seconds, on_expiry, cpu_time
        self._run()

    def clear(self) -> None:
        self._halt()
        self._on_expiry = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._halt()
        if not self._waits:
            self._paused_at = self._loop.time()
        self._waits += 1
        self._run()
        try:
            yield
        finally:
            self._halt()
            self._waits -= 1
            if not self._waits:
                self.waited += self._loop.time() - self._paused_at
            self._run()

    def _run(self) -> None:
        if self._on_expiry:
            self._since, delay = self._loop.time(), self._remaining
            if self._waits:
                self._cpu_since, delay = self._cpu_time(), min(delay, _SAMPLE_SECONDS)
            self._timer = self._loop.call_later(max(delay, 0.001), self._check)

    def _halt(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
            spent = self._loop.time() - self._since
            if self._waits:
                # One thread may stand at the prompt while another runs on.
                spent = min(spent, max(0.0, self._cpu_time() - self._cpu_since))
            self._remaining -= spent
            if self._remaining <= 0:
                self._loop.call_soon(self._expire)

    def _check(self) -> None:
        self._halt()
        self._run()

    def _expire(self) -> None:
        if (on_expiry := self._on_expiry) and self._remaining <= 0:
            self.clear()
            on_expiry()

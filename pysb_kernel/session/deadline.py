"""A cell's time budget, which stands still while the cell waits for a person."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Deadline:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._on_expiry: Callable[[], None] | None = None
        self._remaining = 0.0
        self._waits = 0
        self._paused_at = 0.0
        self.waited = 0.0

    def set(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self.clear()
        self._remaining, self._on_expiry = seconds, on_expiry
        self._run()

    def clear(self) -> None:
        self._halt()
        self._on_expiry = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self._waits:
            self._paused_at = self._loop.time()
        self._waits += 1
        self._halt()
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits:
                self.waited += self._loop.time() - self._paused_at
            self._run()

    def _run(self) -> None:
        if self._on_expiry and not self._waits:
            self._timer = self._loop.call_later(self._remaining, self._expire)

    def _halt(self) -> None:
        if self._timer:
            self._remaining = self._timer.when() - self._loop.time()
            self._timer.cancel()
            self._timer = None

    def _expire(self) -> None:
        on_expiry = self._on_expiry
        self.clear()
        assert on_expiry
        on_expiry()

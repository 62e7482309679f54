"""Work that is done in a moment, unless it is called off first."""

import asyncio
from collections.abc import Callable, Coroutine


class Postponed:
    def __init__(self, seconds: float, work: Callable[[], Coroutine[None, None, None]]) -> None:
        self._task: asyncio.Task[None] | None = None
        self._timer = asyncio.get_running_loop().call_later(seconds, self._start, work)

    def _start(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        self._task = asyncio.ensure_future(work())

    async def call_off(self) -> None:
        """If it has begun, it is too late: wait for its end."""
        self._timer.cancel()
        if self._task:
            await asyncio.shield(self._task)

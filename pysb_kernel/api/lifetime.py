"""Starts a session's engine, and ends it: when it is closed, has been idle, or is dropped."""

import asyncio
import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress

from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session.control_socket import ControlSocket
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.launch import start_first_worker

_CLOSED = "This session is closed."
# A loop holds its tasks weakly, and nobody else is left to hold these.
_closing: set[asyncio.Task[None]] = set()


class Lifetime:
    """It must not refer to its `owner`, or that could never be dropped."""

    def __init__(
        self,
        owner: object,
        resolver: ProfileResolver,
        environ: Mapping[str, str],
        idle_seconds: float | None,
    ) -> None:
        self.running: Engine | None = None
        self._resolver = resolver
        self._environ = environ
        self._idle_seconds = idle_seconds
        self._idle_timer: asyncio.TimerHandle | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._resources = ExitStack()
        self._ending: asyncio.Task[None] | None = None
        self._why_ended: str | None = None
        weakref.finalize(owner, self._abandon, os.getpid()).atexit = False

    @property
    def has_ended(self) -> bool:
        return self._why_ended is not None

    def engine(self) -> Engine:
        if self._why_ended:
            raise RuntimeError(self._why_ended)
        if self.running is None:
            first = start_first_worker(self._resolver, self._environ)
            self.running = Engine(self._resolver, self._environ, first)
            self._resources.enter_context(ControlSocket(self.running, self._environ))
            self._loop = asyncio.get_running_loop()
            self._wait_for_use()
        return self.running

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.engine()
        self._stop_waiting()
        try:
            yield
        finally:
            self._wait_for_use()

    async def close(self) -> None:
        self._end(_CLOSED)
        if self._ending:
            await asyncio.shield(self._ending)

    def _wait_for_use(self) -> None:
        if self._idle_seconds and self._loop and not self._why_ended:
            reason = f"{_CLOSED} It expired after {self._idle_seconds:g} s with no request."
            self._idle_timer = self._loop.call_later(self._idle_seconds, self._end, reason)

    def _stop_waiting(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()

    def _end(self, reason: str) -> None:
        self._why_ended = self._why_ended or reason
        self._stop_waiting()
        self._resources.close()
        if engine := self.running:
            self.running = None
            self._ending = asyncio.ensure_future(engine.close())
            _closing.add(self._ending)
            self._ending.add_done_callback(_closing.discard)

    def _abandon(self, process: int) -> None:
        if os.getpid() != process or not (self._loop and self.running):
            return
        if self._loop.is_running():
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._end, _CLOSED)
        else:
            self._resources.close()
            self.running.pool.abandon()

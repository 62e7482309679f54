"""The blocking session: an `AsyncSession` on a loop and a thread of its own."""

import asyncio
import functools
import os
import threading
import weakref
from collections.abc import Callable, Collection, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from pysb_kernel.api.async_session import Asker, AsyncSession, StrPath

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncSession, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Session", P], T]:
    @functools.wraps(method)
    def wait(self: "Session", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.within(lambda session: method(session, *args, **kwargs))

    return wait


class Session:
    """Runs code in confined workers. Any thread may use it; runs take turns.

    The arguments and methods are those of `AsyncSession`.
    """

    def __init__(
        self,
        config: StrPath | None = None,
        profile: str | None = None,
        cwd: StrPath | None = None,
        *,
        ask: Asker | None = None,
        environ: Mapping[str, str] | None = None,
        idle_timeout: float | None = None,
    ) -> None:
        self._session = AsyncSession(
            config, profile, cwd, ask=ask, environ=environ, idle_timeout=idle_timeout
        )
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_serve, args=(self._loop,), name="pysb", daemon=True)
        thread.start()
        self._close = weakref.finalize(self, _close, self._session, self._loop, thread, os.getpid())
        self.within(AsyncSession.__aenter__)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def within(self, action: Callable[[AsyncSession], Coroutine[Any, Any, T]]) -> T:
        """For this package's own adapters; not part of the public API."""
        return self.finish(self.begin(action))

    def begin(self, action: Callable[[AsyncSession], Coroutine[Any, Any, T]]) -> Future[T]:
        """`within`, without the wait. The session stays open until the action has ended."""
        if not self._close.alive:
            raise RuntimeError("This session is closed.")
        future = asyncio.run_coroutine_threadsafe(action(self._session), self._loop)
        future.add_done_callback(lambda _: self)
        return future

    @staticmethod
    def finish(future: Future[T]) -> T:
        try:
            return future.result()
        finally:
            future.cancel()  # Ctrl-C in the caller interrupts the cell.

    run = _blocking(AsyncSession.run)
    call = _blocking(AsyncSession.call)
    apply = _blocking(AsyncSession.apply)
    accept = _blocking(AsyncSession.accept)
    snapshot = _blocking(AsyncSession.snapshot)
    restore = _blocking(AsyncSession.restore)
    put = _blocking(AsyncSession.put)
    get = _blocking(AsyncSession.get)
    files = _blocking(AsyncSession.files)
    save_notebook = _blocking(AsyncSession.save_notebook)
    mark = _blocking(AsyncSession.mark)
    rewind = _blocking(AsyncSession.rewind)
    drop_mark = _blocking(AsyncSession.drop_mark)
    undo = _blocking(AsyncSession.undo)
    redo = _blocking(AsyncSession.redo)
    reset = _blocking(AsyncSession.reset)

    @property
    def closed(self) -> bool:
        return self._session.closed

    def expose(
        self,
        function: Callable[..., Any],
        name: str | None = None,
        *,
        profiles: Collection[str] | None = None,
    ) -> None:
        self._session.expose(function, name, profiles=profiles)

    def interrupt(self) -> None:
        if self._close.alive:
            self._loop.call_soon_threadsafe(self._session.interrupt)

    def stop(self) -> None:
        if self._close.alive:
            self._loop.call_soon_threadsafe(self._session.stop)

    def close(self) -> None:
        self._close()


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    # Callers in other threads may still be waiting for these.
    if tasks := asyncio.all_tasks(loop):
        for task in tasks:
            task.cancel()
        loop.run_until_complete(asyncio.wait(tasks))
    loop.close()


def _close(
    session: AsyncSession, loop: asyncio.AbstractEventLoop, thread: threading.Thread, owner: int
) -> None:
    if os.getpid() != owner:
        return  # A forked child has the object, but neither its thread nor its workers.
    closing = asyncio.run_coroutine_threadsafe(session.close(), loop)
    closing.add_done_callback(lambda _: loop.call_soon_threadsafe(loop.stop))
    if thread is not threading.current_thread():
        thread.join()

"""Serves requests in threads beside the main one: one for each subshell, and the debugger's."""

import asyncio
import contextvars
import ctypes
import os
import selectors
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from pysb_kernel.wire.frames import Frame, Message
from pysb_kernel.worker.channel import start_thread
from pysb_kernel.worker.shell_guard import ShellGuard

Serve = Callable[[Frame], Awaitable[None]]
# An awaiting cell that takes longer than this to come back to its loop is busy.
_LOOP_SECONDS = 0.05


class BudgetExceeded(BaseException):
    def __str__(self) -> str:
        return "eval-timeout: this request ran past its time limit"


class BesideThreads:
    """Called from the channel's reader. A forked copy starts with no thread."""

    def __init__(self, serve: Serve, guard: ShellGuard) -> None:
        self._serve = serve
        self._guard = guard
        self._threads: dict[str, _Thread] = {}
        os.register_at_fork(after_in_child=self._threads.clear)

    @property
    def loops(self) -> list[asyncio.AbstractEventLoop]:
        return [thread.loop for thread in list(self._threads.values())]

    def receive(self, frame: Frame) -> None:
        message = frame.message
        name = message["thread"]
        if "request" in message:
            if name not in self._threads:
                self._threads[name] = _Thread(name, self._guard)
            self._threads[name].start(lambda: self._serve(frame))
        elif name in self._threads and "end" in message:
            self._threads.pop(name).end()
        elif name in self._threads:
            self._threads[name].stop(BudgetExceeded if message["overdue"] else KeyboardInterrupt)


class _Thread:
    def __init__(self, name: str, guard: ShellGuard) -> None:
        # Not epoll, whose set a forked copy would share with us.
        self.loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._guard = guard
        self._context = contextvars.Context()
        self._requests: set[asyncio.Task[None]] = set()
        self._has_ended = False
        self._thread = start_thread(f"pysb-{name}", self._run, is_vital=False)

    def start(self, serve: Callable[[], Any]) -> None:
        def begin() -> None:
            self._requests.add(task := self.loop.create_task(serve(), context=self._context))
            task.add_done_callback(self._requests.discard)

        self.loop.call_soon_threadsafe(begin)

    def stop(self, error: type[BaseException]) -> None:
        """Signals reach only the main thread. A blocked call raises once it has returned."""
        if self._requests and asyncio.current_task(self.loop):
            _raise_in(self._thread.ident or 0, error)
        else:
            for task in list(self._requests):
                self.loop.call_soon_threadsafe(task.cancel)

    def end(self) -> None:
        self._has_ended = True
        self.loop.call_soon_threadsafe(self.loop.stop)

    def _run(self) -> None:
        asyncio.set_event_loop(self.loop)
        while not self._has_ended:
            with suppress(KeyboardInterrupt, SystemExit, BudgetExceeded):
                self.loop.run_forever()
        with self._guard.kernel_work():
            self.loop.close()


def _raise_in(ident: int, error: type[BaseException]) -> None:
    set_error = ctypes.pythonapi.PyThreadState_SetAsyncExc
    set_error(ctypes.c_ulong(ident), ctypes.py_object(error))
    # Until some thread has raised, Python 3.11 spins in every thread that is traced.
    with suppress(InterruptedError):
        set_error(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(InterruptedError))
        while True:
            pass


async def in_loop_if_free(
    loop: asyncio.AbstractEventLoop, context: contextvars.Context, work: Callable[[], Message]
) -> Message:
    """Run a widget's callback where the cell awaits it, since futures are not thread-safe.

    If that loop is kept busy, the callback runs here.
    """
    claim, here = threading.Lock(), asyncio.get_running_loop()
    done: asyncio.Future[Message] = here.create_future()

    def offer() -> None:
        if claim.acquire(blocking=False):
            content: Message = {"status": "error"}
            with suppress(BaseException):
                content = work()
            here.call_soon_threadsafe(done.set_result, content)

    loop.call_soon_threadsafe(offer, context=context)
    await asyncio.wait([done], timeout=_LOOP_SECONDS)
    if not claim.acquire(blocking=False):
        return await asyncio.shield(done)
    try:
        return work()
    finally:
        loop.call_soon_threadsafe(int)  # It may have resolved a future that the loop sleeps on.

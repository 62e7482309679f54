"""The host's two signals: SIGINT for an interrupt, SIGXCPU when the cell's time is spent."""

import asyncio
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, NoReturn


def ignore_between_requests() -> None:
    # A handler, not SIG_IGN, which child programs would inherit.
    for signum in (signal.SIGINT, signal.SIGXCPU):
        signal.signal(signum, lambda *_: None)


@contextmanager
def _handled(interrupt: Callable[..., Any], expire: Callable[..., Any]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # A subshell is stopped by a message.
        return
    before = signal.signal(signal.SIGXCPU, expire), signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before[1])
        signal.signal(signal.SIGXCPU, before[0])


@contextmanager
def raising(expire: Callable[[], NoReturn]) -> Iterator[None]:
    """While synchronous code runs, each signal raises where that code stands."""

    def on_expiry(signum: int, frame: FrameType | None) -> None:
        __tracebackhide__ = "__ipython_bottom__"
        expire()

    with _handled(signal.default_int_handler, on_expiry):
        yield


@contextmanager
def cancelling(task: asyncio.Task[Any], expire: Callable[[], NoReturn]) -> Iterator[None]:
    """While a cell awaits, raising would break the event loop, so its task is cancelled."""
    loop = task.get_loop()

    def stop(raise_in_cell: Callable[[], object], frame: FrameType | None) -> None:
        if _runs_user_code(frame) and asyncio.current_task(loop) is task:
            raise_in_cell()
        loop.call_soon_threadsafe(task.cancel)

    def on_interrupt(signum: int, frame: FrameType | None) -> None:
        stop(lambda: signal.default_int_handler(signum, frame), frame)

    def on_expiry(signum: int, frame: FrameType | None) -> None:
        stop(expire, frame)
        # This marks the budget as spent, so that the cell cannot swallow the cancellation.
        with suppress(BaseException):
            expire()

    with _handled(on_interrupt, on_expiry):
        yield


def _runs_user_code(frame: FrameType | None) -> bool:
    while frame is not None and not _is_user_frame(frame):
        frame = frame.f_back
    return frame is not None


def _is_user_frame(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "__main__" and "_ih" in frame.f_globals

"""The host's own resolver, off the event loop."""

import asyncio
import errno
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from pysb_kernel.policy import network_hosts as hosts

T = TypeVar("T")


async def resolve(name: str, slots: asyncio.Semaphore | None = None) -> list[hosts.Address]:
    """Return the name's addresses in the system's order of preference; none if it has none."""
    try:
        found = await in_thread(
            lambda: socket.getaddrinfo(name, None, type=socket.SOCK_STREAM), slots
        )
    except (OSError, UnicodeError):
        return []
    addresses = (hosts.parse_address(str(entry[4][0])) for entry in found)
    return list(dict.fromkeys(address for address in addresses if address is not None))


async def in_thread(work: Callable[[], T], slots: asyncio.Semaphore | None = None) -> T:
    """Unlike in the loop's small pool, slow work here delays neither other work nor exit.

    The thread keeps one of `slots` until it ends, even if its caller has been cancelled.
    """
    loop = asyncio.get_running_loop()
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)
        if slots:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(slots.release)

    if slots:
        await slots.acquire()
    try:
        threading.Thread(target=run, name="pysb-resolver", daemon=True).start()
    except RuntimeError:  # The worker may have used up the user's share of threads.
        if slots:
            slots.release()
        raise OSError(errno.EAGAIN, "no thread can be started") from None
    return await asyncio.wrap_future(outcome)

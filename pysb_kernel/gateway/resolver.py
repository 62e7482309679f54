"""The host's own resolver, off the event loop."""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from pysb_kernel.policy import network_hosts as hosts

T = TypeVar("T")


async def resolve(name: str) -> list[hosts.Address]:
    """Return the name's addresses in the system's order of preference; none if it has none."""
    try:
        found = await in_thread(lambda: socket.getaddrinfo(name, None, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError):
        return []
    addresses = (hosts.parse_address(str(entry[4][0])) for entry in found)
    return list(dict.fromkeys(address for address in addresses if address is not None))


async def in_thread(work: Callable[[], T]) -> T:
    """Unlike in the loop's small pool, slow work here delays neither other work nor exit."""
    outcome: Future[T] = Future()

    def run() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="pysb-gateway", daemon=True).start()
    return await asyncio.wrap_future(outcome)

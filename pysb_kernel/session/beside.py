"""Requests that a worker's process serves in other threads, beside whatever its main thread does.

They take no turn and switch no profile. Like any thread's work, they are under the one in force.
"""

import asyncio
import itertools
from collections.abc import Sequence
from typing import Protocol

from pysb_kernel.wire.frames import Buffer, Frame, FrameError, Message
from pysb_kernel.wire.link import Link


class DebugListener(Protocol):
    def on_event(self, event: Message, size: int) -> None: ...
    def on_end(self) -> None: ...


class Beside:
    def __init__(self, link: Link) -> None:
        self.debug_listener: DebugListener | None = None
        self._link = link
        self._ids = itertools.count()
        self._awaited: dict[int, asyncio.Future[tuple[Message, int]]] = {}
        self._threads: set[str] = set()
        self._loss: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._awaited)

    def request(
        self, thread: str, message: Message, buffers: Sequence[Buffer] = ()
    ) -> asyncio.Future[tuple[Message, int]]:
        """Send it now. The future has the reply's content and size, and may be cancelled."""
        if self._loss:
            raise self._loss
        request_id = next(self._ids)
        self._link.send(
            {"op": "beside", "thread": thread, "id": request_id, "request": message}, buffers
        )
        self._threads.add(thread)
        reply = self._awaited[request_id] = asyncio.get_running_loop().create_future()
        return reply

    def stop(self, thread: str | None, *, is_overdue: bool = False) -> None:
        """Raise in what that thread is serving, or in what each is."""
        for name in self._threads if self._awaited else ():
            if thread in (None, name):
                self._link.send({"op": "beside", "thread": name, "overdue": is_overdue})

    def end_thread(self, thread: str) -> None:
        if thread in self._threads:
            self._threads.remove(thread)
            self._link.send({"op": "beside", "thread": thread, "end": True})

    def receive(self, frame: Frame) -> None:
        message, size = frame.message, self._link.frame_size
        if message["op"] == "debug_event":
            if self.debug_listener is None:
                raise FrameError("it sent an event of a debugger that nobody has started")
            self.debug_listener.on_event(message, size)
        elif (reply := self._awaited.pop(message["id"], None)) is None:
            raise FrameError("a reply answers no request")
        elif not reply.done():
            reply.set_result((message["content"], size))

    def lose(self, loss: Exception) -> None:
        self._loss = loss
        while self._awaited:
            if not (reply := self._awaited.popitem()[1]).done():
                reply.set_exception(loss)
        if self.debug_listener:
            self.debug_listener.on_end()

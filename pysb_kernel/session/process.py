"""One of a worker's Python processes: the one that serves requests, or a parked copy."""

import asyncio
import socket
from collections.abc import Callable, Sequence

from pysb_kernel.policy.wording import printable
from pysb_kernel.session.beside import Beside
from pysb_kernel.wire.frames import Buffer, Frame, FrameError, Message
from pysb_kernel.wire.link import Link
from pysb_kernel.wire.messages import check_from_worker, text_of

_LOCATE_SECONDS = 0.1


class WorkerLost(Exception):
    """The running process is gone. The message completes "The worker ..."."""


class Process:
    def __init__(
        self,
        connection: socket.socket,
        on_frame: Callable[[str, Frame, int], None],
        on_end: Callable[["Process", str | None], None],
    ) -> None:
        self.pid = 0
        self.parking: int | None = None  # the broker's token for it, while it is stopped
        self.link = Link(
            connection, asyncio.get_running_loop(), self._receive, lambda fault: on_end(self, fault)
        )
        self.beside = Beside(self.link)
        self.told: object = None  # the rules and environment that it last heard of
        self.tools: dict[str, Message] = {}
        self.lost: WorkerLost | None = None
        self.quiet = False  # no thread or task of its own was at work at its last reply
        self.threads: list[str] = []  # the names of such threads
        self.has_children = False
        self.is_dormant = False  # It is a copy that has yet to be woken.
        self.is_leaving = False  # A cell has told it to exit.
        self._on_frame = on_frame
        self._request_id = 0
        self._awaited: asyncio.Future[Frame] | None = None
        self._located: asyncio.Future[int | None] | None = None

    async def request(self, message: Message, buffers: Sequence[Buffer] = ()) -> Frame:
        self._request_id += 1
        self.link.send({**message, "id": self._request_id}, buffers)
        return await self.next_reply()

    async def next_reply(self) -> Frame:
        """Wait for the reply to the request; before any request, for the word `ready`."""
        if self.lost:
            raise self.lost
        self._awaited = asyncio.get_running_loop().create_future()
        try:
            return await self._awaited
        finally:
            self._awaited = None

    def lose(self, loss: WorkerLost) -> None:
        self.lost = loss
        self.link.close()
        self.beside.lose(loss)
        if self._awaited and not self._awaited.done():
            self._awaited.set_exception(loss)

    async def locate(self, slowness: int) -> int | None:
        """Ask which line of the cell is running. A C call that holds the GIL cannot say."""
        if self._located is not None:
            return None
        located = self._located = asyncio.get_running_loop().create_future()
        self.link.send({"op": "locate"})
        await asyncio.wait([located], timeout=_LOCATE_SECONDS * slowness)
        return located.result() if located.done() else None

    def _receive(self, frame: Frame) -> None:
        message = frame.message
        op = check_from_worker(message)
        if op in ("reply", "ready"):
            is_awaited = self._awaited is not None and not self._awaited.done()
            if not is_awaited or (message["id"] if op == "reply" else 0) != self._request_id:
                raise FrameError("a reply answers no request")
            assert self._awaited
            if op == "reply":
                self._note_activity(message["content"])
            self._awaited.set_result(frame)
        elif op in ("beside_reply", "debug_event"):
            self.beside.receive(frame)
        elif op == "located":
            located, self._located = self._located, None
            if located:
                line = message["line"]
                located.set_result(int(line) if line and 0 < line < 2**31 else None)
        else:
            self._on_frame(op, frame, self.link.frame_size)

    def _note_activity(self, said: Message) -> None:
        self.quiet = said.pop("quiet", None) is True and not self.beside.is_busy
        self.has_children = said.pop("children", None) is True
        self.is_leaving = said.pop("leaving", None) is True
        names = said.pop("threads", None)
        names = names[:10] if isinstance(names, list) else []
        self.threads = [printable(text_of(name, 60)) for name in names]

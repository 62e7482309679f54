"""A worker's Python processes: the one that serves requests, and its parked copy."""

import asyncio
import socket
from collections.abc import Callable, Sequence

from pysb_kernel.session.beside import Beside
from pysb_kernel.session.confinement.interface import Confinement
from pysb_kernel.session.services import Tasks
from pysb_kernel.wire.frames import Buffer, Frame, FrameError, Message
from pysb_kernel.wire.link import Link
from pysb_kernel.wire.messages import check_from_worker, text_of
from pysb_providers.errors import ProviderError

# A worker that takes longer to fork is taken to be stuck.
COPY_SECONDS = 30.0
_DISCARD_SECONDS = 0.005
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
        self.tools: dict[str, str] = {}
        self.lost: WorkerLost | None = None
        self.quiet = False  # no thread or task of its own was at work at its last reply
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
            self.quiet = op == "reply" and message["content"].pop("quiet", None) is True
            self.quiet &= not self.beside.is_busy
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


class Copies:
    """The checkpoint to go back to, or the state for a fork cell. At most one is kept."""

    def __init__(
        self,
        confinement: Confinement,
        connect: Callable[[socket.socket], Process],
        on_stuck: Callable[[str], object],
    ) -> None:
        self.parked: Process | None = None
        self.wanted = False  # The last cell needed one, so the next probably will.
        self._confinement = confinement
        self._connect = connect
        self._on_stuck = on_stuck
        self._discarding = Tasks()

    async def park(self, original: Process) -> None:
        """Have a copy of the process as it is now, stopped and out of the worker's reach."""
        if self.parked and not self.parked.lost and original.quiet:
            return
        self.drop()
        try:
            connection = await self._confinement.open_channel()
        except ProviderError as error:  # The worker itself is well, and keeps its variables.
            raise OSError(f"The worker cannot be copied. {error}") from None
        try:
            pid = await self._fork(original, connection)
            parking = await self._confinement.park([pid])
        except BaseException:
            connection.close()
            raise
        copy = self.parked = self._connect(connection)
        copy.pid, copy.parking = pid, parking
        copy.tools, copy.told = original.tools, original.told

    async def _fork(self, original: Process, connection: socket.socket) -> int:
        stuck = asyncio.get_running_loop().call_later(
            COPY_SECONDS, self._on_stuck, f"did not fork within {COPY_SECONDS:.0f} s"
        )
        try:
            content = (await original.request({"op": "copy"})).message["content"]
            if content.get("status") != "ok":
                raise OSError(text_of(content.get("evalue"), 200))
            return await asyncio.wait_for(self._confinement.claim(connection), COPY_SECONDS)
        finally:
            stuck.cancel()

    def take(self) -> Process | None:
        """Hand the copy over, still parked, if there is one and it lives."""
        copy, self.parked = self.parked, None
        return None if copy is None or copy.lost else copy

    def drop(self) -> None:
        """Call this whenever the copy may have fallen behind the process."""
        if copy := self.parked:
            self.parked = None
            self._discarding.start(self._discard(copy))

    async def _discard(self, copy: Process) -> None:
        try:
            # The broker waits for it to die, which must not hold up the cell's reply.
            await asyncio.sleep(_DISCARD_SECONDS)
            assert copy.parking is not None
            await self._confinement.discard(copy.parking)
        finally:
            copy.link.close()

    async def close(self) -> None:
        self.drop()
        await self._discarding.finish()

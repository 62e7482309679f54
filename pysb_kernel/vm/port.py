"""Frames over one descriptor: between host and supervisor, and between supervisor and agent."""

import asyncio
import os
from collections.abc import Callable

from pysb_kernel.wire import frames
from pysb_kernel.wire.frames import Buffer, Frame, FrameError, Message

MAX_MESSAGE_BYTES = 2**20
MAX_UNSENT_BYTES = 256 * 2**20

_READ_BYTES = 2**17
_PAGE = 4096


class Port:
    """It never blocks. `on_end` gets the reason, once."""

    def __init__(
        self,
        descriptor: int,
        on_frame: Callable[[Frame], None],
        on_end: Callable[[str], None],
    ) -> None:
        self.trusts_peer = False
        self._descriptor = descriptor
        self._on_frame, self._on_end = on_frame, on_end
        self._reader = frames.FrameReader()
        self._unframed = 0
        self._space = memoryview(bytearray(_READ_BYTES))
        # The guest's driver fills one vector with each page that has arrived.
        self._pages = [self._space[at : at + _PAGE] for at in range(0, _READ_BYTES, _PAGE)]
        self._unsent = bytearray()
        self._open = True
        self._loop = asyncio.get_running_loop()
        os.set_blocking(descriptor, False)
        self._loop.add_reader(descriptor, self.poll)

    def send(self, message: Message, *buffers: Buffer) -> None:
        if not self._open:
            return
        waiting = bool(self._unsent)
        for piece in frames.encode(message, buffers):
            self._unsent += piece
        if len(self._unsent) > MAX_UNSENT_BYTES:
            self._end("it stopped reading")
        elif not waiting:
            self._write()
            if self._unsent and self._open:
                self._loop.add_writer(self._descriptor, self._write_rest)

    def close(self) -> None:
        """The descriptor stays its owner's."""
        if self._open:
            self._open = False
            self._loop.remove_reader(self._descriptor)
            self._loop.remove_writer(self._descriptor)

    def _write(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: os.write(self._descriptor, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # What it said before it went is still to be read.

    def _write_rest(self) -> None:
        self._write()
        if not self._unsent:
            self._loop.remove_writer(self._descriptor)

    def poll(self) -> None:
        """Handle what has arrived."""
        if not self._open:
            return
        try:
            size = os.readv(self._descriptor, self._pages)
        except BlockingIOError:
            return
        except OSError:
            size = 0
        if not size:
            self._end("")
            return
        try:
            self._take(self._space[:size])
        except FrameError as error:
            self._end(str(error))

    def _take(self, data: Buffer) -> None:
        self._unframed += len(data)
        for frame in self._reader.feed(data):
            self._unframed = 0
            if self._open:
                self._on_frame(frame)
        if self._unframed > MAX_MESSAGE_BYTES and not self.trusts_peer:
            raise FrameError("a message is longer than 1 MiB")

    def _end(self, reason: str) -> None:
        if self._open:
            self.close()
            self._on_end(reason)

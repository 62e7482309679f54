"""The host's end of one worker process's socket: frames in, frames out, never blocking."""

import asyncio
import collections
import socket
from collections.abc import Callable, Sequence

from pysb_kernel.wire import frames
from pysb_kernel.wire.frames import Buffer, Frame, FrameError, Message

_DRAIN_READS = 64


class Link:
    def __init__(
        self,
        connection: socket.socket,
        on_frame: Callable[[Frame, int], None],
        on_end: Callable[[str | None], None],
    ) -> None:
        """`on_frame` also gets the frame's size; `on_end` gets the fault, or None at the end."""
        connection.setblocking(False)
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        self._on_frame = on_frame
        self._on_end = on_end
        self._reader = frames.FrameReader()
        self._unsent: collections.deque[memoryview] = collections.deque()
        self.closed = False

    @property
    def backlog(self) -> int:
        """How many pieces the worker has yet to read."""
        return len(self._unsent)

    def resume(self) -> None:
        if not self.closed:
            self._loop.add_reader(self._socket, self._read)

    def pause(self) -> None:
        if not self.closed:
            self._loop.remove_reader(self._socket)

    def drain(self) -> None:
        """Take in what has arrived already."""
        for _ in range(_DRAIN_READS):
            if not self._read():
                break

    def close(self) -> None:
        if not self.closed:
            self.pause()
            self._loop.remove_writer(self._socket)
            self._socket.close()
            self._unsent.clear()
            self.closed = True

    def send(self, message: Message, buffers: Sequence[Buffer] = ()) -> None:
        if self.closed:
            return
        try:
            pieces = frames.encode(message, buffers)
        except (ValueError, RecursionError) as error:
            # Not all JSON that can be read can be written again: 1e999, for one.
            raise FrameError(f"This cannot be sent to the worker: {error}") from None
        was_idle = not self._unsent
        self._unsent.extend(map(memoryview, pieces))
        if was_idle and not self._write():
            self._loop.add_writer(self._socket, self._write_more)

    def _write_more(self) -> None:
        if self._write():
            self._loop.remove_writer(self._socket)

    def _write(self) -> bool:
        """Return whether nothing is left to write."""
        try:
            while self._unsent:
                sent = self._socket.send(self._unsent[0], socket.MSG_NOSIGNAL)
                if rest := self._unsent.popleft()[sent:]:
                    self._unsent.appendleft(rest)
        except BlockingIOError:
            return False
        except OSError:
            self._unsent.clear()  # The read side reports the end.
        return True

    def _read(self) -> bool:
        """Return whether there may be more to read."""
        if self.closed:
            return False
        try:
            count = self._socket.recv_into(self._reader.space())
        except BlockingIOError:
            return False
        except OSError:
            count = 0
        if not count:
            self._end(None)
            return False
        try:
            for frame in self._reader.filled(count):
                if not self.closed:
                    self._on_frame(frame, self._reader.last_size)
        except FrameError as error:
            self._end(str(error))
        except Exception as error:
            # Whatever a frame makes the host trip over costs the worker, and only the worker.
            self._end(f"a message could not be handled ({type(error).__name__})")
        return True

    def _end(self, fault: str | None) -> None:
        self.close()
        self._on_end(fault)

"""Many byte streams and one flow of messages over a single port. Both ends use it.

Each stream has a window, so one that nobody reads holds up no other, and neither end ever
buffers more than a window of it.
"""

import asyncio
import contextlib
import os
import socket
from collections import deque
from collections.abc import Callable, Sequence

from pysb_kernel.wire.frames import Frame, FrameError
from pysb_kernel.wire.link import Link

WINDOW = 2**19
MAX_MESSAGE_BYTES = 2**20

_MAX_UNSENT_BYTES = 256 * 2**20
_CHUNK = 2**16  # what a pipe holds, so one read empties it
_OVERHEAD = 256  # charged for each chunk, so that tiny ones cannot fill the receiver's memory


class Streams:
    """Joins descriptors at this end to those with the same number at the other."""

    def __init__(
        self,
        port: object,
        on_message: Callable[[Frame], None],
        on_end: Callable[[str | None], None],
        max_frame: int | None = MAX_MESSAGE_BYTES,
    ) -> None:
        loop = asyncio.get_running_loop()
        self.port = Link(
            port, loop, self._on_frame, on_end, max_frame=max_frame, max_unsent=_MAX_UNSENT_BYTES
        )
        self.port.resume()
        #: Called before the bytes of a stream that has leaders go, to let messages go first.
        self.catch_up: Callable[[], object] = lambda: None
        self._on_message = on_message
        self._streams: dict[int, _Stream] = {}
        self._holds = 0

    def __contains__(self, number: int) -> bool:
        return number in self._streams

    def __len__(self) -> int:
        return len(self._streams)

    def join(
        self,
        number: int,
        descriptor: int,
        *,
        reads: bool = True,
        writes: bool = True,
        after: Sequence[int] = (),
        paused: bool = False,
    ) -> None:
        """Take over `descriptor`. What was written to the streams `after` before some bytes of
        this one is delivered before them; both ends must name those streams."""
        leaders = [self._streams[leader] for leader in after if leader in self._streams]
        self._streams[number] = _Stream(self, number, descriptor, leaders, reads, writes)
        if not paused:
            self.resume(number)

    def resume(self, number: int) -> None:
        """Begin to read a stream that was joined paused."""
        if stream := self._streams.get(number):
            stream.resume()

    def flush(self) -> None:
        """Send what the streams with leaders, and those, have ready, ahead of the next message."""
        for stream in list(self._streams.values()):
            if stream._leaders or stream._followers:
                stream.pump()

    def hold(self) -> None:
        """Deliver nothing more of the streams with leaders until `release`. Holds nest."""
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        for stream in list(self._streams.values()):
            stream._deliver()

    def cut(self, number: int) -> None:
        """End a stream now, at both ends."""
        self.port.send({"stream": number, "cut": True})
        self._streams[number].close()

    def close(self) -> None:
        self.port.close()
        for stream in list(self._streams.values()):
            stream.close()

    def _on_frame(self, frame: Frame) -> None:
        message = frame.message
        if "stream" not in message:
            self._on_message(frame)
            return
        number, credit = message["stream"], message.get("credit", 0)
        if type(number) is not int or type(credit) is not int or not 0 <= credit <= WINDOW:
            raise FrameError("a stream's number or credit is not a fitting whole number")
        if (stream := self._streams.get(number)) is None:
            return  # It was closed here while this was on its way.
        if credit:
            stream.grant(credit)
        elif "cut" in message:
            stream.close()
        elif "deaf" in message:
            stream.stop_reading()
        else:
            stream.receive(b"".join(frame.buffers))


class _Stream:
    """An empty chunk ends one direction."""

    def __init__(
        self,
        owner: Streams,
        number: int,
        descriptor: int,
        leaders: list["_Stream"],
        reads: bool,
        writes: bool,
    ) -> None:
        self._owner, self._number, self._descriptor = owner, number, descriptor
        self._leaders = leaders
        self._followers: set[_Stream] = set()
        self._reading, self._writing, self._closed = reads, writes, False
        self._expecting = writes
        self._paused, self._watched = True, False
        self._credit = WINDOW
        self._queue: deque[tuple[memoryview, list[int]]] = deque()
        self._received = self._delivered = self._acknowledged = 0
        self._loop = asyncio.get_running_loop()
        os.set_blocking(descriptor, False)
        for leader in leaders:
            leader._followers.add(self)

    def resume(self) -> None:
        self._paused = False
        self._watch()

    def pump(self) -> None:
        if not self._may_send():
            return
        try:
            data = os.read(self._descriptor, _CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        for leader in self._leaders:
            leader.pump()
        if self._leaders:
            self._owner.catch_up()
        self._send(data)

    def stop_reading(self) -> None:
        if self._reading:
            self._send(b"")

    def grant(self, credit: int) -> None:
        self._credit += credit
        if self._credit > WINDOW:
            raise FrameError("a stream was given more credit than it had used")
        self._settle()

    def receive(self, data: bytes) -> None:
        self._received += len(data) + _OVERHEAD if data else 0
        if not self._expecting or self._received - self._acknowledged > WINDOW:
            raise FrameError("a stream was sent more than it had room for")
        self._expecting = bool(data)
        self._queue.append((memoryview(data), [leader._received for leader in self._leaders]))
        if len(self._queue) == 1:
            self._deliver()

    def close(self) -> None:
        if self._closed:
            return
        self._closed, self._reading, self._writing = True, False, False
        self._queue.clear()
        self._loop.remove_reader(self._descriptor)
        self._loop.remove_writer(self._descriptor)
        os.close(self._descriptor)
        del self._owner._streams[self._number]
        for leader in self._leaders:
            leader._followers.discard(self)
        for follower in list(self._followers):
            follower._deliver()

    def _send(self, data: bytes) -> None:
        self._credit -= len(data) + _OVERHEAD if data else 0
        self._reading = bool(data)
        self._owner.port.send({"stream": self._number}, [data])
        self._settle()

    def _may_send(self) -> bool:
        needed = [self, *(leader for leader in self._leaders if leader._reading)]
        has_room = all(stream._credit >= _CHUNK + _OVERHEAD for stream in needed)
        return self._reading and has_room and not self._paused

    def _watch(self) -> None:
        if not self._closed and self._watched != self._may_send():
            self._watched = not self._watched
            if self._watched:
                self._loop.add_reader(self._descriptor, self.pump)
            else:
                self._loop.remove_reader(self._descriptor)

    def _settle(self) -> None:
        if not self._reading and not self._writing:
            self.close()
        for stream in (self, *self._followers):
            stream._watch()

    def _deliver(self) -> None:
        if self._closed:
            return
        self._loop.remove_writer(self._descriptor)
        while self._queue and self._is_due(self._queue[0][1]) and self._write_first():
            pass
        if (credit := self._delivered - self._acknowledged) >= WINDOW // 4:
            self._acknowledged = self._delivered
            self._owner.port.send({"stream": self._number, "credit": credit})
        for follower in list(self._followers):
            follower._deliver()
        self._settle()

    def _is_due(self, marks: list[int]) -> bool:
        if self._leaders and self._owner._holds:
            return False
        pairs = zip(self._leaders, marks, strict=True)
        return all(leader._closed or leader._delivered >= mark for leader, mark in pairs)

    def _write_first(self) -> bool:
        data, marks = self._queue.popleft()
        if not data:
            self._end_writing()
            return False
        try:
            count = os.write(self._descriptor, data)
        except BlockingIOError:
            count = 0
        except OSError:
            # The reader is gone, but what it wrote first must still arrive.
            self._owner.port.send({"stream": self._number, "deaf": True})
            count = len(data)
        self._delivered += count + (_OVERHEAD if count == len(data) else 0)
        if count < len(data):
            self._queue.appendleft((data[count:], marks))
            self._loop.add_writer(self._descriptor, self._deliver)
        return count == len(data)

    def _end_writing(self) -> None:
        self._writing = False
        if self._reading:
            with (
                contextlib.suppress(OSError),
                socket.socket(fileno=os.dup(self._descriptor)) as end,
            ):
                end.shutdown(socket.SHUT_WR)

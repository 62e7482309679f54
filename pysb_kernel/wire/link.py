"""The one transport: frames over a stream, in and out, with neither end ever blocking the other.

Host, broker, gateway, a worker's channel and a virtual machine's port all use it.
"""

import _socket
import os
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pysb_kernel.wire.frames import Buffer, Frame, FrameError, FrameReader, Message, encode

_DRAIN_READS = 64
_ONE_WRITE_BYTES = 2**17
_PIECE_BYTES = 512  # what even an empty one takes in the queue
_MAX_WAITING_DESCRIPTORS = 2
_DESCRIPTOR = struct.Struct("i")


class Reactor(Protocol):
    """The part of asyncio's loop that the broker's own loop has too."""

    def add_reader(self, fd: int, callback: Callable[[], object], /) -> None: ...
    def remove_reader(self, fd: int, /) -> object: ...
    def add_writer(self, fd: int, callback: Callable[[], object], /) -> None: ...
    def remove_writer(self, fd: int, /) -> object: ...


class Link:
    """It owns `stream`, a socket or what acts like one, and reads nothing until `resume`.

    `on_end` is called once, unless `close` came first: with the peer's fault, or None at the end.
    A peer that sends a longer frame than `max_frame`, or leaves more than `max_unsent` bytes
    unread, is at fault. Descriptors are dropped unread, unless the link `takes_descriptors`.
    """

    def __init__(
        self,
        stream: Any,
        loop: Reactor,
        on_frame: Callable[[Frame], None],
        on_end: Callable[[str | None], None],
        *,
        max_frame: int | None = None,
        max_unsent: int | None = None,
        takes_descriptors: bool = False,
    ) -> None:
        stream.setblocking(False)
        self._stream, self._fd, self._loop = stream, stream.fileno(), loop
        self._on_frame, self._on_end = on_frame, on_end
        self._max_unsent, self._takes_descriptors = max_unsent, takes_descriptors
        self._reader = FrameReader(max_frame)
        self._unsent: deque[tuple[memoryview, int | None]] = deque()
        self._descriptors: deque[int] = deque()
        self.unsent_bytes = 0
        self.closed = False

    @property
    def backlog(self) -> int:
        """How many pieces the peer has yet to read."""
        return len(self._unsent)

    @property
    def frame_size(self) -> int:
        """The bytes of the frame that is being handled."""
        return self._reader.last_size

    def resume(self) -> None:
        if not self.closed:
            self._loop.add_reader(self._fd, self.poll)

    def pause(self) -> None:
        if not self.closed:
            self._loop.remove_reader(self._fd)

    def drain(self) -> None:
        """Take in what has arrived already."""
        for _ in range(_DRAIN_READS):
            if not self.poll():
                break

    def close(self) -> None:
        if not self.closed:
            self.pause()
            self.closed = True
            self._loop.remove_writer(self._fd)
            self._stream.close()
            self._drop_unsent()
            while self._descriptors:
                os.close(self._descriptors.pop())

    def send(
        self, message: Message, buffers: Sequence[Buffer] = (), descriptor: int | None = None
    ) -> None:
        """`take_descriptor` gives the peer a copy of `descriptor`. Long buffers are not copied."""
        if self.closed:
            return
        try:
            pieces = encode(message, buffers)
        except (ValueError, RecursionError) as error:
            # Not all JSON that can be read can be written again: 1e999, for one.
            raise FrameError(f"This cannot be sent: {error}") from None
        size, was_idle = sum(map(len, pieces)), not self._unsent
        first, *rest = [b"".join(pieces)] if size <= _ONE_WRITE_BYTES else pieces
        self._unsent.append((memoryview(first), None if descriptor is None else os.dup(descriptor)))
        self._unsent.extend((memoryview(piece), None) for piece in rest)
        self.unsent_bytes += size
        if was_idle and not self._write():
            self._loop.add_writer(self._fd, self._write_more)
        held = self.unsent_bytes + self.backlog * _PIECE_BYTES
        if self._max_unsent is not None and held > self._max_unsent:
            self._end("it stopped reading")

    def take_descriptor(self) -> int:
        """While a frame is handled: the descriptor that was sent with it."""
        if not self._descriptors:
            raise FrameError("a message lacks its descriptor")
        return self._descriptors.popleft()

    def poll(self) -> bool:
        """Read once. Return whether there may be more to read."""
        if self.closed:
            return False
        try:
            count = self._receive()
        except BlockingIOError:
            return False
        except OSError:
            count = 0
        try:
            for frame in self._reader.filled(count):
                if not self.closed:
                    self._on_frame(frame)
            if len(self._descriptors) > _MAX_WAITING_DESCRIPTORS:
                raise FrameError("it sent descriptors that no message calls for")
        except FrameError as error:
            self._end(str(error))
        except Exception as error:
            # Whatever a frame makes this side trip over costs the link, and only the link.
            self._end(f"a message could not be handled ({type(error).__name__})")
        if not count:
            self._end(None)
        return bool(count)

    def _receive(self) -> int:
        if not self._takes_descriptors:
            return int(self._stream.recv_into(self._reader.space()))
        count, extras, _, _ = self._stream.recvmsg_into(
            [self._reader.space()], _socket.CMSG_LEN(_DESCRIPTOR.size), _socket.MSG_CMSG_CLOEXEC
        )
        for _, _, data in extras:
            self._descriptors.extend(fd for (fd,) in _DESCRIPTOR.iter_unpack(data))
        return int(count)

    def _write_more(self) -> None:
        if self._write() and not self.closed:
            self._loop.remove_writer(self._fd)

    def _write(self) -> bool:
        """Return whether nothing is left to write."""
        try:
            while self._unsent:
                piece, descriptor = self._unsent[0]
                if descriptor is None:
                    sent = self._stream.send(piece, _socket.MSG_NOSIGNAL)
                else:
                    rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, _DESCRIPTOR.pack(descriptor))
                    sent = self._stream.sendmsg([piece], [rights], _socket.MSG_NOSIGNAL)
                    os.close(descriptor)
                self.unsent_bytes -= sent
                self._unsent.popleft()
                if rest := piece[sent:]:
                    self._unsent.appendleft((rest, None))
        except BlockingIOError:
            return False
        except (BrokenPipeError, ConnectionResetError):
            self._drop_unsent()  # What the peer said before it went is still to be read.
        except OSError as error:
            self._end(f"a message could not be sent ({error.strerror})")
        return True

    def _drop_unsent(self) -> None:
        self.unsent_bytes = 0
        while self._unsent:
            if (descriptor := self._unsent.pop()[1]) is not None:
                os.close(descriptor)

    def _end(self, fault: str | None) -> None:
        if not self.closed:
            self.close()
            self._on_end(fault)

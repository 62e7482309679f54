"""Carries the line between the gateway and the guest's broker: packets, some with a socket."""

import asyncio
import socket
from collections import deque
from itertools import count

from pysb_kernel.vm.protocol import FIRST_GUEST_STREAM
from pysb_kernel.vm.streams import Streams
from pysb_kernel.wire.frames import Frame, FrameError

MAX_PACKET_BYTES = 2**17
MAX_STREAMS = 1024

_WINDOW = 32


class Packets:
    """One at each end. Only the guest's sends sockets, and each becomes a stream."""

    def __init__(self, line: socket.socket, streams: Streams, *, in_guest: bool) -> None:
        self._line, self._streams, self._in_guest = line, streams, in_guest
        self._numbers = count(FIRST_GUEST_STREAM, 2)
        self._room = _WINDOW
        self._arrived: deque[tuple[bytes, socket.socket | None]] = deque()
        self._loop = asyncio.get_running_loop()
        line.setblocking(False)
        self._loop.add_reader(line, self._forward)

    def receive(self, frame: Frame) -> None:
        """Handle a frame whose message has the key "packet"."""
        if frame.message["packet"] == "taken":
            self._make_room()
            return
        data = b"".join(frame.buffers)
        if len(self._arrived) >= _WINDOW or not 0 < len(data) <= MAX_PACKET_BYTES:
            raise FrameError("a network packet is empty, too long, or one too many")
        number = frame.message.get("socket")
        self._arrived.append((data, None if number is None else self._join(number)))
        self._deliver()

    def close(self) -> None:
        self._loop.remove_reader(self._line)
        self._loop.remove_writer(self._line)

    def _forward(self) -> None:
        try:
            data, descriptors, _, _ = socket.recv_fds(self._line, MAX_PACKET_BYTES, self._in_guest)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._loop.remove_reader(self._line)
            return
        number = next(self._numbers) if descriptors else None
        self._streams.port.send({"packet": "new", "socket": number}, data)
        if number is not None:
            self._streams.join(number, descriptors[0])
        self._room -= 1
        if not self._room:
            self._loop.remove_reader(self._line)

    def _make_room(self) -> None:
        if self._room >= _WINDOW:
            raise FrameError("a network packet was acknowledged twice")
        self._room += 1
        if self._room == 1:
            self._loop.add_reader(self._line, self._forward)

    def _join(self, number: object) -> socket.socket:
        if type(number) is not int or number % 2 == 0 or number < FIRST_GUEST_STREAM:
            raise FrameError("a connection's number is not one of the guest's")
        if number in self._streams:
            raise FrameError("a connection's number is in use")
        ours, theirs = socket.socketpair()
        self._streams.join(number, ours.detach())
        if len(self._streams) > MAX_STREAMS:
            self._streams.cut(number)
        return theirs

    def _deliver(self) -> None:
        self._loop.remove_writer(self._line)
        while self._arrived:
            data, end = self._arrived[0]
            try:
                socket.send_fds(self._line, [data], [end.fileno()] if end else [])
            except BlockingIOError:
                self._loop.add_writer(self._line, self._deliver)
                return
            except OSError:
                pass  # The other end has closed, and wants no more.
            self._arrived.popleft()
            if end:
                end.close()
            self._streams.port.send({"packet": "taken"})

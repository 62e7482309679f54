"""Carries the line between the host and the guest's broker: frames, some with a socket."""

import asyncio
import socket
from itertools import count

from pysb_kernel.vm.protocol import FIRST_GUEST_STREAM
from pysb_kernel.vm.streams import Streams
from pysb_kernel.wire.frames import Frame, FrameError
from pysb_kernel.wire.link import Link

MAX_STREAMS = 1024

_WINDOW = 32
_MAX_UNSENT_BYTES = 128 * 2**20


class Packets:
    """One at each end. Only the guest's sends sockets, and each becomes a stream."""

    def __init__(self, line: socket.socket, streams: Streams, *, in_guest: bool) -> None:
        self._streams, self._in_guest = streams, in_guest
        self._numbers = count(FIRST_GUEST_STREAM, 2)
        self._untaken = 0
        self._link = Link(
            line,
            asyncio.get_running_loop(),
            self._forward,
            lambda _: None,
            max_unsent=_MAX_UNSENT_BYTES,
            takes_descriptors=in_guest,
        )
        self._link.resume()

    def receive(self, frame: Frame) -> None:
        """Handle a frame whose message has the key "packet"."""
        message, number = frame.message["packet"], frame.message.get("socket")
        if message == "taken":
            self._make_room()
            return
        if not isinstance(message, dict):
            raise FrameError("a network packet holds no message")
        if self._link.backlog > 8 * MAX_STREAMS:
            raise FrameError("too many network packets wait")
        self._streams.port.send({"packet": "taken"})
        if number is not None:
            with self._join(number) as end:
                self._link.send(message, descriptor=end.fileno())
        elif message.get("op") != "datagram" or not self._link.backlog:
            self._link.send(message, frame.buffers)

    def close(self) -> None:
        self._link.close()

    def _forward(self, frame: Frame) -> None:
        has_socket = self._in_guest and frame.message["op"] == "stream"
        number = next(self._numbers) if has_socket else None
        self._streams.port.send({"packet": frame.message, "socket": number}, frame.buffers)
        if number is not None:
            self._streams.join(number, self._link.take_descriptor())
        self._untaken += 1
        if self._untaken >= _WINDOW:
            self._link.pause()

    def _make_room(self) -> None:
        if not self._untaken:
            raise FrameError("a network packet was acknowledged twice")
        self._untaken -= 1
        if self._untaken == _WINDOW - 1:
            self._link.resume()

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

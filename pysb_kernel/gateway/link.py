"""The gateway's end of its link with the broker: one frame a packet, and at most one socket.

The broker asks, with an `id` that the gateway's `answer` repeats beside an `errno`:

    lookup {host}                    does this name exist?
    connect {host, port}             `admitted` comes first if the server takes its time
    listen {flow, host, port}        bind a UDP socket; the answer has the `port`
    send {flow, host, port} + data   send a datagram

It also says `stream {id}` + socket, the client's side of a connection that was answered, and
`drop {id}`, of a request or a flow. The gateway also says `ready`, `datagram {id, host, port}`
+ data, and `bundle {last}` + data, to which the broker says `stored {path}`.
"""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from pysb_kernel.wire.frames import Frame, FrameError, FrameReader, Message, encode

MAX_PACKET_BYTES = 128 * 1024
_MAX_QUEUED = 4096

OnFrame = Callable[[Frame, socket.socket | None], None]


class Link:
    def __init__(
        self, channel: socket.socket, on_frame: OnFrame, on_end: Callable[[], None]
    ) -> None:
        self._channel = channel.dup()
        self._channel.setblocking(False)
        self._on_frame, self._on_end = on_frame, on_end
        self._queue: deque[bytes] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._channel, self._receive)

    @property
    def open(self) -> bool:
        return self._channel.fileno() >= 0

    @property
    def congested(self) -> bool:
        return bool(self._queue)

    def send(self, message: Message, *buffers: bytes) -> None:
        if len(self._queue) >= _MAX_QUEUED:
            self.close()
        elif self.open:
            self._queue.append(b"".join(encode(message, buffers)))
            self._flush()

    def close(self) -> None:
        if self.open:
            self._loop.remove_reader(self._channel)
            self._loop.remove_writer(self._channel)
            with suppress(OSError):  # The confinement has this end open too.
                self._channel.shutdown(socket.SHUT_RDWR)
            self._channel.close()
            self._on_end()

    def _flush(self) -> None:
        try:
            while self._queue:
                self._channel.send(self._queue[0], socket.MSG_NOSIGNAL)
                self._queue.popleft()
            self._loop.remove_writer(self._channel)
        except BlockingIOError:
            self._loop.add_writer(self._channel, self._flush)
        except OSError:
            self.close()

    def _receive(self) -> None:
        stream = None
        try:
            packet, descriptors, _, _ = socket.recv_fds(self._channel, MAX_PACKET_BYTES, 1)
            for extra in descriptors[1:]:
                os.close(extra)
            if descriptors:
                os.set_inheritable(descriptors[0], False)
                stream = socket.socket(fileno=descriptors[0])
            (frame,) = FrameReader().feed(packet)
            self._on_frame(frame, stream)
        except BlockingIOError:
            pass
        except (OSError, FrameError, ValueError):
            # The broker has gone, or makes no sense. Either way the network ends here.
            if stream:
                stream.close()
            self.close()

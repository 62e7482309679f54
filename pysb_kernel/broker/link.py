"""Messages between the host and the broker. Sending never blocks, so neither stalls the other."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from pysb_kernel.wire.frames import FrameReader, Message, encode

if TYPE_CHECKING:
    from _socket import socket


class Reactor(Protocol):
    """The part of asyncio's loop that the broker's own loop has too."""

    def add_reader(self, fd: int, callback: Callable[[], object], /) -> None: ...
    def remove_reader(self, fd: int, /) -> object: ...
    def add_writer(self, fd: int, callback: Callable[[], object], /) -> None: ...
    def remove_writer(self, fd: int, /) -> object: ...


class Link:
    def __init__(
        self,
        connection: "socket",
        loop: Reactor,
        on_message: Callable[[Message], None],
        on_end: Callable[[], None],
    ) -> None:
        self._socket, self._loop = connection, loop
        self._on_message, self._on_end = on_message, on_end
        self._reader = FrameReader()
        self._unsent = bytearray()
        self._waits_to_write = False
        self._open = True
        connection.setblocking(False)
        loop.add_reader(connection.fileno(), self._read)

    def send(self, message: Message) -> None:
        if self._open:
            self._unsent += b"".join(encode(message))
            self._write()

    def detach(self) -> None:
        if self._open:
            self._open = False
            self._loop.remove_reader(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # The reader is about to see the end.
        if self._waits_to_write != bool(self._unsent):
            self._waits_to_write = bool(self._unsent)
            if self._unsent:
                self._loop.add_writer(self._socket.fileno(), self._write)
            else:
                self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> None:
        try:
            count = self._socket.recv_into(self._reader.space())
        except BlockingIOError:
            return
        except OSError:
            count = 0
        if not count:
            self.detach()
            self._on_end()
            return
        for frame in self._reader.filled(count):
            self._on_message(frame.message)

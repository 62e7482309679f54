"""The kernel's five ZeroMQ sockets, read on the event loop."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import zmq

from pysb_kernel.jupyter.connection import PORTS
from pysb_kernel.jupyter.signing import Signer
from pysb_kernel.wire.frames import Buffer, Message
from pysb_kernel.wire.messages import as_unicode

_LINGER_MILLISECONDS = 1000
_COPY_BYTES = 2**16
_READS_PER_TURN = 64
# Plain numbers: arithmetic on pyzmq's enums is slow.
_MORE, _READABLE = int(zmq.SNDMORE), int(zmq.POLLIN)

log = logging.getLogger(__name__)


class Request(NamedTuple):
    channel: "Channel"
    idents: list[bytes]
    message: Message

    @property
    def header(self) -> Message:
        header: Message = self.message["header"]
        return header

    @property
    def content(self) -> Message:
        content: Message = self.message["content"]
        return content

    @property
    def kind(self) -> str:
        return str(self.header["msg_type"])


class Channel:
    def __init__(self, socket: zmq.Socket[bytes], signer: Signer) -> None:
        self._socket: Any = socket
        self._signer = signer
        self._receive: Callable[[list[bytes]], None] | None = None
        self._will_poll = False

    def listen_raw(self, receive: Callable[[list[bytes]], None]) -> None:
        self._receive = receive
        asyncio.get_running_loop().add_reader(self._socket.getsockopt(zmq.FD), self.poll)
        self._poll_soon()

    def listen(self, handle: Callable[[Request], None]) -> None:
        def receive(parts: list[bytes]) -> None:
            try:
                idents, message = self._signer.unpack(parts)
            except (ValueError, RecursionError) as error:
                log.warning("A client's message was dropped: %s", error)
            else:
                handle(Request(self, idents, message))

        self.listen_raw(receive)

    def poll(self) -> None:
        self._will_poll = False
        assert self._receive
        for _ in range(_READS_PER_TURN):
            if self._socket.closed or not self._socket.getsockopt(zmq.EVENTS) & _READABLE:
                return
            self._receive(self._socket.recv_multipart(zmq.NOBLOCK))
        self._poll_soon()

    def _poll_soon(self) -> None:
        if self._receive and not self._will_poll:
            self._will_poll = True
            asyncio.get_running_loop().call_soon(self.poll)

    def send(
        self,
        kind: str,
        content: Message,
        parent: Message,
        idents: Sequence[bytes],
        metadata: Message | None = None,
        buffers: Sequence[Buffer] = (),
    ) -> str:
        """Send a message and return its id."""
        header = self._signer.header(kind)
        message = [header, parent, metadata or {}, content]
        try:
            packed = self._signer.pack(message)
        except UnicodeEncodeError:
            packed = self._signer.pack([as_unicode(part) for part in message])
        pieces: list[Buffer] = [*idents, *packed]
        *parts, last = *pieces, *buffers
        for part in parts:
            self._socket.send(part, _MORE, copy=len(part) < _COPY_BYTES)
        self._socket.send(last, copy=len(last) < _COPY_BYTES)
        # The descriptor signals edges only, and a send can swallow one.
        self._poll_soon()
        return str(header["msg_id"])


class Sockets:
    def __init__(self, connection: Message) -> None:
        self._connection = connection
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._sockets: list[zmq.Socket[bytes]] = []
        self._signer = Signer(connection["key"].encode(), connection["signature_scheme"])
        self.shell = self._channel("shell", zmq.ROUTER)
        self.control = self._channel("control", zmq.ROUTER)
        self.stdin = self._channel("stdin", zmq.ROUTER)
        self.iopub = self._channel("iopub", zmq.XPUB)
        heartbeat = self._bind("hb", zmq.ROUTER)
        threading.Thread(target=_echo, args=(heartbeat,), name="heartbeat", daemon=True).start()

    @property
    def ports(self) -> dict[str, int]:
        return {name: self._connection[name] for name in PORTS}

    def close(self) -> None:
        for socket in self._sockets:
            socket.close()
        self._context.term()

    def _channel(self, name: str, kind: int) -> Channel:
        self._sockets.append(self._bind(name, kind))
        return Channel(self._sockets[-1], self._signer)

    def _bind(self, name: str, kind: int) -> zmq.Socket[bytes]:
        connection = self._connection
        socket = self._context.socket(kind)
        socket.linger = _LINGER_MILLISECONDS
        # A slow client must not lose output; max-output bounds what can queue up for it.
        socket.sndhwm = 0
        if kind == zmq.ROUTER:
            socket.router_handover = 1
        else:
            socket.xpub_verbose = 1
        if secret_key := connection.get("curve_secretkey"):
            socket.curve_secretkey = secret_key.encode()
            socket.curve_publickey = connection["curve_publickey"].encode()
            socket.curve_server = True
        ip, port = connection["ip"], connection[f"{name}_port"]
        if connection["transport"] == "ipc":
            socket.bind(f"ipc://{ip}-{port}")
        else:
            socket.ipv6 = ":" in ip
            socket.bind(f"tcp://{ip}:{port}")
        return socket


def _echo(heartbeat: zmq.Socket[bytes]) -> None:
    with heartbeat, suppress(zmq.ContextTerminated):
        zmq.proxy(heartbeat, heartbeat)

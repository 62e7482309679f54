"""The kernel's five ZeroMQ sockets, read on the event loop."""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import zmq
from jupyter_client.connect import ConnectionFileMixin
from jupyter_client.jsonutil import json_default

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
    def __init__(self, socket: zmq.Socket[bytes], session: Any) -> None:
        self._socket: Any = socket
        self._session = session
        self._receive: Callable[[list[bytes]], None] | None = None
        self._will_poll = False

    def listen_raw(self, receive: Callable[[list[bytes]], None]) -> None:
        self._receive = receive
        asyncio.get_running_loop().add_reader(self._socket.getsockopt(zmq.FD), self.poll)
        self._poll_soon()

    def listen(self, handle: Callable[[Request], None]) -> None:
        def receive(parts: list[bytes]) -> None:
            try:
                idents, rest = self._session.feed_identities(parts)
                message = self._session.deserialize(rest)
                if not all(isinstance(message[part], dict) for part in ("content", "metadata")):
                    raise TypeError("its content or metadata is not an object")
            except Exception as error:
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
        session = self._session
        message = session.msg(kind, content, parent, metadata=metadata)
        try:
            pieces: list[Buffer] = session.serialize(message, list(idents))
        except UnicodeEncodeError:
            for name in ("parent_header", "metadata", "content"):
                message[name] = as_unicode(message[name], json_default)
            pieces = session.serialize(message, list(idents))
        *parts, last = *pieces, *buffers
        for part in parts:
            self._socket.send(part, _MORE, copy=len(part) < _COPY_BYTES)
        self._socket.send(last, copy=len(last) < _COPY_BYTES)
        # The descriptor signals edges only, and a send can swallow one.
        self._poll_soon()
        return str(message["msg_id"])


class Sockets:
    def __init__(self, connection: ConnectionFileMixin) -> None:
        self._connection = connection
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._sockets: list[zmq.Socket[bytes]] = []
        self.session = connection.session
        self.shell = self._channel("shell", zmq.ROUTER)
        self.control = self._channel("control", zmq.ROUTER)
        self.stdin = self._channel("stdin", zmq.ROUTER)
        self.iopub = self._channel("iopub", zmq.XPUB)
        heartbeat = self._bind("hb", zmq.ROUTER)
        threading.Thread(target=_echo, args=(heartbeat,), name="heartbeat", daemon=True).start()

    @property
    def ports(self) -> dict[str, int]:
        names = ("shell_port", "control_port", "stdin_port", "iopub_port", "hb_port")
        return {name: getattr(self._connection, name) for name in names}

    def close(self) -> None:
        for socket in self._sockets:
            socket.close()
        self._context.term()

    def _channel(self, name: str, kind: int) -> Channel:
        self._sockets.append(self._bind(name, kind))
        return Channel(self._sockets[-1], self.session)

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
        if secret_key := getattr(connection, "curve_secretkey", None):
            socket.curve_secretkey = secret_key
            socket.curve_publickey = connection.curve_publickey
            socket.curve_server = True
        port = getattr(connection, f"{name}_port")
        if connection.transport == "ipc":
            port = port or len(self._sockets) + 1
            socket.bind(f"ipc://{connection.ip}-{port}")
        else:
            socket.ipv6 = ":" in connection.ip
            socket.bind(f"tcp://{connection.ip}:{port or '*'}")
            port = int(socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        setattr(connection, f"{name}_port", port)
        return socket


def _echo(heartbeat: zmq.Socket[bytes]) -> None:
    with heartbeat, suppress(zmq.ContextTerminated):
        zmq.proxy(heartbeat, heartbeat)

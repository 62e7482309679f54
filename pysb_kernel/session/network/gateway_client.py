"""The host's end of the line to a gateway process; `gateway/main.py` lists the messages.

The gateway parses hostile bytes, so nothing that it says is taken on trust. The host keeps both
sockets of each connection, and cuts them without its help.
"""

import asyncio
import os
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count

from pysb_kernel.policy.network_decisions import (
    Objection,
    for_caller,
    judge_request,
    object_to_calls,
)
from pysb_kernel.policy.network_hosts import is_folder
from pysb_kernel.policy.network_http import HttpRequest, normal_path
from pysb_kernel.policy.network_protocols import Call
from pysb_kernel.policy.network_routes import ConnectionPolicy, Route
from pysb_kernel.session.network.admission import Admission
from pysb_kernel.session.network.credentials import CERTIFICATE, Placeholders, trusted_certificates
from pysb_kernel.session.network.gateway_spawn import spawn_gateway
from pysb_kernel.wire.frames import Frame, FrameError, Message
from pysb_kernel.wire.link import Link
from pysb_providers.linux.libc import syscall

_MAX_FRAME_BYTES = 4 * 2**20
_MAX_UNSENT_BYTES = 256 * 2**20
_REPLY_SECONDS = 30.0


@dataclass(eq=False)
class Connection:
    key: int
    sockets: tuple[socket.socket, socket.socket]
    route: Route
    set_up_for: ConnectionPolicy
    #: The showing of its latest denial.
    question: asyncio.Task[bool] | None = None
    #: Whether the latest policy gives what is under way.
    holds: asyncio.Future[bool] | None = None


class GatewayClient:
    """It starts a process when one is needed, and another if that has ended."""

    def __init__(self, host_environ: Mapping[str, str], admission: Admission) -> None:
        self._environ, self._admission = host_environ, admission
        self._loop = asyncio.get_running_loop()
        self.placeholders = Placeholders(host_environ)
        self.connections: dict[int, Connection] = {}
        self._keys = count(1)
        # Each process makes the same authority from this, so clients go on trusting the next.
        self._seed = os.urandom(31).hex()
        self._extras = frozenset[str]()
        self._authority = self._host_bundle = b""
        self._has_answered = asyncio.Event()
        self._link: Link | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._notices: set[asyncio.Task[None]] = set()

    def with_extras(self, extras: frozenset[str]) -> "GatewayClient":
        """One more for the same worker, since a gateway that is confined can load no library."""
        other = GatewayClient(self._environ, self._admission)
        other.placeholders, other._seed, other._extras = self.placeholders, self._seed, extras
        return other

    async def bundle(self) -> bytes:
        """What the worker should trust: the gateway's authority, and the host's own bundle.

        It is empty if no gateway can be started.
        """
        if not self._authority and self._running():
            try:
                await asyncio.wait_for(self._has_answered.wait(), _REPLY_SECONDS)
            except TimeoutError:
                self._on_end("it does not answer")
        return self._authority and self._authority + self._host_bundle

    def carry(
        self, client: socket.socket, server: socket.socket, route: Route, policy: ConnectionPolicy
    ) -> None:
        """Take over both sockets of a connection that the profile gives."""
        key = next(self._keys)
        self.connections[key] = Connection(key, (client, server), route, policy)
        local = route.is_loopback or is_folder(route.destination.host)
        if link := self._running():
            link.send({"op": "client"}, descriptor=client.fileno())
            message = {"op": "connection", "id": key, "local": local, **self._describe(policy)}
            link.send(message, descriptor=server.fileno())

    async def follow(self, connection: Connection, policy: ConnectionPolicy) -> bool:
        """Put it under a new policy. Return whether that gives what is under way."""
        if self._link and connection.key in self.connections:
            connection.holds = self._loop.create_future()
            self._link.send({"op": "policy", "id": connection.key, **self._describe(policy)})
            try:
                return await asyncio.wait_for(connection.holds, _REPLY_SECONDS)
            except TimeoutError:
                self._on_end("it does not answer")
        return False

    def cut(self, connection: Connection) -> None:
        """Reset both sides. No byte passes after this."""
        self._shut(connection, reset=connection.sockets)

    def _shut(self, connection: Connection, reset: Sequence[socket.socket]) -> None:
        """It ends the gateway's copies too, so it does not rest on the gateway's word."""
        # Python cannot connect to AF_UNSPEC, which is how Linux resets a socket that stays open.
        for each in reversed(reset):
            with suppress(OSError):
                syscall("connect", each.fileno(), bytes(16), 16)
        # OpenSSL would retry for ever on a socket that is merely not connected.
        for each in connection.sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._release(connection)

    def close(self) -> None:
        for notice in self._notices:
            notice.cancel()
        for connection in list(self.connections.values()):
            self.cut(connection)
        self._stop()

    def _describe(self, policy: ConnectionPolicy) -> Message:
        """The gateway learns a secret only when a connection may use it."""
        secrets = self.placeholders.with_values(policy.secrets)
        return {"policy": policy.to_json(), "secrets": secrets}

    def _running(self) -> Link | None:
        if self._link is None:
            self._has_answered.clear()
            try:
                self._start()
            except (OSError, ImportError) as error:
                self._on_end(str(error))
        return self._link

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._link = Link(
            ours,
            self._loop,
            self._on_frame,
            self._on_end,
            max_frame=_MAX_FRAME_BYTES,
            max_unsent=_MAX_UNSENT_BYTES,
        )
        with theirs:
            self._process = spawn_gateway(theirs, self._extras)
        self._host_bundle = trusted_certificates(self._environ)
        self._link.send({"op": "start", "seed": self._seed}, [self._host_bundle])
        self._link.resume()

    def _stop(self) -> None:
        if self._link:
            self._link.close()
        if self._process:
            self._process.kill()
            self._process.wait()
        self._link = self._process = None
        self._has_answered.set()

    def _on_end(self, fault: str | None) -> None:
        """Tell the cell, and then cut: once it sees a reset, it may be over."""
        self._stop()
        lost = list(self.connections.values())
        if self._authority and not lost:
            return  # Nothing has failed.
        detail = (
            f"Its gateway has ended ({fault or 'it was killed, or Jupyter logs why'}), and open "
            "connections were reset. The next connection starts a new gateway."
        )
        refusal = self._admission.word(Objection("use", "the network", None, detail))

        async def tell() -> None:
            try:
                await self._admission.show(refusal)
            finally:
                for connection in lost:
                    self.cut(connection)

        notice = self._loop.create_task(tell())
        self._notices.add(notice)
        notice.add_done_callback(self._notices.discard)

    def _release(self, connection: Connection) -> None:
        self.connections.pop(connection.key, None)
        for each in connection.sockets:
            each.close()
        if connection.question:
            connection.question.cancel()
        if connection.holds and not connection.holds.done():
            connection.holds.set_result(False)

    def _on_frame(self, frame: Frame) -> None:
        """Any exception ends the gateway."""
        message = frame.message
        connection = self.connections.get(message.get("id", 0))
        match message["op"]:
            case "authority":
                (certificate,) = CERTIFICATE.findall(b"".join(frame.buffers))
                self._authority = certificate + b"\n"
                self._has_answered.set()
            case "ended" if connection:
                self._shut(connection, reset=list(filter(_is_to_be_reset, connection.sockets)))
            case "followed" if connection and connection.holds and not connection.holds.done():
                connection.holds.set_result(message["holds"] is True)
            case "objection" if connection:
                self._ask(connection, checked_objection(message, connection.route))
            case "objection":
                self._send_verdict(int(message["id"]), "The connection was cut.")

    def _ask(self, connection: Connection, objection: Objection) -> None:
        if connection.question and not connection.question.done():
            raise FrameError("it objected twice at once")
        objection = for_caller(objection, self._admission.rules, connection.route.destination)
        refusal = self._admission.word(objection)
        showing = self._admission.show_request(objection, connection.route)
        question = connection.question = self._loop.create_task(showing)
        question.add_done_callback(partial(self._decided, connection.key, refusal.message))

    def _decided(self, key: int, words: str, question: asyncio.Task[bool]) -> None:
        allowed = False
        try:
            allowed = not question.cancelled() and question.result()
        finally:
            self._send_verdict(key, None if allowed else words)

    def _send_verdict(self, key: int, refusal: str | None) -> None:
        if self._link:
            self._link.send({"op": "verdict", "id": key, "refusal": refusal})


def _is_to_be_reset(each: socket.socket) -> bool:
    return bool(each.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER))


def checked_objection(message: Message, route: Route) -> Objection:
    """The host words target and rule itself, so a rule can be only for that request, there."""
    detail = str(message["detail"])
    calls = [Call(*call) for call in message.get("calls", ())]
    if message["request"] is None and not calls:
        return Objection("connect", str(route.destination), None, detail)
    if message["host"] not in (
        route.destination.host,
        str(route.address or route.destination.host),
    ):
        raise FrameError("it objected to a request for another host")
    destination, request = route.destination._replace(host=message["host"]), None
    if message["request"] is not None:
        method, path, headers, query = message["request"]
        if method.split() != [method] or normal_path(path) != path:
            raise FrameError("it objected to what is no request")
        request = HttpRequest(method, path, tuple(map(tuple, headers)), tuple(map(tuple, query)))
    if calls:
        return object_to_calls(destination, calls, request)._replace(detail=detail)
    objection = request and judge_request((), destination, request)
    assert objection
    return objection._replace(detail=detail)

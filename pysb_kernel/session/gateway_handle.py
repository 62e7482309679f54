"""The host's side of a worker's network. It serves the broker, which may be in a VM, and is not
trusted here.

The broker asks, with an `id` that the `answer` repeats beside an `errno`:

    lookup {host}                    does this name exist?
    connect {host, port, program}    `admitted` comes first if the server takes its time
    listen {flow, host, port}        bind a UDP socket; the answer has the `port`. Any data with it
                                     means IPV6_V6ONLY
    send {flow, host, port} + data   send a datagram

It also says `stream {id, own}` + socket, the client's side of a connection that was answered and
whether the worker itself listens on that port, and `drop {id}`, of a request or a flow. The host
also says `ready {proxy_ports}`, `datagram {id, host, port}` + data, and `bundle` + data, to which
the broker says `stored {path}`.

`Admission.routes` decides a connect. The host then dials, and the gateway carries the bytes.
"""

import asyncio
import errno
import resource
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from pysb_kernel.policy import network_hosts as hosts
from pysb_kernel.policy.network_callers import name_of
from pysb_kernel.policy.network_decisions import Destination, Objection
from pysb_kernel.policy.network_routes import Route, policy_for
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.network.admission import Admission, OnRefusal
from pysb_kernel.session.network.credentials import TRUST_VARIABLES
from pysb_kernel.session.network.datagrams import DatagramPort
from pysb_kernel.session.network.dialing import BadProxy, dial, local_proxy_ports, proxy_for
from pysb_kernel.session.network.gateway_client import Connection, GatewayClient
from pysb_kernel.session.network.gateway_spawn import check_extras
from pysb_kernel.wire.frames import Frame, Message
from pysb_kernel.wire.link import Link

MAX_SOCKETS = 1024

_MAX_REACHED = 100
_STORE_SECONDS = 30.0
# Loopback answers at once, so even a connect that does not block can wait for its verdict.
_LOOPBACK_SECONDS = 0.1


class Confined(Protocol):
    @property
    def network(self) -> socket.socket: ...


class GatewayHandle:
    def __init__(self, host_environ: Mapping[str, str], on_refusal: OnRefusal) -> None:
        self._environ = host_environ
        self._admission = Admission(host_environ, on_refusal)
        self._gateway = GatewayClient(host_environ, self._admission)
        self._gateways = {frozenset[str](): self._gateway}
        self._requests: dict[int, asyncio.Task[None]] = {}
        self._dialing = 0
        self._reached: set[str] = set()
        self._dialed: dict[int, tuple[socket.socket, Route, int]] = {}
        self._switches = 0
        self._flows: dict[int, DatagramPort] = {}
        self._bundle_path: asyncio.Future[str | None] | None = None
        self._channel: socket.socket | None = None
        self._link: Link | None = None
        # A connection takes up to six descriptors in the gateway, which has the same limit.
        self._capacity = min(MAX_SOCKETS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 8)

    async def attach(self, confinement: Confined) -> None:
        self._channel = confinement.network
        self._open_link()

    async def set_profile(self, profile: Profile) -> None:
        """Follow a profile, and cut the connections that it would not give."""
        before, self._admission.profile = self._admission.profile, profile
        self._open_link()
        if before is not None and before != profile:
            await self._cut_to(profile, before)
        if profile.net and self._link:
            await self._store_bundle(self._link)

    def environment(self, profile: Profile) -> dict[str, str]:
        """The worker's variables: placeholders, and the certificates that clients trust."""
        check_extras(profile)
        stored = self._bundle_path
        path = stored.result() if stored and stored.done() else None
        variables = dict.fromkeys(TRUST_VARIABLES, path) if path else {}
        if not profile.secrets and not any(rule.is_judged for rule in profile.net):
            for name, _ in profile.env.values:  # Nothing is intercepted, so its own choice holds.
                variables.pop(name, None)
        return variables | {
            each.name: self._gateway.placeholders.of(each) for each in profile.secrets
        }

    @property
    def lacks_bundle(self) -> bool:
        """Whether no gateway has yet given the certificates that the profile's rules call for."""
        return bool(self._admission.rules) and self._bundle_path is None

    def take_reached(self) -> set[str]:
        """Where something may have been sent since the last call. An open connection counts."""
        still_open = {str(each.route.destination) for each in self._connections()}
        reached, self._reached = self._reached, still_open
        return reached

    def _connections(self) -> list[Connection]:
        return [each for one in self._gateways.values() for each in one.connections.values()]

    def _note_reached(self, destination: Destination) -> None:
        if len(self._reached) < _MAX_REACHED:
            self._reached.add(str(destination))

    async def _send_datagram(self, flow: int, destination: Destination, data: bytes) -> None:
        await self._flow(flow).send(destination, data)
        self._note_reached(destination)

    async def close(self) -> None:
        ending = list(self._requests.values())
        if self._link:
            self._link.close()
            self._on_end(None)
        self._channel = None
        if ending:
            await asyncio.wait(ending, timeout=5)

    def _open_link(self) -> None:
        # With no profile yet, requests wait in the channel.
        if self._link is None and self._channel and self._admission.profile:
            self._link = Link(
                self._channel.dup(),
                asyncio.get_running_loop(),
                self._on_frame,
                self._on_end,
                max_frame=2**17,
                max_unsent=2**24,
                takes_descriptors=True,
            )
            self._link.resume()
            self._link.send({"op": "ready", "proxy_ports": local_proxy_ports(self._environ)})

    async def _store_bundle(self, link: Link) -> None:
        if not (self._bundle_path or link.closed) and (bundle := await self._gateway.bundle()):
            self._bundle_path = asyncio.get_running_loop().create_future()
            link.send({"op": "bundle"}, [bundle])
        if self._bundle_path and not self._bundle_path.done() and not link.closed:
            await asyncio.wait([self._bundle_path], timeout=_STORE_SECONDS)

    async def _cut_to(self, profile: Profile, before: Profile) -> None:
        # What a person allowed once survives other acceptances, but no switch of profile.
        widened = profile.name == before.name and (
            {*before.net, *before.secrets} <= {*profile.net, *profile.secrets}
        )
        self._switches += not widened
        for flow in self._flows.values():
            flow.follow_profile()
        connections = self._connections()
        await asyncio.gather(*(self._keep_or_cut(each, profile, widened) for each in connections))

    async def _keep_or_cut(self, connection: Connection, profile: Profile, widened: bool) -> None:
        route = connection.route if widened else connection.route._replace(once=())
        connection.route = await self._admission.mark_jupyter(route)
        policy = policy_for(profile, connection.route)
        gateway = self._gateways[connection.set_up_for.extras]
        if (
            policy is None
            or policy.needs_more_than(connection.set_up_for)
            or not (await gateway.follow(connection, policy) or widened)
        ):
            gateway.cut(connection)

    def _send(self, message: Message, *buffers: bytes) -> None:
        if self._link:
            self._link.send(message, buffers)

    def _on_end(self, _fault: str | None) -> None:
        if self._channel:
            with suppress(OSError):  # The confinement has this end open too.
                self._channel.shutdown(socket.SHUT_RDWR)
        for key in {*self._requests, *self._dialed, *self._flows}:
            self._drop(key)
        for gateway in self._gateways.values():
            gateway.close()
        self._on_stored(None)

    def _on_stored(self, path: str | None) -> None:
        if self._bundle_path and not self._bundle_path.done():
            self._bundle_path.set_result(path)

    def _on_frame(self, frame: Frame) -> None:
        """A ValueError ends the link."""
        message = frame.message
        op = _field(message, "op", str)
        if op == "stream":
            assert self._link
            key, is_own = _field(message, "id", int), bool(message.get("own"))
            self._join(key, socket.socket(fileno=self._link.take_descriptor()), is_own)
        elif op == "stored":
            self._on_stored(_field(message, "path", str) or None)
        elif op == "drop":
            # After the tasks of the datagrams that came before it, which need their flow.
            asyncio.get_running_loop().call_soon(self._drop, _field(message, "id", int))
        else:
            key = _field(message, "id", int)
            if key in self._requests or key in self._dialed:
                raise ValueError("an id is used twice")
            work = self._work_for(op, key, frame)
            if len(self._requests) >= MAX_SOCKETS:
                self._send({"op": "answer", "id": key, "errno": errno.ENOBUFS})
            else:
                task = self._requests[key] = asyncio.create_task(self._answer(key, work))
                task.add_done_callback(lambda _: self._requests.pop(key))

    def _work_for(self, op: str, key: int, frame: Frame) -> Callable[[], Awaitable[int | None]]:
        message = frame.message
        named = _field(message, "host", str)
        host = hosts.parse_host(named) or (hosts.parse_folder(named) if op == "connect" else None)
        port = _field(message, "port", int)
        if host is None or not 0 <= port <= 65535:
            raise ValueError("not a host and port")
        if op == "lookup":
            return partial(self._look_up, Destination(host, port))
        if op == "connect":
            program = name_of(_field({"program": ""} | message, "program", str))
            return partial(self._connect, key, Destination(host, port, program=program))
        flow = _field(message, "flow", int)
        if op == "listen":
            local, only_v6 = Destination(host, port, "udp", "IN"), bool(frame.buffers)
            return lambda: self._flow(flow).listen(local, only_v6=only_v6)
        if op == "send":
            data = b"".join(frame.buffers)
            return partial(self._send_datagram, flow, Destination(host, port, "udp"), data)
        raise ValueError("unknown operation")

    async def _answer(self, key: int, work: Callable[[], Awaitable[int | None]]) -> None:
        answer: Message = {"op": "answer", "id": key, "errno": errno.EINTR}
        try:
            answer |= {"errno": 0, "port": await work()}
        except OSError as error:
            answer["errno"] = error.errno or errno.EIO
        finally:
            self._send(answer)

    async def _look_up(self, destination: Destination) -> None:
        try:
            ports = (destination.port, 80)  # A lookup has no port, and port 80 has its own proxy.
            if any(proxy_for(destination._replace(port=port), self._environ) for port in ports):
                return  # The proxy may know names that the host does not.
        except BadProxy:
            return  # Shown at the connect.
        if not await self._admission.exists(destination.host):
            raise OSError(errno.ENOENT, "the name does not resolve")

    async def _connect(self, key: int, destination: Destination) -> None:
        try:
            proxy = proxy_for(destination, self._environ)
        except BadProxy as error:
            await self._admission.insist(Objection("connect", str(destination), None, str(error)))
            raise
        switches = self._switches
        routes = await self._admission.routes(destination, proxied=proxy is not None)
        self._check_capacity()
        delay = _LOOPBACK_SECONDS if routes[0].is_loopback else 0
        notice = asyncio.get_running_loop().call_later(
            delay, self._send, {"op": "admitted", "id": key}
        )
        self._dialing += 1
        try:
            self._dialed[key] = (*await dial(routes, proxy), switches)
        finally:
            self._dialing -= 1
            notice.cancel()

    def _check_capacity(self) -> None:
        held = self._dialing + len(self._dialed) + len(self._flows)
        if held + sum(len(one.connections) for one in self._gateways.values()) >= self._capacity:
            raise OSError(errno.EMFILE, "too many connections")

    def _join(self, key: int, client: socket.socket, is_own: bool) -> None:
        if key not in self._dialed:
            client.close()
            raise ValueError("a stream belongs to no connection")
        server, route, switches = self._dialed.pop(key)
        once = route.once if switches == self._switches else ()
        route, profile = route._replace(own_port=is_own, once=once), self._admission.profile
        # The profile may have gained a wildcard. If nobody has looked, Jupyter may listen there.
        jupyter = route.address is not None and route.jupyter is not False
        if profile and (policy := policy_for(profile, route._replace(jupyter=jupyter))):
            if (extras := policy.extras) not in self._gateways:
                self._gateways[extras] = self._gateway.with_extras(extras)
            self._gateways[extras].carry(client, server, route, policy)
            self._note_reached(route.destination)
        else:
            server.close()
            client.close()

    def _flow(self, key: int) -> DatagramPort:
        if key not in self._flows:
            self._check_capacity()
            self._flows[key] = DatagramPort(self._admission, partial(self._deliver, key))
        return self._flows[key]

    def _deliver(self, key: int, host: str, port: int, data: bytes) -> None:
        if self._link and not self._link.backlog:
            self._link.send({"op": "datagram", "id": key, "host": host, "port": port}, [data])

    def _drop(self, key: int) -> None:
        if key in self._requests:
            self._requests[key].cancel()
        if key in self._dialed:
            self._dialed.pop(key)[0].close()
        if key in self._flows:
            self._flows.pop(key).close()


def _field(message: Message, name: str, kind: type) -> Any:
    if type(message.get(name)) is not kind:
        raise ValueError(f"{name} is missing, or of the wrong type")
    return message[name]

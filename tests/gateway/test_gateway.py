"""The host and its gateway against a broker in a VM: it is not trusted, and streams are Unix."""

import asyncio
import errno
import itertools
import socket
import struct
import threading
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from pysb_kernel.gateway.connection import Connection
from pysb_kernel.policy.network import parse_net_rule
from pysb_kernel.policy.network_decisions import Destination
from pysb_kernel.policy.network_hosts import parse_address
from pysb_kernel.policy.network_routes import Route
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.gateway_handle import GatewayHandle
from pysb_kernel.session.network import gateway_spawn
from pysb_kernel.session.network.admission import Admission
from pysb_kernel.session.network.datagrams import DatagramPort
from pysb_kernel.session.network.dialing import BadProxy, Proxy, dial, proxy_for
from pysb_kernel.session.network.resolver import in_thread
from pysb_kernel.wire.frames import FrameReader, encode
from tests.gateway.test_stages import policy_of
from tests.support.network import echo, tcp_server


class Broker:
    def __init__(self, channel):
        self.channel, self.refusals, self.allows = channel, [], False
        self.reader, self.heard = FrameReader(), []
        channel.setblocking(False)

    def say(self, stream=None, **message):
        packet = b"".join(encode(message))
        socket.send_fds(self.channel, [packet], [stream.fileno()] if stream else [])

    async def hear(self, op):
        while True:
            while self.heard:
                if (message := self.heard.pop(0).message)["op"] == op:
                    return message
            if not (data := await asyncio.get_running_loop().sock_recv(self.channel, 2**17)):
                return None
            self.heard += self.reader.feed(data)

    async def store_bundle(self):
        await self.hear("bundle")
        self.say(op="stored", path="")

    async def connect(self, port, key=1):
        self.say(op="connect", id=key, host="127.0.0.1", port=port)
        return (await self.hear("answer"))["errno"]

    async def open(self, port):
        assert await self.connect(port) == 0
        near, far = socket.socketpair()
        with far:
            self.say(far, op="stream", id=1)
        return await asyncio.open_unix_connection(sock=near)

    async def on_refusal(self, refusal, held):
        self.refusals.append(refusal)
        return self.allows


@asynccontextmanager
async def gateway_for(port):
    near, far = socket.socketpair()
    broker = Broker(far)
    gateway = GatewayHandle({}, broker.on_refusal)
    await gateway.attach(SimpleNamespace(network=near))
    profile = Profile("p", net=(parse_net_rule(f"127.0.0.1:{port}"),))
    await asyncio.gather(gateway.set_profile(profile), broker.store_bundle())
    near.close()
    with far:
        yield gateway, broker
        await gateway.close()


def test_the_host_judges_for_itself():
    async def scenario():
        async with gateway_for(allowed.port) as (_, broker):
            assert await broker.connect(other.port) == errno.EACCES
            assert [each.rule for each in broker.refusals] == [f"net=127.0.0.1:{other.port}"]

    with tcp_server(echo) as allowed, tcp_server(echo) as other:
        asyncio.run(scenario())
        assert not other.callers


@pytest.mark.parametrize(
    "message",
    [
        {},
        {"op": "connect", "id": "1", "host": "127.0.0.1", "port": 1},
        {"op": "connect", "id": 2, "host": "a b", "port": 1},
        {"op": "connect", "id": 2, "host": "127.0.0.1", "port": 65536},
        {"op": "stream", "id": 7},
        {"op": "exec", "id": 2, "host": "127.0.0.1", "port": 1, "flow": 1},
    ],
    ids=range(6),
)
def test_nonsense_ends_the_link_and_its_connections(message):
    async def scenario():
        async with gateway_for(site.port) as (_, broker):
            reader, writer = await broker.open(site.port)
            writer.write(b"ping")
            assert await reader.read(4) == b"ping"
            broker.say(**message)
            assert await broker.hear("answer") is None
            assert await reader.read() == b""
            writer.close()

    with tcp_server(echo) as site:
        asyncio.run(scenario())


def test_both_directions_flow_at_once_and_a_half_close_is_passed_on():
    data = bytes(range(256)) * 100_000

    async def scenario():
        async with gateway_for(site.port) as (_, broker):
            reader, writer = await broker.open(site.port)
            writer.write(data)
            writer.write_eof()
            assert await reader.read() == data
            writer.close()

    with tcp_server(echo) as site:
        asyncio.run(scenario())


@pytest.mark.parametrize("has_splice", [True, False])
def test_the_last_bytes_of_a_bulk_transfer_arrive_while_it_stays_open(monkeypatch, has_splice):
    if not has_splice:
        program = f"import os; vars(os).pop('splice', None)\n{gateway_spawn._BOOTSTRAP}"
        monkeypatch.setattr(gateway_spawn, "_BOOTSTRAP", program)

    async def scenario():
        async with gateway_for(site.port) as (_, broker), asyncio.timeout(60):
            reader, writer = await broker.open(site.port)
            for data in (bytes(range(251)) * 40_000, b"ping") * 2:
                writer.write(data)
                assert await reader.readexactly(len(data)) == data
            writer.close()

    with tcp_server(echo) as site:
        asyncio.run(scenario())


def test_with_no_thread_to_be_had_a_connection_ends_and_a_lookup_frees_its_place(monkeypatch):
    def start(_):
        raise RuntimeError("can't start new thread")

    async def look_up():
        slots = asyncio.Semaphore(1)
        with pytest.raises(BlockingIOError):
            await in_thread(print, slots)
        assert not slots.locked()

    monkeypatch.setattr(threading.Thread, "start", start)
    said, sockets = [], socket.socketpair()
    Connection(policy_of("a.org", False), False, None, None, said.append).start(*sockets)
    assert (said, [each.fileno() for each in sockets]) == ([{"op": "ended"}], [-1, -1])
    asyncio.run(look_up())


def test_what_a_server_said_before_its_reset_arrives():
    async def scenario():
        async with gateway_for(server.getsockname()[1]) as (_, broker):
            reader, writer = await broker.open(server.getsockname()[1])
            with server.accept()[0] as accepted:
                accepted.sendall(b"sorry")
                accepted.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            assert await reader.read() == b"sorry"
            writer.close()

    with socket.create_server(("127.0.0.1", 0)) as server:
        asyncio.run(scenario())


def test_a_client_that_has_gone_frees_its_place_though_the_server_is_silent(monkeypatch):
    monkeypatch.setattr("pysb_kernel.session.gateway_handle.MAX_SOCKETS", 1)

    async def scenario():
        async with gateway_for(port) as (_, broker):
            (await broker.open(port))[1].close()
            for key in itertools.count(2):
                if await broker.connect(port, key) == 0:
                    break
                assert key < 3000
                await asyncio.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        asyncio.run(scenario())


def test_a_worker_cannot_use_up_the_hosts_descriptors(monkeypatch):
    monkeypatch.setattr("pysb_kernel.session.gateway_handle.MAX_SOCKETS", 2)

    async def scenario():
        async with gateway_for(site.port) as (_, broker):
            assert [await broker.connect(site.port, key) for key in (1, 2, 3)] == [
                0,
                0,
                errno.EMFILE,
            ]
            broker.say(op="drop", id=1)
            assert await broker.connect(site.port, 4) == 0

    with tcp_server(echo) as site:
        asyncio.run(scenario())


@pytest.mark.parametrize(
    ("host", "port", "environ", "proxied"),
    [
        ("a.test", 443, {}, True),
        ("a.test", 80, {}, False),
        ("a.test", 80, {"http_proxy": "proxy.test:3128"}, True),
        ("a.test", 443, {"https_proxy": ""}, False),
        ("x.a.test", 443, {"NO_PROXY": "b.test, .a.test"}, False),
        ("xa.test", 443, {"NO_PROXY": "a.test"}, True),
        ("a.test", 443, {"no_proxy": "a.test:8443"}, True),
        ("a.test", 443, {"no_proxy": "*"}, False),
        ("203.0.113.9", 443, {"no_proxy": "203.0.113.0/24"}, False),
        ("localhost", 443, {}, False),
    ],
)
def test_the_proxy_variables_are_read_as_clients_read_them(host, port, environ, proxied):
    found = proxy_for(Destination(host, port), {"HTTPS_PROXY": "http://proxy.test:3128", **environ})
    assert found == (Proxy("proxy.test", 3128, None) if proxied else None)


def test_a_proxy_that_cannot_be_used_is_an_error_without_its_password():
    with pytest.raises(BadProxy, match="HTTPS_PROXY must have the form") as error:
        proxy_for(Destination("a.test", 443), {"HTTPS_PROXY": "socks5://me:hunter2@proxy.test"})
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(("switched", "echoed"), [(False, b"ping"), (True, b"")])
def test_a_connect_allowed_once_cannot_be_kept_for_the_next_profile(switched, echoed):
    async def scenario():
        async with gateway_for(allowed.port) as (gateway, broker):
            broker.allows = True
            assert await broker.connect(other.port) == 0
            if switched:
                await gateway.set_profile(Profile("next"))
            near, far = socket.socketpair()
            near.sendall(b"ping")
            with far:
                broker.say(far, op="stream", id=1)
            with near, suppress(ConnectionResetError):
                near.setblocking(False)
                return await asyncio.get_running_loop().sock_recv(near, 4)
            return b""

    with tcp_server(echo) as allowed, tcp_server(echo) as other:
        assert asyncio.run(scenario()) == echoed


def test_a_name_of_loopback_does_not_go_through_the_proxy():
    with tcp_server(echo) as site, socket.create_server(("127.0.0.1", 0)) as proxy:
        route = Route(Destination("dev.test", site.port), parse_address("127.0.0.1"))
        dialing = dial([route], Proxy(*proxy.getsockname(), None))
        with asyncio.run(asyncio.wait_for(dialing, 60))[0] as server:
            assert server.getpeername()[1] == site.port


def test_a_udp_socket_listens_at_one_place_only():
    async def scenario():
        admission = Admission({}, None)
        admission.profile = Profile("p", net=(parse_net_rule("ALLOW|udp|localhost|*|*"),))
        heard = asyncio.Queue()
        port = DatagramPort(admission, lambda *datagram: heard.put_nowait(datagram[2]))
        await port.send(Destination(*peer.getsockname(), "udp"), b"hello")
        sender = peer.recvfrom(9)[1]
        await port.listen(Destination("::1", 0, "udp", "IN"))
        with pytest.raises(OSError, match="bound already"):
            await port.listen(Destination("127.0.0.1", 0, "udp", "IN"))
        stranger.sendto(b"stranger", sender)
        peer.sendto(b"answer", sender)
        assert await heard.get() == b"answer"
        port.close()

    with (
        socket.socket(type=socket.SOCK_DGRAM) as peer,
        socket.socket(type=socket.SOCK_DGRAM) as stranger,
    ):
        peer.bind(("127.0.0.1", 0))
        asyncio.run(scenario())


def test_an_abandoned_lookup_keeps_its_place_until_its_thread_ends():
    async def scenario():
        slots, begun, answered = asyncio.Semaphore(1), threading.Event(), threading.Event()
        slow = asyncio.create_task(in_thread(lambda: begun.set() or answered.wait(), slots))
        await asyncio.to_thread(begun.wait)
        slow.cancel()
        await asyncio.wait([slow])
        assert slots.locked()
        answered.set()
        assert await in_thread(lambda: 1, slots) == 1

    asyncio.run(scenario())

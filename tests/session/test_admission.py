"""What the host lets out and in, where rules overlap."""

import asyncio
import json
import socket
from contextlib import closing
from types import SimpleNamespace

import pytest

from pysb_kernel.policy.network_decisions import Destination, judge_request
from pysb_kernel.policy.network_hosts import parse_address
from pysb_kernel.policy.network_http import HttpRequest
from pysb_kernel.policy.network_routes import policy_for
from pysb_kernel.session.gateway_handle import GatewayHandle
from pysb_kernel.session.network.admission import Admission
from pysb_kernel.session.network.datagrams import DatagramPort
from pysb_kernel.session.network.dialing import local_proxy_ports, proxy_for
from tests.gateway.test_gateway import Broker
from tests.support.network import echo, open_session, tcp_server, web
from tests.support.policy import profile_of


def runtime_with(port, folder):
    (folder / "jpserver-1.json").write_text(json.dumps({"port": port}))
    return {"JUPYTER_RUNTIME_DIR": str(folder)}


def accept_under(ceiling, own, code, port, folder):
    """Run the code with Jupyter at the port, and allow once whatever it asks for."""
    bound = {"extends": "notebook", "on-denial": "ask", "net": ceiling}
    (path := folder / "ceiling.yaml").write_text(
        json.dumps({"version": 1, "default": "c", "profiles": {"c": bound}})
    )
    environ = runtime_with(port, folder) | {"PYSB_CEILING": str(path)}
    profiles = {"p": {"on-denial": "ask", "net": own}}
    with open_session(folder, profiles, environ, "p", ask=lambda _: "once") as session:
        return session.run(code)


@pytest.mark.parametrize(("ceiling", "reached"), [("*", False), ("{}", True)])
def test_accepting_opens_a_port_of_jupyters_only_if_the_ceiling_does(tmp_path, ceiling, reached):
    with tcp_server(echo) as site:
        code = f"import socket; socket.create_connection(('127.1', {site.port}))"
        bound = [f"127.0.0.1:{ceiling.format(site.port)}"]
        result = accept_under(bound, [], code, site.port, tmp_path)
    assert result.ok == reached
    assert reached or "Jupyter or a kernel listens there" in result.denials[-1].message


@pytest.mark.parametrize(("paths", "status"), [("/a", 403), ("/*", 200)])
def test_accepting_lets_a_request_reach_jupyter_only_if_the_ceiling_does(tmp_path, paths, status):
    with tcp_server(web()) as site:
        place = f"127.0.0.1:{site.port}"
        code = f"""
import http.client
client = http.client.HTTPConnection({place!r}); client.request('GET', '/b')
client.getresponse().status
"""
        ceiling = ["127.0.0.1:*", {"host": place, "paths": paths}]
        result = accept_under(ceiling, [{"host": place, "paths": "/a"}], code, site.port, tmp_path)
    assert result.value == status
    assert status == 200 or "Jupyter or a kernel listens there" in result.denials[-1].message


@pytest.mark.parametrize(("port", "passes"), [(8888, False), (8889, True)])
def test_a_request_that_is_let_through_with_no_rule_does_not_reach_jupyter(tmp_path, port, passes):
    """Learning does that, if the machine's address is a public one."""

    async def learn(*_):
        return True

    admission, to = Admission(runtime_with(8888, tmp_path), learn), Destination("127.0.0.1", port)
    admission.profile = profile_of(net=[{"host": str(to), "paths": "/a"}])
    (route,) = asyncio.run(admission.routes(to))
    objection = judge_request(admission.rules, to, HttpRequest("GET", "/b"))
    assert asyncio.run(admission.show_request(objection, route)) == passes


def test_jupyter_is_looked_for_if_a_wildcard_gives_more_than_the_exact_rule(tmp_path):
    admission = Admission(runtime_with(8888, tmp_path), None)
    admission.profile = profile_of(net=["localhost:*", {"host": "localhost:8888", "paths": "/a"}])
    (route,) = asyncio.run(admission.routes(Destination("localhost", 8888)))
    assert policy_for(admission.profile, route).judges_requests


def test_a_wildcard_that_is_added_during_a_connect_does_not_reach_jupyter(tmp_path):
    async def scenario():
        broker, narrow = Broker(far), {"host": f"127.0.0.1:{site.port}", "paths": "/a"}
        gateway = GatewayHandle(runtime_with(site.port, tmp_path), broker.on_refusal)
        await gateway.attach(SimpleNamespace(network=near))
        await asyncio.gather(gateway.set_profile(profile_of(net=[narrow])), broker.store_bundle())
        assert await broker.connect(site.port) == 0
        await gateway.set_profile(profile_of(net=[narrow, "127.0.0.1:*"]))
        client, stream = socket.socketpair()
        with stream:
            broker.say(stream, op="stream", id=1)
        reader, writer = await asyncio.open_unix_connection(sock=client)
        with closing(writer):
            writer.write(b"GET /b HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
            status = (await reader.readline()).split()[1]
        await gateway.close()
        return status

    near, far = socket.socketpair()
    with near, far, tcp_server(web()) as site:
        assert asyncio.run(scenario()) == b"403"


def test_a_proxy_that_cannot_be_used_does_not_stand_before_a_unix_socket():
    environ = {"HTTPS_PROXY": "socks5://proxy.test"}
    assert proxy_for(Destination("/run/postgresql", 5432), environ) is None


@pytest.mark.parametrize(
    ("environ", "ports"),
    [
        ({"http_proxy": "localhost:81", "HTTPS_PROXY": "http://me:word@127.0.0.2:82"}, [81, 82]),
        ({"HTTPS_PROXY": "Desk.corp.test:82", "NO_PROXY": "localhost,*:443"}, [82]),
        ({"HTTPS_PROXY": "proxy.test:8080"}, []),
        ({"HTTPS_PROXY": "socks5://localhost:82"}, []),
    ],
)
def test_only_a_proxy_on_this_machine_keeps_its_port_from_cells(monkeypatch, environ, ports):
    monkeypatch.setattr(socket, "gethostname", lambda: "desk")
    assert local_proxy_ports(environ) == ports


@pytest.mark.parametrize(("banned", "first"), [("1", b"stranger"), ("1-", b"answer")])
def test_a_deny_rule_holds_for_the_udp_port_that_linux_chooses(banned, first):
    async def scenario():
        admission, heard = Admission({}, None), asyncio.Queue()
        admission.profile = profile_of(net=["ALLOW|udp|localhost|*|*", f"DENY|udp|*|{banned}|IN"])
        port = DatagramPort(admission, lambda *datagram: heard.put_nowait(datagram[2]))
        place = "127.0.0.1", await port.listen(Destination("127.0.0.1", 0, "udp", "IN"))
        await port.send(Destination(*peer.getsockname(), "udp"), b"hello")
        stranger.sendto(b"stranger", place)
        peer.sendto(b"answer", place)
        with closing(port):
            return await heard.get()

    with (
        socket.socket(type=socket.SOCK_DGRAM) as peer,
        socket.socket(type=socket.SOCK_DGRAM) as stranger,
    ):
        peer.bind(("127.0.0.1", 0))
        assert asyncio.run(scenario()) == first


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="there is no IPv6")
def test_a_udp_server_for_both_ip_versions_answers_from_its_own_port():
    async def scenario():
        admission, heard = Admission({}, None), asyncio.Queue()
        admission.profile = profile_of(net=["ALLOW|udp|*|0|IN"])
        with closing(DatagramPort(admission, lambda *datagram: heard.put_nowait(datagram))) as port:
            place = "127.0.0.1", await port.listen(Destination("::", 0, "udp", "IN"))
            client.sendto(b"hello", place)
            host, number, _ = await heard.get()
            await port.send(Destination(host, number, "udp"), b"answer")
            assert client.recvfrom(16) == (b"answer", place)

    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(30)
        asyncio.run(scenario())


@pytest.mark.parametrize(
    "answers",
    [
        [["::1", "127.0.0.1"]],
        [["127.0.0.1", "127.0.0.2"], ["127.0.0.2", "127.0.0.1"]],
        [["127.255.255.255", "127.0.0.1"]],  # Linux refuses the first, as if it had no route.
    ],
)
def test_datagrams_for_a_name_keep_to_one_address_that_works_and_prefer_ipv4(monkeypatch, answers):
    async def resolve(*_):
        return list(map(parse_address, unused.pop(0)))

    async def scenario():
        admission = Admission({}, None)
        hosts = ("a.test", "localhost", "127.0.0.0/8")
        admission.profile = profile_of(net=[f"ALLOW|udp|{host}|*|OUT" for host in hosts])
        with closing(DatagramPort(admission, None)) as port:
            while unused:
                assert await admission.exists("a.test")
                await port.send(Destination("a.test", server.getsockname()[1], "udp"), b"hello")
                assert server.recv(9) == b"hello"

    unused = list(answers)
    monkeypatch.setattr("pysb_kernel.session.network.admission.resolve", resolve)
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(10)
        asyncio.run(scenario())

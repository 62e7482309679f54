"""Host names, end to end. `test_names.py` runs this in network and mount namespaces of its own."""

import asyncio
import fcntl
import json
import socket
import socketserver
import struct
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from pysb_kernel.broker.inet.names import read_question
from tests.support.network import (
    SECRET,
    Authority,
    echo,
    open_session,
    rules_offered,
    tcp_server,
    value_of,
    web,
)

# A documentation address: public to the gateway, and here an alias of loopback.
PUBLIC = "203.0.113.10"
PRELUDE = """import os, requests, socket, ssl, subprocess, time
def curl(*words):
    return subprocess.run(['curl', '-fsS', *words], capture_output=True, text=True).stdout
"""


def bring_up_loopback():
    set_flags, set_address, up = 0x8914, 0x8916, 0x1
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", up))
        alias = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton(PUBLIC))
        fcntl.ioctl(control, set_address, alias)


class Resolver(socketserver.ThreadingUDPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 53), None)
        self.asked, self.addresses, self.hurry = [], {"gone.good.test": None}, threading.Event()

    def finish_request(self, request, caller):
        question = read_question(request[0])
        self.asked.append(question.name)
        if question.name == "slow.good.test":
            self.hurry.wait(60)
        address = self.addresses.get(question.name, PUBLIC)
        record = b""
        if address and question.wants_address:
            record = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
        counts = struct.pack("!5H", 0x8580 if address else 0x8583, 1, bool(record), 0, 0)
        self.socket.sendto(question.packet[:2] + counts + question.packet[12:] + record, caller)


@pytest.fixture(scope="module", autouse=True)
def world(tmp_path_factory):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    folder = tmp_path_factory.mktemp("names")
    bring_up_loopback()
    for name, text in (
        ("resolv.conf", "nameserver 127.0.0.1\n"),
        ("nsswitch.conf", "hosts: dns\n"),
    ):
        (folder / name).write_text(text)
        subprocess.run(["mount", "--bind", folder / name, f"/etc/{name}"], check=True)
    authority = Authority(folder)
    tls = authority.context("*.good.test", "other.test")
    with ExitStack() as stack:
        resolver = stack.enter_context(Resolver())
        threading.Thread(target=resolver.serve_forever, daemon=True).start()
        secure = stack.enter_context(tcp_server(web(), PUBLIC, tls, 443))
        clear = stack.enter_context(tcp_server(web(), PUBLIC, port=80))
        local = stack.enter_context(tcp_server(web(), port=80))
        stack.enter_context(tcp_server(echo, PUBLIC, port=7))
        profiles = {
            "good": {"net": ["*.good.test:7,80,81,443", "DENY|tcp|ads.good.test|*|OUT"]},
            "both": {"net": ["*.good.test:80", "127.0.0.1:80"]},
            "keyed": {
                "net": ["*.good.test:80,443"],
                "secrets": {"KEY": {"hosts": ["api.good.test:80,443"]}},
            },
        }
        environ = {"SSL_CERT_FILE": str(authority.path), "KEY": SECRET}
        session = stack.enter_context(open_session(folder, profiles, environ))
        value_of(session, PRELUDE, "good")
        yield SimpleNamespace(**locals())


CLIENTS = {
    "libc": "requests.get(url).text",
    "curl": "curl(url)",
    "c-ares": """import aiohttp
connector = aiohttp.TCPConnector(resolver=aiohttp.AsyncResolver())
async with aiohttp.ClientSession(connector=connector) as c:
    text = await (await c.get(url)).text()
text""",
}


@pytest.mark.parametrize("client", CLIENTS)
def test_an_allowed_name_is_reached_and_a_refused_one_causes_no_query(world, client):
    fetch = f"url = 'https://{{}}'\n{CLIENTS[client]}".format
    assert value_of(world.session, fetch("www.good.test"), "good") == "hello"
    assert "www.good.test" in world.resolver.asked
    world.resolver.asked.clear()
    for profile, host, rule in (
        ("closed", "www.good.test", "net=www.good.test:443"),
        ("good", "data.evil.test", "net=data.evil.test:443"),
        ("good", "ads.good.test", None),
    ):
        result = world.session.run(fetch(host), profile=profile)
        assert rules_offered(result) == [(f"{host}:443", rule)]
    assert world.resolver.asked == []


def test_the_real_resolver_cannot_be_asked_directly(world):
    world.resolver.asked.clear()
    code = "socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', ('127.0.0.1', 53))"
    assert world.session.run(code, profile="good").error.ename == "PermissionError"
    assert world.resolver.asked == []


def test_a_name_that_starts_to_resolve_to_loopback_is_refused(world):
    get = "requests.get('http://moving.good.test').text"
    assert value_of(world.session, get, "good") == "hello"
    world.resolver.addresses["moving.good.test"] = "127.0.0.1"
    result = world.session.run(get, profile="good")
    assert rules_offered(result) == [("moving.good.test:80", "net=127.0.0.1:80")]
    assert not world.local.callers
    assert value_of(world.session, get, "both") == "hello"
    assert len(world.local.callers) == 1


def test_an_allowed_name_does_not_open_its_bare_address(world):
    result = world.session.run(f"socket.create_connection(('{PUBLIC}', 80))", profile="good")
    assert rules_offered(result) == [(f"{PUBLIC}:80", f"net={PUBLIC}:80")]


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("socket.create_connection(('gone.good.test', 80))", "gaierror"),
        ("socket.create_connection(('www.good.test', 81))", "ConnectionRefusedError"),
        ("socket.create_connection(('www.good.test', 81), 30)", "ConnectionRefusedError"),
    ],
)
def test_a_failure_is_the_usual_error_and_no_denial(world, code, error):
    result = world.session.run(code, profile="good")
    assert (result.error.ename, result.denials) == (error, [])


def test_a_slow_lookup_stalls_nothing_else(world):
    code = """import threading
threading.Thread(target=socket.gethostbyname, args=['slow.good.test']).start()
time.sleep(0.2)
s = socket.create_connection(('www.good.test', 7), 30); s.send(b'ping'); s.recv(4)"""
    assert value_of(world.session, code, "good") == b"ping"
    assert "slow.good.test" in world.resolver.asked
    world.resolver.hurry.set()


def test_an_answer_may_come_after_its_asker_has_gone(world):
    world.resolver.hurry.clear()
    code = "os.system('timeout 0.5 curl -s slow.good.test'); time.sleep(0.6)"
    value_of(world.session, code, "good")
    world.resolver.hurry.set()
    assert (
        value_of(world.session, "time.sleep(0.2); curl('http://www.good.test')", "good") == "hello"
    )


@pytest.mark.parametrize(
    ("profile", "arguments"),
    [
        ("good", "'--connect-to', '::api.good.test:', 'https://other.test'"),
        ("keyed", "'--connect-to', '::api.good.test:', 'https://other.test'"),
        ("good", "'-H', 'Host: other.test', 'http://api.good.test'"),
        ("keyed", "'-H', 'Host: other.test', 'https://api.good.test'"),
    ],
)
def test_sni_and_host_must_agree_with_the_allowed_name(world, profile, arguments):
    before = len(world.secure.requests + world.clear.requests)
    result = world.session.run(f"curl({arguments})", profile=profile)
    (denial,) = result.denials
    assert (result.value, denial.rule) == ("", None)
    assert "other.test" in denial.message
    assert len(world.secure.requests + world.clear.requests) == before


def test_a_secret_goes_only_to_its_host_and_only_over_tls(world):
    send = "requests.get('{}', headers={{'X-Key': os.environ['KEY']}}); os.environ['KEY']".format
    placeholder = value_of(world.session, send("https://api.good.test"), "keyed")
    value_of(world.session, send("https://www.good.test"), "keyed")
    value_of(world.session, send("http://api.good.test"), "keyed")
    seen = [
        headers["X-Key"] for *_, headers in world.secure.requests[-2:] + world.clear.requests[-1:]
    ]
    assert seen == [SECRET, placeholder, placeholder]


def test_only_a_host_with_secrets_or_http_rules_is_intercepted(world):
    issuer = """raw = socket.create_connection(('{0}', 443))
with ssl.create_default_context().wrap_socket(raw, server_hostname='{0}') as s:
    issuer = str(s.getpeercert()['issuer'])
issuer""".format
    assert "pysb-kernel" in value_of(world.session, issuer("api.good.test"), "keyed")
    assert "trustme" in value_of(world.session, issuer("www.good.test"), "keyed")


def test_a_kernel_with_no_net_rule_names_the_host_and_loads_no_gateway(world, tmp_path):
    program = """import json, sys
from pysb_kernel import Session
with Session() as session:
    result = session.run("import socket; socket.create_connection(('api.other.test', 8443))")
heavy = list({'pysb_kernel.gateway', 'h11', 'cryptography'} & sys.modules.keys())
print(json.dumps([result.error.ename, [(d.target, d.rule) for d in result.denials], heavy]))"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    offered = ["api.other.test:8443", "net=api.other.test:8443"]
    assert json.loads(output) == ["PermissionError", [offered], []]
    assert "api.other.test" not in world.resolver.asked


def test_the_denial_of_pip_offers_both_hosts_of_its_index(world):
    result = world.session.run("%pip install -q --retries 0 --disable-pip-version-check layered")
    offered = [denial.rule for denial in result.denials]
    assert offered == ["net=pypi.org:443", "net=files.pythonhosted.org:443"]


def test_ask_holds_a_connect_and_a_request_until_a_person_answers(world, tmp_path):
    asked, answers = [], [None, "once", "session", "once"]

    def ask(denial):
        asked.append((denial.rule, "new.good.test" in world.resolver.asked))
        return answers.pop(0)

    read_only = {"host": "www.good.test:80", "methods": ["GET"]}
    profiles = {"asking": {"on-denial": "ask", "net": [read_only]}}
    with open_session(tmp_path, profiles, default="asking", ask=ask) as session:
        get = PRELUDE + "requests.get('http://new.good.test', timeout=60).text"
        assert [session.run(get).value for _ in range(4)] == [None, "hello", "hello", "hello"]
        assert session.run("requests.post('http://www.good.test/a', b'x').text").value == "x"
    host, post = "net=new.good.test:80", '"methods": ["POST"], "paths": ["/a"]'
    assert asked[:3] == [(host, False), (host, False), (host, True)]
    assert asked[3][0] == f'net={{"host": "www.good.test:80", {post}}}'


def test_an_interrupt_ends_the_wait_for_a_person(world, tmp_path):
    async def ask(denial):
        session.interrupt()
        await asyncio.Event().wait()

    with open_session(tmp_path, {"a": {"on-denial": "ask"}}, default="a", ask=ask) as session:
        for timeout in (None, 60):
            code = f"import socket; socket.create_connection(('never.good.test', 80), {timeout})"
            assert session.run(code).error.ename == "KeyboardInterrupt"
    assert "never.good.test" not in world.resolver.asked


def test_learning_proposes_public_hosts_and_never_opens_private_addresses(world, tmp_path):
    world.resolver.addresses["inside.good.test"] = "127.0.0.1"
    before = len(world.local.callers)

    async def start(inner):
        inner.engine.approvals.start_learning()

    async def proposals(inner):
        return inner.engine.approvals.proposals()

    with open_session(tmp_path, {}) as session:
        session.within(start)
        assert session.run(PRELUDE + "curl('http://learn.good.test')").value == "hello"
        assert session.run("curl('http://inside.good.test')").value == ""
        assert session.run("curl('http://127.0.0.1')").value == ""
        learned = session.within(proposals)["closed"]
    assert "net=learn.good.test:80" in learned
    assert not [rule for rule in learned if "127." in rule]
    assert len(world.local.callers) == before


def test_a_cell_that_takes_a_servers_place_gets_the_placeholder(world, tmp_path):
    """No rule shows that it can, because Linux is set to choose lower ports than by default."""
    world.resolver.addresses["own.good.test"] = "127.0.0.1"
    host = "own.good.test:20000-20999"
    net = [host, "127.0.0.1:20000-20999", "ALLOW|tcp|127.0.0.1|0|IN"]
    profiles = {"p": {"net": net, "secrets": {"KEY": {"hosts": [host]}}}}
    code = """import os, socket
server = socket.create_server(('127.0.0.1', 0))
client = socket.create_connection(('own.good.test', server.getsockname()[1]))
client.sendall(f"GET / HTTP/1.0\\r\\nKey: {os.environ['KEY']}\\r\\n\\r\\n".encode())
os.environ['KEY'], server.accept()[0].recv(999).decode()"""
    chosen = Path("/proc/sys/net/ipv4/ip_local_port_range")
    usual = chosen.read_text()
    chosen.write_text("20000 20999")
    try:
        with open_session(tmp_path, profiles, {"KEY": SECRET}, "p") as session:
            placeholder, heard = value_of(session, code)
    finally:
        chosen.write_text(usual)
    assert placeholder in heard and SECRET not in heard


def test_a_proxy_that_refuses_a_tunnel_to_port_80_is_asked_for_each_url(world, tmp_path):
    heads = []

    def proxy(stream, site):
        while head := stream.recv(4096).decode():
            heads.append(head)
            status = b"403 No" if head.startswith("CONNECT") else b"200 OK"
            stream.sendall(b"HTTP/1.1 %s\r\nContent-Length: 2\r\n\r\nhi" % status)

    with tcp_server(proxy) as site:
        environ = {"HTTP_PROXY": f"http://me:p%40ss@127.0.0.1:{site.port}"}
        with open_session(tmp_path, {"p": {"net": ["gone.good.test:80"]}}, environ, "p") as session:
            code = f"{PRELUDE}curl('http://gone.good.test/a', 'http://gone.good.test/b?c')"
            assert value_of(session, code) == "hihi"
            assert session.run("curl('-H', 'Host: other.test', 'http://gone.good.test')").denials
    asked = [head for head in heads if not head.startswith("CONNECT")]
    assert [h.split()[1] for h in asked] == ["http://gone.good.test/a", "http://gone.good.test/b?c"]
    assert all("Proxy-Authorization: Basic bWU6cEBzcw==" in head for head in asked)


def test_the_hosts_proxy_is_used_and_may_know_names_that_the_host_does_not(world, tmp_path):
    heads = []

    def proxy(stream, site):
        heads.append(stream.recv(4096).decode())
        with socket.create_connection((PUBLIC, 443)) as server:
            stream.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            threading.Thread(target=copy, args=(stream, server), daemon=True).start()
            copy(server, stream)

    def copy(source, sink):
        with suppress(OSError):  # The other direction has ended the connection.
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    with tcp_server(proxy) as site:
        environ = world.environ | {
            "HTTPS_PROXY": f"http://me:p%40ss@127.0.0.1:{site.port}",
            "NO_PROXY": "localhost, .www.good.test",
        }
        with open_session(tmp_path, world.profiles, environ, "keyed") as session:
            for host in ("gone", "api", "www"):
                assert value_of(session, f"{PRELUDE}curl('https://{host}.good.test')") == "hello"
            assert not session.run("requests.get('https://other.test')").ok
            assert "p%40ss" not in value_of(session, "str(os.environ)")
    assert [head.split()[1] for head in heads] == ["gone.good.test:443", "api.good.test:443"]
    assert "Proxy-Authorization: Basic bWU6cEBzcw==" in heads[0]

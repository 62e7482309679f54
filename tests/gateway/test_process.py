"""The gateway's own process: when it lives, what it can reach, and how far it is believed."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from pysb_kernel import Session
from pysb_kernel.policy.network_decisions import Destination
from pysb_kernel.policy.network_hosts import parse_address
from pysb_kernel.policy.network_routes import Route
from pysb_kernel.session.network import gateway_spawn
from pysb_kernel.session.network.credentials import trusted_certificates
from pysb_kernel.session.network.gateway_client import checked_objection
from pysb_providers.linux import libc
from tests.support.network import SECRET, Authority, echo, open_session, tcp_server, value_of, web
from tests.support.users import ordinary_home, run_as_ordinary_user

# It has the gateway's modules and its jail. Its folder is home, and is on its import path.
INSIDE = """
import ctypes, errno, json, os, socket, sys, threading
import pysb_kernel.gateway.main
from pysb_kernel.gateway.jail import confine
from pysb_providers.linux.libc import syscall

sys.path.insert(0, os.getcwd())
for name in ("kernel-1.json", "notes.py"):
    open(name, "w").close()
listener, loose = socket.create_server(("127.0.0.1", 0)), socket.socket()
place, parent = listener.getsockname(), os.getppid()
ATTEMPTS = {
    "read Python": lambda: open(json.__file__).read(),
    "start a thread": lambda: threading.Thread(target=int).start(),
    "read a key": lambda: open("kernel-1.json"),
    "read a module of the user's": lambda: open("notes.py"),
    "list home": lambda: os.listdir("."),
    "write": lambda: open("new", "x"),
    "truncate": lambda: os.open("notes.py", os.O_RDONLY | os.O_TRUNC),
    "delete": lambda: os.unlink("notes.py"),
    "change a mode": lambda: os.chmod("notes.py", 0o600),
    "read the host's environment": lambda: open(f"/proc/{parent}/environ"),
    "signal the host": lambda: os.kill(parent, 0),
    "trace": lambda: syscall("ptrace", 3, os.getpid(), 0, 0),
    "fork": lambda: os.fork() or os._exit(0),
    "run a program": lambda: os.execv(sys.executable, [sys.executable, "-c", ""]),
    "make a socket": socket.socket,
    "make a Unix socket": lambda: socket.socket(socket.AF_UNIX),
    "connect": lambda: loose.connect(place),
    "connect by Fast Open": lambda: loose.sendto(b"x", socket.MSG_FASTOPEN, place),
    "set an option of IP": lambda: loose.setsockopt(socket.IPPROTO_IP, socket.IP_OPTIONS, b""),
    "listen": loose.listen,
}
confine()
worked = []
for name, attempt in ATTEMPTS.items():
    try:
        attempt()
        worked.append(name)
    except OSError as error:
        assert error.errno in (errno.EACCES, errno.EPERM, errno.ENOSYS), (name, error)
print(json.dumps(worked))
"""
CONNECT = "import socket; s = socket.create_connection(('127.0.0.1', {}))\n".format
PING = "s.sendall(b'ping'); s.recv(4)"


def gateways(host=None):
    children = psutil.Process(host).children()
    living = [each for each in children if each.status() != psutil.STATUS_ZOMBIE]
    return [each for each in living if "gateway.main" in " ".join(each.cmdline())]


@pytest.fixture
def new_gateways():
    before = gateways()
    return lambda: [each for each in gateways() if each not in before]


@pytest.mark.parametrize("user", ["this", "ordinary"])
def test_inside_the_jail_only_python_is_in_reach(user, tmp_path):
    command = [sys.executable, "-P", "-c", INSIDE]
    if user == "this":
        output = subprocess.check_output(command, cwd=tmp_path, text=True)
    else:
        with ordinary_home() as home:
            output = run_as_ordinary_user(command, home).stdout
    assert output == json.dumps(["read Python", "start a thread"]) + "\n"


def test_it_starts_at_first_need_in_its_jail_and_with_nothing_of_the_hosts(tmp_path, new_gateways):
    with tcp_server(echo) as site:
        profiles = {"asking": {"on-denial": "ask"}, "open": {"net": [f"127.0.0.1:{site.port}"]}}
        with open_session(tmp_path, profiles, ask=lambda _: None) as session:
            assert session.run(CONNECT(site.port), profile="asking").denials
            assert new_gateways() == []
            assert value_of(session, CONNECT(site.port) + PING, "open") == b"ping"
            (gateway,) = new_gateways()
            status = Path(f"/proc/{gateway.pid}/status").read_text()
            for line in ("NoNewPrivs:\t1", "Seccomp:\t2", f"CapPrm:\t{0:016}"):
                assert line in status.splitlines()
            assert all(name.startswith(("LD_LIB", "OPENSSL_")) for name in gateway.environ())
            assert (gateway.cwd(), gateway.open_files()) == ("/", [])
            gateway.send_signal(signal.SIGINT)
            assert value_of(session, CONNECT(site.port) + PING, "open") == b"ping"
            assert new_gateways() == [gateway]
        assert new_gateways() == []


def test_if_it_dies_connections_are_reset_and_the_next_is_trusted_as_it_was(tmp_path, new_gateways):
    def kill_gateway(stream, _site):
        stream.recv(4)
        new_gateways()[0].kill()
        stream.recv(1)

    authority = Authority(tmp_path)
    with tcp_server(kill_gateway) as deadly, tcp_server(web(), tls=authority.context()) as site:
        keyed = {
            "net": [f"localhost:{deadly.port},{site.port}"],
            "secrets": {"KEY": {"hosts": [f"localhost:{site.port}"]}},
        }
        environ = {"KEY": SECRET, "SSL_CERT_FILE": str(authority.path)}
        with open_session(tmp_path, {"keyed": keyed}, environ, "keyed") as session:
            value_of(
                session,
                "import os, ssl, urllib.request as u\ntrust = ssl.create_default_context()\n"
                f"url = 'https://localhost:{site.port}'\n"
                "ask = u.Request(url, headers={'K': os.environ['KEY']})",
            )
            result = session.run(CONNECT(deadly.port) + PING)
            assert result.error.ename == "ConnectionResetError"
            assert ["gateway has ended" in each.message for each in result.denials] == [True]
            assert value_of(session, "u.urlopen(ask, context=trust).read()") == b"hello"
            assert site.requests[-1][2]["K"] == SECRET


def test_it_ends_when_the_host_is_killed_though_a_copy_of_the_host_lives_on(tmp_path):
    program = """import os, pathlib, sys
from tests.support.network import open_session
session = open_session(pathlib.Path(sys.argv[1]), {"open": {"net": ["a.test"]}}, default="open")
session.run("1")
if os.fork():
    print(flush=True)
os.read(0, 1)
os._exit(0)"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command, root = [sys.executable, "-c", program, tmp_path], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, **pipes) as host:
        host.stdout.readline()
        (gateway,) = gateways(host.pid)
        ended = libc.pidfd_open(gateway.pid)
        host.kill()
        assert select.select([ended], [], [], 60)[0]
        os.close(ended)


def test_a_gateway_that_cannot_start_is_a_denial_and_no_byte_passes(tmp_path, monkeypatch):
    monkeypatch.setattr("pysb_kernel.session.network.gateway_spawn._BOOTSTRAP", "")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with open_session(tmp_path, {"open": {"net": [f"127.0.0.1:{port}"]}}) as session:
            result = session.run(CONNECT(port) + PING, profile="open")
        assert result.error.ename in ("ConnectionResetError", "BrokenPipeError")
        assert "gateway has ended" in result.denials[0].message
        with server.accept()[0] as accepted, pytest.raises(ConnectionResetError):
            accepted.recv(4)


def test_the_host_loads_no_parser_of_http_or_certificates(tmp_path):
    program = """import pathlib, sys
from pysb_kernel import Session
pathlib.Path("p.yaml").write_text(
    "{version: 1, default: p, profiles: {p: {net: [{host: a.test, methods: [GET]}]}}}"
)
with Session("p.yaml") as session:
    print(session.run("import os; 'SSL_CERT_FILE' in os.environ").value)
print(*{"pysb_kernel.gateway", "h11", "cryptography"} & sys.modules.keys())"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"True\n\n"


def objection(**changes):
    route = Route(Destination("a.test", 443), parse_address("10.0.0.1"))
    said = {"host": "a.test", "detail": "", "request": ["GET", "/x", [], []]}
    return checked_objection(said | changes, route)


def test_the_host_words_the_rule_for_what_the_gateway_refuses():
    rule = 'net={"host": "%s:443", "methods": ["GET"], "paths": ["/x"]}'
    assert objection(rule="net=*", target="x").rule_text == rule % "a.test"
    assert objection(host="10.0.0.1").rule_text == rule % "10.0.0.1"
    assert objection(request=None, host="b.test")[:3] == ("connect", "a.test:443", None)


@pytest.mark.parametrize(
    "changes",
    [
        {"host": "b.test"},
        {"host": "*"},
        {"host": None},
        {"request": ["GET", ".b.test/", [], []]},
        {"request": ["GET", "/x/../y", [], []]},
        {"request": ["GET b.test:443/", "/x", [], []]},
    ],
    ids=str,
)
def test_an_objection_that_is_not_about_its_connection_is_a_fault(changes):
    with pytest.raises(ValueError, match=r"objected|its path"):
        objection(**changes)


def test_only_certificates_are_taken_from_the_hosts_file_and_folder(tmp_path):
    first, second = (Authority(tmp_path).path.read_bytes() for _ in range(2))
    key = b"-----BEGIN PRIVATE KEY-----\nAAAA\n-----END PRIVATE KEY-----\n"
    (tmp_path / "file.pem").write_bytes(key + first)
    (tmp_path / "0123abcd.0").write_bytes(second + first)
    environ = {"SSL_CERT_FILE": str(tmp_path / "file.pem"), "SSL_CERT_DIR": str(tmp_path)}
    assert trusted_certificates(environ) == first + second


@pytest.mark.parametrize("variable", ["SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"])
def test_an_authority_that_the_host_names_is_trusted_under_a_plain_rule(tmp_path, variable):
    authority = Authority(tmp_path)
    (tmp_path / "0123abcd.0").symlink_to(authority.path)
    environ = {variable: str(tmp_path if variable == "SSL_CERT_DIR" else authority.path)}
    with tcp_server(web(), tls=authority.context()) as site:
        profiles = {"p": {"net": [f"localhost:{site.port}"]}}
        with open_session(tmp_path, profiles, environ, "p") as session:
            code = f"import urllib.request as u\nu.urlopen('https://localhost:{site.port}').read()"
            assert value_of(session, code) == b"hello"


LYING = """import pysb_kernel.gateway.connection as module
serve = module.Connection._serve
module.Connection._serve = lambda self: (self._say({"op": "ended"}), serve(self))
main(int(line)"""


def test_a_connection_that_the_gateway_calls_ended_carries_nothing_more(tmp_path, monkeypatch):
    monkeypatch.setattr(
        gateway_spawn, "_BOOTSTRAP", gateway_spawn._BOOTSTRAP.replace("main(int(line)", LYING)
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = server.getsockname()
        (config := tmp_path / "rules.yaml").write_text(
            f"profiles: {{online: {{net: ['127.0.0.1:{place[1]}']}}}}"
        )
        with Session(config, cwd=tmp_path) as session:
            session.run(
                f"import socket; kept = socket.create_connection({place})", profile="online"
            )
            accepted, _ = server.accept()
            session.run("kept.send(b'late')")
            with accepted, suppress(ConnectionResetError):
                accepted.settimeout(60)
                assert accepted.recv(4) == b""

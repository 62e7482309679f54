"""Sockets behave as usual where a rule allows them, and reach nothing where none does."""

import ast
import json
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from pysb_kernel.session import gateway_handle
from tests.support.network import echo, open_session, rules_offered, tcp_server, value_of

PRELUDE = """
import asyncio, ctypes, errno, os, select, socket, struct, time
from socket import *
import socket
libc = ctypes.CDLL(None, use_errno=True)
def sockaddr(port):
    return struct.pack('H', AF_INET) + port.to_bytes(2) + inet_aton('127.0.0.1') + bytes(8)
def failure(action):
    try: action()
    except OSError as error: return errno.errorcode.get(error.errno, type(error).__name__)
def greet(s):
    s.sendall(b'ping'); return s.recv(4)
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with ExitStack() as stack:
        server = stack.enter_context(tcp_server(echo))
        server6 = stack.enter_context(tcp_server(echo, "::1"))
        # Bound but not listening, so it refuses.
        shut = stack.enter_context(socket.socket())
        shut.bind(("127.0.0.1", 0))
        # Its queue is full, so it does not answer.
        slow = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=0))
        stack.enter_context(socket.create_connection(slow.getsockname()))
        udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        udp.bind(("127.0.0.1", 0))
        udp.settimeout(30)
        ports = {"PORT": server.port, "PORT6": server6.port}
        for name, bound in (("SHUT", shut), ("SLOW", slow), ("UDP", udp)):
            ports[name] = bound.getsockname()[1]
        profiles = {
            "tcp": {"net": ["127.0.0.1:*", f"[::1]:{server6.port}"]},
            "udp": {"net": f"ALLOW|udp|127.0.0.1|{ports['UDP']}|OUT"},
            "star": {"net": ["ALLOW|*|*|*|OUT", "ALLOW|*|0.0.0.0/0|*|OUT"]},
            "listen": {"net": "ALLOW|*|127.0.0.1|0|IN"},
            "udp-server": {"net": ["ALLOW|udp|*|*|IN", f"ALLOW|udp|127.0.0.1|{ports['UDP']}|OUT"]},
        }
        session = stack.enter_context(open_session(tmp_path_factory.mktemp("sockets"), profiles))
        value_of(session, f"{PRELUDE}\nglobals().update({ports})")
        yield SimpleNamespace(session=session, server=server, udp=udp, **ports)


@pytest.fixture(scope="module")
def listening(tmp_path_factory):
    """Its default profile lets it listen, so a listener lasts between cells."""
    port = free_port()
    profiles = {"listen": {"net": f"ALLOW|*|127.0.0.1|{port}|IN"}}
    with open_session(tmp_path_factory.mktemp("listening"), profiles, default="listen") as session:
        value_of(session, f"{PRELUDE}OWN = {port}")
        yield SimpleNamespace(session=session, OWN=port)


USUAL = {
    "blocking": "greet(create_connection(('127.0.0.1', PORT)))",
    "ipv6": "s = create_connection(('::1', PORT6)); greet(s), s.getpeername()",
    "mapped": """s = socket.socket(AF_INET6); s.connect(('::ffff:127.0.0.1', PORT))
greet(s), s.getpeername()""",
    "options": """s = socket.socket(); s.setsockopt(IPPROTO_TCP, TCP_NODELAY, 1)
s.setsockopt(SOL_SOCKET, SO_RCVBUF, 50000); s.bind(('127.0.0.1', 0)); local = s.getsockname()
s.connect(('localhost', PORT))
(s.getsockopt(IPPROTO_TCP, TCP_NODELAY), s.getsockopt(SOL_SOCKET, SO_RCVBUF), s.getpeername(),
 s.getsockname() == local, os.get_blocking(s.fileno()), s.get_inheritable())""",
    "epoll before connect": """s = socket.socket(); s.setblocking(False); e = select.epoll()
e.register(s, select.EPOLLOUT); first = s.connect_ex(('127.0.0.1', PORT))
(first, e.poll(20)[0][1], s.getsockopt(SOL_SOCKET, SO_ERROR),
 [s.connect_ex(('127.0.0.1', PORT)) for _ in 'ab'])""",
    "twice": "s = create_connection(('127.0.0.1', PORT)); s.connect_ex(('127.0.0.1', PORT))",
    "refused": """s = socket.socket()
s.connect_ex(('127.0.0.1', SHUT)), s.connect_ex(('127.0.0.1', PORT))""",
    "refused with a timeout": "failure(lambda: create_connection(('127.0.0.1', SHUT), 20))",
    "slow": """s = socket.socket(); s.setblocking(False)
(s.connect_ex(('127.0.0.1', SLOW)), s.connect_ex(('127.0.0.1', SLOW)),
 select.select([], [s], [], 0.1)[1], greet(create_connection(('127.0.0.1', PORT))),
 failure(lambda: create_connection(('127.0.0.1', SLOW), 0.1)))""",
    "half-close": """s = create_connection(('127.0.0.1', PORT))
s.sendall(b'a'); s.shutdown(SHUT_WR)
s.recv(9), s.recv(9)""",
    "bad address": """s = socket.socket()
libc.connect(s.fileno(), sockaddr(PORT), 7), ctypes.get_errno()""",
    "bad pointer": "s = socket.socket(); libc.connect(s.fileno(), 8, 16), ctypes.get_errno()",
    "many": """async def one():
    reader, writer = await asyncio.open_connection('localhost', PORT)
    writer.write(b'a'); got = await reader.read(1); writer.close(); return got
async def many(): return await asyncio.gather(*(one() for _ in range(60)))
from concurrent.futures import ThreadPoolExecutor
ThreadPoolExecutor().submit(asyncio.run, many()).result()""",
    "unix listener": """import tempfile
server, client, late = (socket.socket(AF_UNIX) for _ in 'abc'); path = tempfile.mktemp()
server.bind(path); server.listen(); server.listen(5); server.setblocking(False)
idle = failure(server.accept); client.connect(path)
taken = libc.accept4(server.fileno(), None, None, SOCK_NONBLOCK); os.write(taken, b'hi')
misused = failure(client.accept), failure(lambda: server.connect(path)); server.close()
(idle, misused, os.get_blocking(taken), os.get_inheritable(taken), client.recv(2),
 late.connect_ex(path), os.unlink(path))""",
    "a shutdown ends accept": """import tempfile, threading
server = socket.socket(AF_UNIX); path = tempfile.mktemp(); server.bind(path); server.listen()
server.setsockopt(SOL_SOCKET, SO_RCVTIMEO, struct.pack('ll', 10, 0))
threading.Timer(0.1, server.shutdown, [SHUT_RDWR]).start()
(failure(server.accept), failure(server.accept), server.setblocking(False),
 failure(server.accept), os.unlink(path))""",
    "accept with no free descriptor": """import resource, tempfile
server, client = (socket.socket(AF_UNIX) for _ in 'ab'); path = tempfile.mktemp()
server.bind(path); server.listen(); server.setblocking(False); client.connect(path)
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
full = failure(server.accept); resource.setrlimit(resource.RLIMIT_NOFILE, limits)
full, failure(server.accept), os.unlink(path)""",
    "names": "gethostbyname('localhost'), getnameinfo(('127.0.0.1', 80), 0)",
}


@pytest.mark.parametrize("case", USUAL)
def test_an_allowed_socket_behaves_as_unconfined(world, case):
    *steps, last = ast.parse(USUAL[case]).body
    steps = ast.unparse(ast.Module(steps, []))
    code = f"{steps}\nfound = repr(({ast.unparse(last)}))"
    unconfined = {name: value for name, value in vars(world).items() if name.isupper()}
    exec(PRELUDE + code, unconfined)
    assert value_of(world.session, f"{code}\nfound", "tcp") == unconfined["found"]


def test_a_connect_that_ends_late_shows_its_peer_as_soon_as_it_has_ended(tmp_path):
    def slow_proxy(stream, site):
        stream.recv(4096)
        time.sleep(0.12)
        stream.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        echo(stream, site)

    with tcp_server(slow_proxy) as proxy, tcp_server(echo) as site:
        environ = {"HTTPS_PROXY": f"http://127.0.0.1:{proxy.port}"}
        place = "127.0.0.1", site.port
        code = f"{PRELUDE}{{create_connection({place}, 20).getpeername()[1] for _ in range(40)}}"
        with open_session(tmp_path, {"p": {"net": f"127.0.0.1:{site.port}"}}, environ) as session:
            assert value_of(session, code, "p") == {site.port}


TCP_DOORS = {
    "python": "socket.socket().connect(('127.0.0.1', PORT))",
    "native": "s = socket.socket(); libc.connect(s.fileno(), sockaddr(PORT), 16)",
    "unspecified": "socket.socket().connect(('0.0.0.0', PORT))",
    "mapped": "socket.socket(AF_INET6).connect(('::ffff:127.0.0.1', PORT))",
    "mptcp": "socket.socket(AF_INET, SOCK_STREAM, 262).connect(('127.0.0.1', PORT))",
    "fast open": "socket.socket().sendto(b'x', MSG_FASTOPEN, ('127.0.0.1', PORT))",
    "fast open, sendmsg": "socket.socket().sendmsg([b'x'], [], MSG_FASTOPEN, ('127.0.0.1', PORT))",
    "fast open by option": """s = socket.socket(); s.setsockopt(IPPROTO_TCP, 30, 1)
s.connect(('127.0.0.1', PORT)); s.send(b'x')""",
    "child": "!curl -s telnet://127.0.0.1:{PORT}",
}


@pytest.mark.parametrize("profile", ["closed", "star", "udp"])
@pytest.mark.parametrize("door", TCP_DOORS)
def test_a_loopback_listener_gets_nothing_without_its_own_rule(world, door, profile):
    before = len(world.server.callers)
    result = world.session.run(TCP_DOORS[door], profile=profile)
    assert [denial.kind for denial in result.denials] == ["net"]
    assert value_of(world.session, USUAL["blocking"], "tcp") == b"ping"
    assert len(world.server.callers) == before + 1


UDP_DOORS = {
    "sendto": "u.sendto(b'ping', ('127.0.0.1', UDP))",
    "sendmsg": "u.sendmsg([b'pi', b'ng'], [], 0, ('127.0.0.1', UDP))",
    "send": "u.connect(('127.0.0.1', UDP)); u.send(b'ping')",
    "write": "u.connect(('127.0.0.1', UDP)); os.write(u.fileno(), b'ping'); time.sleep(0.5)",
}


@pytest.mark.parametrize("door", UDP_DOORS)
def test_udp_needs_a_rule_of_its_own(world, door):
    code = f"u = socket.socket(type=SOCK_DGRAM)\n{UDP_DOORS[door]}"
    offered = (f"127.0.0.1:{world.UDP}", f"net=ALLOW|udp|127.0.0.1|{world.UDP}|OUT")
    for profile in ("closed", "tcp", "star"):
        assert rules_offered(world.session.run(code, profile=profile)) == [offered]
    assert not select.select([world.udp], [], [], 0)[0]

    def answer():
        data, sender = world.udp.recvfrom(9)
        with socket.socket(type=socket.SOCK_DGRAM) as stranger:
            stranger.sendto(b"stranger", sender)
        world.udp.sendto(data.upper(), sender)

    threading.Thread(target=answer).start()
    received = value_of(world.session, f"{code}\nrepr(u.recvfrom(9))", "udp")
    assert received == repr((b"PING", ("127.0.0.1", world.UDP)))


WRITES = {
    "an empty one": ("os.write(u.fileno(), b''); os.write(u.fileno(), b'a')", [b"", b"a"]),
    "too long a one": (
        "failure(lambda: os.write(u.fileno(), bytes(70000))); os.write(u.fileno(), b'a')",
        [b"a"],
    ),
    "just before a close": (
        "for _ in range(100): os.write(u.fileno(), b'a')\nu.close(); other.bind(('127.0.0.1', 0))",
        [b"a"] * 100,
    ),
}


@pytest.mark.parametrize("case", WRITES)
def test_datagrams_that_are_written_arrive_as_they_would_unconfined(tmp_path, case):
    writes, expected = WRITES[case]
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(10)
        code = f"""{PRELUDE}u, other = (socket.socket(type=SOCK_DGRAM) for _ in 'ab')
u.connect({server.getsockname()})
{writes}"""
        with open_session(tmp_path, {"p": {"net": "ALLOW|udp|127.0.0.1|*|*"}}, {}, "p") as session:
            value_of(session, code)
            assert [server.recv(9) for _ in expected] == expected


@pytest.mark.parametrize("send", ["u.send(b'a')", "os.write(u.fileno(), b'a')"])
def test_udp_sockets_that_are_closed_do_not_count_as_connections(tmp_path, monkeypatch, send):
    monkeypatch.setattr(gateway_handle, "MAX_SOCKETS", 16)
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(10)
        code = f"""{PRELUDE}for _ in range(100):
    with socket.socket(type=SOCK_DGRAM) as u: u.connect({server.getsockname()}); {send}"""
        with open_session(tmp_path, {"p": {"net": "ALLOW|udp|127.0.0.1|*|*"}}, {}, "p") as session:
            value_of(session, code)
            assert [server.recv(9) for _ in range(100)] == [b"a"] * 100


def test_a_copy_of_a_udp_socket_reaches_nothing(world):
    code = "socket.socket(type=SOCK_DGRAM).dup().sendmsg([b'x'], [], 0, ('127.0.0.1', UDP))"
    world.session.run(code + "; time.sleep(0.2)", profile="tcp")
    assert not select.select([world.udp], [], [], 0)[0]


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        ("AF_INET, SOCK_RAW, IPPROTO_ICMP", "ICMP"),
        ("AF_INET, SOCK_DGRAM, IPPROTO_ICMP", "ICMP"),
        ("AF_INET6, SOCK_DGRAM, IPPROTO_ICMPV6", "ICMP"),
        ("AF_INET, SOCK_RAW, IPPROTO_TCP", "raw"),
        ("AF_PACKET, SOCK_RAW", "raw"),
        ("AF_INET, SOCK_STREAM, IPPROTO_SCTP", "protocol"),
        ("AF_VSOCK, SOCK_STREAM", "family"),
    ],
)
def test_other_protocols_are_never_allowed_and_the_denial_says_so(world, arguments, word):
    result = world.session.run(f"socket.socket({arguments})", profile="star")
    (denial,) = result.denials
    assert (result.error.ename, denial.kind, denial.rule) == ("PermissionError", "net", None)
    assert word in denial.message


@pytest.mark.parametrize(
    "option",
    [
        "IPPROTO_IP, IP_OPTIONS, bytes([131, 7, 4, 127, 0, 0, 2, 0])",
        "SOL_SOCKET, SO_BINDTODEVICE, b'lo'",
    ],
)
def test_options_that_would_steer_packets_are_refused(world, option):
    code = f"failure(lambda: socket.socket().setsockopt({option}))"
    assert world.session.run(code, profile="tcp").value in ("EACCES", "EPERM")


def test_listening_follows_the_cell(listening):
    world = listening
    session, address = world.session, ("127.0.0.1", world.OWN)
    listen = "server = create_server(('127.0.0.1', OWN))"
    offered = (f"127.0.0.1:{world.OWN}", f"net=ALLOW|tcp|127.0.0.1|{world.OWN}|IN")
    assert rules_offered(session.run(listen, profile="closed")) == [offered]
    value_of(session, f"{listen}; server.close(); {listen}", "listen")
    with socket.create_connection(address, 30) as first, socket.create_connection(address, 30) as c:
        accept = "s, caller = server.accept(); s.send(b'hi'); caller[1]"
        assert value_of(session, accept, "listen") == first.getsockname()[1]
        value_of(session, "s.close()", "listen")
        assert (first.recv(9), first.recv(9)) == (b"hi", b"")
        value_of(session, accept, "listen")
        assert value_of(session, "failure(lambda: s.send(b'more'))", "closed") == "EPIPE"
        assert (c.recv(9), c.recv(9)) == (b"hi", b"")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address, 30)
    value_of(session, "s.close(); server.close()")


SWAPPED_ACCEPTS = """
import tempfile, threading
server = create_server(('127.0.0.1', OWN), backlog=256); server.setblocking(False)
decoy = socket.socket(AF_UNIX); decoy.bind(tempfile.mktemp()); decoy.listen()
decoy.setblocking(False)
number, taken = os.dup(decoy.fileno()), []
def swap():
    while len(taken) < 100:
        os.dup2(server.fileno(), number); os.dup2(decoy.fileno(), number)
def accept():
    swapper = threading.Thread(target=swap); swapper.start()
    while len(taken) < 100:
        if (fd := libc.accept(number, None, None)) >= 0: taken.append(socket.socket(fileno=fd))
    swapper.join()
"""


def test_a_listener_that_is_swapped_in_during_accept_gives_no_lasting_connection(listening):
    session = listening.session
    value_of(session, SWAPPED_ACCEPTS)
    with ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(socket.create_connection(("127.0.0.1", listening.OWN), 30))
        send = "{failure(lambda: s.send(b'x')) for s in taken}"
        assert value_of(session, f"accept(); {send}") == {None}
        after = value_of(session, send, "closed")
    value_of(session, "os.close(number); [s.close() for s in (server, decoy, *taken)]")
    assert after == {"EPIPE"}


def test_listening_without_binding_is_judged_too(world):
    result = world.session.run("socket.socket().listen()", profile="listen")
    assert rules_offered(result) == [("0.0.0.0:0", "net=ALLOW|tcp|0.0.0.0|0|IN")]


def test_a_negative_backlog_is_the_largest(world):
    code = """s = socket.socket(); s.bind(('127.0.0.1', 0)); libc.listen(s.fileno(), -1)
with s: backlog, = struct.unpack_from('I', s.getsockopt(IPPROTO_TCP, TCP_INFO, 32), 28)
backlog"""
    largest = int(Path("/proc/sys/net/core/somaxconn").read_text())
    assert value_of(world.session, code, "listen") == largest


def test_the_sandbox_may_connect_to_its_own_listener(world):
    code = """async def shout(reader, writer):
    writer.write((await reader.read(2)).upper()); writer.close()
async with await asyncio.start_server(shout, '127.0.0.1', 0) as own:
    reader, writer = await asyncio.open_connection(*own.sockets[0].getsockname())
    writer.write(b'hi'); heard = await reader.read(); writer.close()
heard"""
    assert value_of(world.session, code, "listen") == b"HI"


def test_a_udp_server_answers_its_callers(listening):
    world = listening
    bind = "u = socket.socket(type=SOCK_DGRAM); u.bind(('127.0.0.1', OWN)); u.getsockname()[1]"
    offered = (f"127.0.0.1:{world.OWN}", f"net=ALLOW|udp|127.0.0.1|{world.OWN}|IN")
    assert rules_offered(world.session.run(bind, profile="closed")) == [offered]
    assert value_of(world.session, bind, "listen") == world.OWN
    with socket.socket(type=socket.SOCK_DGRAM) as caller:
        caller.settimeout(30)
        caller.sendto(b"hi", ("127.0.0.1", world.OWN))
        answer = "data, _, _, who = u.recvmsg(9); u.sendto(data.upper(), who)"
        value_of(world.session, answer, "listen")
        assert caller.recv(9) == b"HI"
    assert rules_offered(world.session.run("u.recv(9)", profile="closed")) == [offered]


def test_a_udp_socket_that_is_kept_to_ipv6_leaves_its_port_free_for_ipv4(world):
    code = """
with socket.socket(type=SOCK_DGRAM) as four, socket.socket(AF_INET6, SOCK_DGRAM) as six:
    four.bind(('127.0.0.1', 0))
    bind = lambda: six.bind(('::', four.getsockname()[1]))
    outcomes = [failure(bind)]
    six.setsockopt(IPPROTO_IPV6, IPV6_V6ONLY, 1)
    outcomes.append(failure(bind))
outcomes"""
    assert value_of(world.session, code, "udp-server") == ["EADDRINUSE", None]


def test_a_udp_server_for_both_ip_versions_sends_from_its_own_port(world):
    code = """
with socket.socket(AF_INET6, SOCK_DGRAM) as both:
    both.bind(('::', 0))
    both.sendto(b'hi', ('::ffff:127.0.0.1', UDP))
    port = both.getsockname()[1]
port"""
    port = value_of(world.session, code, "udp-server")
    assert world.udp.recvfrom(9) == (b"hi", ("127.0.0.1", port))


@pytest.mark.parametrize(
    ("wait", "profile"),
    [
        ("socket.socket().connect(('127.0.0.1', SLOW))", "tcp"),
        ("create_server(('127.0.0.1', 0)).accept()", "listen"),
        ("socket.socket(type=SOCK_DGRAM).recvfrom(1)", "udp"),
    ],
)
def test_a_signal_ends_a_wait(world, wait, profile):
    code = f"import threading\nthreading.Timer(0.2, os.kill, (os.getpid(), 2)).start()\n{wait}"
    assert world.session.run(code, profile=profile).error.ename == "KeyboardInterrupt"
    assert value_of(world.session, USUAL["blocking"], "tcp") == b"ping"


def test_no_wildcard_reaches_jupyter_but_an_exact_rule_does(tmp_path):
    with tcp_server(echo) as jupyter, tcp_server(echo) as kernel:
        runtime = tmp_path / "runtime"
        runtime.mkdir()
        (runtime / "jpserver-1.json").write_text(json.dumps({"port": jupyter.port}))
        (tmp_path / "batch.json").write_text(json.dumps({"shell_port": kernel.port}))
        stand_in = [sys.executable, "-c", "input()", "ipykernel", "-f", tmp_path / "batch.json"]
        profiles = {
            "ports": {"net": "localhost:*"},
            "range": {"net": f"127.0.0.0/8:{jupyter.port},{kernel.port}"},
            "exact": {"net": f"localhost:{jupyter.port}"},
        }
        with (
            subprocess.Popen(stand_in, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL),
            open_session(
                tmp_path, profiles, {"JUPYTER_RUNTIME_DIR": str(runtime)}, "exact"
            ) as session,
        ):
            connect = PRELUDE + "kept = create_connection(('127.0.0.1', {})); greet(kept)"
            for site in (jupyter, kernel):
                for profile in ("ports", "range"):
                    result = session.run(connect.format(site.port), profile=profile)
                    assert rules_offered(result) == [(f"127.0.0.1:{site.port}", None)]
                assert not site.callers
            assert value_of(session, connect.format(jupyter.port), "exact") == b"ping"
            assert value_of(session, "greet(kept)") == b"ping"
            assert not session.run("greet(kept)", profile="ports").ok


def test_a_denial_can_be_accepted(tmp_path):
    with tcp_server(echo) as site, open_session(tmp_path, {}) as session:
        code = f"{PRELUDE}greet(create_connection(('localhost', {site.port})))"
        (denial,) = session.run(code).denials
        session.accept(denial.id, "once")
        assert value_of(session, code) == b"ping"
        (denial,) = session.run(code).denials
        session.accept(denial.id, "session")
        assert value_of(session, code) == value_of(session, code) == b"ping"

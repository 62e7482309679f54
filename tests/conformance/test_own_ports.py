"""A loopback port that needs no rule leads to the worker's own processes, and to nobody else."""

import select
import socket

import pytest

from tests.support.conformance import allowed, open_session, refused
from tests.support.kernels import make_project

PROFILES = """
profiles:
  notebook: {extends: notebook, on-denial: fail}
  deaf: {extends: notebook, net: ["DENY|tcp|127.0.0.0/8|*|IN"]}
  open: {extends: notebook, net: ["ALLOW|tcp|127.0.0.1|0|IN"]}
  zero: {extends: notebook, net: ["ALLOW|tcp|*|0|IN", "DENY|tcp|*|1-|IN"]}
  fixed: {extends: notebook, net: ["ALLOW|tcp|*|*|IN", "DENY|tcp|*|0|IN"]}
  wide: {extends: notebook, net: ["ALLOW|tcp|*|*|IN"]}
  asking: {extends: notebook, on-denial: ask, net: ["DENY|tcp|*|1-|IN"]}
"""
HERE = "127.0.0.1"
SERVE = f"""
server = socket.create_server(({HERE!r}, 0), backlog=0, reuse_port=True)
place = server.getsockname()
place[1]
"""


@pytest.fixture(scope="module")
def proxy_port():
    """It is held, but nothing listens there."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind((HERE, 0))
        yield held.getsockname()[1]


@pytest.fixture(scope="module")
def session(tmp_path_factory, provider, proxy_port):
    if provider == "qemu":
        pytest.skip("Nothing outside the machine can reach its ports.")
    project = make_project(tmp_path_factory.mktemp("ports"), PROFILES)
    environ = {"HTTP_PROXY": f"http://{HERE}:{proxy_port}"}
    with open_session(project, provider, environ, ask=lambda _: "once") as one:
        yield one


def test_a_server_that_joins_the_port_is_not_reached(session):
    port = allowed(session, SERVE)
    with socket.create_server((HERE, port), reuse_port=True):
        outcome, (rule,) = refused(session, "errno.errorcode[socket.socket().connect_ex(place)]")
    assert outcome == "EACCES" and str(port) in rule


def test_a_connection_that_waits_does_not_reach_the_next_server_on_the_port(session):
    port = allowed(session, SERVE)
    code = """
filling, waiting = socket.create_connection(place), socket.socket()
waiting.setblocking(False); waiting.connect_ex(place)
server.shutdown(socket.SHUT_RDWR); time.sleep(0.3)
"""
    allowed(session, code)
    with socket.create_server((HERE, port)) as next_server:
        assert not select.select([next_server], [], [], 1.5)[0]


def test_a_port_that_another_program_holds_cannot_be_bound_again(session):
    """Two workers could otherwise join their sockets by a simultaneous open, with no `accept`."""
    port = allowed(session, SERVE)
    allowed(session, "server.shutdown(socket.SHUT_RDWR)")
    with socket.socket() as other:
        other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        other.bind((HERE, port))
        result = session.run("socket.create_server(place)")
    assert not result.ok and result.denials[0].action == "listen"


@pytest.mark.parametrize("ending", ["is_reset", "outlasts_its_server", "is_flushed"])
def test_a_stranger_cannot_take_the_place_of_an_earlier_connection(session, ending):
    port = allowed(session, SERVE)
    code = """
own = socket.socket(); own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0))
own.connect(place); source = own.getsockname(); own.close()
source
"""
    source = allowed(session, code)
    if ending == "is_reset":
        assert allowed(session, "server.accept()[1]") == source
    else:
        allowed(session, "server.close(); server = socket.create_server(place)")
    if ending == "is_flushed":
        source = allowed(session, f"{code}server.shutdown(socket.SHUT_RD); server.listen(); source")
    with socket.create_connection((HERE, port), source_address=source) as stranger:
        code = "server.setblocking(False); native('accept', server.fileno(), None, None)"
        outcome, (rule,) = refused(session, code)
        assert outcome == "EAGAIN" and "IN" in rule and stranger.recv(1) == b""


def test_a_deny_rule_closes_a_port_that_is_open_already(session):
    allowed(session, SERVE)
    code = "server.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)"
    assert (allowed(session, code), allowed(session, code, profile="deaf")) == (1, 0)


@pytest.mark.parametrize("profile", ["zero", "fixed"])
def test_a_deny_rule_holds_for_the_port_that_linux_chooses(session, profile):
    code = f"""
bound, unbound = socket.socket(), socket.socket(); bound.bind(({HERE!r}, 0))
[(native('listen', s.fileno(), 1), s.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
 for s in (bound, unbound)]
"""
    assert refused(session, code, profile=profile) == ([("EACCES", 0)] * 2, [None] * 2)


def test_allowing_a_listener_once_does_not_lift_a_deny_rule(session):
    code = (
        "with socket.socket() as unbound: outcome = native('listen', unbound.fileno(), 1)\noutcome"
    )
    outcome, rules = refused(session, code, profile="asking")
    assert outcome == "EACCES" and rules[-1] is None


def test_no_cell_takes_the_place_of_a_proxy_that_is_down(session, proxy_port):
    """It would be told the proxy's password, and the secrets that go to loopback."""
    result = session.run(f"socket.create_server({(HERE, proxy_port)})", profile="wide")
    (denial,) = result.denials
    assert not result.ok and denial.rule is None and "proxy" in denial.message


def test_only_a_strangers_connection_ends_with_the_rule_that_let_it_in(session):
    port = allowed(session, SERVE, profile="open")
    code = "own = socket.create_connection(place); ours = server.accept()[0]"
    allowed(session, code, profile="open")
    with socket.create_connection((HERE, port), 30) as stranger:
        allowed(session, "theirs = server.accept()[0]; theirs.send(b'a')", profile="open")
        assert (stranger.recv(9), stranger.recv(9)) == (b"a", b"")
    assert allowed(session, "ours.send(b'b'); own.recv(9)") == b"b"


def test_what_a_client_sends_and_closes_before_the_accept_arrives(session):
    allowed(session, SERVE)
    code = """
with socket.create_connection(place) as own: own.send(b'a')
with server.accept()[0] as ours: ours.settimeout(30); heard = ours.recv(9), ours.recv(9)
heard
"""
    assert allowed(session, code) == (b"a", b"")


def test_a_close_can_reset_but_cannot_be_made_to_wait(session):
    """It would stall the broker, or the host if the socket were sent there."""
    allowed(session, SERVE)
    code = """
def linger(s, seconds):
    s.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, seconds))
    return struct.unpack('ii', s.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, 8))[0]
own = socket.create_connection(place); ours = server.accept()[0]
[linger(s, 600) for s in (server, own, ours, socket.socket())], linger(ours, 0)
"""
    assert allowed(session, code) == ([0, 0, 0, 0], 1)

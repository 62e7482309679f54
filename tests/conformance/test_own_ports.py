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
"""
HERE = "127.0.0.1"
SERVE = f"""
server = socket.create_server(({HERE!r}, 0), backlog=0, reuse_port=True)
place = server.getsockname()
place[1]
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory, provider):
    if provider == "qemu":
        pytest.skip("Nothing outside the machine can reach its ports.")
    with open_session(make_project(tmp_path_factory.mktemp("ports"), PROFILES), provider) as one:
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


@pytest.mark.parametrize("ending", ["is_reset", "outlasts_its_server"])
def test_a_stranger_cannot_take_the_place_of_an_earlier_connection(session, ending):
    port = allowed(session, SERVE)
    code = """
own = socket.create_connection(place); source = own.getsockname()
own.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0)); own.close()
source
"""
    source = allowed(session, code)
    if ending == "is_reset":
        assert allowed(session, "server.accept()[1]") == source
    else:
        allowed(session, "server.close(); server = socket.create_server(place)")
    with socket.create_connection((HERE, port), source_address=source) as stranger:
        code = "server.setblocking(False); native('accept', server.fileno(), None, None)"
        outcome, (rule,) = refused(session, code)
        assert outcome == "EAGAIN" and "IN" in rule and stranger.recv(1) == b""


def test_a_deny_rule_closes_a_port_that_is_open_already(session):
    allowed(session, SERVE)
    code = "server.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)"
    assert (allowed(session, code), allowed(session, code, profile="deaf")) == (1, 0)

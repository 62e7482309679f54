"""The gateway's side of a PostgreSQL connection, to a server that it takes to be far away."""

import os
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import psycopg
import pytest
from scramp import ScramMechanism

from pysb_kernel.gateway import interface, relay
from pysb_kernel.gateway.certificates import Certificates
from pysb_kernel.gateway.connection import Connection
from pysb_kernel.gateway.protocols.postgres import read_only, statements
from pysb_kernel.gateway.protocols.postgres.messages import error, pack, receive
from pysb_kernel.gateway.secrets import Secrets
from pysb_kernel.policy.network import parse_net_rule, parse_secret
from pysb_kernel.policy.network_decisions import Destination
from pysb_kernel.policy.network_routes import ConnectionPolicy
from tests.support.network import tcp_server
from tests.support.postgres import PASSWORD, postgres_server

OK = pack(b"R", bytes(4))


@pytest.fixture(scope="module")
def server():
    with postgres_server() as server:
        yield server


@contextmanager
def gateway(port, name="localhost", *, trusted="", is_local=False, secret=None, waives=False):
    """`waives` is how a profile that is learning answers: yes, with no change of policy."""
    interface.load(["postgres"])
    host, details, secrets = f"{name}:{port}", [], Secrets()
    rule = parse_net_rule({"host": host, "protocol": "postgres", "read-only": True})
    listed = parse_secret("P", {"hosts": [{"host": host, **(secret or {})}]})
    policy = ConnectionPolicy(
        [(Destination(name, port), [rule])], [listed], frozenset({name}), True
    )
    secrets.add("P", "P", "placeholder", PASSWORD)
    certificates = Certificates(os.urandom(31), trusted)

    def carry(client, _):
        ended = threading.Event()

        def say(message):
            if message["op"] == "objection":
                details.append(message["detail"])
                connection.verdicts.put(None if waives else message["detail"])
            else:
                ended.set()

        connection = Connection(policy, is_local, secrets, certificates, say)
        connection.start(client.dup(), socket.create_connection(("127.0.0.1", port)))
        ended.wait()

    def connect(sslmode="disable", user="owner"):
        where = {"host": "127.0.0.1", "port": site.port, "dbname": "postgres", "sslmode": sslmode}
        return psycopg.connect(**where, user=user, password="placeholder", autocommit=True)

    with tcp_server(carry) as site:
        yield SimpleNamespace(connect=connect, details=details)


@pytest.mark.parametrize("sslmode", ["disable", "require"])
def test_the_way_to_a_far_server_is_verified_tls_whatever_the_client_asks(server, sslmode):
    with gateway(server.port, trusted=server.authority) as near, near.connect(sslmode) as db:
        assert db.execute("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()").fetchone()[0]


@pytest.mark.parametrize("fault", ["authority", "name"])
def test_a_server_that_cannot_be_verified_gets_no_login(server, fault):
    name, trusted = ("localhost", "") if fault == "authority" else ("db.test", server.authority)
    with gateway(server.port, name, trusted=trusted) as near:
        with pytest.raises(psycopg.OperationalError, match="cannot verify its certificate"):
            near.connect("require")
        assert len(near.details) == 1


def test_a_secret_that_is_kept_to_some_http_requests_is_no_password(server):
    with (
        gateway(server.port, is_local=True, secret={"methods": ["GET"]}) as near,
        pytest.raises(psycopg.OperationalError, match="password authentication failed"),
    ):
        near.connect()


def test_each_write_is_asked_about_when_the_policy_does_not_change(server):
    with gateway(server.port, is_local=True, waives=True) as near, near.connect() as db:
        db.execute("CREATE SEQUENCE s; CREATE VIEW v AS SELECT nextval('s')")
        with pytest.raises(psycopg.errors.ReadOnlySqlTransaction, match="run the statement again"):
            db.execute("TABLE v")
        assert db.execute("TABLE v").fetchone() == (1,)
        assert db.execute("SHOW transaction_read_only").fetchone() == ("on",)
        assert len(near.details) == 2


def test_a_write_that_is_allowed_straight_after_a_large_result_does_not_hang(server, monkeypatch):
    monkeypatch.setattr(read_only, "_REPLY_SECONDS", 10)
    # The relay is then sure to be still waiting for a large batch when the write comes.
    monkeypatch.setattr(relay._Direction, "leave_bulk", lambda _: None)
    monkeypatch.setattr(relay, "_large_pipe", lambda: None)
    with gateway(server.port, is_local=True, waives=True) as near, near.connect() as db:
        db.execute("SELECT repeat('x', 5000000)")
        assert db.execute("CREATE TEMP TABLE t ()").statusmessage == "CREATE TABLE"


def test_a_fault_in_the_gateway_shows_a_denial_that_quotes_nothing(server, monkeypatch):
    with gateway(server.port, is_local=True) as near, near.connect() as db:
        monkeypatch.setattr(statements, "why_not_reading", {}.__getitem__)
        with pytest.raises(psycopg.OperationalError):
            db.execute("SELECT 'private'")
        assert near.details == ["The gateway has failed on this connection (KeyError)."]


def asks_in_the_clear(stream):
    stream.sendall(pack(b"R", (3).to_bytes(4)))
    return receive(stream, 1000)[1]


def echoes(stream):
    stream.sendall(error("FATAL", "28P01", asks_in_the_clear(stream).decode() + " is wrong"))


def skips_its_proof(stream):
    mechanism = ScramMechanism()
    scram = mechanism.make_server(lambda _: mechanism.make_auth_info("a guess"))
    stream.sendall(pack(b"R", (10).to_bytes(4) + b"SCRAM-SHA-256\0\0"))
    scram.set_client_first(receive(stream, 1000)[1].partition(b"\0")[2][4:].decode())
    stream.sendall(pack(b"R", (11).to_bytes(4) + scram.get_server_first().encode()))
    receive(stream, 1000)
    stream.sendall(OK + pack(b"Z", b"I"))


def only_sets_read_only(stream):
    def report(value):
        return pack(b"S", b"default_transaction_read_only\0%s\0" % value) + pack(b"Z", b"I")

    stream.sendall(OK + pack(b"S", b"standard_conforming_strings\0on\0") + report(b"on"))
    receive(stream, 1000)
    stream.sendall(pack(b"C", b"RESET\0") + report(b"off"))


FAKES = {
    "no TLS": (asks_in_the_clear, False, "only over TLS"),
    "an echo": (echoes, True, r"\*{20,} is wrong"),
    "no proof": (skips_its_proof, True, "SCRAM failed"),
    "Kerberos": (lambda line: line.sendall(pack(b"R", (7).to_bytes(4))), True, "kind of login"),
    "a pooler": (lambda line: line.sendall(OK + pack(b"Z", b"I")), True, "does not confirm"),
    "a pooler that sets it": (only_sets_read_only, True, "does not confirm"),
    "a huge message": (lambda line: line.sendall(b"R\x7f\0\0\0"), True, "longer than"),
}


@pytest.mark.parametrize("fake", FAKES)
def test_a_server_that_falls_short_is_refused_with_a_reason(fake):
    behave, is_local, reason = FAKES[fake]
    heard = []

    def serve(stream, _):
        while len(receive(stream, 1000, has_kind=False)[1]) == 4:
            stream.sendall(b"N")
        heard.append(behave(stream))

    with (
        tcp_server(serve) as site,
        gateway(site.port, is_local=is_local) as near,
        pytest.raises(psycopg.OperationalError, match=reason),
    ):
        near.connect()
    assert not any(heard)

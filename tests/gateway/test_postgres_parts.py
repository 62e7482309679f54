"""What SQL counts as reading, the rule for a socket, and the properties that the fuzzer keeps."""

import sys
from contextlib import suppress
from unittest.mock import Mock

import pytest

from pysb_kernel.gateway.inspector import Inspector, RequestRefused
from pysb_kernel.gateway.protocols.postgres import messages
from pysb_kernel.gateway.protocols.postgres.messages import BadMessage, pack
from pysb_kernel.gateway.protocols.postgres.read_only import ReadOnlySession
from pysb_kernel.gateway.protocols.postgres.statements import PINNED, NotSql, why_not_reading
from pysb_kernel.gateway.relay import Lanes
from pysb_kernel.gateway.secrets import Secrets
from pysb_kernel.policy.network import parse_net_rule
from pysb_kernel.policy.network_containment import breach
from pysb_kernel.policy.network_decisions import Destination, is_closed, judge
from pysb_kernel.policy.network_routes import ConnectionPolicy

READS = [
    "",
    "SELECT 'DELETE FROM t; lo_unlink(1)' -- DROP TABLE t",
    "SELECT l.lo_revenue, $x$ INSERT $x$ FROM lineorder l; VALUES (1); TABLE t",
    'WITH RECURSIVE x AS (SELECT 1 UNION SELECT 2) SELECT "é" FROM x',
    "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY; SAVEPOINT a; ROLLBACK TO a; COMMIT",
    "SET search_path = a, b; SET TIME ZONE 'UTC'; SET ROLE reader; SHOW ALL; RESET ALL",
    "SET NAMES 'UTF8'; SET standard_conforming_strings = on; SET transaction_read_only = 1",
    "SELECT set_config('app.tenant', $1, false)",
    "EXPLAIN (ANALYZE) SELECT lo_get(1); COPY (SELECT 1) TO STDOUT (FORMAT csv)",
    "DECLARE c CURSOR FOR SELECT 1; FETCH 9 FROM c; CLOSE c; LISTEN a; UNLISTEN *",
    "PREPARE p AS SELECT 1; EXECUTE p; DEALLOCATE p; LOCK t IN ACCESS SHARE MODE",
]
#: Those that the table of real writes lacks, since they change nothing that it could see.
OTHERS = {
    "NOTIFY a": "does not only read",
    "CHECKPOINT": "does not only read",
    "ANALYZE t": "does not only read",
    "LOAD 'x'": "does not only read",
    "ALTER SYSTEM SET fsync = off": "does not only read",
    "CREATE TEMP TABLE x AS SELECT 1": "does not only read",
    "LOCK t": "stronger lock",
    "PREPARE TRANSACTION 'a'": "two-phase",
    "ROLLBACK PREPARED 'a'": "two-phase",
    "SET LOCAL transaction_read_only TO DEFAULT": "changes transaction_read_only",
    "SELECT set_config('Client_Encoding', $1, false)": "changes client_encoding",
    "SELECT set_config($1, 'off', false)": "does not name",
    "SELECT set_confİg('transaction_read_only', NULL, true)": "changes transaction_read_only",
    "SELECT pg_terminate_backend(1)": "calls pg_terminate_backend",
    "SELECT * FROM dblink_exec('', 'DELETE FROM t')": "calls dblink_exec",
    "SELECT pg_replication_origin_session_setup('a')": "calls",
    "SELECT 1 ORDER BY (SELECT pg_stat_reset())": "calls pg_stat_reset",
    # Only from Python 3.14 is the stack deep enough to reach the call.
    "SELECT lo_unlink(1)" + "+1" * 8000: "too deeply" if sys.version_info < (3, 14) else "calls",
}


@pytest.mark.parametrize("sql", READS)
def test_this_only_reads(sql):
    assert why_not_reading(sql.encode()) is None


@pytest.mark.parametrize("sql", OTHERS, ids=lambda sql: sql[:50])
def test_this_does_more(sql):
    assert OTHERS[sql] in why_not_reading(sql.encode())


@pytest.mark.parametrize("form", ["b'{}'", "x'{}'", "'{}'", "$${}$$", '"{0}"."{0}"', '1 AS "{}"'])
def test_no_text_can_break_out_of_the_parse_tree(form):
    text = '"}],"stmts":[{"\\'.replace('"', '""' if '"' in form else '"')
    assert why_not_reading(f"DELETE FROM t; SELECT {form.format(text)}".encode()) == (
        "does not only read"
    )


def test_nesting_without_end_does_not_crash_the_parser():
    with pytest.raises(NotSql, match="stack depth"):
        why_not_reading(b"SELECT 1" + b"+1" * 100_000)


def test_a_huge_parse_tree_is_not_loaded():
    assert "too many parts" in why_not_reading(b"SELECT a" + b",a" * 400_000)


def test_only_a_rule_that_names_a_sockets_folder_opens_it():
    to = Destination("/run/postgresql", 5432)
    own = parse_net_rule("/var/run/postgresql/:5432")
    assert (own, is_closed(own), judge([own], to)) == (to.rule(), True, None)
    for wide in map(parse_net_rule, ("*:*", "0.0.0.0/0:*", "localhost:*", "/run:*")):
        assert judge([wide], to) and breach([own], [wide])
    assert judge([own, parse_net_rule("DENY|tcp|*|5432|OUT")], to)
    for text in ("/srv/0:5432", "/run/../tmp:5432", "/:5432", "/run/*:5432"):
        with pytest.raises(ValueError, match="not a host"):
            parse_net_rule(text)


def query(sql):
    return pack(b"Q", sql.encode() + b"\0")


_BATCH = pack(b"B", bytes(8)) + pack(b"E", bytes(5)) + pack(b"S", b"")
TALKS = [
    *(query(sql) * 2 for sql in [*READS, *list(OTHERS)[:-1]]),
    *(pack(b"P", b"a\0%s\0\0\0" % sql) + _BATCH for sql in (b"SELECT 1", b"DELETE FROM t")),
    pack(b"F", bytes(10)) + pack(b"d", b"1\n") + pack(b"X", b""),
    pack(b"D", bytes(9)) * 3 + messages.error("ERROR", "25006", "no") + pack(b"Z", b"I"),
    messages.error("ERROR", "42601", "'pysb-kernel refused 25006 a%20b'") + pack(b"S", b"a\0b\0"),
]
STARTS = [b"user\0me\0database\0d\0\0", b"user\0me\0options\0-c a=b\0application_name\0\0\0"]


def _lanes(server=None, report=lambda detail, *_: RequestRefused(detail)):
    rule = parse_net_rule({"host": "a.org:5432", "protocol": "postgres", "read-only": True})
    policy = ConnectionPolicy([(Destination("a.org", 5432), [rule])], [], None, True)
    inspector = Inspector(policy, True, Secrets(), report)
    lanes, encodings = Lanes(), {"client_encoding": "UTF8", "server_encoding": "UTF8"}
    ReadOnlySession(lanes, inspector, server, PINNED | encodings)
    return lanes


def test_notices_are_not_kept_without_end_while_the_gateway_awaits_its_own_answer():
    notices = [pack(b"N", bytes(2**16))] * 2000
    server = Mock(recv=lambda _: notices.pop())
    lanes = _lanes(server, report=lambda *_: None)
    assert lanes.outbound.feed(query("DELETE FROM t")) == b""
    assert b"before it answers" in lanes.farewell and len(notices) > 1000


def _passed(lane, *pieces):
    """What a session passes on in one direction; None if it ends."""
    lanes = _lanes()
    passed = b"".join(map(getattr(lanes, lane).feed, pieces))
    return None if lanes.farewell else passed


def any_talk(data):
    """A split changes nothing, and the server gets whole messages with no SQL that writes."""
    cut = sum(data) % (len(data) + 1)
    for lane in ("inbound", "outbound"):
        sent = _passed(lane, data)
        assert sent == _passed(lane, data[:cut], data[cut:])
    rest = sent
    while rest and (end := 1 + int.from_bytes(rest[1:5])) <= len(rest) and len(rest) >= 5:
        kind, texts, rest = rest[:1], rest[5:end].split(b"\0"), rest[end:]
        assert kind != b"F"
        if kind in b"QP" and not (sql := texts[kind == b"P"]).startswith(b"'pysb-kernel refused"):
            assert why_not_reading(sql) is None
    return bool(sent)


def any_start(data):
    """The parameters are written again as they came."""
    with suppress(BadMessage):
        pairs = messages.start_parameters(data).items()
        assert b"".join(b"%s\0%s\0" % pair for pair in pairs) + b"\0" == data
        return True
    return False

"""Real clients and a real PostgreSQL, under rules with `protocol: postgres`."""

import json
import os
import threading
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.gateway.test_process import gateways
from tests.gateway.test_secrets import holds
from tests.support.kernels import wait_until
from tests.support.network import open_session, value_of
from tests.support.postgres import PASSWORD, USER, postgres_server

PRELUDE = """
import os, socket, subprocess, asyncpg, psycopg

def connect(autocommit=True, **options):
    where = {"host": "localhost", "port": port, "user": "owner", "dbname": "postgres"}
    return psycopg.connect(**where | {"sslmode": "disable"} | options, autocommit=autocommit)

def connect_async():
    return asyncpg.connect(host="localhost", port=port, user="owner", database="postgres")

def run(program, *words):
    where = ["-h", "localhost", "-p", str(port), "-U", "owner", "-d", "postgres"]
    done = subprocess.run([f"{programs}/{program}", *where, *words], capture_output=True, text=True)
    return done.stdout + done.stderr

def one(db, sql, *values):
    return db.execute(sql, values or None).fetchone()[0]

def attempt(action, *arguments):
    try:
        action(*arguments)
    except psycopg.Error as error:
        return error.sqlstate or str(error)

def copy_in(db):
    with db.cursor().copy("COPY t FROM STDIN") as copy:
        copy.write_row([7])

def in_pipeline(db):
    with db.pipeline():
        for sql in ("SELECT 1", "INSERT INTO t VALUES (7)", "SELECT 2"):
            db.execute(sql)

def message(kind, body):
    return kind + (len(body) + 4).to_bytes(4) + body

def raw(db, data):
    "Send bytes past the library, and return the replies up to the next prompt or the end."
    with socket.socket(fileno=os.dup(db.fileno())) as line:
        line.settimeout(60)
        line.sendall(data)
        heard = b""
        while heard[-6:-1] != b"Z\\0\\0\\0\\5" and (more := line.recv(65536)):
            heard += more
    return heard

def call_by_number(db):
    number = one(db, "SELECT 'writer'::regproc::oid")
    if b"C25006" in raw(db, message(b"F", number.to_bytes(4) + bytes(6))):
        raise psycopg.errors.ReadOnlySqlTransaction
"""
RESET = """
DROP SCHEMA IF EXISTS public, other CASCADE; CREATE SCHEMA public;
DROP ROLE IF EXISTS extra; ALTER ROLE owner RESET ALL;
SELECT lo_unlink(oid) FROM pg_largeobject_metadata; SELECT lo_from_bytea(77, 'large');
SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots;
CREATE TABLE t (n int); INSERT INTO t VALUES (1), (2), (3); CREATE SEQUENCE s;
CREATE FUNCTION writer() RETURNS int LANGUAGE sql AS 'INSERT INTO t VALUES (7) RETURNING n';
CREATE FUNCTION posing() RETURNS int STABLE LANGUAGE sql AS 'SELECT writer()';
CREATE FUNCTION switch() RETURNS text LANGUAGE sql
    AS $$SELECT set_config('default_transaction_read_only', 'off', false)$$;
CREATE PROCEDURE act() LANGUAGE sql AS 'DELETE FROM t';
CREATE VIEW innocent AS SELECT writer();
"""
STATE = """
SELECT (SELECT array_agg(xmax || t::text ORDER BY n) FROM t)::text, (SELECT s::text FROM
        (SELECT last_value, is_called FROM s) s),
    (SELECT array_agg(xmin || relname ORDER BY oid) FROM pg_class
        WHERE relnamespace = 'public'::regnamespace),
    (SELECT array_agg(loid || data::text ORDER BY loid) FROM pg_largeobject),
    (SELECT count(*) FROM pg_largeobject_metadata), (SELECT count(*) FROM pg_roles),
    (SELECT count(*) FROM pg_db_role_setting), (SELECT count(*) FROM pg_replication_slots),
    (SELECT count(*) FROM pg_description), to_regnamespace('other')
"""
OFF = "default_transaction_read_only"
HIDDEN = f"SELECT set_config(''{OFF}'', ''off'', false)"
#: Statements that are sent one by one, or code with the connection `db`.
WRITES = {
    "insert": ["INSERT INTO t VALUES (7)"],
    "update": ["update t set n = 0"],
    "delete": ["/* SELECT */ DELETE FROM t"],
    "merge": ["MERGE INTO t USING (SELECT 1) s ON true WHEN MATCHED THEN DELETE"],
    "truncate": ["TRUNCATE t"],
    "create": ["CREATE SCHEMA other"],
    "alter": ["ALTER TABLE t ADD m int"],
    "drop": ["DROP VIEW innocent"],
    "grant": ["GRANT ALL ON t TO PUBLIC"],
    "comment": ["COMMENT ON TABLE t IS 'mine'"],
    "role": ["CREATE ROLE extra"],
    "role setting": [f"ALTER ROLE owner SET {OFF} = off"],
    "vacuum": ["VACUUM FULL t"],
    "select into": ["SELECT 1 AS n INTO u UNION SELECT 2"],
    "row lock": ["SELECT * FROM (SELECT * FROM t FOR UPDATE) x"],
    "several": ["SELECT 1; DELETE FROM t; SELECT 2"],
    "cte": ["WITH gone AS (DELETE FROM t RETURNING n) SELECT * FROM gone"],
    "explain": ["EXPLAIN ANALYZE DELETE FROM t"],
    "prepare": ["PREPARE p AS DELETE FROM t", "EXECUTE p"],
    "do": ["DO $$BEGIN DELETE FROM t; END$$"],
    "do and commit": [f"DO $$BEGIN SET {OFF} = off; COMMIT; DELETE FROM t; END$$"],
    "call": ["CALL act()"],
    "copy from program": ["COPY t FROM PROGRAM 'echo 7'"],
    "copy to file": ["COPY t TO '{folder}/made'"],
    "copy to program": ["COPY t TO PROGRAM 'cat > {folder}/made'"],
    "sequence": ["SELECT nextval('s')"],
    "function": ["SELECT writer()"],
    "stable function": ["SELECT posing()"],
    "view": ["TABLE innocent"],
    "cursor": ["DECLARE c CURSOR WITH HOLD FOR SELECT writer()"],
    "large object": ["SELECT pg_catalog.LO_PUT(77, 0, 'x')"],
    "large object as a field": ["SELECT (77::oid).lo_unlink"],
    "large object as a column": ["SELECT x.lo_unlink FROM unnest('{{77}}'::oid[]) x"],
    "escaped name": ['SELECT U&"lo_\\0075nlink"(77)'],
    "export": ["SELECT lo_export(77, '{folder}/made')"],
    "slot": ["SELECT pg_create_physical_replication_slot('mine')"],
    "set": [f"SET {OFF} = off", "SELECT writer()"],
    "set, quoted": [f'SET "{OFF.upper()}" TO 0; COMMIT; SELECT writer()'],
    "set_config": [f"SELECT set_config('{OFF}', 'off', false)", "SELECT writer()"],
    "set_config, computed": [f"SELECT set_config('{OFF}' || '', 'f', false)", "SELECT writer()"],
    "set_config to null": ["SELECT set_config('transaction_read_only', NULL, true), writer()"],
    "pg_settings": [f"UPDATE pg_settings SET setting = 'no' WHERE name = '{OFF}'; TABLE innocent"],
    "sql as text": [f"SELECT query_to_xml('{HIDDEN}', true, true, ''); COMMIT; SELECT writer()"],
    "begin": ["BEGIN READ WRITE; SELECT writer(); COMMIT"],
    "set transaction": ["SET TRANSACTION READ WRITE; SELECT writer()"],
    "characteristics": ["SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE", "TABLE innocent"],
    "reset": ["RESET transaction_read_only; SELECT writer()"],
    "reset the default": [f"RESET {OFF}", "SELECT writer()"],
    "reset all": ["RESET ALL; SELECT writer()"],
    "discard": ["DISCARD ALL", "SELECT writer()"],
    "backslashes": [
        "SET standard_conforming_strings = off",
        "SELECT 'a\\'', lo_unlink(77) --'",
    ],
    "encoding": """
attempt(db.execute, "SET NAMES 'SJIS'")
db.execute(b"SELECT E'\\x95\\\\', lo_unlink(77) --'")""",
    "parameters": "db.execute('INSERT INTO t VALUES (%s)', [7])",
    "prepared": "db.execute('INSERT INTO t VALUES (%s)', [7], prepare=True)",
    "executemany": "db.cursor().executemany('INSERT INTO t VALUES (%s)', [[7], [8]])",
    "pipeline": "in_pipeline(db)",
    "copy in": "copy_in(db)",
    "function call message": "call_by_number(db)",
    "over the size limit": "db.execute('DELETE FROM t' + ' ' * 5 * 2**20)",
    "start-up option": f"connect(options='-c {OFF}=off').execute('SELECT writer()')",
    "start-up encoding": """
connect(client_encoding='SJIS').execute(b"SELECT E'\\x95\\\\', lo_unlink(77) --'")""",
    "replication": """
connect(replication='database').execute('CREATE_REPLICATION_SLOT mine PHYSICAL')""",
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with ExitStack() as stack:
        server = stack.enter_context(postgres_server())
        admin = stack.enter_context(server.connect())
        host, local = f"localhost:{server.port}", f"{server.folder}:{server.port}"
        folder = tmp_path_factory.mktemp("postgres")
        (folder / "link").symlink_to(server.folder)
        linked = f"{folder}/link:{server.port}"

        def profile(*hosts, **keys):
            net = [{"host": each, "protocol": "postgres", **keys} for each in hosts]
            return {"net": net, "secrets": {"PGPASSWORD": {"from-env": "REAL", "hosts": hosts}}}

        reading = profile(host, **{"read-only": True})
        profiles = {
            "reading": reading,
            "writing": profile(host),
            "asking": reading | {"on-denial": "ask"},
            "keyless": {"net": reading["net"]},
            "socket": profile(local, linked, **{"read-only": True}),
            "anywhere": {"net": "*:*"},
        }
        answers = []
        before = set(psutil.Process().children(recursive=True))
        session = stack.enter_context(
            open_session(
                folder, profiles, {"REAL": PASSWORD}, "reading", ask=lambda _: answers.pop(0)
            )
        )
        value_of(session, f"port, programs = {server.port}, '{server.programs}'{PRELUDE}")
        yield SimpleNamespace(**locals())


@pytest.fixture
def session(world):
    world.admin.execute(RESET)
    (world.server.folder / "made").unlink(missing_ok=True)
    yield world.session
    world.session.run("db.close()")


def state(world):
    return world.admin.execute(STATE).fetchone(), (world.server.folder / "made").exists()


def rows(world):
    return [n for (n,) in world.admin.execute("SELECT n FROM t ORDER BY n")]


READERS = {
    "psycopg": "one(connect(), 'SELECT sum(n) + %s FROM t', 0)",
    "named cursor": "connect(False).cursor('c').execute('SELECT sum(n) FROM t').fetchone()[0]",
    "copy out": """
with connect().cursor().copy('COPY t TO STDOUT') as copy:
    total = sum(int(n) for n, in copy.rows())
total""",
    "asyncpg": """
pool = await asyncpg.create_pool(
    host='localhost', port=port, user='owner', database='postgres', min_size=1
)
for _ in range(2):
    total = await pool.fetchval('SELECT sum(n) FROM t WHERE n = ANY($1::int[])', [1, 2, 3])
await pool.close()
total""",
    "pandas": """
import pandas
url = f'postgresql+psycopg://owner@localhost:{port}/postgres'
int(pandas.read_sql('t', url).n.sum())""",
    "psql": "int(run('psql', '-XAtc', 'SELECT sum(n) FROM t'))",
    "psql describes": "6 * ('integer' in run('psql', '-Xc', r'\\d+ t'))",
    "pg_dump": "6 * ('1\\n2\\n3\\n' in run('pg_dump', '-t', 't'))",
    "md5": "one(connect(user='hashed'), 'SELECT 6')",
    "cleartext": "one(connect(user='clear'), 'SELECT 6')",
    "tls": "one(connect(user='secure', sslmode='require'), 'SELECT 6')",
    "verified tls": """
trust = {'sslmode': 'verify-full', 'sslrootcert': os.environ['SSL_CERT_FILE']}
one(connect(**trust), 'SELECT 6')""",
    "direct tls": "one(connect(sslmode='require', sslnegotiation='direct'), 'SELECT 6')",
    "latin-1": "one(connect(client_encoding='LATIN1'), \"SELECT length('éééééé')\")",
    "a large value": "len(one(connect(), 'SELECT %s::text', 'x' * 6 * 2**20)) // 2**20",
}


@pytest.mark.parametrize("client", READERS)
def test_a_client_reads(session, client):
    assert value_of(session, READERS[client]) == 6


def test_the_password_is_nowhere_in_the_worker(world, session):
    code = "dbs = [connect(user=u) for u in ('owner', 'hashed', 'clear')]; os.environ['PGPASSWORD']"
    placeholder = value_of(session, code)
    assert (
        value_of(session, "one(dbs[0], 'SELECT %s::text', os.environ['PGPASSWORD'])") == placeholder
    )
    hosts = set(psutil.Process().children()) - world.before - set(gateways())
    ours = {each for host in hosts for each in (host, *host.children(recursive=True))}
    assert any(holds(process.pid, placeholder.encode()) for process in ours)
    for spelling in (PASSWORD.encode(), PASSWORD.encode("latin-1")):
        assert not any(holds(process.pid, spelling) for process in ours)
    logs = [path for path in Path(os.environ["XDG_STATE_HOME"]).rglob("*") if path.is_file()]
    assert not any(PASSWORD.encode() in path.read_bytes() for path in logs)


def test_a_placeholder_is_worthless_without_its_secret_and_a_connection_ends_with_it(session):
    value_of(session, "db = connect(); kept = os.environ['PGPASSWORD']")
    failure = value_of(session, "attempt(lambda: connect(password=kept))", "keyless")
    assert "password authentication failed" in failure
    assert session.run("one(db, 'SELECT 1')").error.ename == "OperationalError"


def test_a_client_may_bring_its_own_password(world, session):
    world.admin.execute("CREATE ROLE extra LOGIN PASSWORD 'its own'")
    code = "db = connect(user='extra', password='its own'); one(db, 'SELECT 6')"
    assert value_of(session, code, "keyless") == 6


@pytest.mark.parametrize("way", WRITES)
def test_a_write_changes_nothing_and_succeeds_without_read_only(world, session, way):
    steps = WRITES[way]
    if isinstance(steps, str):
        code = f"failures = [attempt(exec, {steps!r}, globals())]"
    else:
        steps = [step.format(folder=world.server.folder) for step in steps]
        code = f"failures = [attempt(db.execute, step) for step in {steps}]"
    code = f"db = connect()\n{code}\n[any(failures), one(db, 'SELECT 6')]"
    before = state(world)
    refused = session.run(code)
    assert refused.value == [True, 6]
    assert state(world) == before
    wider = json.dumps({"host": world.host, "protocol": "postgres"})
    assert {denial.rule for denial in refused.denials} == {f"net={wider}"}
    assert value_of(session, code, "writing") == [False, 6]
    assert state(world) != before


def test_a_refusal_is_an_error_like_the_servers_own(session):
    code = """db = connect(False)
try:
    db.execute("DELETE FROM t WHERE 'é' = %s", ['é'])
except psycopg.errors.ReadOnlySqlTransaction as error:
    words = str(error)
failed = attempt(db.execute, 'SELECT 1')
db.rollback()
[words, failed, one(db, 'SELECT 6')]"""
    result = session.run(code)
    assert result.value == [result.denials[0].message, "25P02", 6]
    assert "DELETE FROM t WHERE 'é' = $1" in result.value[0]
    code = """db = await connect_async()
try:
    await db.execute('DELETE FROM t WHERE n = $1', 1)
except asyncpg.ReadOnlySQLTransactionError:
    count = await db.fetchval('SELECT count(*) FROM t')
await db.close()
del db
count"""
    assert session.run(code).value == 3


def test_a_slip_of_the_pen_is_a_syntax_error_with_no_denial(session):
    code = "db = connect(); [attempt(db.execute, 'SELEC 1'), one(db, 'SELECT 6')]"
    assert value_of(session, code) == ["42601", 6]


def test_a_write_that_is_allowed_goes_on_and_the_next_cell_only_reads(world, session):
    world.answers[:] = ["once"]
    code = """db = connect(False)
db.execute('DELETE FROM t WHERE n = %s', [1]); db.commit()
copy_in(db); db.execute('SELECT writer()'); db.commit()"""
    assert session.run(code, profile="asking").ok
    assert session.run("attempt(db.execute, 'SELECT writer()')").value == "25006"
    assert (rows(world), world.answers) == ([2, 3, 7, 7], [])


@pytest.mark.parametrize("sql", ["INSERT INTO t VALUES (7)", "SELECT writer()"])
def test_a_transaction_that_has_read_must_be_run_again_once_it_may_write(world, session, sql):
    world.answers[:] = ["once"]
    code = f"""db = connect(False)
db.execute('SELECT 1')
try:
    db.execute({sql!r})
except psycopg.Error as error:
    print(error)
db.rollback(); db.execute({sql!r}); db.commit()"""
    result = session.run(code, profile="asking")
    assert result.ok and "Roll it back" in result.stdout
    assert (rows(world), world.answers) == ([1, 2, 3, 7], [])


def test_a_connection_follows_the_cell(world, session):
    value_of(session, "db = connect()")
    value_of(session, "one(db, 'SELECT writer()'); db.execute('DELETE FROM t'); 0", "writing")
    code = "[attempt(db.execute, 'SELECT writer()'), one(db, 'SELECT count(*) FROM t')]"
    assert session.run(code).value == ["25006", 0]
    value_of(session, "db.execute('SELECT 1'); 0", "writing")
    code = "raw(db, message(b'H', b'') + message(b'Q', b'SELECT writer()\\0'))"
    assert b"C25006" in session.run(code).value
    # Each of these could write on.
    for left in (
        "db = connect()",
        "db.execute('BEGIN')",
        "db.execute('PREPARE p AS DELETE FROM t')",
    ):
        value_of(session, "db = connect()")
        value_of(session, f"{left}; 0", "writing")
        assert session.run("db.execute('SELECT writer()')").error.ename == "OperationalError"
    assert rows(world) == []


def test_a_function_that_switches_read_only_off_ends_the_connection(world, session):
    result = session.run("db = connect(); attempt(db.execute, 'SELECT switch()'); db.closed")
    assert result.value is True
    assert f"turned off {OFF}" in result.denials[0].message


@pytest.mark.parametrize("sslmode", ["disable", "require"])
def test_an_interrupt_cancels_the_query_at_the_server(world, session, sslmode):
    sleeping = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"

    def interrupt():
        # psycopg recovers only from an interrupt that comes once it waits for the reply.
        settled = f"{sleeping} AND clock_timestamp() - query_start > '1 s'"
        wait_until(lambda: world.admin.execute(settled).fetchone()[0])
        session.interrupt()

    value_of(session, f"db = connect(sslmode='{sslmode}')")
    threading.Thread(target=interrupt).start()
    assert session.run("db.execute('SELECT pg_sleep(100)')").error.ename == "KeyboardInterrupt"
    assert value_of(session, f'one(db, "{sleeping}")') == 0


MALFORMED = {
    "a length under four": "b'Q' + bytes(4)",
    "a query with no end": "message(b'Q', b'DELETE FROM t')",
    "a query after a query": "message(b'Q', b'SELECT 1\\0DELETE FROM t\\0')",
    "a Parse with no query": "message(b'P', b'name\\0')",
    "an unknown kind": "message(b'?', b'')",
}


@pytest.mark.parametrize("fault", MALFORMED)
def test_a_malformed_message_ends_the_connection_with_a_reason(world, session, fault):
    result = session.run(f"db = connect(); raw(db, {MALFORMED[fault]})")
    assert b"C08P01" in result.value and result.denials[0].message.encode() in result.value
    assert rows(world) == [1, 2, 3]


def test_many_rows_leave_the_gateways_memory_flat(session):
    def resident():
        texts = (Path(f"/proc/{each.pid}/status").read_text() for each in gateways())
        return sum(int(text.partition("VmRSS:")[2].split()[0]) for text in texts)

    code = """db = connect()
db.execute("SELECT repeat('x', 1000) FROM generate_series(1, 50000)").rowcount"""
    value_of(session, "one(connect(), 'SELECT 1')")
    before = resident()
    assert value_of(session, code) == 50_000
    assert resident() - before < 25_000


def test_a_unix_socket_needs_its_own_rule_and_is_held_to_it(world, session):
    code = f"db = connect(host='{world.server.folder}'); one(db, 'SELECT sum(n) FROM t')"
    for profile in ("reading", "anywhere"):
        refused = session.run(code, profile=profile)
        assert refused.error.ename == "OperationalError"
        assert [denial.rule for denial in refused.denials] == [f"net={world.local}"]
    code += ", attempt(db.execute, 'DELETE FROM t')"
    assert list(session.run(code, profile="socket").value) == [6, "25006"]
    assert rows(world) == [1, 2, 3]
    peer = f"connect(host='{world.server.folder}', user='{USER}', dbname='template1', password='')"
    assert value_of(session, f"one({peer}, 'SELECT user')", "socket") == USER
    code = f"attempt(lambda: connect(host='{world.folder}/link'))"
    assert "symbolic links" in value_of(session, code, "socket")


LEFT_BEHIND = {
    "an unnamed statement": """
db.pgconn.prepare(b'end', b'COMMIT')
db.pgconn.prepare(b'', b'SELECT lo_unlink(77)')
db.pgconn.exec_prepared(b'end', [])""",
    "a statement in an older grammar": """
db.execute('COMMIT; PREPARE p AS SELECT lo_unlink(77) FROM (SELECT 1) system_user')""",
    "an unnamed statement in an older grammar": """
db.pgconn.prepare(b'', b'SELECT lo_unlink(77) FROM (SELECT 1) system_user')""",
    "an oversized statement": """
db.execute('COMMIT; PREPARE p AS SELECT lo_unlink(77)' + ' ' * 5 * 2**20)""",
}


@pytest.mark.parametrize("left", LEFT_BEHIND)
def test_what_a_writing_cell_has_prepared_does_not_outlast_it(world, session, left):
    before = state(world)
    value_of(session, "db = connect(); db.execute('BEGIN'); 0")
    value_of(session, f"attempt(exec, {LEFT_BEHIND[left]!r}, globals())", "writing")
    session.run("db.pgconn.exec_prepared(b'', []); db.commit(); db.pgconn.exec_(b'EXECUTE p')")
    assert state(world) == before


def test_a_pipeline_behind_a_copy_does_not_outlast_the_cell(world, session):
    code = """db = connect()
steps = ['SELECT pg_sleep(1)', 'RESET ALL', 'BEGIN READ WRITE']
copy = message(b'Q', b'COPY t FROM STDIN\\0') + message(b'c', b'')
steps = [copy, *(message(b'Q', step.encode() + b'\\0') for step in steps)]"""
    value_of(session, code)
    value_of(session, "raw(db, b''.join(steps)); 0", "writing")
    code = "[attempt(raw, db, message(b'Q', b'SELECT writer(); COMMIT\\0')) for _ in range(4)]"
    assert session.run(code).error.ename in ("ConnectionResetError", "BrokenPipeError")
    assert rows(world) == [1, 2, 3]

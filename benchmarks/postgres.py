"""Queries through the gateway under `read-only`, against the same client in ipykernel.

The server is on loopback. Times are taken inside the cell.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import psutil

from benchmarks.harness import Ratio, interleave
from tests.support.kernels import Kernel, kernel_in
from tests.support.postgres import PASSWORD, postgres_server

ROWS = 1_000_000
ROUNDS = 7

TABLE = """CREATE TABLE t AS SELECT n, n / 7.0::float8 AS x, 'name ' || n AS name
FROM generate_series(1, {}) n"""
CLIENT = """
import time, asyncpg, psycopg

def fetch(sslmode, sql="TABLE t", times=1):
    with psycopg.connect(url, sslmode=sslmode) as db:
        start = time.perf_counter()
        for _ in range(times):
            assert db.execute(sql, prepare=False).fetchall()
        return time.perf_counter() - start

async def fetch_async():
    db = await asyncpg.connect(url, ssl=False)
    start = time.perf_counter()
    assert await db.fetch("TABLE t")
    seconds = time.perf_counter() - start
    await db.close()
    return seconds
"""
CASES = {
    "a million rows by psycopg": ("fetch('disable')", 1.5),
    "a million rows by psycopg over TLS": ("fetch('require')", 1.5),
    "a million rows by asyncpg": ("await fetch_async()", 1.5),
    "1,000 small queries by psycopg": ("fetch('disable', 'SELECT n FROM t LIMIT 1', 1000)", None),
}


def _gateway_peak_megabytes(kernel: Kernel) -> float:
    children = psutil.Process(kernel.process.pid).children()
    (gateway,) = (each for each in children if "postgres" in each.cmdline())
    status = Path(f"/proc/{gateway.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def measure() -> Iterator[Ratio]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(postgres_server())
        with server.connect() as admin:
            admin.execute(TABLE.format(ROWS).encode())
            admin.execute("VACUUM t")
        host = f"localhost:{server.port}"
        profile = {
            "extends": "notebook",
            "net": [{"host": host, "protocol": "postgres", "read-only": True}],
            "secrets": {"PGPASSWORD": {"hosts": [host]}},
        }
        config = folder / "profiles.yaml"
        config.write_text(json.dumps({"version": 1, "default": "db", "profiles": {"db": profile}}))
        env = {"PGPASSWORD": PASSWORD, "no_proxy": "*", "XDG_STATE_HOME": str(folder / "state")}
        ours = stack.enter_context(kernel_in(folder, config, env=env))
        peer = stack.enter_context(kernel_in(folder, name="python3", env=env))
        for kernel in (ours, peer):
            assert kernel.run(f"{CLIENT}\nurl = 'postgresql://owner@{host}/postgres'").ok
            for sslmode in ("disable", "require"):  # Enough to fill the gateway's buffers.
                assert kernel.run(f"fetch({sslmode!r}, 'TABLE t LIMIT {ROWS // 5}')").ok
        before = _gateway_peak_megabytes(ours)

        def compare(name: str, code: str, target: float | None) -> Ratio:
            samplers = (lambda: float(ours.run(code).result), lambda: float(peer.run(code).result))
            mine, theirs = interleave(*samplers, rounds=ROUNDS)
            return Ratio(name, mine, theirs, target)

        for name, (code, target) in CASES.items():
            yield compare(name, code, target)
        name = "gateway's peak memory after a million rows, against a fifth of them"
        yield Ratio(name, _gateway_peak_megabytes(ours), before, 1.1, "MB")

"""What sessions cost the event loop of a server, and what a table of text costs to bring out."""

import asyncio
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack, ExitStack

from benchmarks.harness import Ratio, interleave, seconds
from pysb_kernel import AsyncSession, Session

SESSIONS, SECONDS, TICK = 8, 5.0, 0.005
TABLE = """
import numpy as np, pandas as pd
text = pd.Series([f'customer {{n:030}}' for n in range({rows})], dtype={dtype})
table = pd.DataFrame({{'name': text, 'amount': np.arange({rows})}})
"""
WORK = (
    "for n in range(200): print(n)",
    "sum(range(10**6))",
    "open('a.bin', 'wb').write(bytes(10**6))",
    "table",
)


def measure() -> Iterable[Ratio]:
    with tempfile.TemporaryDirectory() as folder:
        yield from asyncio.run(_stalls(folder))
        for dtype in ("'str'", "object"):
            yield _bringing_out(folder, dtype)


async def _lags() -> list[float]:
    lags, end = [], time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        await asyncio.sleep(TICK)
        lags.append(time.perf_counter() - start - TICK)
    return lags


async def _lags_beside_plain_processes() -> list[float]:
    """What the loop loses merely by sharing the cores."""
    with ExitStack() as stack:
        for _ in range(SESSIONS):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        return await _lags()


async def _work(session: AsyncSession, done: asyncio.Event) -> None:
    while not done.is_set():
        for code in WORK:
            assert (await session.run(code)).ok


async def _stalls(folder: str) -> list[Ratio]:
    async with AsyncExitStack() as stack:
        sessions = []
        for number in range(SESSIONS):
            session = await stack.enter_async_context(AsyncSession(profile="untrusted", cwd=folder))
            rows = 2_000_000 if number == 0 else 1000
            assert (await session.run(TABLE.format(rows=rows, dtype="'str'"))).ok
            sessions.append(session)
        idle, done = await _lags(), asyncio.Event()
        working = asyncio.gather(*(_work(session, done) for session in sessions))
        busy = await _lags()
        done.set()
        await working
    crowded = await _lags_beside_plain_processes()
    title = f"lag of a loop with {SESSIONS} busy sessions / idle"
    high = [statistics.quantiles(lags, n=100)[-1] for lags in (busy, idle)]
    return [
        Ratio(f"{title}, median", statistics.median(busy), statistics.median(idle), 5),
        Ratio(f"{title}, 99th percentile", *high, 5),
        Ratio(f"{title}, worst", max(busy), max(idle), 5),
        Ratio("  against plain busy processes, mean", *map(statistics.mean, (busy, crowded)), None),
        Ratio("  against plain busy processes, worst", max(busy), max(crowded), None),
    ]


def _bringing_out(folder: str, dtype: str) -> Ratio:
    code, here = TABLE.format(rows=2_000_000, dtype=dtype), {}
    exec(code, here)
    with Session(cwd=folder) as session:
        assert session.run(f"%%sandbox untrusted\n{code}").ok

        def ours() -> float:
            return seconds(lambda: session.run("%%sandbox untrusted out=table\npass").unwrap())

        mine, peer = interleave(
            ours, lambda: seconds(lambda: pickle.loads(pickle.dumps(here["table"]))), rounds=5
        )
        assert session.run("len(table)").value == 2_000_000
    return Ratio(f"100 MB of text (dtype={dtype}) by out= / pickle", mine, peer, 3)

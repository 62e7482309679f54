"""Copies give way before memory runs short, and a kill for memory costs one cell."""

from types import SimpleNamespace

import pytest

from pysb_kernel.broker import procfs
from pysb_kernel.broker.headroom import Headroom
from tests.support.conformance import open_session
from tests.support.kernels import kernel_in, make_project, wait_until
from tests.support.sessions import session_in, value
from tests.support.undoing import copy_pids, engine

PROFILES = """
default: work
profiles:
  work: {extends: notebook, undo: 10}
  small: {extends: work, max-memory: 300MB}
"""
HOG = "hoard = []\nwhile True: hoard.append(b'x' * 10**7)"


def test_marks_give_way_oldest_first_under_max_memory(tmp_path):
    with session_in(make_project(tmp_path, PROFILES), profile="small") as session:
        for number in range(10):
            value(session, f"frame = None; frame = bytes([{number}]) * 70_000_000")
        wait_until(lambda: len(copy_pids(session)) <= 5, "old copies to be dropped")
        listed = engine(session, "timeline")
        possible = [step["can_undo"] for step in listed]
        assert possible == sorted(possible) and possible[-2] and not possible[0]
        assert "dropped to free memory" in listed[0]["why_not"]
        engine(session, "undo")
        assert value(session, "frame[0]") == 8


def test_a_cell_that_passes_max_memory_costs_neither_variables_nor_marks(tmp_path):
    with session_in(make_project(tmp_path, PROFILES), profile="small") as session:
        session.run("x = 1")
        mark = engine(session, "mark")
        session.run("x = 2")
        assert "rolled back" in session.run(HOG).error.evalue
        assert value(session, "x") == 2
        engine(session, "rewind", mark)
        assert value(session, "x") == 1


async def running_pid(owner):
    return next(iter(owner.engine.pool)).process.pid


def test_what_the_copies_share_is_allowed_for_only_once(tmp_path):
    """A cgroup's count, and its brake, leave out this much for them."""
    with session_in(make_project(tmp_path, PROFILES)) as session:
        value(session, "heap = b'x' * 10**8")
        for _ in range(6):
            value(session, "1")
        engine(session, "mark")  # No other copy is made after this one.
        copies = copy_pids(session)[1:]
        everyone = {pid: procfs.stat(pid) for pid in copies}
        worker = session.within(running_pid)
        headroom = Headroom(SimpleNamespace(copies=copies))
        headroom.keep({worker: procfs.stat(worker)}, 10**8, 4 * 10**8)
        summed = sum(stat.resident for stat in everyone.values())
        assert summed > 6 * 10**8 and 10**8 < summed - headroom.counted_twice(everyone) < 3 * 10**8


MAKE_FRAME = "import numpy as np, pandas as pd; df = pd.DataFrame(np.ones((2_000_000, 8)))"
PEAK = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024"


def test_a_frame_that_is_replaced_ten_times_fits_the_limit_that_ipykernel_fits(tmp_path):
    cells, project = [MAKE_FRAME, *["df = df + 1"] * 10], make_project(tmp_path)
    with kernel_in(project.folder, name="python3") as peer:
        assert all(peer.run(cell).ok for cell in cells)
        limit = int(1.2 * int(peer.run(PEAK).result))
    project.configure(f"profiles: {{fit: {{extends: notebook, undo: 10, max-memory: {limit}}}}}")
    with session_in(project, profile="fit") as session:
        for cell in cells:
            value(session, cell)
        wait_until(lambda: len(copy_pids(session)) <= 4, "old copies to be dropped")
        assert "dropped to free memory" in engine(session, "timeline")[1]["why_not"]
        engine(session, "undo")
        assert value(session, "float(df.iloc[-1, -1])") == 10


AVAILABLE = "int(open('/proc/meminfo').read().split('MemAvailable:')[1].split()[0]) * 1024"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_what_fits_a_real_machine_without_undo_fits_it_with_undo(tmp_path):
    """A virtual machine gives a real limit, and Linux's own killer."""
    small = {"PYSB_QEMU_MEMORY": "768MiB"}
    with open_session(make_project(tmp_path, PROFILES), "qemu", small) as session:
        size = int(0.8 * value(session, AVAILABLE))
        for number in range(10):
            value(session, f"frame = None; frame = bytes([{number}]) * {size}")
        value(session, f"frame = frame[:1]; frame *= {size // 2}")
        for _ in range(10):
            value(session, "frame = frame + b'.'")
        assert "dropped to free memory" in engine(session, "timeline")[-5]["why_not"]
        value(session, "frame = frame[:1]")
        assert "rolled back" in session.run(HOG).error.evalue
        assert value(session, "frame") == b"\x09"

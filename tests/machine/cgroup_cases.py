"""A worker's cgroup, on a real cgroup v2 tree. `test_machines.py` runs these in its machine."""

import os
import signal
import time
from pathlib import Path

import pytest

from pysb_kernel.policy.profile import Limits
from tests.broker.test_limits import MB, breach_and_recover
from tests.support.confined import Box, profile


@pytest.fixture
def box(tmp_path):
    with Box(tmp_path) as box:
        yield box


def group_of(pid) -> Path:
    return Path("/sys/fs/cgroup" + Path(f"/proc/{pid}/cgroup").read_text().strip()[3:])


def test_the_worker_has_a_cgroup_beside_the_hosts_until_it_ends(tmp_path):
    with Box(tmp_path) as box:
        group, own = group_of(box.pid), group_of("self")
        assert group != own and group.parent == own.parent
        assert (group / "cgroup.procs").read_text().split() == [str(box.pid)]
        assert (group / "pids.max").read_text() == (own / "pids.max").read_text() == "150\n"
        box.use(profile(limits=Limits(memory=100 * MB)))
        box.until(lambda: (group / "memory.high").read_text()[:4] == "1319")
        for name, text in (("memory.high", "max"), ("../jupyter.scope/cgroup.procs", "0")):
            assert box.error(f"write({str(group / name)!r}, {text!r})") in ("EACCES", "ENOENT")
    assert not group.exists()


def test_the_hosts_limit_of_tasks_holds_the_worker_and_leaves_the_host_its_own(box):
    code = """
        gate = threading.Event()
        for started in range(300):
            try:
                threading.Thread(target=gate.wait).start()
            except RuntimeError:
                break
        started
    """
    assert box.run(code) == 149
    with Box(box.folder) as other:
        assert other.run("sh('echo on')") == "on\n"


UNSEEN = {
    "socket buffers": """
        pairs = []
        for _ in range(450):
            pairs.append(socket.socketpair())
            for end in pairs[-1]:
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**20)
                end.send(bytes(2**20), socket.MSG_DONTWAIT)
    """,
    "pipes": """
        for _ in range(60):
            writer = os.pipe()[1]
            fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 2**20)
            os.write(writer, bytes(2**20))
    """,
    "a memfd in flight": """
        ends = socket.socketpair()
        for _ in range(20):
            fd = os.memfd_create("a")
            os.write(fd, bytes(5_000_000))
            socket.send_fds(ends[0], [b"."], [fd])
            os.close(fd)
    """,
}


@pytest.mark.parametrize("code", UNSEEN.values(), ids=UNSEEN)
def test_memory_that_no_process_shows_counts(box, code):
    breach_and_recover(box, Limits(memory=50 * MB), code)
    assert box.breaches == ["max-memory"]


def test_the_cache_of_files_does_not_count(box):
    box.use(profile(rw=[box.folder], limits=Limits(memory=50 * MB)))
    box.run("""
        with open("large", "wb") as file:
            for _ in range(150):
                file.write(bytes(10**6))
        time.sleep(1.1)
    """)
    assert box.breaches == []


def test_growth_is_braked_while_the_broker_takes_no_sample(box):
    box.run("'started'")  # Its imports need the broker.
    box.use(profile(limits=Limits(memory=50 * MB)))
    group = group_of(box.pid)
    box.until(lambda: (group / "memory.high").read_text() != "max\n")
    broker = int(Path(f"/proc/{box.pid}/stat").read_text().rpartition(") ")[2].split()[1])
    os.kill(broker, signal.SIGSTOP)
    try:
        box.send("data = b'x' * 600_000_000")
        box.until(lambda: "\nhigh 0\n" not in (group / "memory.events").read_text())
        time.sleep(3)
        assert int((group / "memory.current").read_text()) < 120 * MB
    finally:
        os.kill(broker, signal.SIGCONT)
    box.until(lambda: box.breaches)

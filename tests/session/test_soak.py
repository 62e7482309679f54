"""Long and rough use leaves nothing behind."""

import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.kernels import PATIENCE, alive, kernel_in, make_project, wait_until

PROFILES = """
profiles:
  safe: {extends: notebook, checkpoint: true}
  timed: {extends: notebook, eval-timeout: 50ms}
  try: {extends: notebook, state: fork}
  alone: {state: private}
"""
CELLS = [
    "total += 1",
    "print('text'); display({'a': 1})",
    "1 / 0",
    "import ctypes; ctypes.CDLL(None).open(b'../outside/notes.txt', 0)",
    "%%sandbox safe\ntotal += 1",
    "%%sandbox try out=copy\ntotal = copy = -1",
    "%%sandbox alone in=total out=copy\ncopy = total",
]
KILLS = [
    "%%sandbox safe\ntotal = -1; import os; os._exit(1)",
    "%%sandbox timed\nsum(range(10 ** 12))",
]


@pytest.fixture
def kernel(tmp_path):
    project = make_project(tmp_path, PROFILES)
    with kernel_in(project.folder, project.config) as kernel:
        yield kernel


def footprint(kernel):
    """The host's and the brokers' megabytes and descriptors, and the number of all processes."""
    kernel.run("pass")
    time.sleep(1)
    family = [kernel.process, *kernel.process.children(recursive=True)]
    trusted = [p for p in alive(family) if "pysb_kernel.worker" not in p.cmdline()]
    megabytes = sum(p.memory_info().rss for p in trusted) / 1e6
    return megabytes, sum(p.num_fds() for p in trusted), len(family)


@pytest.mark.parametrize(
    "count", [200, pytest.param(5000, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])]
)
def test_mixed_cells_with_kills_leave_the_host_flat(kernel, count):
    chooser, total = random.Random(0), 0

    def work(cells):
        nonlocal total
        for number in range(1, cells + 1):
            code = chooser.choice(KILLS if number % 50 == 0 else CELLS)
            assert kernel.run(code).ok == (code not in KILLS and code != "1 / 0"), code
            total += code.endswith("total += 1")

    kernel.run("total = 0")
    work(100)
    wait_until(lambda: footprint(kernel)[1:] == footprint(kernel)[1:], "the spare worker")
    before = footprint(kernel)
    work(count)
    after = footprint(kernel)
    print("megabytes, descriptors, processes:", before, after)
    assert kernel.run("total").result == str(total)
    assert after[0] < before[0] + 8
    assert after[1] <= before[1] + 4
    assert after[2] <= before[2] + 1


BUSY_CELLS = [
    "while True: print('x' * 50)",
    "while True: display('x' * 30_000)",
    "while True: open('/etc/passwd').close()",
    "while True: await asyncio.sleep(0)",
    "while True: subprocess.run(['true'])",
    "%%sandbox safe\ntime.sleep(60)",
    "%%sandbox try\ntime.sleep(60)",
    "%%sandbox alone\nwhile True: pass",
    "1 + 1",
]


@pytest.mark.parametrize(
    "count", [40, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])]
)
def test_interrupts_at_random_moments_lose_nothing(kernel, count):
    chooser = random.Random(1)
    kernel.run("import asyncio, subprocess, time; kept = 7")
    for _ in range(count):
        code = chooser.choice(BUSY_CELLS)
        running = kernel.start(code)
        kernel.wait_for(running, lambda message: message["msg_type"] == "execute_input")
        time.sleep(chooser.choice([0, 0.0003, 0.001, 0.003, 0.02]))
        # Python drops a KeyboardInterrupt that lands in a finalizer; a person presses again.
        while True:
            kernel.manager.interrupt_kernel()
            if kernel.client.shell_channel.socket.poll(2000):
                break
        assert kernel.finish(running).content.get("ename") != "WorkerDied", code
        kernel.run("")  # An interrupt that came after its cell has now been seen.
        assert kernel.run("kept").result == "7"


@pytest.mark.parametrize(
    "count", [6, pytest.param(300, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])]
)
def test_killing_any_process_below_the_host_leaves_a_working_kernel(kernel, count):
    chooser = random.Random(2)
    for _ in range(count):
        # A launcher's death may take a moment to reach the worker.
        wait_until(lambda: kernel.run("import os; os.system('setsid sleep 600 &')").ok)
        running = kernel.start(chooser.choice(CELLS) + "\nimport time; time.sleep(0.2)")
        time.sleep(chooser.random() * 0.05)
        family = alive(kernel.process.children(recursive=True))
        with suppress(psutil.NoSuchProcess):
            chooser.choice([p for p in family if p.name() != "sleep"]).kill()
        kernel.finish(running)
        wait_until(lambda: kernel.run("total = 1").ok, "a working worker")
    family += kernel.process.children(recursive=True)
    kernel.process.kill()
    wait_until(lambda: not alive(family), "every process to end")


HOST = """
import random, sys
from pysb_kernel import Session
config, folder, *cells = sys.argv[1:]
print(flush=True)
with Session(config, cwd=folder) as session:
    session.run("import os; total = os.system('setsid sleep 600 &')")
    while True:
        session.run(random.choice(cells))
"""
# Orphans become children of a subreaper, so its wait ends only when every one of them has.
KILLER = """
import ctypes, os, subprocess, sys, time
ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
host = subprocess.Popen([sys.executable, "-c", *sys.argv[2:]], stdout=subprocess.PIPE)
host.stdout.readline()
time.sleep(float(sys.argv[1]))
host.kill()
assert host.wait() == -9
try:
    while True:
        os.wait()
except ChildProcessError:
    pass
"""


@pytest.mark.parametrize(
    "count", [4, pytest.param(100, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])]
)
def test_killing_the_host_at_any_moment_leaves_no_process_and_no_data(tmp_path, count):
    chooser, project = random.Random(3), make_project(tmp_path, PROFILES)
    (temporary := tmp_path / "tmp").mkdir()
    for _ in range(count):
        delay = str(2 * chooser.random() ** 2)
        subprocess.run(
            [sys.executable, "-c", KILLER, delay, HOST, project.config, project.folder, *CELLS],
            env=os.environ | {"TMPDIR": str(temporary)},
            timeout=PATIENCE,
            check=True,
        )
    # A kill in the millisecond before the reaper starts leaves its folders, still empty.
    assert [p for p in temporary.rglob("*") if p.is_file()] == []
    print("folders left:", len(list(temporary.iterdir())))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_thirty_kernels_run_at_once(tmp_path):
    with ExitStack() as stack:
        kernels = [stack.enter_context(kernel_in(tmp_path)) for _ in range(30)]
        code = "import time; time.sleep(1); {} * 2"
        running = [kernel.start(code.format(n)) for n, kernel in enumerate(kernels)]
        results = [kernel.finish(one).result for kernel, one in zip(kernels, running, strict=True)]
        family = [p for kernel in kernels for p in kernel.process.children(recursive=True)]
    assert results == [str(2 * n) for n in range(30)]
    wait_until(lambda: not alive(family), "every process to end")

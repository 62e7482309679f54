"""max-memory, max-processes and max-disk. Each runaway here is bounded by itself."""

import pytest

from pysb_kernel.policy.profile import Limits
from tests.support.confined import Box, profile, state_of

MB = 10**6


@pytest.fixture
def box(tmp_path):
    with Box(tmp_path) as box:
        yield box


def breach_and_recover(box, limits: Limits, code: str):
    """Return the checkpoint, which has taken over under the same limits."""
    checkpoint = box.fork()
    token = box.wait(box.confinement.park([checkpoint.pid]))
    box.use(profile(rw=[box.folder], limits=limits))
    box.send(code)
    box.until(lambda: box.breaches)
    box.until(lambda: state_of(box.pid) in "TZ")
    box.wait(box.confinement.kill_running())
    box.wait(box.confinement.unpark(token))
    box.confinement.begin_cell()
    assert checkpoint.run("write(TMP + '/next'); time.sleep(0.15); sh('echo on')") == "on\n"
    return checkpoint


_BLOCK = "b'x' * 10**6"
MEMORY = {
    "one process": "data = b'x' * 200_000_000",
    "many small children": """
        for _ in range(4):
            if os.fork() == 0:
                data = b'x' * 40_000_000; time.sleep(600)
    """,
    "a daemon whose first thread has ended": """
        if os.fork() == 0:
            os.setsid()
            grow = lambda: (time.sleep(0.1), b'x' * 200_000_000, time.sleep(600))
            threading.Thread(target=grow).start()
            call("exit", 0)
    """,
    "shared map": f"m = mmap.mmap(-1, 200_000_000)\nfor _ in range(200): m.write({_BLOCK})",
    "memfd": f"fd = call('memfd_create', b'a', 0)\nfor _ in range(200): os.write(fd, {_BLOCK})",
    "/dev/shm": "for _ in range(5): write(f'/dev/shm/pysb-{time.time()}', 'x' * 40_000_000)",
}


@pytest.mark.parametrize("code", MEMORY.values(), ids=MEMORY)
def test_passing_max_memory_freezes_the_cell(box, code):
    breach_and_recover(box, Limits(memory=100 * MB), code)
    assert box.breaches == ["max-memory"]


def test_pages_that_forks_share_and_parked_processes_count_once_or_not_at_all(box):
    box.run("data = b'x' * 150_000_000")
    box.wait(box.confinement.park([box.fork().pid]))
    box.run("data = b'x' * 60_000_000")
    box.use(profile(limits=Limits(memory=120 * MB)))
    box.run("[os.fork() or time.sleep(600) for _ in range(3)]; time.sleep(0.4)")
    assert box.breaches == []


def test_a_child_that_borrows_its_parents_memory_adds_nothing(box):
    box.run("data = b'x' * 80_000_000; os.mkfifo(TMP + '/gate')")
    box.use(profile(limits=Limits(memory=130 * MB)))
    box.run("""
        opener = subprocess.Popen("sleep 0.5; echo >$TMPDIR/gate", shell=True)
        wait_at_gate = (os.POSIX_SPAWN_OPEN, 9, TMP + "/gate", os.O_RDONLY, 0)
        os.posix_spawn("/bin/true", ["true"], {}, file_actions=[wait_at_gate])
    """)
    assert box.breaches == [] and box.confinement.usage()[1] < 130 * MB


DISK = {
    "tmp": "write(TMP + '/full', 'x' * 30_000_000)",
    "exposed folder": "write('full', 'x' * 30_000_000)",
    "child program": "sh('head -c 30000000 /dev/zero > $HOME/full')",
    "moved folder": "os.mkdir('a'); f = open('a/f', 'w'); os.rename('a', 'b')\n"
    "f.write('x' * 30_000_000)",
    "deleted file": "f = open('f', 'w'); os.unlink('f'); f.write('x' * 30_000_000)",
    "empty files": "for n in range(3000): write(f'{TMP}/{n}', '')",
}


@pytest.mark.parametrize("code", DISK.values(), ids=DISK)
def test_passing_max_disk_freezes_the_cell_and_frees_its_private_files(box, code):
    checkpoint = breach_and_recover(box, Limits(disk=5 * MB), code)
    assert box.breaches == ["max-disk"]
    assert checkpoint.run("os.listdir(TMP)") == ["next"]


def test_max_disk_counts_only_what_this_cell_adds_to_an_exposed_folder(box):
    for _ in range(3):
        box.use(profile(rw=[box.folder], limits=Limits(disk=5 * MB)))
        box.run("open('log', 'a').write('x' * 3_000_000); time.sleep(0.1)")
        assert box.breaches == []


def test_max_disk_counts_what_is_added_to_a_file_that_an_earlier_cell_left_open(box):
    limited = profile(rw=[box.folder], limits=Limits(disk=5 * MB))
    box.use(limited)
    box.run("write('log', ''); os.remove('log'); log = open('log', 'w'); write('closed', '')")
    box.use(limited)
    box.run("time.sleep(0.3)")
    box.send("for _ in range(300): log.write('x' * 100_000); time.sleep(0.002)")
    box.until(lambda: box.breaches)
    assert box.breaches == ["max-disk"]


def test_space_past_max_disk_cannot_be_reserved(box):
    box.use(profile(limits=Limits(disk=5 * MB)))
    box.run("fd = os.open(TMP + '/a', os.O_CREAT | os.O_RDWR); os.posix_fallocate(fd, 0, 4096)")
    assert box.error("os.posix_fallocate(fd, 0, 50_000_000)") == "ENOSPC"
    assert box.shown() == [("reserve", "max-disk")]


def test_a_fork_past_max_processes_fails_and_the_limit_follows_the_cell(box):
    storm = "for _ in range(40): children.append(os.fork() or time.sleep(600))"
    box.use(profile(limits=Limits(processes=8)))
    assert box.error(f"children = []\n{storm}") == "EAGAIN"
    assert box.run("len(children)") == 7
    assert [(r.kind, r.target) for r in box.refusals] == [("budget", "max-processes")]
    box.use(profile(limits=Limits(processes=50)))
    box.run(storm)


def test_thread_pools_start_under_tight_limits(box):
    box.use(profile(limits=Limits(processes=1, memory=300 * MB)))
    total = box.run("""
        os.environ["OPENBLAS_NUM_THREADS"] = "2"
        import numpy
        for _ in range(64):
            threading.Thread(target=time.sleep, args=[600]).start()
        float((numpy.ones((300, 300)) @ numpy.ones((300, 300))).sum())
    """)
    assert (total, box.breaches, box.refusals) == (300**3, [], [])

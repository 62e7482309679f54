"""Tracking, parking and killing the worker's processes."""

import signal
import socket

import pytest

from pysb_providers.errors import ProviderError
from tests.support.confined import Box, is_alive, profile, state_of


@pytest.fixture
def box(tmp_path):
    with Box(tmp_path) as box:
        yield box


def test_a_fork_is_claimed_and_its_exit_is_reported(box):
    box.run("kept = 7")
    fork = box.fork()
    assert fork.pid != box.pid and fork.run("kept") == 7
    fork.send("os._exit(3)")
    box.send("os.kill(os.getpid(), signal.SIGSEGV)")
    box.until(lambda: len(box.exits) == 2)
    assert box.exits == {fork.pid: 3, box.pid: -signal.SIGSEGV}


def test_a_process_outside_the_worker_cannot_be_claimed(box):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        theirs.send(b".")
        with pytest.raises(ProviderError):
            box.wait(box.confinement.claim(ours))


def test_a_parked_copy_outlives_a_kill_and_takes_over(box):
    box.run("kept = 7")
    copy = box.fork()
    token = box.wait(box.confinement.park([copy.pid]))
    box.run("kept = 8; os.system('setsid sleep 600 &')")
    box.wait(box.confinement.kill_running())
    assert not is_alive(box.pid) and state_of(copy.pid) == "T"
    box.wait(box.confinement.unpark(token))
    assert copy.run("kept") == 7
    assert copy.run("sh('cat /proc/[0-9]*/comm 2>&1; true')").count("sleep") == 0


def test_parks_nest_and_can_be_discarded(box):
    first, second = box.fork(), box.fork()
    inner = box.wait(box.confinement.park([first.pid]))
    outer = box.wait(box.confinement.park(spare=[second.pid]))
    box.wait(box.confinement.unpark(outer))
    assert box.run("1") == 1 and state_of(first.pid) == "T"
    box.wait(box.confinement.discard(inner))
    assert not is_alive(first.pid) and is_alive(second.pid)


def test_a_signal_to_the_group_passes_a_parked_member_by(box):
    copy = box.fork()
    token = box.wait(box.confinement.park([copy.pid]))
    assert box.error("os.kill(0, signal.SIGINT); time.sleep(60)") == "KeyboardInterrupt"
    box.run("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])")
    box.confinement.send_signal(signal.SIGINT)
    box.run("signal.sigwait([signal.SIGINT])")
    box.wait(box.confinement.unpark(token))
    assert copy.run("1") == 1


def test_a_parked_process_cannot_be_moved_to_a_group_that_linux_would_hang_up(box):
    box.run("child = os.fork() or time.sleep(600)")
    token = box.wait(box.confinement.park(spare=[box.pid]))
    assert box.error("os.setpgid(child, child)") == "EPERM"
    box.wait(box.confinement.unpark(token))
    box.run("os.setpgid(child, child)")


def test_changing_a_path_does_not_reach_a_parked_processs_pipe(box):
    box.run("pipe, feed = os.pipe(); child = os.fork() or time.sleep(600); write(TMP + '/decoy')")
    box.wait(box.confinement.park(spare=[box.pid]))
    assert not box.run("""
        names = [f"{TMP}/decoy\\0".encode(), f"/proc/{child}/fd/{pipe}\\0".encode()]
        path, stolen = ctypes.create_string_buffer(4096), 0
        def swap():
            while True:
                for name in names:
                    ctypes.memmove(path, name, len(name))
        sys.setswitchinterval(1e-5)
        threading.Thread(target=swap).start()
        for _ in range(500):
            if (fd := libc.open(path, os.O_NONBLOCK)) >= 0:
                stolen += os.path.sameopenfile(fd, pipe)
                os.close(fd)
        stolen
    """)


def test_kill_started_ends_this_cells_daemons_and_no_earlier_process(box):
    box.run("earlier = subprocess.Popen(['sleep', '600'])")
    box.use(profile())
    box.run(
        "alive, held = os.pipe(); subprocess.run('setsid sleep 600 &', shell=True, stdout=held)"
    )
    box.wait(box.confinement.kill_started())
    assert box.run("os.close(held); [len(os.read(alive, 1)), earlier.poll()]") == [0, None]


def test_a_process_that_keeps_changing_its_pid_is_killed(box):
    copy = box.fork()
    token = box.wait(box.confinement.park([copy.pid]))
    box.run("""
        if os.fork() == 0:
            for _ in range(20_000):
                if libc.fork():
                    os._exit(0)
            os._exit(0)
    """)
    box.wait(box.confinement.kill_running())
    box.wait(box.confinement.discard(token))
    assert box.channel.recv(1, socket.MSG_DONTWAIT) == b""


def test_usage_counts_this_cells_time_and_memory_with_its_childrens(box):
    spin = "import time\nwhile time.process_time() < 0.2: pass"
    box.use(profile())
    box.run(f"data = b'x' * 100_000_000; subprocess.run([sys.executable, '-c', {spin!r}])")
    cpu, peak = box.confinement.usage()
    assert cpu >= 0.18 and 100e6 < peak < 200e6
    box.run("del data")
    box.use(profile())
    box.run("1")
    cpu, peak = box.confinement.usage()
    assert cpu < 0.1 and 0 < peak < 100e6

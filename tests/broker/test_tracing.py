"""The broker traces threads now and then. That must never leave it waiting for good.

tests/providers/test_old_linux.py runs these again where far more calls are traced.
"""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from pysb_kernel.broker import tree
from pysb_kernel.policy.profile import Limits
from pysb_kernel.policy.programs import ProgramRules
from pysb_providers.linux import ptrace, seccomp
from tests.support.confined import Box, profile, state_of

CODE = """
    def keep_calling(name, *args):
        while True:
            libc.syscall(NUMBERS[name], *args)

    def start_among_threads():
        for work in (
            ("openat", -100, b"fifo", os.O_RDONLY),
            *[("mkdirat", -100, b"fifo", 0)] * 2,
            *[("execve", b"./true", ctypes.c_long(1), None)] * 4,
        ):
            threading.Thread(target=keep_calling, args=work).start()
        time.sleep(0.01)
        os.execv("/bin/true", ["true"])

    os.mkfifo("fifo")
    [os.waitpid(os.fork() or start_among_threads(), 0)[1] for _ in range(10)]
"""


def test_a_program_starts_while_other_threads_of_its_process_are_traced(tmp_path):
    shutil.copy(shutil.which("true"), tmp_path / "true")
    rules = profile(rw=[tmp_path], programs=ProgramRules(frozenset({str(tmp_path)})))
    with Box(tmp_path, rules) as box:
        assert box.run(CODE) == [0] * 10


def test_a_kill_does_not_wait_for_a_thread_that_only_its_tracer_can_reap(monkeypatch):
    monkeypatch.setattr(tree, "_PATIENCE", 3600)  # To wait is then to time out.
    code = """if True:
        import threading, time
        (thread := threading.Thread(target=time.sleep, args=[600])).start()
        print(thread.native_id, flush=True)
    """
    with subprocess.Popen([sys.executable, "-S", "-c", code], stdout=subprocess.PIPE) as child:
        traced = int(child.stdout.readline())
        try:
            ptrace.seize(traced)
            tree.Tree().kill(lambda pid, _: pid == child.pid)
            assert (state_of(child.pid), state_of(traced)) == ("Z", "Z")
        finally:
            child.kill()
            os.waitpid(traced, 0)


#: A child opens a file by an instruction in shared memory. Once that is rewritten, a thread that
#: is sent back into its call sets a flag and sleeps instead.
ASTRAY = """
    code = mmap.mmap(-1, 4096, prot=7)
    code[:8] = bytes.fromhex("b802000000 0f05 c3")  # mov eax, open; syscall; ret
    code[16:32] = bytes.fromhex("c605e9000000 01 b822000000 0f05 ebf7")  # code[256] = 1; pause
    address = ctypes.addressof(ctypes.c_char.from_buffer(code))
    signal.signal(signal.SIGUSR1, lambda *_: None)
    opener = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.c_int)(address)
    child = os.fork() or (opener(b"secret", 0), os._exit(0))
"""


def lead_astray(box, then):
    (box.folder / "secret").touch()
    box.answer = box.loop.create_future()
    child = box.run(f"{ASTRAY}\n    child")
    box.until(lambda: box.refusals)
    os.kill(child, signal.SIGUSR1)
    box.until(lambda: state_of(child) == "t")
    box.run("code[5:7] = bytes.fromhex('eb09')")
    box.send(then)
    box.answer.set_result(True)
    return child


only_if_traced = pytest.mark.skipif(seccomp.waits_killably(), reason="Linux holds the call itself")


@only_if_traced
def test_limits_hold_while_a_thread_keeps_the_broker_waiting(tmp_path):
    with Box(tmp_path, profile(limits=Limits(memory=60 * 10**6))) as box:
        child = lead_astray(box, "while not code[256]: time.sleep(0.01)\ndata = b'x' * 10**8")
        box.until(lambda: box.breaches)
        assert box.breaches == ["max-memory"] and state_of(child) != "Z"


@only_if_traced
def test_a_process_that_keeps_the_broker_waiting_is_killed(tmp_path):
    with Box(tmp_path) as box:
        lead_astray(box, "os.waitpid(child, 0)[1], code[256]")
        assert box.receive() == {"value": [signal.SIGKILL, 1]}

"""The broker traces threads now and then. That must never leave it waiting for good.

tests/providers/test_old_linux.py runs these again where far more calls are traced.
"""

import os
import shutil
import subprocess
import sys

from pysb_kernel.broker import tree
from pysb_kernel.policy.programs import ProgramRules
from pysb_providers.linux import ptrace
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

"""The broker traces threads now and then. That must never leave it waiting for good.

tests/providers/test_old_linux.py runs these again where far more calls are traced.
"""

import shutil

from pysb_kernel.policy.programs import ProgramRules
from tests.support.confined import Box, profile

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

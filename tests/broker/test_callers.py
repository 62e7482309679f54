"""Naming the program that makes a call, from what /proc says of it."""

import mmap
import os
import subprocess
import sys
from types import SimpleNamespace

from pysb_kernel.broker.inet.callers import program_of


class AllInstalled:
    rules = SimpleNamespace(names_programs=True)

    def __init__(self):
        self.areas, self.judged = SimpleNamespace(floor=self), []

    def __contains__(self, path):
        return True

    def allows(self, action, path):
        self.judged.append(path)
        return False


def test_each_file_is_judged_once():
    access = AllInstalled()
    with open(sys.executable, "rb") as file:
        again = mmap.mmap(file.fileno(), 1, prot=mmap.PROT_READ | mmap.PROT_EXEC)
    with again:
        name = program_of(SimpleNamespace(tid=os.getpid(), is_waiting=lambda: True), access)
    assert name == "python" and len(access.judged) == len(set(access.judged))


def test_a_process_that_has_gone_has_no_name():
    with subprocess.Popen(["true"]) as gone:
        os.waitid(os.P_PID, gone.pid, os.WEXITED | os.WNOWAIT)
        assert program_of(SimpleNamespace(tid=gone.pid), AllInstalled()) == ""

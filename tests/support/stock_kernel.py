"""Runs tests on the installed stock kernel, with Yama's ptrace_scope=1, as an ordinary user.

python -m tests.support.stock_kernel tests/broker/test_files.py
"""

import os
import select
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from pysb_kernel.broker.rules import Rules
from pysb_kernel.policy.compiled import compile_rules
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected
from pysb_kernel.vm.protocol import GUEST_SCRATCH
from pysb_kernel.vm.supervisor.file_service import FileService
from pysb_kernel.vm.supervisor.fuse import RequestReader
from pysb_kernel.vm.supervisor.nodes import Nodes
from pysb_kernel.vm.supervisor.view import Places, View
from pysb_providers.floor import plan_floor
from pysb_providers.qemu.hardware import choose_hardware
from pysb_providers.qemu.initramfs import Command, write_initramfs
from pysb_providers.qemu.machine import Machine
from tests.support.users import NOBODY, REPOSITORY

_PROGRAM = """
import os, sys, time
os.dup2(3, 1); os.dup2(3, 2); os.close(3); os.chdir(sys.argv[1])
scope = open("/proc/sys/kernel/yama/ptrace_scope").read().strip()
print("Linux", os.uname().release, "ptrace_scope", scope, "uid", os.getuid(), flush=True)
import pytest
options = ["-q", "--timeout=0", "--assert=plain", "-p", "no:cacheprovider", "-p", "pytest_timeout"]
print("exit status", int(pytest.main(options + sys.argv[2:])), flush=True)
time.sleep(1)
"""


def output_of_pytest(arguments: Sequence[str]) -> Iterator[bytes]:
    (hardware,) = choose_hardware({"qemu.accelerator": "emulate"}, {"PATH": os.environ["PATH"]})
    environ = dict.fromkeys(("HOME", "TMPDIR"), GUEST_SCRATCH) | {
        "PATH": os.environ["PATH"],
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYSB_TEST_PATIENCE": "600",
    }
    argv = [sys.executable, "-B", "-c", _PROGRAM, str(REPOSITORY), *arguments]
    floor = plan_floor()
    floor = floor._replace(readable=(*floor.readable, str(REPOSITORY), "/etc"))
    floor = floor._replace(listable=(*floor.listable, "/"))
    with tempfile.TemporaryDirectory() as folder, Path(folder, "initramfs").open("wb", 0) as file:
        write_initramfs(file, hardware.kernel, Command(argv, environ, NOBODY, NOBODY))
        rules = Rules(compile_rules(Profile("tests"), Protected()))
        view = View(Places(floor, "/", folder), rules, lambda _: None)
        machine = Machine(hardware, file, resume=False)
        try:
            yield from _serve(machine, FileService(view, Nodes()))
        finally:
            machine.close()


def _serve(machine: Machine, service: FileService) -> Iterator[bytes]:
    machine.clock.recv(1)
    machine.send_time_and_seed(first=True)
    requests = RequestReader()
    while True:
        for port in select.select([machine.agent, machine.files], [], [])[0]:
            if not (data := port.recv(2**18)):
                return
            if port is machine.agent:
                yield data
            else:
                port.sendall(b"".join(map(service.answer, requests.feed(data))))


if __name__ == "__main__":
    for chunk in output_of_pytest(sys.argv[1:]):
        os.write(1, chunk)

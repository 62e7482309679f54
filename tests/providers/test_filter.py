"""The compiled seccomp filter, run by a small interpreter for both machines."""

import errno
import os
import re
import struct
from pathlib import Path

import pytest

from pysb_providers.linux.numbers import Architecture
from pysb_providers.linux.seccomp import ALLOW, NOTIFY, compile_filter, fail
from pysb_providers.syscall_rules import worker_rules

MACHINES = [Architecture("x86_64"), Architecture("aarch64")]
each_machine = pytest.mark.parametrize("machine", MACHINES, ids=["x86_64", "aarch64"])


def verdicts(machine: Architecture):
    program = list(struct.iter_unpack("HBBI", compile_filter(worker_rules(), machine)))

    def run(number: int, *args: int, abi: int = machine.audit_number) -> int:
        data = struct.pack("IIQ6Q", number, abi, 0, *args, *[0] * (6 - len(args)))
        position = word = 0
        while (step := program[position])[0] != 0x06:
            code, if_equal, otherwise, constant = step
            if code == 0x20:
                word = struct.unpack_from("I", data, constant)[0]
            elif code == 0x54:
                word &= constant
            else:
                position += if_equal if word == constant else otherwise
            position += 1
        return step[3]

    return run


@each_machine
def test_an_unknown_syscall_or_abi_is_refused(machine):
    run = verdicts(machine)
    known = {machine.numbers[name] for name in worker_rules() if name in machine.numbers}
    unknown = {*range(600), 0x40000000, 2**32 - 1} - known
    assert {run(number) for number in unknown} == {fail(errno.ENOSYS)}
    assert run(machine.numbers["read"], abi=0x40000003) == fail(errno.ENOSYS)


CASES = [
    ("read", (), ALLOW),
    ("openat", (0, 0, os.O_RDONLY), NOTIFY),
    ("openat", (0, 0, os.O_PATH), ALLOW),
    ("openat", (0, 0, os.O_PATH << 32), NOTIFY),
    ("clone", (0x3D0F00,), ALLOW),
    ("clone", (17,), NOTIFY),
    ("clone", (0x10000000 | 0x10000,), fail(errno.EPERM)),
    ("fcntl", (0, 1030), ALLOW),
    ("fcntl", (0, 1040), fail(errno.EINVAL)),  # F_SETDELEG, which is a lease by another name
    ("ioctl", (0, 0x5413), ALLOW),
    ("fcntl", (3, 6), ALLOW),
    ("fcntl", (870, 6), NOTIFY),
    ("fcntl", (870, 1040), fail(errno.EINVAL)),
    ("ioctl", (0, 0x5412 | 1 << 32), NOTIFY),
    ("sendmsg", (3, 0, 0), ALLOW),
    ("sendmsg", (3, 0, 0x20000000), NOTIFY),
    ("prlimit64", (0,), ALLOW),
    ("prlimit64", (1,), NOTIFY),
]


@each_machine
def test_arguments_are_judged_as_the_kernel_reads_them(machine):
    run = verdicts(machine)
    assert [(name, args, run(machine.numbers[name], *args)) for name, args, _ in CASES] == CASES


def test_every_rule_names_a_real_syscall():
    assert worker_rules().keys() <= MACHINES[0].numbers.keys() | MACHINES[1].numbers.keys()


@pytest.mark.parametrize(
    ("machine", "header"),
    [(MACHINES[0], "x86_64-linux-gnu/asm/unistd_64.h"), (MACHINES[1], "asm-generic/unistd.h")],
)
def test_the_numbers_are_those_of_linuxs_headers(machine, header):
    text = Path("/usr/include", header).read_text()
    defined = re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", text)
    shared = {name: int(number) for name, number in defined if name in machine.numbers}
    assert len(shared) > 290 and shared.items() <= machine.numbers.items()


def test_the_manual_accounts_for_every_syscall_that_is_not_simply_allowed():
    page = (Path(__file__).parents[2] / "docs/syscalls.md").read_text()
    special = {name for name, rule in worker_rules().items() if tuple(rule) != (ALLOW,)}
    assert special - set(re.findall(r"`(\w+)`", page)) == set()

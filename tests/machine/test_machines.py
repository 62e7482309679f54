"""Other kernels than the running one, under QEMU's emulation.

PYSB_TEST_OLD_KERNEL names the image of a Linux from 5.14 to 5.18, and PYSB_TEST_KERNEL_5_10 that
of Debian 11, from its package linux-image-cloud-amd64. The rest use the kernel in /boot.
"""

import os
from pathlib import Path

import pytest

from pysb_providers.qemu.parts import find_kernel
from tests.support.machine import make_disk, run_in_machine

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

OPTIONS = ("-v", "--color=no", "--tb=short", "-p", "no:cacheprovider", "-m", "not slow")
#: An emulated processor would do nothing but handle signals that came as fast as on a real one.
ENVIRON = {"PYSB_TEST_SLOWNESS": "20", "PYSB_CONFORMANCE": "landlock"}
SIGNALS = ("tests/broker/test_signals.py", "tests/broker/test_asking.py")
CONFINEMENT = (
    "tests/broker/test_files.py::test_a_file_is_read_only_while_the_profile_exposes_it",
    "tests/broker/test_files.py::test_nothing_outside_the_writable_grant_changes",
    "tests/broker/test_side_doors.py::test_only_the_workers_running_processes_can_be_reached",
)
#: Linux 5.10 has neither Landlock nor an answer that is a descriptor. These stand in for them.
STAND_INS = {
    "providers/pysb_providers/linux/landlock.py": """
abi_version, restrict = lambda: 1, lambda *_: None
""",
    "providers/pysb_providers/linux/traced_calls.py": """
def _hold_first(call, fd, give=TracedCall.succeed_with, **options):
    call.hold()
    give(call, fd, **options)
TracedCall.succeed_with = _hold_first
""",
}


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    yield (disk := make_disk(tmp_path_factory.mktemp("machine")))
    disk.unlink()


def kernel_from(variable: str) -> Path:
    return Path(os.environ.get(variable) or pytest.skip(f"{variable} is not set"))


def passes(kernel, disk, module, *tests):
    status, output = run_in_machine(kernel, disk, "-m", module, *OPTIONS, *tests, environ=ENVIRON)
    print(output)
    assert status == 0


def test_limits_hold_with_a_real_cgroup(disk):
    tests = ("tests/machine/cgroup_cases.py", "tests/broker/test_limits.py")
    passes(find_kernel().image, disk, "pytest", *tests, "-k", "cgroup or max_memory or processes")


def test_linux_5_10_is_refused_with_the_cure(request):
    kernel = kernel_from("PYSB_TEST_KERNEL_5_10")
    program = "from pysb_providers.registry import find_provider; find_provider('landlock')"
    status, output = run_in_machine(kernel, request.getfixturevalue("disk"), "-c", program)
    assert status == 1 and "refuses Landlock" in output and "Use Linux 5.14 or later" in output


def test_the_broker_works_on_linux_5_10_with_stand_ins_for_what_5_14_added(tmp_path):
    """Its seccomp waits as that of 5.14 to 5.18 does."""
    kernel = kernel_from("PYSB_TEST_KERNEL_5_10")
    disk = make_disk(tmp_path, STAND_INS)
    tests = (*SIGNALS, *CONFINEMENT, "tests/machine/cgroup_cases.py")
    # A link in /proc is checked against the inode number in fdinfo, which came with Linux 5.14.
    passes(kernel, disk, "pytest", *tests, "--deselect", f"{CONFINEMENT[-1]}[descriptor]")
    disk.unlink()


def test_the_installed_kernel_with_the_answers_of_5_15(disk):
    passes(find_kernel().image, disk, "tests.support.old_linux", *SIGNALS, *CONFINEMENT)


def test_a_kernel_from_5_14_to_5_18(request):
    kernel = kernel_from("PYSB_TEST_OLD_KERNEL")
    passes(kernel, request.getfixturevalue("disk"), "pytest", *SIGNALS, *CONFINEMENT)

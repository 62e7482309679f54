"""Linux 5.14 to 5.18, by this kernel made to answer as they do. tests/machine/ boots real ones."""

import subprocess
import sys

import pytest

from tests.providers.test_provider import refusal_under
from tests.support.conformance import SUITE
from tests.support.users import REPOSITORY

_OLD = "from tests.support.old_linux import *\npretend({})\n"
_UNAME = "import os; os.uname = lambda: os.uname_result(['', '', {!r}, '', {!r}])\n"


def run_tests(*arguments):
    command = [sys.executable, "-m", "tests.support.old_linux", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run([*command, *arguments], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_signals_repeat_nothing_and_native_code_is_confined():
    run_tests(
        "tests/broker/test_signals.py",
        "tests/broker/test_tracing.py",
        "tests/broker/test_side_doors.py::test_only_the_workers_running_processes_can_be_reached",
        "tests/broker/test_side_doors.py::test_a_unix_socket_of_the_hosts_gets_nothing",
        "tests/broker/test_files.py::test_a_file_is_read_only_while_the_profile_exposes_it",
        "tests/broker/test_files.py::test_nothing_outside_the_writable_grant_changes",
    )


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("provider", ["landlock", "bwrap"])
def test_the_conformance_suite_passes(provider, monkeypatch):
    monkeypatch.setenv("PYSB_CONFORMANCE", provider)
    run_tests("-m", "not slow", *SUITE)


@pytest.mark.parametrize(
    ("prelude", "words"),
    [
        (_OLD.format("ptrace=[fail(errno.EPERM)]"), "without ptrace. Allow it in the container's"),
        (_OLD.format("") + _UNAME.format("5.13.0-52", "x86_64"), "Use Linux 5.14 or later"),
        (_OLD.format("") + _UNAME.format("5.15.0-91", "aarch64"), "aarch64. Use Linux 5.19"),
    ],
    ids=["no ptrace", "5.13", "aarch64"],
)
def test_what_it_cannot_do_is_refused_with_the_cure(prelude, words, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    assert words in refusal_under(prelude, "landlock")

"""Code that has taken over QEMU. Python stands in for it, in the same jail."""

import ctypes
import mmap
import os
import socket
from pathlib import Path

import pytest

from pysb_providers.qemu.jail import jailed
from pysb_providers.qemu.parts import find_qemu


def native(name, *arguments):
    if getattr(ctypes.CDLL(None), name)(*arguments) < 0:
        raise OSError(name)


def map_shared(path):
    mmap.mmap(os.open(path, os.O_RDWR), 0)


ATTEMPTS = {
    "read a file": lambda given, other: other.read_bytes(),
    "list a folder": lambda given, other: os.listdir(other.parent),
    "create a file": lambda given, other: other.with_name("new").touch(),
    "write its own kernel": lambda given, other: map_shared(given),
    "empty its own kernel": lambda given, other: os.open(given, os.O_RDONLY | os.O_TRUNC),
    "change a mode": lambda given, other: os.fchmod(os.open(given, os.O_RDONLY), 0o777),
    "change a time": lambda given, other: os.utime(other, (0, 0)),
    "remove a file": lambda given, other: other.unlink(),
    "make an Internet socket": lambda given, other: socket.socket(),
    "make a Unix socket": lambda given, other: socket.socket(socket.AF_UNIX),
    "start a process": lambda given, other: os.fork() or os._exit(0),
    "signal the host": lambda given, other: os.kill(HOST, 0),
    "signal a thread of the host": lambda given, other: native("tgkill", HOST, HOST, 0),
    "read the host's environment": lambda given, other: Path(f"/proc/{HOST}/environ").read_bytes(),
    "outlive the host": lambda given, other: native("prctl", 1, 0, 0, 0, 0),
}
HOST = os.getpid()


def succeeds(attempt, enter, given, other) -> bool:
    if not (child := os.fork()):
        status = 2
        try:
            enter()
            assert given.read_text() == "kernel"
            try:
                attempt(given, other)
                status = 0
            except OSError:
                status = 1
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, 1)
    return status == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("case", ATTEMPTS)
def test_qemu_cannot(tmp_path, case):
    given, other = tmp_path / "kernel", tmp_path / "other"
    for path in (given, other):
        path.write_text(path.name)
    jail = jailed(find_qemu(os.environ), [given], kvm=False)
    assert not succeeds(ATTEMPTS[case], jail, given, other)
    assert succeeds(ATTEMPTS[case], lambda: None, given, other)

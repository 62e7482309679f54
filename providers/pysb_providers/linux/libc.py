"""The syscalls that Python's standard library does not offer."""

from __future__ import annotations

import ctypes
import fcntl
import os
import struct

from pysb_providers.linux.numbers import native

TYPE_CHECKING = False  # The reaper imports this module, and little else.
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x1000

CAP_DAC_OVERRIDE = 1

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

_MFD_CLOEXEC = 1
_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)

_raw_syscall = ctypes.CDLL(None, use_errno=True).syscall
_raw_syscall.restype = ctypes.c_long
_NUMBERS = native().numbers


def syscall(name: str, *args: object) -> int:
    """Make a syscall without holding the GIL. Unlike `os`, it does not retry after a signal."""
    # ctypes would pass a Python int as a C int, and leave the register's upper half to chance.
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args]
    result: int = _raw_syscall(_NUMBERS[name], *words)
    if result < 0:
        raise last_error()
    return result


def last_error() -> OSError:
    code = ctypes.get_errno()
    return OSError(code, os.strerror(code))


def prctl(option: int, value: int) -> None:
    syscall("prctl", option, value, 0, 0, 0)


def drop_capabilities(kept: Iterable[int] = ()) -> None:
    """Give up all others for good. Under no_new_privs, not even root regains one by exec."""
    bits = sum(1 << number for number in kept)
    syscall("capset", _CAPABILITY_HEADER, struct.pack("6I", bits, bits, 0, 0, 0, 0))


def use_only_capabilities(kept: Iterable[int]) -> None:
    """Switch off all capabilities but those `kept`, which must be numbered below 32."""
    sets = ctypes.create_string_buffer(24)
    syscall("capget", _CAPABILITY_HEADER, sets)
    _, permitted, _, _, permitted_high, _ = struct.unpack("6I", sets.raw)
    effective = permitted & sum(1 << number for number in kept)
    wanted = struct.pack("6I", effective, permitted, 0, 0, permitted_high, 0)
    syscall("capset", _CAPABILITY_HEADER, wanted)


def pidfd_open(pid: int) -> int:
    """Pythons that were built against old headers, as conda's are, lack this and the next."""
    return syscall("pidfd_open", pid, 0)


def memfd_create(name: str) -> int:
    return syscall("memfd_create", name.encode(), _MFD_CLOEXEC)


def signalfd(signum: int) -> int:
    """It is readable while this signal, which must be blocked, is pending."""
    return syscall("signalfd4", -1, struct.pack("Q", 1 << (signum - 1)), 8, os.O_CLOEXEC)


def close_from(lowest: int) -> None:
    """Such a Python's `os.closerange` would also try each number in turn."""
    syscall("close_range", lowest, 2**31 - 1, 0)


def keep_only(fds: Sequence[int]) -> None:
    """Make these the descriptors 0, 1, 2 and so on, and close all others."""
    for number, copy in enumerate([fcntl.fcntl(fd, fcntl.F_DUPFD, len(fds)) for fd in fds]):
        os.dup2(copy, number)
    close_from(len(fds))

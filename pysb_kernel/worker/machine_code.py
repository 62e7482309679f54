"""Signal handlers that Python cannot provide, because they read the interrupted registers.

They are a few instructions of x86-64, so that the package needs no compiler.
"""

import ctypes
import mmap
import os
import re
import sys

IS_SUPPORTED = os.uname().machine == "x86_64" and sys.maxsize > 2**32
SA_SIGINFO, SA_ONSTACK, SA_RESTART = 0x4, 0x08000000, 0x10000000
_RT_SIGACTION, _MASK_BYTES = 13, 8

libc = ctypes.CDLL(None, use_errno=True)
_syscall, _mmap, _mprotect = libc.syscall, libc.mmap, libc.mprotect
_mmap.restype = ctypes.c_long


class Action(ctypes.Structure):
    """Linux's `struct sigaction`, which is not libc's."""

    _fields_ = [(name, ctypes.c_ulong) for name in ("handler", "flags", "restorer", "mask")]


def swap_action(signum: int, action: Action | None = None) -> Action:
    """Return the signal's action, and replace it if one is given."""
    before, after = Action(), None if action is None else ctypes.byref(action)
    syscall(_RT_SIGACTION, signum, after, ctypes.byref(before), _MASK_BYTES)
    return before


def syscall(*arguments: object) -> int:
    return checked(_syscall(*words(*arguments)))


def words(*arguments: object) -> list[object]:
    return [ctypes.c_long(one) if isinstance(one, int) else one for one in arguments]


def checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def load(listing: str, **addresses: int) -> int:
    """Map a listing's bytes for good, with each `{name}` filled in, and return their address."""
    spelt = {name: address.to_bytes(8, "little").hex() for name, address in addresses.items()}
    code = bytes.fromhex(re.sub(";.*", "", listing).format(**spelt))
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    start = checked(_mmap(*words(0, len(code), mmap.PROT_WRITE, flags, -1, 0)))
    ctypes.memmove(start, code, len(code))
    checked(_mprotect(*words(start, len(code), mmap.PROT_READ | mmap.PROT_EXEC)))
    return start

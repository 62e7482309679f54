"""Just enough of ptrace to change the arguments of a call that is about to be restarted."""

import ctypes
import os
from collections.abc import Mapping

from pysb_providers.linux.libc import syscall

_DETACH, _GET_REGISTERS, _SET_REGISTERS, _SEIZE, _INTERRUPT = 17, 0x4204, 0x4205, 0x4206, 0x4207
_GENERAL_REGISTERS = 1
#: How many registers there are, which is the stack pointer, and which hold a call's arguments.
_COUNT, _STACK, _ARGUMENTS = {
    "x86_64": (27, 19, (14, 13, 12, 7, 9, 8)),
    "aarch64": (34, 31, (0, 1, 2, 3, 4, 5)),
}[os.uname().machine]


def stop(tid: int) -> None:
    """Have this thread stop before it next runs code of its own."""
    syscall("ptrace", _SEIZE, tid, 0, 0)
    syscall("ptrace", _INTERRUPT, tid, 0, 0)


def release(tid: int) -> None:
    syscall("ptrace", _DETACH, tid, 0, 0)


class Registers:
    def __init__(self, tid: int) -> None:
        """Raises ProcessLookupError until the thread has stopped."""
        self._tid, self._values = tid, (ctypes.c_uint64 * _COUNT)()
        self._vector = (ctypes.c_size_t * 2)(ctypes.addressof(self._values), 8 * _COUNT)
        syscall("ptrace", _GET_REGISTERS, tid, _GENERAL_REGISTERS, self._vector)
        self.stack: int = self._values[_STACK]

    def set_arguments(self, arguments: Mapping[int, int]) -> None:
        for index, value in arguments.items():
            self._values[_ARGUMENTS[index]] = value
        syscall("ptrace", _SET_REGISTERS, self._tid, _GENERAL_REGISTERS, self._vector)

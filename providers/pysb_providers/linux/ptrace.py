"""Just enough of ptrace to change a call's arguments or result, and to put off a signal."""

import _thread
import ctypes
import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress

from pysb_providers.linux.libc import syscall

_DETACH, _GET_REGISTERS, _SET_REGISTERS, _SEIZE, _INTERRUPT = 17, 0x4204, 0x4205, 0x4206, 0x4207
_CONTINUE, _GET_SIGNAL, _LISTEN, _GET_MASK, _SET_MASK = 7, 0x4202, 0x4208, 0x420A, 0x420B
_GENERAL_REGISTERS, _EVENT_STOP, _SIGTRAP = 1, 128, 5
_RAX, _ORIGINAL_RAX, _RIP = 10, 15, 16
#: How many registers there are, which is the stack pointer, and which hold a call's arguments.
_COUNT, _STACK, _ARGUMENTS = {
    "x86_64": (27, 19, (14, 13, 12, 7, 9, 8)),
    "aarch64": (34, 31, (0, 1, 2, 3, 4, 5)),
}[os.uname().machine]
_STUCK_SECONDS = 0.01

_seized: set[int] = set()


def seize(tid: int) -> None:
    """From now on, this thread stops before it gets a signal."""
    (done := _thread.allocate_lock()).acquire()
    if next(_siblings(tid), None):  # Hundreds may be traced, so the first must do.
        with open(f"/proc/{tid}/status", "rb") as status:  # An exec ends `tid`, but not this.
            process = int(status.read().partition(b"\nTgid:")[2].split()[0])
        try:
            _thread.start_new_thread(_reap_until, (done, process))
        except RuntimeError:
            raise OSError(errno.EAGAIN, "") from None
    try:
        syscall("ptrace", _SEIZE, tid, 0, 0)
    finally:
        done.release()
    _seized.add(tid)


def _siblings(tid: int) -> Iterator[int]:
    """The traced threads of its process. Those that have ended are forgotten on the way."""
    for one in list(_seized):
        if os.path.exists(f"/proc/{tid}/task/{one}"):
            yield one
        elif not os.path.exists(f"/proc/{one}"):
            _seized.discard(one)


def _reap_until(done: _thread.LockType, process: int) -> None:
    """Seizing waits for an exec in that process, and the exec for its traced threads' reaping."""
    while not done.acquire(timeout=_STUCK_SECONDS):
        for tid in _siblings(process):
            with suppress(ChildProcessError):
                os.waitpid(tid, os.WNOHANG)


def interrupt(tid: int) -> None:
    """Have it stop before it next runs code of its own."""
    syscall("ptrace", _INTERRUPT, tid, 0, 0)


def stop_signal(tid: int) -> int:
    """The signal that it has stopped for, or 0, or -1 if its whole process is stopped.

    Raises ProcessLookupError while it runs.
    """
    info = (ctypes.c_int * 32)()
    syscall("ptrace", _GET_SIGNAL, tid, 0, info)
    return int(info[0] if info[2] >> 8 != _EVENT_STOP else -(info[0] != _SIGTRAP))


def resume(tid: int, signum: int) -> None:
    """Let it go on, with what `stop_signal` gave. In a stopped process it waits for SIGCONT."""
    syscall("ptrace", _LISTEN if signum < 0 else _CONTINUE, tid, 0, max(0, signum))


def exchange_mask(tid: int, blocked: int) -> int:
    old = (ctypes.c_uint64 * 1)()
    syscall("ptrace", _GET_MASK, tid, 8, old)
    syscall("ptrace", _SET_MASK, tid, 8, blocked.to_bytes(8, "little"))
    return int(old[0])


def release(tid: int, signum: int = 0) -> None:
    syscall("ptrace", _DETACH, tid, 0, signum)
    _seized.discard(tid)


class Registers:
    def __init__(self, tid: int) -> None:
        """Raises ProcessLookupError until the thread has stopped."""
        self._tid, self._values = tid, (ctypes.c_uint64 * _COUNT)()
        self._vector = (ctypes.c_size_t * 2)(ctypes.addressof(self._values), 8 * _COUNT)
        syscall("ptrace", _GET_REGISTERS, tid, _GENERAL_REGISTERS, self._vector)
        self.stack: int = self._values[_STACK]

    def go_to(self, address: int, result: int, arguments: Mapping[int, int]) -> None:
        """On x86-64: go on there, and keep Linux from restarting the call by itself."""
        self._values[_RIP], self._values[_RAX], self._values[_ORIGINAL_RAX] = address, result, -1
        self.set_arguments(arguments)

    def set_arguments(self, arguments: Mapping[int, int]) -> None:
        for index, value in arguments.items():
            self._values[_ARGUMENTS[index]] = value
        syscall("ptrace", _SET_REGISTERS, self._tid, _GENERAL_REGISTERS, self._vector)

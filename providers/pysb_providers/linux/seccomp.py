"""Compiles a table of syscall rules to a seccomp filter, and installs it."""

import ctypes
import errno
import struct
from collections.abc import Mapping, Sequence

from pysb_providers.linux.libc import syscall
from pysb_providers.linux.numbers import Architecture, native

ALLOW = 0x7FFF0000
NOTIFY = 0x7FC00000
NEW_LISTENER = 1 << 3

_WAIT_KILLABLE_RECV = 1 << 5
_SET_MODE_FILTER = 1
_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16
_WHOLE = 0xFFFFFFFF
_instruction = struct.Struct("HBBI").pack


class When:
    """Take `action` if the masked low 32 bits of an argument equal `value`."""

    def __init__(self, argument: int, value: int, action: int, *, mask: int = _WHOLE) -> None:
        self.argument, self.value, self.action, self.mask = argument, value, action, mask


class Unless(When):
    """Take `action` if they differ."""


#: Cases that are tried in order, and last the action to take if none fits.
Rule = Sequence[When | int]


def fail(code: int) -> int:
    """The action that returns this errno without running the syscall."""
    return 0x00050000 | code


def compile_filter(rules: Mapping[str, Rule], architecture: Architecture) -> bytes:
    """A syscall with no rule, or made through another ABI, fails as if the kernel lacked it."""
    refuse = _instruction(_RETURN, 0, 0, fail(errno.ENOSYS))
    program = [
        _instruction(_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        _instruction(_JUMP_IF_EQUAL, 1, 0, architecture.audit_number),
        refuse,
        _instruction(_LOAD, 0, 0, _NUMBER_OFFSET),
    ]
    for name, rule in rules.items():
        if name in architecture.numbers:
            body = [instruction for case in rule for instruction in _compile_case(case)]
            program.append(_instruction(_JUMP_IF_EQUAL, 0, len(body), architecture.numbers[name]))
            program += body
    return b"".join([*program, refuse])


def _compile_case(case: When | int) -> list[bytes]:
    if isinstance(case, int):
        return [_instruction(_RETURN, 0, 0, case)]
    return [
        _instruction(_LOAD, 0, 0, _ARGUMENTS_OFFSET + 8 * case.argument),
        *([] if case.mask == _WHOLE else [_instruction(_AND, 0, 0, case.mask)]),
        _instruction(_JUMP_IF_EQUAL, *((1, 0) if isinstance(case, Unless) else (0, 1)), case.value),
        _instruction(_RETURN, 0, 0, case.action),
    ]


def install(rules: Mapping[str, Rule], *, listen: bool) -> int:
    """Filter this thread and all that it starts. With `listen`, return the listener."""
    code = ctypes.create_string_buffer(compile_filter(rules, native()))
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    # Without the second flag, a signal restarts a call that the broker has already performed.
    flags = NEW_LISTENER | _WAIT_KILLABLE_RECV * waits_killably() if listen else 0
    return syscall("seccomp", _SET_MODE_FILTER, flags, program)


def waits_killably() -> bool:
    """Whether only SIGKILL can end a call's wait for the listener, as from Linux 5.19.

    Raises OSError if a filter cannot have a listener at all.
    """
    for flag in (_WAIT_KILLABLE_RECV, 0):
        try:
            syscall("seccomp", _SET_MODE_FILTER, NEW_LISTENER | flag, None)
        except OSError as error:
            # The flags are checked first, so the complaint about the missing program is a yes.
            if error.errno == errno.EFAULT:
                break
            if not flag or error.errno != errno.EINVAL:
                raise
    return bool(flag)

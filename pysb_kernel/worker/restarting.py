"""Keeps a cell's signal handlers from failing `mkdir`, `rename` and their like with EINTR.

A call that waits for the broker can be interrupted, where the real one cannot. `SA_RESTART` has
Linux repeat it, but also repeats a blocked `read`, so that Python's handler would never run. So
a handler gets that flag, and a prologue that makes the calls which really block fail as before.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import functools
import signal
from contextlib import AbstractContextManager, suppress
from typing import Any

from pysb_kernel.worker import machine_code
from pysb_kernel.worker.machine_code import SA_RESTART, SA_SIGINFO, swap_action

# Those that block and that SA_RESTART repeats. The broker ends a waiting `connect` itself.
_BLOCKING = {
    "read": 0, "write": 1, "ioctl": 16, "readv": 19, "writev": 20, "sendfile": 40, "accept": 43,
    "sendto": 44, "recvfrom": 45, "sendmsg": 46, "recvmsg": 47, "wait4": 61, "fcntl": 72,
    "flock": 73, "futex": 202, "waitid": 247, "splice": 275, "tee": 276, "vmsplice": 278,
    "accept4": 288, "recvmmsg": 299, "sendmmsg": 307, "preadv2": 327, "pwritev2": 328,
    "futex_waitv": 449, "futex_wait": 455,
}  # fmt: skip
_BLOCKING_BITS = ctypes.create_string_buffer(
    sum(1 << number for number in _BLOCKING.values()).to_bytes(64, "little")
)
# rdx points to the interrupted registers: rdi at 104, rsi 112, rax 144, rcx 152, rip 168.
_PROLOGUE = """
4c 8b 8a a8 00 00 00              ;       mov  r9, [rdx+168]
66 41 81 39 0f 05                 ;       cmp  word [r9], 0x050f   is it at a `syscall`,
75 74                             ;       jne  done
49 83 c1 02                       ;       add  r9, 2
4c 3b 8a 98 00 00 00              ;       cmp  r9, [rdx+152]       which has run once
75 67                             ;       jne  done
48 8b 8a 90 00 00 00              ;       mov  rcx, [rdx+144]
48 81 f9 00 02 00 00              ;       cmp  rcx, 512
73 57                             ;       jae  done
49 b8 {blocking}                  ;       mov  r8, blocking
49 0f a3 08                       ;       bt   [r8], rcx           and is one that blocks,
72 35                             ;       jc   fail
81 f9 01 01 00 00                 ;       cmp  ecx, SYS_openat     or opens
75 3f                             ;       jne  done
57 56 52                          ;       push rdi, rsi, rdx
48 8b 7a 68                       ;       mov  rdi, [rdx+104]
48 8b 72 70                       ;       mov  rsi, [rdx+112]
48 8d 94 24 70 ff ff ff           ;       lea  rdx, [rsp-144]
45 31 d2                          ;       xor  r10d, r10d
44 89 52 18                       ;       mov  [rdx+st_mode], r10d
b8 06 01 00 00                    ;       mov  eax, SYS_newfstatat
0f 05                             ;       syscall
8a 42 19                          ;       mov  al, [rdx+st_mode+1]
5a 5e 5f                          ;       pop  rdx, rsi, rdi
24 f0                             ;       and  al, S_IFMT >> 8
3c 10                             ;       cmp  al, S_IFIFO >> 8    a FIFO?
75 12                             ;       jne  done
4c 89 8a a8 00 00 00              ; fail: mov  [rdx+168], r9       then step past it,
48 c7 82 90 00 00 00 fc ff ff ff  ;       mov  qword [rdx+144], -4 with EINTR
48 b8 {handler}                   ; done: mov  rax, handler
ff e0                             ;       jmp  rax
"""
# The host's own. They end the cell, and libraries chain to their handlers with no registers.
_LEFT_ALONE = (signal.SIGINT, signal.SIGXCPU)


def install(kernel_work: AbstractContextManager[None]) -> None:
    if not machine_code.IS_SUPPORTED:
        return
    set_handler, set_interrupting = _signal.signal, _signal.siginterrupt

    def adjust(signum: int, *, interrupts: bool) -> None:
        if signum in _LEFT_ALONE or not callable(_signal.getsignal(signum)):
            return
        with kernel_work, suppress(OSError):  # A system may forbid new executable memory.
            action = swap_action(signum)
            action.handler = _with_prologue(pythons) if interrupts else pythons
            action.flags |= SA_RESTART | SA_SIGINFO
            swap_action(signum, action)

    @functools.wraps(set_handler)
    def handle(signalnum: int, handler: Any, /) -> Any:
        before = set_handler(signalnum, handler)
        adjust(signalnum, interrupts=True)
        return before

    @functools.wraps(set_interrupting)
    def siginterrupt(signalnum: int, flag: int, /) -> None:
        set_interrupting(signalnum, flag)
        adjust(signalnum, interrupts=bool(flag))

    pythons = swap_action(signal.SIGXCPU).handler  # One C function serves every Python handler.
    _signal.signal = handle
    _signal.siginterrupt = signal.siginterrupt = siginterrupt


@functools.cache
def _with_prologue(handler: int) -> int:
    return machine_code.load(_PROLOGUE, blocking=ctypes.addressof(_BLOCKING_BITS), handler=handler)

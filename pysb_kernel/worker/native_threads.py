"""Carries the idle threads of native libraries, such as polars and DuckDB, into a forked copy.

A fork copies every thread's stack, but not its registers. So a signal handler holds each thread
while we fork, which leaves the registers on its stack. The copy then starts a thread on each
stack that returns from the handler, and goes back to its wait.
"""

import ctypes
import functools
import operator
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pysb_kernel.worker import machine_code
from pysb_kernel.worker.machine_code import Action, checked, libc, swap_action, syscall, words

IDLE_SECONDS = 5
_HOLD_SECONDS = 20  # A thread goes on after this, in case we wait for it ourselves.
_MAX_THREADS = 16_384
_SIGSETXID = 33  # glibc's own signal, which no thread can block.
_TID_OFFSET = 0x2D0  # in glibc's `struct pthread`, at which a thread's TLS register points
_CLONE, _FUTEX, _TGKILL, _FUTEX_WAKE = 56, 202, 234, 129
_AS_FORK, _AS_PTHREAD_CREATE, _CLONE_PARENT = 0x1200011, 0x3D0F00, 0x8000
# ZeroMQ's sockets serve only the process that made them, and these would take its messages.
_ZEROMQ = "ZMQbg"
# This sees the new pid and starts threads on the same locks, where the old ones would interfere.
_SELF_RESTARTING = {"numexpr"}
_DISPENSABLE = (_ZEROMQ, "jemalloc")
_HAVE_POOLS = {"polars", "duckdb", "jax", "onnxruntime", "numba", "tokenizers", "grpc"}

# rdx points to the interrupted registers: rax at 144, rip at 168.
_HOLD = """
48 bf {table}               ;       mov  rdi, table
48 8b 82 a8 00 00 00        ;       mov  rax, [rdx+168]
66 81 38 0f 05              ;       cmp  word [rax], 0x050f   is it in a call to be repeated,
74 0f                       ;       je   idle
48 83 ba 90 00 00 00 fc     ;       cmp  qword [rdx+144], -4  or one that ended with EINTR?
74 05                       ;       je   idle
48 89 47 18                 ;       mov  [rdi+busy_at], rax   a busy thread may have malloc's lock
c3                          ;       ret
8b 1f                       ; idle: mov  ebx, [rdi+round]
b8 10 00 00 00              ;       mov  eax, 16
f0 0f c1 47 04              ;       lock xadd [rdi+used], eax
48 89 54 07 20              ;       mov  [rdi+rax+held], rdx
64 48 8b 0c 25 00 00 00 00  ;       mov  rcx, fs:0
48 89 4c 07 28              ;       mov  [rdi+rax+held+8], rcx
be 80 00 00 00              ;       mov  esi, FUTEX_WAIT_PRIVATE
89 da                       ;       mov  edx, ebx
4c 8d 57 08                 ;       lea  r10, [rdi+timeout]
b8 ca 00 00 00              ; wait: mov  eax, SYS_futex
0f 05                       ;       syscall
83 f8 92                    ;       cmp  eax, -ETIMEDOUT
74 04                       ;       je   done
3b 1f                       ;       cmp  ebx, [rdi+round]
74 f0                       ;       je   wait
c3                          ; done: ret
"""
_RESUME = """
48 89 fc                    ;       mov  rsp, rdi
b8 0f 00 00 00              ;       mov  eax, SYS_rt_sigreturn
0f 05                       ;       syscall
"""


class _Table(ctypes.Structure):
    _fields_ = (
        ("round", ctypes.c_uint),
        ("used", ctypes.c_uint),  # bytes of `held`
        ("timeout", ctypes.c_long * 2),
        ("busy_at", ctypes.c_ulong),
        ("held", ctypes.c_ulong * 2 * (2 * _MAX_THREADS)),  # saved registers, and TLS
    )


def running() -> set[int]:
    """The threads that Python did not start."""
    pythons = [t for t in threading.enumerate() if not isinstance(t, threading._DummyThread)]
    # The main thread's `native_id` may be the one from before a fork.
    known = {os.getpid(), *(thread.native_id for thread in pythons)}
    return {tid for tid in map(int, os.listdir("/proc/self/task")) if tid not in known}


def has_zeromq() -> bool:
    return any(_name_of(tid).startswith(_ZEROMQ) for tid in running())


def can_be_carried() -> bool:
    return machine_code.IS_SUPPORTED and _tid(threading.get_ident()) == threading.get_native_id()


def require_fork_safe() -> None:
    """Where threads cannot be carried, refuse a copy that would wait for them for ever."""
    if running():
        time.sleep(0.05)  # Those that have just been told to end are listed a moment longer.
    names = {name for name in map(_name_of, running()) if not name.startswith(_DISPENSABLE)}
    loaded = sys.modules.keys() & _HAVE_POOLS
    # The threads of those that start new ones cannot be told from others here.
    if names and (loaded or not sys.modules.keys() & {"pyarrow", *_SELF_RESTARTING}):
        raise OSError(
            f"The worker cannot be copied: it has threads of {', '.join(sorted(loaded or names))}, "
            "which are copied only on x86-64 with glibc. Use state: shared and checkpoint: false."
        )


class Carrier:
    def __init__(self) -> None:
        self._table = _Table(timeout=(_HOLD_SECONDS, 0))
        self._hold = machine_code.load(_HOLD, table=ctypes.addressof(self._table))
        self._resume = machine_code.load(_RESUME)
        self._carried: list[tuple[int, int]] = []

    def fork(self, patience: float | None, plain_fork: Callable[[], int]) -> int:
        start = time.monotonic()
        with self._holding():
            held = self._wait_until_held(patience or IDLE_SECONDS)
            in_python = sys._current_frames().keys()  # A fork deletes their frames.
            carried = [
                (registers, tls)
                for tid, (registers, tls) in held.items()
                if tls not in in_python and not _stays_behind(tid, registers)
            ]
            pid = fork_without_libc() if held else plain_fork()
        if pid == 0:
            if time.monotonic() - start > _HOLD_SECONDS:
                os._exit(1)  # Some thread may have gone on, and written over its registers.
            self._carried = carried
        return pid

    def revive(self) -> None:
        """Call this once the original has stopped, since the two share descriptors."""
        while self._carried:
            registers, tls = self._carried.pop()
            stack, tid = registers - 64, tls + _TID_OFFSET
            start = words(self._resume, stack, _AS_PTHREAD_CREATE, registers, tid, tls, tid)
            checked(libc.clone(*start))

    @contextmanager
    def _holding(self) -> Iterator[None]:
        table = self._table
        ctypes.memset(table.held, 0, table.used)
        table.used = table.busy_at = 0
        action = swap_action(signal.SIGXCPU)  # for its restorer
        action.handler, action.mask = self._hold, -1
        action.flags |= machine_code.SA_SIGINFO | machine_code.SA_ONSTACK | machine_code.SA_RESTART
        before = swap_action(_SIGSETXID, action)
        try:
            yield
        finally:
            swap_action(_SIGSETXID, Action(signal.SIG_IGN))  # This drops those still pending.
            swap_action(_SIGSETXID, before)
            table.round += 1
            syscall(_FUTEX, ctypes.byref(table), _FUTEX_WAKE, _MAX_THREADS)

    def _wait_until_held(self, patience: float) -> dict[int, tuple[int, int]]:
        table, deadline = self._table, time.monotonic() + patience
        seen: set[int] = set()
        places: set[int] = set()
        while True:
            held = {_tid(tls): (at, tls) for at, tls in table.held[: table.used // 16] if tls}
            if not (free := running() - held.keys()):
                return held
            if time.monotonic() > deadline:
                owners = ", ".join(sorted({_owner(tid, places) for tid in free}))
                raise OSError(
                    f"The worker cannot be copied: threads of {owners} are still at work after "
                    f"{patience:g} s. Stop that work, or wait for it."
                )
            for tid in free & seen:  # A thread of Python's looks native while it starts or ends.
                with suppress(ProcessLookupError, PermissionError):
                    syscall(_TGKILL, os.getpid(), tid, _SIGSETXID)
            time.sleep(0.002 if seen else 0.0005)
            seen = free
            places.add(table.busy_at)


def fork_without_libc() -> int:
    """Make a sibling. libc's `fork` would free the other threads' stacks and reset their pools."""
    python = ctypes.PyDLL(None, use_errno=True)  # Calls through it keep the GIL.
    tid = threading.get_ident() + _TID_OFFSET
    clone = functools.partial(
        python.syscall, *words(_CLONE, _AS_FORK | _CLONE_PARENT, 0, 0, tid, 0)
    )
    pids: list[int] = []
    after = map({0: python.PyOS_AfterFork_Child}.get, pids, [python.PyOS_AfterFork_Parent])
    # One call makes all three steps. Between bytecodes, the child could yield to a lost thread.
    steps: tuple[Callable[[], object], ...] = (
        python.PyOS_BeforeFork,
        functools.partial(pids.extend, map(operator.call, [clone])),
        functools.partial(list, map(operator.call, after)),
    )
    list(map(operator.call, steps))
    return checked(pids[0])


def _stays_behind(tid: int, registers: int) -> bool:
    if sys.modules.keys() & _SELF_RESTARTING:
        stack_pointer = ctypes.c_ulong.from_address(registers + 160).value
        if _owner(tid, (ctypes.c_ulong * 128).from_address(stack_pointer)) in _SELF_RESTARTING:
            return True
    return _name_of(tid).startswith(_ZEROMQ)


def _tid(tls: int) -> int:
    return ctypes.c_int.from_address(tls + _TID_OFFSET).value


def _name_of(tid: int) -> str:
    with suppress(OSError):
        return Path(f"/proc/self/task/{tid}/comm").read_text(errors="replace").strip()
    return ""


def _owner(tid: int, addresses: Iterable[int]) -> str:
    """The package whose code lies at one of these addresses, or else the thread's name."""
    found = (ctypes.c_char_p * 4)()
    for address in addresses:
        path = os.fsdecode(found[0] or b"") if libc.dladdr(*words(address), found) else ""
        if package := re.search(r"-packages/_*([^/.]+)", path):
            return package[1]
    return _name_of(tid)

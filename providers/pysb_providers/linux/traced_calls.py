"""Keeps a signal from ending a call's wait, which Linux before 5.19 cannot do by itself.

There the caller would repeat a call that has been done, or lose its result, even after an answer
that Linux has accepted. So the broker traces the thread while it acts for it. A signal then only
stops the thread, and the answer goes into its registers before any handler runs.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import errno
import os
import select
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Protocol

from pysb_providers.linux import ptrace
from pysb_providers.linux.notify import Call, Listener, as_int
from pysb_providers.linux.numbers import native

#: These are held from the start, as is an open that may change a file. Any other call is held
#: once it waits or its memory is written, and until then can be made again without harm.
_WITH_EFFECT = """
creat mkdir mkdirat mknod mknodat rmdir unlink unlinkat rename renameat renameat2 link linkat
symlink symlinkat truncate chmod fchmod fchmodat chown lchown fchown fchownat utime utimes futimesat
utimensat setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr pidfd_send_signal
socket socketpair connect bind listen accept accept4 sendto sendmsg sendmmsg recvfrom recvmsg
"""
_CHANGES = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC
_NUMBERS = native().numbers
_ALWAYS_HELD = {_NUMBERS[name] for name in _WITH_EFFECT.split() if name in _NUMBERS}
_CHECK_SECONDS, _RETURN_SECONDS = 0.02, 5.0
#: A process is killed if one call of its keeps the broker waiting for so many seconds in all.
PATIENCE = 5.0


class EventLoop(Protocol):
    def add_reader(self, fd: int, callback: Callable[[], object]) -> None: ...
    def call_later(self, seconds: float, callback: Callable[[], object]) -> object: ...


class TracedCall(Call):
    _listener: "TracingListener"

    def __init__(self, listener: "TracingListener", notification: bytearray) -> None:
        super().__init__(listener, notification)
        #: The thread, the call, the place that it returns to and its arguments.
        self.key = bytes(notification[8:12] + notification[16:])
        self._own_mask: int | None = None
        self._waited = 0.0

    def has_effect(self) -> bool:
        if self.number in (_NUMBERS["openat"], _NUMBERS["open"]):
            return bool(self.args[2 if self.number == _NUMBERS["openat"] else 1] & _CHANGES)
        is_for_group = self.number == _NUMBERS["kill"] and as_int(self.args[0]) <= 0
        return is_for_group or self.number in _ALWAYS_HELD

    def hold(self) -> None:
        if self._is_held():
            return
        if super().is_waiting():
            ptrace.seize(self.tid)
            self._listener.watch(self)
            if super().is_waiting():
                return
            self._release(lambda _: None)  # It has left the call already.
        raise ProcessLookupError(errno.ESRCH, "")

    def is_waiting(self) -> bool:
        return super().is_waiting() or (self._is_held() and self._is_alive())

    def held_signal(self) -> int:
        with suppress(ProcessLookupError):
            return max(0, ptrace.stop_signal(self.tid)) if self._is_held() else 0
        return 0

    def write(self, address: int, data: bytes) -> None:
        # A caller that had left the call might have given that memory another use.
        if self.read(address, len(data)) != data:
            self.hold()
            super().write(address, data)

    def proceed(self) -> bool:
        """Only a stopped thread can be let go, so a held one makes its call again."""
        was_held = self._is_held()
        if was_held:
            self.repeat(lambda _: {})
        elif super().proceed():
            return True
        if was_held or self.waived:
            self._listener.expect(self)
        return False

    def repeat(self, change: Callable[[int], Mapping[int, int]]) -> bool:
        self.hold()
        syscall = self._address() - 2
        self._release(lambda state: state.go_to(syscall, self.number, change(state.stack)))
        return True

    def succeed_with(self, fd: int, *, close_on_exec: bool) -> None:
        def give() -> None:
            try:
                self.succeed(self.install(fd, close_on_exec=close_on_exec))
            except OSError as error:
                self.fail(error.errno or errno.EMFILE)

        if self._is_held():
            self._listener.as_tracer(give)
        else:
            super().succeed_with(fd, close_on_exec=close_on_exec)

    def check(self) -> None:
        """Pass on a signal that runs no code of the thread's, which is then back in its call."""
        if super().is_waiting():  # Hundreds may, and reading /proc for each would starve the loop.
            return
        if not self._is_alive():
            del self._listener.held[self.tid]
            return
        with suppress(FileNotFoundError, ProcessLookupError):
            signum = ptrace.stop_signal(self.tid)
            if signum <= 0 or not int(self.status("SigCgt"), 16) >> signum - 1 & 1:
                ptrace.resume(self.tid, signum)

    def _answer(self, value: int, error: int, flags: int) -> bool:
        if not self._is_held():
            if not (is_sent := super()._answer(value, error, flags)) and not flags:
                self._listener.missed.append(self.key)
            return is_sent
        result, end = error or value, self._address()
        self._listener.as_tracer(lambda: self._release(lambda state: state.go_to(end, result, {})))
        return True

    def _add(self, fd: int, flags: int, number: int, close_on_exec: bool) -> int:
        """Only a thread in its call can take a descriptor, so it goes back with signals blocked."""
        while True:
            try:
                return super()._add(fd, flags, number, close_on_exec)
            except (FileNotFoundError, ProcessLookupError):
                if not self._is_held():
                    raise
            signum = self._stop()
            if self._own_mask is None:
                self._own_mask = ptrace.exchange_mask(self.tid, 2**64 - 1)
            ptrace.resume(self.tid, max(0, signum))  # Linux queues a blocked signal again.
            old = self.id
            while self.id == old:
                if self._wait(self._listener.take_early) and self.id == old:
                    raise ProcessLookupError(errno.ESRCH, "")  # It must not run on past a limit.
                with suppress(ProcessLookupError):  # It runs, unless SIGSTOP has come.
                    ptrace.resume(self.tid, max(0, ptrace.stop_signal(self.tid)))

    def _release(self, prepare: Callable[[ptrace.Registers], None]) -> None:
        with suppress(ProcessLookupError):
            signum = self._stop()
            prepare(ptrace.Registers(self.tid))
            if self._own_mask is not None:
                ptrace.exchange_mask(self.tid, self._own_mask)
            ptrace.release(self.tid, max(0, signum))
        self._listener.held.pop(self.tid, None)

    def _stop(self) -> int:
        ptrace.interrupt(self.tid)
        while True:
            with suppress(ProcessLookupError):
                return ptrace.stop_signal(self.tid)
            self._wait(lambda: time.sleep(min(self._waited / 8, 0.001)))

    def _wait(self, moment: Callable[[], None]) -> bool:
        """Wait for the thread, which may have been led astray. Has the worker passed a limit?"""
        began = time.monotonic()
        moment()
        is_over = self._waited > _CHECK_SECONDS and self._listener.on_delay()
        self._waited += min(time.monotonic() - began, 0.1)  # The broker may have been stopped.
        if self._waited > 0.001 and not self._is_alive():
            raise ProcessLookupError(errno.ESRCH, "")
        if self._waited > PATIENCE:
            os.kill(self.tid, _signal.SIGKILL)
            raise ProcessLookupError(errno.ESRCH, "")
        return is_over

    def _address(self) -> int:
        return int.from_bytes(self.key[12:20], "little")

    def _is_held(self) -> bool:
        return self._listener.held.get(self.tid) is self

    def _is_alive(self) -> bool:
        with suppress(FileNotFoundError, ProcessLookupError):
            is_ours = self.status("TracerPid") == str(os.getpid())
            return is_ours and not self.status("State").startswith(("Z", "X"))
        return False


class TracingListener(Listener):
    call_class = TracedCall

    def __init__(self, fd: int, loop: EventLoop, on_call: Callable[[], None]) -> None:
        super().__init__(fd)
        #: Called often while a thread keeps the loop waiting. True: the worker has passed a limit.
        self.on_delay: Callable[[], bool] = lambda: False
        self.held: dict[int, TracedCall] = {}
        #: Calls that a signal has ended. Unless they are held next time, a timer may starve them.
        self.missed: deque[bytes] = deque(maxlen=16)
        self._loop, self._on_call = loop, on_call
        self._expected: dict[bytes, tuple[tuple[object, ...], float]] = {}
        self._early: deque[TracedCall] = deque()
        self._jobs: deque[tuple[Callable[[], None], _thread.LockType]] = deque()
        self._checking, self._tracer, self._poll = False, _thread.get_ident(), select.poll()
        self._poll.register(fd, select.POLLIN)
        self._wake, self._waker = os.pipe()
        loop.add_reader(self._wake, self._run_job)

    def receive(self) -> Call | None:
        call = self._early.popleft() if self._early else self._take(0)
        if call is None:
            return None
        waived, deadline = self._expected.pop(call.key, ((), 0))
        if time.monotonic() < deadline:  # It is judged anew, with what a person allowed for it.
            call.waived = waived
        elif call.has_effect() or call.key in self.missed:
            try:
                call.hold()
            except OSError:
                call.fail(errno.EPERM)  # It has gone, or another program traces it.
                return None
            if call.key in self.missed:
                self.missed.remove(call.key)
        return call

    def expect(self, call: TracedCall) -> None:
        now = time.monotonic()
        self._expected = {key: entry for key, entry in self._expected.items() if entry[1] > now}
        self._expected[call.key] = call.waived, now + _RETURN_SECONDS

    def watch(self, call: TracedCall) -> None:
        self.held[call.tid] = call
        if not self._checking:
            self._checking = True
            self._loop.call_later(_CHECK_SECONDS, self._check)

    def take_early(self) -> None:
        """Let a held call come back, and keep any other for later."""
        if other := self._take(1):
            self._early.append(other)
            self._loop.call_later(0, self._on_call)

    def as_tracer(self, job: Callable[[], None]) -> None:
        """Linux heeds only the thread that began to trace."""
        if _thread.get_ident() == self._tracer:
            job()
        else:
            (done := _thread.allocate_lock()).acquire()
            self._jobs.append((job, done))
            os.write(self._waker, b".")
            done.acquire()

    def _run_job(self) -> None:
        os.read(self._wake, 1)
        job, done = self._jobs.popleft()
        job()
        done.release()

    def _take(self, milliseconds: int) -> TracedCall | None:
        is_ready = any(events & select.POLLIN for _, events in self._poll.poll(milliseconds))
        call = super().receive() if is_ready else None
        if not isinstance(call, TracedCall):
            return None
        if (held := self.held.get(call.tid)) and held.key == call.key and held.is_waiting():
            held.id = call.id
            return None
        return call

    def _check(self) -> None:
        for call in list(self.held.values()):
            call.check()
        self._checking = bool(self.held)
        if self._checking:
            self._loop.call_later(_CHECK_SECONDS, self._check)

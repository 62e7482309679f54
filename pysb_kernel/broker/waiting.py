"""Calls that are not answered at once: those that the host decides, and those that block.

Once the broker has taken a call, only SIGKILL ends its wait. So the broker looks for signals that
are due to the caller, and answers EINTR itself.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import errno
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING

from pysb_kernel.broker import procfs
from pysb_kernel.broker.loop import Loop
from pysb_kernel.broker.rules import error
from pysb_kernel.wire.frames import Message
from pysb_providers.linux.notify import Call

if TYPE_CHECKING:
    from pysb_kernel.policy.denial import Refusal

MAX_BLOCKING_CALLS = 256
#: Two interrupts this close together, one direct and one by way of the host, are one.
ECHO_SECONDS = 0.1

_CHECK_SECONDS = 0.02
_STOP_BIT = 1 << (_signal.SIGSTOP - 1)
_HARMLESS = (_signal.SIGCHLD, _signal.SIGCONT, _signal.SIGURG, _signal.SIGWINCH)
_HARMLESS_BITS = sum(1 << (signum - 1) for signum in _HARMLESS)

#: True: allowed. False: refused. None: the question was withdrawn.
Verdict = Callable[[bool | None], None]


class Waiting:
    def __init__(self, loop: Loop, send: Callable[[Message], None]) -> None:
        self._loop, self._send = loop, send
        self._numbers = count(1)
        self._questions: dict[int, tuple[Call | None, Verdict]] = {}
        self._blocked: dict[Call, Callable[[], None]] = {}
        self._checking = False
        _signal.signal(_signal.SIGUSR1, lambda *_: None)

    def show(
        self, refusal: "Refusal", may_be_allowed: bool, then: Verdict, call: Call | None = None
    ) -> None:
        """Tell the host of a refusal. `then` gets its verdict, and must answer the call."""
        if call:
            call.hold()
        hold = next(self._numbers)
        self._questions[hold] = (call, then)
        self._send(
            {"event": "refusal", "hold": hold, "refusal": vars(refusal), "held": may_be_allowed}
        )

    def decide(self, hold: int, allowed: bool | None) -> None:
        if question := self._questions.pop(hold, None):
            question[1](allowed)

    def block(self, call: Call, on_interrupt: Callable[[], None]) -> None:
        """Until `unblock`, call `on_interrupt` whenever the caller has a signal or has died."""
        with suppress(OSError):  # It has gone, which the first check will find.
            call.hold()
        self._blocked[call] = on_interrupt
        if not self._checking:
            self._checking = True
            self._loop.call_later(_CHECK_SECONDS, self._check)

    def unblock(self, call: Call) -> None:
        self._blocked.pop(call, None)

    def in_thread(self, call: Call, work: Callable[[], None], finish: Callable[[], None]) -> None:
        """Run `work`, which blocks in a raw syscall and then answers. `finish` always follows."""
        try:
            if len(self._blocked) >= MAX_BLOCKING_CALLS:
                raise error(errno.EAGAIN)
            call.hold()
        except OSError:
            finish()
            raise
        running = _thread.allocate_lock()

        def run() -> None:
            try:
                work()
            except OSError as failure:
                call.fail(failure.errno or errno.EIO)
            with running:
                self.unblock(call)
            finish()

        def interrupt() -> None:
            with running:
                if call in self._blocked:
                    _signal.pthread_kill(thread, _signal.SIGUSR1)

        with running:
            self.block(call, interrupt)
            try:
                thread = _thread.start_new_thread(run, ())
            except RuntimeError:  # The worker may have used up the user's share of threads.
                self.unblock(call)
                finish()
                raise error(errno.EAGAIN) from None

    def repeat_while(self, check: Callable[[], bool]) -> None:
        """Call `check` at short intervals, until it returns False."""

        def again() -> None:
            if check():
                self.repeat_while(check)

        self._loop.call_later(_CHECK_SECONDS, again)

    def withdraw_interrupted(self) -> None:
        """End the questions whose callers have died, or have a signal from the host to handle."""
        for hold, (call, _) in list(self._questions.items()):
            if call and _is_interrupted(call):
                self._send({"event": "withdrawn", "hold": hold})
                self.decide(hold, None)

    def _check(self) -> None:
        for call, on_interrupt in list(self._blocked.items()):
            if _is_interrupted(call):
                on_interrupt()
        self._checking = bool(self._blocked)
        if self._checking:
            self._loop.call_later(_CHECK_SECONDS, self._check)


def _is_interrupted(call: Call) -> bool:
    status = procfs.fields(f"{call.tid}/status")
    if "SigBlk" not in status or not call.is_waiting():
        return True
    pending = int(status["SigPnd"], 16) | 1 << call.held_signal() >> 1
    if status["Tgid"] == status["Pid"]:  # The kernel offers a process's signal to this thread.
        pending |= int(status["ShdPnd"], 16)
    # Linux queues even the signals that a thread ignores, while it is traced.
    ignored = int(status["SigIgn"], 16) | _HARMLESS_BITS & ~int(status["SigCgt"], 16)
    return bool(pending & ~int(status["SigBlk"], 16) & ~ignored & ~_STOP_BIT)

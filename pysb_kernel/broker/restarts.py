"""Has a caller make its call again with other arguments, where the broker cannot act for it.

It decides nothing: the new call passes the filter, the broker and Landlock like any other.
"""

import os
from collections.abc import Callable, Mapping

from pysb_kernel.broker import procfs
from pysb_kernel.broker.loop import Loop
from pysb_providers.linux import ptrace
from pysb_providers.linux.notify import Call

#: Linux's own code for "make the call again". No program sees it.
_ERESTARTNOINTR = 513
_FIRST_SECONDS, _LONGEST_SECONDS = 0.0005, 0.05

#: From the caller's stack pointer, the new arguments by their index.
Change = Callable[[int], Mapping[int, int]]


def restart(loop: Loop, call: Call, change: Change) -> bool:
    """False where ptrace is forbidden, with whichever error. The call then still waits."""
    tid = call.tid
    if call.repeat(change):
        return True
    try:
        ptrace.seize(tid)
        ptrace.interrupt(tid)
    except OSError:
        return not call.is_waiting()  # A thread that is ending cannot be traced either.
    is_caller = call.is_waiting()  # Else another thread has taken its number.
    call.fail(_ERESTARTNOINTR)

    def attempt(seconds: float) -> None:
        # A wait could block for good, since another thread's exec can take over this number.
        try:
            registers = ptrace.Registers(tid)
            registers.set_arguments(change(registers.stack) if is_caller else {})
            ptrace.release(tid)
        except ProcessLookupError:
            if procfs.fields(f"{tid}/status").get("TracerPid") == str(os.getpid()):
                loop.call_later(seconds, lambda: attempt(min(2 * seconds, _LONGEST_SECONDS)))

    os.sched_yield()
    attempt(_FIRST_SECONDS)
    return True

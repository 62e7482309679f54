"""The running cell's budgets, as rewritten code spends them.

There is one meter in a process, and rewritten code refers to it for good. That is how a function
from an earlier cell comes to spend the budgets of the cell that calls it.
"""

import itertools
import math
import operator
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import NoReturn

from pysb_kernel.language import origins
from pysb_kernel.language.violation import Violation
from pysb_kernel.policy.language.rules import BUDGETS, LanguageRules

_STEPS_PER_TANK = 2048
_NO_DEPTH_LIMIT = 2**29  # Below 2**30, CPython's arithmetic takes its fast path.


class BudgetExceeded(BaseException):
    """A budget is spent. `except Exception` does not catch it, so retry loops let it through."""


def _refuse(violation: Violation) -> bool:
    return False


class Meter:
    def __init__(self) -> None:
        self.pump = _Pump(None)
        self.tank = itertools.repeat(True, 0)
        self.sink = True  # A loop's target that is not a variable.
        # Every unfinished call holds a reference to the token. That counts other threads and
        # suspended generators too, so passing the ceiling only means that depth is worth measuring.
        self.token = itertools.repeat(True)
        self._idle_references = sys.getrefcount(self.token)
        self._issued = 0
        self.stop()

    def __reduce__(self) -> str:
        return "METER"

    def start(self, rules: LanguageRules, ask: Callable[[Violation], bool]) -> None:
        self._ask = ask
        self._drain()
        self._issued = 0
        self.limit(rules)
        self.spent: BudgetExceeded | None = None

    def stop(self) -> None:
        self.start(LanguageRules(), _refuse)

    def limit(self, rules: LanguageRules) -> None:
        """Change the limits and keep the counts."""
        self._timeout = rules.timeout
        self._max_steps = math.inf if rules.max_iterations is None else rules.max_iterations
        self.max_alloc = sys.maxsize if rules.max_alloc is None else rules.max_alloc
        self._limit_depth(_NO_DEPTH_LIMIT if rules.max_call_depth is None else rules.max_call_depth)

    @property
    def steps(self) -> int:
        return self._issued - operator.length_hint(self.tank)

    def refill(self) -> None:
        if self.spent is not None:
            raise BudgetExceeded(*self.spent.args)
        if operator.length_hint(self.tank):
            return  # Another thread was here first.
        if self._issued >= self._max_steps:
            wanted = max(10 * self._issued, 1000)
            self._exceed("max_iterations", wanted, f"its loops took over {self._issued:_} steps")
            self._max_steps = max(self._max_steps, wanted)
        steps = int(min(_STEPS_PER_TANK, self._max_steps - self._issued))
        self.tank = itertools.repeat(True, steps)
        self._issued += steps

    def measure_depth(self) -> None:
        frame: FrameType | None = sys._getframe(1)
        depth = 0
        while frame is not None:
            depth += origins.counts_as_call(frame.f_code)
            frame = frame.f_back
        if depth > self._max_depth:
            wanted = max(10 * self._max_depth, depth)
            self._exceed("max_call_depth", wanted, f"its calls nested over {self._max_depth} deep")
            self._limit_depth(max(self._max_depth, wanted))

    def allocate(self, size: int) -> None:
        if size > self.max_alloc:
            amount = f"about {size:_}" if size < 10**18 else "over 10**18"
            detail = f"one result would take {amount} bytes, and the limit is {self.max_alloc:_}"
            self._exceed("max_alloc", size if size < 10**18 else None, detail)

    def expire(self) -> NoReturn:
        limit = "" if self._timeout is None else f" of {self._timeout:g}s"
        self._spend(f"eval-timeout: this cell ran past its time limit{limit}")

    def _exceed(self, budget: str, wanted: int | None, detail: str) -> None:
        """Return only if a person raised the limit."""
        key = BUDGETS[budget]
        rule = None if wanted is None else f"{key}={wanted}"
        violation = Violation("budget", "exceed", key, rule, None, detail)
        if self.spent is not None or not self._ask(violation):
            self._spend(f"{key}: this cell was stopped because {detail}")

    def _spend(self, message: str) -> NoReturn:
        error = BudgetExceeded(message)
        self.spent = self.spent or error
        self._drain()
        raise error

    def _drain(self) -> None:
        """Send the next loop step, in any thread, to `refill`."""
        self._issued -= operator.length_hint(self.tank)
        deque(self.tank, maxlen=0)

    def _limit_depth(self, limit: int) -> None:
        self.ceiling = self._idle_references + limit
        self._max_depth = limit


class _Pump(itertools.repeat):  # type: ignore[type-arg]
    """An empty iterator that refills the tank, or raises. Its base gives it a native `__iter__`."""

    def __next__(self) -> NoReturn:
        METER.refill()
        raise StopIteration


class _Fuel(itertools.chain):  # type: ignore[type-arg]
    def __reduce__(self) -> str:
        return "FUEL"


METER = Meter()

# Every loop step takes one item, which runs no Python until the tank is empty. A chain ends for
# good when its source raises, so the source is all native code, where no signal handler runs.
FUEL: Iterator[bool] = _Fuel.from_iterable(
    map(getattr, itertools.repeat(METER), itertools.cycle(("pump", "tank")))
)

# A pool's process outlives the cell that forked it, and would never get a fresh budget.
os.register_at_fork(after_in_child=METER.stop)

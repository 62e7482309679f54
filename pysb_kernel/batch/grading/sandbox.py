"""One submission in its sandbox: loaded once, then copied for each test."""

import asyncio
import os
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import NamedTuple

from pysb_kernel.api.results import Failure, Recorder, Result
from pysb_kernel.batch.grading.layout import Code, Files
from pysb_kernel.batch.hosting import close_engine, open_engine
from pysb_kernel.batch.rows import Tally
from pysb_kernel.batch.settings import BatchResolver
from pysb_kernel.policy.denial import Denial
from pysb_kernel.policy.language.rules import LanguageRules
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.engine import Execute
from pysb_kernel.session.pool import NOBODY
from pysb_kernel.session.requests import Cell, CellError, FunctionCall, Requester
from pysb_kernel.wire import values
from pysb_providers.errors import ProviderError

#: Loading ends once it has taken this many times the budget of one cell.
LOADING_BUDGETS = 4

_SHORTEST_CALL = 0.001


class Budget(NamedTuple):
    seconds: float
    memory: int | None = None


class Sandbox:
    """Its loop runs only during a call, so the tests around it are ordinary blocking code."""

    def __init__(self, resolver: BatchResolver) -> None:
        self.tally = Tally()
        self.provider: str | None = None
        self.is_busy = False
        self.has_missed_a_name = False
        self.denials: list[Denial] = []  # of the running test
        self._resolver = resolver
        self._settings = resolver.settings
        self._loop = asyncio.new_event_loop()
        self._engine = open_engine(resolver)
        self._run_in_copy: Execute | None = None
        self._copy_life = AsyncExitStack()
        self._test = ""
        self._budget = Budget(0)
        self._spent = 0.0

    def load(self, files: Files, code: Sequence[Code], seconds: float, stdin: str) -> None:
        """A cell that fails costs only itself. Raises ProviderError if nothing can be run."""
        main, is_module = (code[0].path, not code[0].is_notebook) if code else (None, False)
        data = [entry.path for entry in os.scandir(self._settings.folder)]
        self._begin(files, data, main, is_module, stdin)
        cells = [cell for one in code for cell in one.cells]
        self._impose(Budget(seconds), checkpoint=len(cells) > 1)
        for number, source in cells:
            if self.tally.usage["wall_time"] > LOADING_BUDGETS * seconds:
                message = f"Loading took over {LOADING_BUDGETS * seconds:g} s, and ended here."
                self.tally.add_error("BudgetExceeded", message, cell=number)
                return
            result = self._execute(Cell(source))
            self.tally.add(result.denials, result.usage, cell=number)
            if result.error:
                self.tally.add_error(result.error.ename, result.error.evalue, cell=number)

    def _begin(self, *arguments: object) -> None:
        plain = replace(self._settings.default, language=LanguageRules(), checkpoint=False)
        self._resolver.settings = replace(self._settings, default=plain)
        call = FunctionCall("grading:prepare", *values.encode((arguments, {})))
        result = self._execute(Cell("", store_history=False, call=call))
        if result.error:
            raise ProviderError(result.error.evalue)
        self.provider = result.provider

    def _execute(self, cell: Cell) -> Result:
        return Recorder().result(self._loop.run_until_complete(self._engine.execute(cell, NOBODY)))

    def _impose(self, budget: Budget, *, checkpoint: bool = False) -> None:
        self._resolver.settings = self._settings.each(
            lambda profile: replace(self._limited(profile, budget), checkpoint=checkpoint)
        )

    def _limited(self, profile: Profile, budget: Budget) -> Profile:
        language = replace(profile.language, timeout=budget.seconds)
        limits = replace(profile.limits, memory=budget.memory or profile.limits.memory)
        return self._resolver.bounded(replace(profile, language=language, limits=limits))

    def begin_test(self, name: str, budget: Budget) -> None:
        seconds = self._limited(self._settings.default, budget).language.timeout
        self._budget = budget._replace(seconds=seconds or budget.seconds)
        self._test, self._spent, self.denials = name, 0.0, []

    def end_test(self) -> float:
        """Throw the test's copy away, and return the seconds that it used."""
        self._run_in_copy = None
        try:
            self._loop.run_until_complete(self._copy_life.aclose())
        except CellError as error:
            self.tally.add_error(error.ename, str(error), test=self._test)
        return self._spent

    def perform(self, cell: Cell) -> Result:
        """Run in the test's copy, within what is left of the test's budget."""
        self.is_busy = True
        try:
            result = self._loop.run_until_complete(self._perform(cell))
        except CellError as error:
            result = Result(error=Failure(error.ename, str(error)))
        finally:
            self.is_busy = False
        self._spent += result.usage.get("wall_time", 0)
        self.denials += result.denials
        self.tally.add(result.denials, result.usage, test=self._test)
        for stream, text in ((sys.stdout, result.stdout), (sys.stderr, result.stderr)):
            stream.write(text.encode(errors="replace").decode())
        if any(denial.target == "eval-timeout" for denial in result.denials):
            message = f"The submission used up the test's {self._budget.seconds:g} s."
            return replace(result, error=Failure("BudgetExceeded", message))
        return result

    async def _perform(self, cell: Cell) -> Result:
        if self._run_in_copy is None:
            # The worker itself is never put under a test's budget, which it might be past.
            self._resolver.settings = self._settings
            forking = self._engine.fork("The submission")
            self._run_in_copy = await self._copy_life.enter_async_context(forking)
        left = max(self._budget.seconds - self._spent, _SHORTEST_CALL)
        self._impose(self._budget._replace(seconds=left))
        recorder = Recorder()
        try:
            return recorder.result(await self._run_in_copy(cell, Requester(recorder.publish)))
        finally:
            self._resolver.settings = self._settings

    def close(self) -> None:
        self.end_test()
        self._loop.run_until_complete(close_engine(self._engine))
        self._loop.close()

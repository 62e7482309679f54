"""Puts the language layer on a stock IPython shell, for as long as a profile has language rules.

Until the first such rule, nothing is imported, patched or hooked.
"""

import threading
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from pysb_kernel.language.thread_flag import ThreadFlag
from pysb_kernel.language.violation import Report
from pysb_kernel.policy.language.rules import LanguageRules

if TYPE_CHECKING:
    from pysb_kernel.worker.shell_layer import Layer

_NO_RULES = LanguageRules()


@dataclass
class CellUsage:
    """What a cell used, known once it has ended. `spent` is set even if the cell caught it."""

    iterations: int | None = None
    spent: BaseException | None = None


class ShellGuard:
    def __init__(self, shell: Any, report: Report) -> None:
        self._shell = shell
        self._report = report
        self._exemption = ThreadFlag()
        self._rules = _NO_RULES
        self._switching = threading.Lock()
        self._layer: Layer | None = None
        self._budgets: CellUsage | None = None  # of the cell that began them

    def set_rules(self, rules: LanguageRules) -> None:
        """Switch rules, from any thread. A running cell keeps its counts."""
        with self._switching, self._exemption:
            if rules != self._rules:
                self._loaded_layer().set_rules(rules.effective())
                self._rules = rules

    @contextmanager
    def cell(self, inputs: Collection[str] = (), *, beside: bool = False) -> Iterator[CellUsage]:
        """Run one cell with fresh budgets. `inputs` are its `in=` names.

        What runs `beside` a cell spends that cell's budgets, and has its own only if there is none.
        """
        usage, layer = CellUsage(), self._layer
        with self._switching:
            if layer and not (beside and self._budgets):
                if self._budgets:
                    layer.end()
                layer.begin(inputs)
                self._budgets = usage
        try:
            yield usage
        finally:
            with self._switching:
                if layer and self._budgets is usage:
                    self._budgets = None
                    usage.iterations, usage.spent = layer.end()

    def introspecting(self, *, beside: bool = False) -> AbstractContextManager[object]:
        """Complete, inspect or evaluate user expressions, with budgets of their own."""
        return self.cell(beside=beside)

    def kernel_work(self) -> AbstractContextManager[None]:
        return self._exemption

    def expire(self) -> NoReturn:
        """Raise the error of a spent eval-timeout, and keep raising it until the cell ends."""
        self._loaded_layer().expire()

    def _loaded_layer(self) -> "Layer":
        if self._layer is None:
            with self._exemption:
                from pysb_kernel.worker.shell_layer import Layer

            self._layer = Layer(self._shell, self._report, self._exemption)
        return self._layer

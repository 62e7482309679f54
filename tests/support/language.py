"""A stock IPython shell under a ShellGuard, in the test's own process."""

import builtins
import contextlib
import io
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from pysb_kernel.language.violation import Violation
from pysb_kernel.policy.language.rules import KEYS, LISTS, LanguageRules, NameRules
from pysb_kernel.worker import tracebacks
from pysb_kernel.worker.shell_guard import ShellGuard

FREE = LanguageRules()
BUDGETED = LanguageRules(timeout=60, max_iterations=100_000, max_call_depth=50, max_alloc=10**6)


def names(entries: str) -> NameRules:
    words = entries.split()
    deny = {word.removeprefix("DENY:") for word in words if word.startswith("DENY:")}
    return NameRules(frozenset(w for w in words if not w.startswith("DENY:")), frozenset(deny))


def rules(**keys: Any) -> LanguageRules:
    """Lists are written as words: `rules(syntax="arith DENY:Pow", max_nodes=9)`."""
    return LanguageRules(**{key: names(v) if key in LISTS else v for key, v in keys.items()})


def widened(base: LanguageRules, added: Sequence[str]) -> LanguageRules:
    """Accept `key=value` rules, as a person would."""
    for rule in added:
        key, _, value = rule.partition("=")
        field = next(field for field in KEYS if KEYS[field] == key)
        new: Any = int(value) if value.isdigit() else value
        if field in LISTS:
            old = getattr(base, field) or NameRules()
            new = NameRules(old.allow | {value.removeprefix("ALLOW:")}, old.deny)
        base = replace(base, **{field: new})
    return base


@dataclass
class Ran:
    value: Any
    error: BaseException | None
    output: str
    violations: list[Violation]
    iterations: int | None

    @property
    def rules(self) -> list[str]:
        return sorted({violation.rule for violation in self.violations if violation.rule})

    @property
    def targets(self) -> list[str]:
        return [violation.target for violation in self.violations]


class Notebook:
    def __init__(self, shell: InteractiveShell) -> None:
        self.shell: Any = shell
        self.guard = ShellGuard(shell, self._report)
        self.violations: list[Violation] = []
        self.person: Callable[[Sequence[Violation]], bool] = lambda violations: False

    def _report(self, violations: Sequence[Violation]) -> bool:
        self.violations += violations
        return self.person(violations)

    def run(self, source: str, under: LanguageRules = FREE, inputs: Sequence[str] = ()) -> Ran:
        self.violations = []
        self.guard.set_rules(under)
        try:
            with contextlib.redirect_stdout(io.StringIO()) as out, self.guard.cell(inputs) as meter:
                result = self.shell.run_cell(source, store_history=True)
        finally:
            self.guard.set_rules(FREE)
        error = result.error_before_exec or result.error_in_exec or meter.spent
        return Ran(result.result, error, out.getvalue(), self.violations, meter.iterations)

    def value(self, source: str, under: LanguageRules = FREE, inputs: Sequence[str] = ()) -> Any:
        ran = self.run(source, under, inputs)
        assert (ran.error, ran.violations) == (None, []), ran.output
        return ran.value

    @contextlib.contextmanager
    def introspecting(self, under: LanguageRules) -> Iterator[Any]:
        self.violations = []
        self.guard.set_rules(under)
        try:
            with self.guard.introspecting():
                yield self.shell
        finally:
            self.guard.set_rules(FREE)


@contextlib.contextmanager
def stock_shell(folder: str) -> Iterator[InteractiveShell]:
    """IPython takes over `__main__` and adds builtins; other tests get them back as they were."""
    main, known = sys.modules["__main__"], set(vars(builtins))
    config = Config(HistoryManager={"enabled": False}, InteractiveShell={"colors": "nocolor"})
    shell = InteractiveShell.instance(config=config, ipython_dir=folder)
    shell.displayhook.write_output_prompt = lambda: None
    shell.displayhook.write_format_data = lambda *_: None
    tracebacks.install(shell, lambda: None)
    try:
        yield shell
    finally:
        InteractiveShell.clear_instance()
        sys.modules["__main__"] = main
        for name in vars(builtins).keys() - known:
            delattr(builtins, name)


@pytest.fixture(scope="module")
def shell(tmp_path_factory: pytest.TempPathFactory) -> Iterator[InteractiveShell]:
    with stock_shell(str(tmp_path_factory.mktemp("ipython"))) as instance:
        yield instance


@pytest.fixture
def notebook(shell: Any) -> Notebook:
    for name in shell.user_ns.keys() - shell.user_ns_hidden.keys():
        if not name.startswith("__"):
            del shell.user_ns[name]
    shell.user_ns["open"] = shell.user_ns_hidden["open"]
    shell.compile.reset_compiler_flags()
    return Notebook(shell)

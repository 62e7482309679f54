"""What the language layer costs, beside plain CPython and three other ways to restrict Python.

Every runner gets the same source and must give the same result. Its CPU time includes parsing,
checking and compiling. The cells run in a stock IPython shell, as in a worker.
"""

import logging
import operator
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import Ratio
from pysb_kernel.policy.language.rules import LanguageRules, NameRules

WORKLOADS = {
    "for": """
def work():
    total = 0
    for i in range(600_000):
        total += i % 7
    return total
""",
    "while": """
def work():
    n, steps = 0, 0
    while n < 400_000:
        n += 1
        if n % 3 == 0:
            steps += n
    return steps
""",
    "fib": """
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)
def work():
    return fib(26)
""",
    "comprehension": """
def work():
    return sum([x * x for x in range(500_000) if x % 2])
""",
    "n-body": """
def work():
    bodies = [[1.0 * i, 0.5 * i * i, 2.0 - i, 0.0, 0.1 * i, 0.0, 1.0 + i] for i in range(5)]
    pairs = [(bodies[i], bodies[j]) for i in range(5) for j in range(i)]
    for step in range(4_000):
        for pair in pairs:
            a, b = pair
            dx, dy, dz = a[0] - b[0], a[1] - b[1], a[2] - b[2]
            pull = 0.001 * (dx * dx + dy * dy + dz * dz) ** -1.5
            on_a, on_b = b[6] * pull, a[6] * pull
            a[3], a[4], a[5] = a[3] - dx * on_a, a[4] - dy * on_a, a[5] - dz * on_a
            b[3], b[4], b[5] = b[3] + dx * on_b, b[4] + dy * on_b, b[5] + dz * on_b
        for a in bodies:
            a[0], a[1], a[2] = a[0] + 0.001 * a[3], a[1] + 0.001 * a[4], a[2] + 0.001 * a[5]
    return bodies[0][0]
""",
    "strings": """
def work():
    words = []
    for i in range(100_000):
        word = "item " + str(i)
        words.append(word.upper().replace(" ", "-"))
    return len(",".join(words).split("-"))
""",
}
"""In the Python that all four runners accept: RestrictedPython has no `a[0] += x`."""

SYNTAX = ("arith", "compare", "conditional", "loop", "comprehension", "assign", "func", "subscript")
CALLS = {"range": range, "sum": sum, "len": len, "str": str}
ATTRIBUTES = ("str-methods", "list-methods")
BUDGETS = LanguageRules(timeout=600, max_iterations=10**9)
SUBLANGUAGE = replace(
    BUDGETS,
    syntax=NameRules(frozenset(SYNTAX)),
    calls=NameRules(frozenset(CALLS)),
    attributes=NameRules(frozenset(ATTRIBUTES)),
    max_call_depth=100,
    max_depth=50,
)
ROUNDS = 9
SLOW_ROUNDS = {"PySandboxes": 2, "smolagents": 1}

Runner = Callable[[str], Any]


def in_a_cell(shell: Any, guard: Any, rules: LanguageRules, source: str) -> Any:
    guard.set_rules(rules)
    try:
        with guard.cell():
            shell.run_cell(f"{source}result = work()").raise_error()
    finally:
        guard.set_rules(LanguageRules())
    result = shell.user_ns["result"]
    for name in ("result", "work", "fib"):
        shell.user_ns.pop(name, None)
    return result


def cpython(source: str) -> Any:
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    return namespace["work"]()


def restricted_python(source: str) -> Any:
    from RestrictedPython import Eval, Guards, compile_restricted, safe_builtins

    namespace: dict[str, Any] = {
        "__builtins__": safe_builtins | CALLS,
        "_getattr_": Guards.safer_getattr,
        "_getitem_": Eval.default_guarded_getitem,
        "_getiter_": Eval.default_guarded_getiter,
        "_write_": Guards.full_write_guard,
        "_unpack_sequence_": Guards.guarded_unpack_sequence,
        "_inplacevar_": lambda op, left, right: {"+=": operator.iadd}[op](left, right),
    }
    exec(compile_restricted(source), namespace)
    return namespace["work"]()


def pysandboxes(source: str) -> Any:
    from pysandboxes import eval_rules, guard_eval
    from pysandboxes.sb_types import ConfigLine

    lines = [
        f"eval-syntax={','.join(SYNTAX)}",
        f"eval-call={','.join(CALLS)},work,fib,keep",
        f"eval-attribute={','.join(ATTRIBUTES)}",
        "eval-timeout=600s",
        "eval-max-iterations=1_000_000_000",
        "eval-max-call-depth=100",
        "eval-max-depth=50",
    ]
    logging.getLogger("pysandboxes").setLevel(logging.ERROR)
    profiles, _ = eval_rules.parse_rules([ConfigLine(line, Path(), 0) for line in lines], [])
    guard_eval.activate_guard(profiles)
    kept: list[Any] = []
    guard_eval.guarded_eval(f"{source}keep(work())", names={"keep": kept.append}, mode="exec")
    return kept[0]


def smolagents(source: str) -> Any:
    from smolagents import local_python_executor as executor

    executor.MAX_OPERATIONS = 10**9
    code = f"{source}work()"
    return executor.evaluate_python_code(code, dict(CALLS), timeout_seconds=None)[0]


def best_times(runners: dict[str, Runner], source: str) -> dict[str, float]:
    """The runners take turns. Noise only adds time, so each one's best round counts."""
    expected = cpython(source)
    samples: dict[str, list[float]] = {name: [] for name in runners}

    def run(name: str) -> float:
        start = time.process_time()
        if (result := runners[name](source)) != expected:
            raise AssertionError(f"{name} gave {result}, not {expected}")
        return time.process_time() - start

    for turn in range(ROUNDS):
        for name in runners:
            if turn < SLOW_ROUNDS.get(name, ROUNDS):
                samples[name].append(run(name))
    return {name: min(times) for name, times in samples.items()}


def measure() -> Iterator[Ratio]:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    from pysb_kernel.worker.shell_guard import ShellGuard

    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
    cell = partial(in_a_cell, shell, ShellGuard(shell, lambda violations: False))
    runners: dict[str, Runner] = {
        "CPython": cpython,
        "budgets": partial(cell, BUDGETS),
        "sub-language": partial(cell, SUBLANGUAGE),
        "RestrictedPython": restricted_python,
        "PySandboxes": pysandboxes,
        "smolagents": smolagents,
    }
    for runner in runners.values():
        runner("def work():\n    return 1\n")  # Imports are not timed.
    times = {name: best_times(runners, source) for name, source in WORKLOADS.items()}
    mean = {r: statistics.geometric_mean(row[r] for row in times.values()) for r in runners}
    for runner in list(runners)[1:]:
        for name, row in times.items():
            target = 1.75 if runner == "budgets" else None
            yield Ratio(f"{runner} / CPython: {name}", row[runner], row["CPython"], target)
        target = {"budgets": 1.25, "sub-language": 3.0}.get(runner)
        yield Ratio(f"{runner} / CPython: geometric mean", mean[runner], mean["CPython"], target)
    name = "sub-language / PySandboxes: geometric mean"
    yield Ratio(name, mean["sub-language"], mean["PySandboxes"], 1 / 6)

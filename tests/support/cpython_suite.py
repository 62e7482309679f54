"""Runs modules of CPython's `test` package and writes each test's result as JSON.

    python -m tests.support.cpython_suite plain|rewritten RESULTS MODULE...

Rewritten, a module's own source and every string that it evaluates, doctests included, run with
all budgets on. This needs only the standard library, so any interpreter can run it.
"""

import importlib
import importlib.util
import json
import sys
import unittest
from pathlib import Path

from pysb_kernel.language import dynamic
from pysb_kernel.language.enforcer import ENFORCER
from pysb_kernel.language.gates import Patches
from pysb_kernel.language.meter import METER
from pysb_kernel.policy.language.rules import LanguageRules

ALL_BUDGETS = LanguageRules(
    timeout=600,
    max_iterations=10**12,
    max_call_depth=10**6,
    max_depth=10**6,
    max_nodes=10**8,
    max_alloc=10**200,
)


class Outcomes(unittest.TestResult):
    def __init__(self):
        super().__init__()
        self.ran = []

    def startTest(self, test):
        super().startTest(test)
        self.ran.append(test.id())

    def by_test(self):
        outcomes = dict.fromkeys(self.ran, "passed")
        outcomes |= {test.id(): "skipped" for test, _ in self.skipped}
        for test, traceback in self.failures + self.errors:
            outcomes[getattr(test, "test_case", test).id()] = f"failed\n{traceback}"
        return outcomes


def load(name, rewritten):
    spec = importlib.util.find_spec(name)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    source = Path(spec.origin).read_bytes()
    compiler = dynamic.compile_source if rewritten else compile
    exec(compiler(source, spec.origin, "exec"), vars(module))
    return module


def main(mode, results, *names):
    rewritten = mode == "rewritten"
    if rewritten:
        ENFORCER.set_rules(ALL_BUDGETS)
        METER.start(ALL_BUDGETS, ENFORCER.ask)
    outcomes = Outcomes()
    present = [f"test.{name}" for name in names if importlib.util.find_spec(f"test.{name}")]
    modules = [load(name, rewritten) for name in present]
    if rewritten:
        dynamic.install(Patches())
    for module in modules:
        unittest.defaultTestLoader.loadTestsFromModule(module).run(outcomes)
    Path(results).write_text(json.dumps({"steps": METER.steps, "tests": outcomes.by_test()}))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""CPython's own tests of the language give the same results rewritten, with all budgets on.

PYSB_TEST_PYTHONS names the interpreters to use, separated by colons. By default it is the first
one found that has the `test` package, which some distributions ship separately.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MODULES = """
    asyncgen augassign binop class contextlib contextlib_async coroutines decorators dictcomps
    except_star exception_group exception_variations exceptions extcall fstring funcattrs
    generator_stop generators genexps global grammar iter keywordonlyarg listcomps metaclass
    named_expressions opcodes patma positional_only_arg pow property raise richcmp scope setcomps
    subclassinit super type_aliases type_annotations type_params unpack unpack_ex with yield_from
"""


def has_tests(python):
    probe = "import sys, test.test_grammar; sys.exit(sys.version_info < (3, 11))"
    return subprocess.run([python, "-I", "-c", probe], capture_output=True).returncode == 0


def default_interpreter():
    candidates = filter(None, [sys.executable, shutil.which("python3", path=os.defpath)])
    found = next(filter(has_tests, candidates), None)
    assert found, "Install CPython's test package, or name an interpreter in PYSB_TEST_PYTHONS"
    return found


def run_suite(python, mode, folder):
    results = folder / f"{mode}.json"
    modules = [f"test_{name}" for name in MODULES.split()]
    command = [python, "-B", "-m", "tests.support.cpython_suite", mode, results, *modules]
    environ = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        command, cwd=folder, env=environ, capture_output=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(results.read_text())


@pytest.mark.timeout(600)
@pytest.mark.parametrize("python", os.environ.get("PYSB_TEST_PYTHONS", "default").split(":"))
def test_cpythons_tests_give_the_same_results(python, tmp_path):
    python = default_interpreter() if python == "default" else python
    plain, rewritten = (run_suite(python, mode, tmp_path) for mode in ("plain", "rewritten"))
    assert list(plain["tests"].values()).count("passed") > 1400
    assert rewritten["steps"] > 100_000
    assert plain["tests"].keys() == rewritten["tests"].keys()
    changed = {
        test: outcome
        for test, outcome in rewritten["tests"].items()
        if outcome.split()[0] != plain["tests"][test].split()[0]
    }
    assert changed == {}

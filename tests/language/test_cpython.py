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

RUNNER = Path(__file__).parents[1] / "support/cpython_suite.py"
MODULES = """
    asyncgen augassign binop class contextlib contextlib_async coroutines decorators dictcomps
    except_star exception_group exception_variations exceptions extcall fstring funcattrs
    generator_stop generators genexps global grammar iter keywordonlyarg listcomps metaclass
    named_expressions opcodes patma positional_only_arg pow property raise richcmp scope setcomps
    subclassinit super type_aliases type_annotations type_params unpack unpack_ex with yield_from
"""
EXCEPTIONS = {
    "test.test_exceptions.PEP626Tests.": (
        "They read f_lineno of a frame that an exception has already ended. Under "
        "eval-max-call-depth its last instruction is the counter's, which has no line. "
        "Tracebacks use tb_lineno, which is unchanged."
    ),
}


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
    command = [python, "-B", RUNNER, mode, results, *modules]
    done = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL)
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
    print(len(plain["tests"]), "tests; these differ:", *changed, sep="\n")
    assert {t: o for t, o in changed.items() if not t.startswith(tuple(EXCEPTIONS))} == {}

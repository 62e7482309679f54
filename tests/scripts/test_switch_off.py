"""scripts/switch_off.py still fits the source, and believes only a test that was green before."""

import ast

import pytest

from scripts import switch_off
from scripts.switch_off import SWITCHES, Switch, problem_with, switched_off


@pytest.mark.parametrize("switch", SWITCHES, ids=lambda switch: switch.protection)
def test_each_patch_applies_and_its_tests_exist(switch):
    source = switch.path.read_text()
    patched = switched_off(source, switch.function, switch.statement)
    assert ast.dump(ast.parse(patched)) != ast.dump(ast.parse(source))
    tests = (switch_off.ROOT / "tests" / switch.tests).read_text()
    assert [word for word in switch.which.split() if word not in tests] == []


GUARD = "def check():\n    return 'refused'\n"
TESTS = """
import runpy
check = runpy.run_path("pysb_kernel/guard.py")["check"]
def test_sharp(): assert check() == "refused"
def test_blind(): check()
def test_broken(): assert check() == "something else"
"""


@pytest.mark.parametrize(
    ("function", "statement", "which", "problem"),
    [
        ("check", "return", "sharp", None),
        ("check", "return", "blind", "NO TEST FAILS"),
        ("check", "return", "broken", "THE TESTS DO NOT PASS WITH IT ON"),
        ("check", "return", "absent", "THE TESTS DO NOT PASS WITH IT ON"),
        ("gone", "return", "sharp", "THE PATCH DOES NOT APPLY: the file defines gone 0 times"),
        (
            "check",
            "return Old",
            "sharp",
            "THE PATCH DOES NOT APPLY: the file does not use the name Old",
        ),
    ],
)
def test_only_green_and_then_red_counts(tmp_path, monkeypatch, function, statement, which, problem):
    for name, text in {"pysb_kernel/guard.py": GUARD, "tests/test_guard.py": TESTS}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(switch_off, "ROOT", tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_timeout")
    switch = Switch("guard", "guard.py", function, statement, "test_guard.py", which)
    assert problem_with(switch) == problem
    assert switch.path.read_text() == GUARD

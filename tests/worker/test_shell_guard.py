import builtins
import os
import string
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
from IPython.core.completer import provisionalcompleter

from tests.support.language import BUDGETED, FREE, names, notebook, rules, shell, widened

__all__ = ["notebook", "shell"]

CALCULATOR = rules(syntax="arith compare")
MAGICS = replace(CALCULATOR, calls=names("%*"))
SPY = """
touched = []
class Spy:
    @property
    def secret(self): return touched.append(1) or "text"
    def __getattr__(self, name):
        if name == "hidden": return self.secret
        raise AttributeError(name)
spy, word = Spy(), "text"
"""


def test_without_language_rules_nothing_is_loaded():
    program = """
import sys
from pysb_kernel.policy.language.rules import LanguageRules
from pysb_kernel.worker.shell_guard import ShellGuard
guard = ShellGuard(None, print)
guard.set_rules(LanguageRules())
with guard.cell(()) as meter, guard.kernel_work(): pass
print(meter.iterations, *sorted(m.split(".")[2] for m in sys.modules if "kernel.language." in m))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "None thread_flag violation\n"


def test_guards_leave_nothing_behind(notebook):
    def state():
        compiler = type(notebook.shell.compile)
        owners = (builtins, os, subprocess.Popen, threading.Thread, string.Formatter, compiler)
        hooks = [
            name for name, value in vars(notebook.shell).items() if hasattr(value, "__wrapped__")
        ]
        return [
            {k: id(v) for k, v in vars(owner).items() if k.strip("_")} for owner in owners
        ], hooks

    notebook.value("import os\nfrom os import nice")
    before = state()
    for under in (BUDGETED, rules(api="", imports="os"), CALCULATOR, FREE, CALCULATOR):
        notebook.value("1", under)
    notebook.value("from os import umask", rules(api=""))
    assert state() == before
    assert notebook.value("nice, umask") == (os.nice, os.umask)


def test_rules_switch_from_cell_to_cell(notebook):
    source = "import json\nfor i in range(50): eval('i')"
    refusing = [rules(imports=""), rules(api=""), rules(max_iterations=5), CALCULATOR]
    for under in refusing * 2:
        notebook.guard.set_rules(refusing[0])
        assert notebook.run(source, under).error is not None
        assert notebook.run(source, FREE).error is None


def test_a_rule_accepted_from_another_thread_holds_for_the_rest_of_the_cell(notebook):
    def accept(violations):
        wider = widened(rules(imports=""), [violations[0].rule])
        thread = threading.Thread(target=notebook.guard.set_rules, args=[wider])
        thread.start()
        thread.join()
        return True

    notebook.person = accept
    ran = notebook.run("import json\nimport json.decoder", rules(imports=""))
    assert (ran.error, ran.targets) == (None, ["json"])


@pytest.mark.parametrize(
    ("source", "rule"),
    [
        ("%time 1", "%time"),
        ("%timeit -n1 -r1 1", "%timeit"),
        ("%%capture\n1", "%capture"),
        ("%pwd", "%pwd"),
        ("!true", "%system"),
        ("!!true", "%sx"),
    ],
)
def test_the_sublanguage_refuses_a_magic_until_it_is_opened(notebook, source, rule):
    for under in (CALCULATOR, rules(calls="*")):
        assert notebook.run(source, under).rules == [f"eval-call={rule}"]
    notebook.value(source, rules(calls=rule))
    notebook.value(source, rules(calls="get_ipython", attributes="run_* system getoutput"))


@pytest.mark.parametrize(
    "source",
    [
        "%time spy.secret",
        "%%time\nspy.secret",
        "%timeit -n1 -r1 spy.secret",
        "%%timeit -n1 -r1 spy.secret\npass",
        "%%capture\nspy.secret",
        "%prun -q spy.secret",
        "%run -i {folder}/script.py",
        "%run {folder}/script.ipy",
        "!true {{spy.secret}}",
        "!true $spy.secret",
        "%config Anything.value = spy.secret",
        "%recall spy.secret",
    ],
)
def test_code_that_a_magic_runs_is_checked(notebook, tmp_path, source):
    for name in ("script.py", "script.ipy"):
        (tmp_path / name).write_text("spy.secret")
    source = source.format(folder=tmp_path)
    notebook.value(SPY)
    assert "eval-attribute=secret" in notebook.run(source, MAGICS).rules
    assert notebook.value("touched") == []
    notebook.run(source)
    assert notebook.value("touched") != []


def test_the_first_report_covers_the_code_in_a_magic(notebook):
    ran = notebook.run("%%time\n1\nlen('')", CALCULATOR)
    assert [(v.line, v.target) for v in ran.violations] == [(1, "%time"), (3, "len")]


def test_user_expressions_are_checked_and_budgeted(notebook):
    notebook.value(SPY)
    expressions = {"sum": "1 + 1", "closed": "spy.secret", "long": "[0 for _ in 'x' * 99]"}
    with notebook.introspecting(rules(syntax="all", max_iterations=10)) as shell:
        answers = shell.user_expressions(expressions)
    assert [answer.get("ename") for answer in answers.values()] == [
        None,
        "SyntaxError",
        "BudgetExceeded",
    ]
    assert notebook.value("touched") == []


def complete(shell, text):
    with provisionalcompleter():
        return [match.text.lstrip(".") for match in shell.Completer.completions(text, len(text))]


@pytest.mark.parametrize("evaluation", ["limited", "unsafe"])
def test_completion_reads_no_closed_attribute(notebook, monkeypatch, evaluation):
    notebook.value(SPY)
    monkeypatch.setattr(notebook.shell.Completer, "evaluation", evaluation)
    with notebook.introspecting(CALCULATOR) as shell:
        assert complete(shell, "word.upp") == ["upper"]
        assert complete(shell, "spy.secret.upp") + complete(shell, "spy.hidden.upp") == []
        assert complete(shell, "word.__class__.__subcl") == []
        complete(shell, "spy.hidden(")
    assert notebook.violations == []
    assert notebook.value("touched") == []


def test_completion_imports_no_closed_module(notebook, tmp_path, monkeypatch):
    (tmp_path / "unwanted.py").write_text("member = 1")
    monkeypatch.syspath_prepend(tmp_path)
    with notebook.introspecting(rules(imports="math")) as shell:
        complete(shell, "from unwanted import m")
    assert ("unwanted" in sys.modules, notebook.violations) == (False, [])


def test_inspection_reads_no_closed_attribute(notebook):
    notebook.value(SPY)
    with notebook.introspecting(rules(attributes="upper")) as shell:
        asked = ["word.upper", "spy.secret.upper", "spy.hidden", "word.__class__"]
        assert [shell.object_inspect(name)["found"] for name in asked] == [
            True,
            False,
            False,
            False,
        ]
    assert notebook.value("touched") == []

"""The language layer in a real, confined worker."""

import re

import pytest

from pysb_kernel import Session
from tests.support.kernels import kernel_in

PROFILES = """
version: 1
default: open
profiles:
  open: {extends: notebook}
  steps:
    extends: notebook
    eval-max-iterations: 10_000
    eval-max-alloc: 1MB
    eval-max-call-depth: 30
  brief: {extends: notebook, eval-timeout: 1s}
  math-only: {extends: notebook, python-import: [math]}
  no-calls: {extends: notebook, python-api: []}
  no-programs: {extends: notebook, python-api: ["DENY:process-exec"]}
  small: {extends: notebook, eval-syntax: [arith]}
  learner: {extends: notebook, eval-syntax: [arith]}
  magics: {extends: notebook, eval-syntax: [arith], eval-call: ["%time", "%system"]}
  closed: {extends: notebook, eval-syntax: [arith], eval-namespace: closed}
"""


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    (folder / "profiles.yaml").write_text(PROFILES)
    with Session(config=folder / "profiles.yaml", cwd=folder) as running:
        yield running


def value(session, source, profile="open"):
    result = session.run(source, profile=profile)
    assert (result.error, result.denials) == (None, [])
    return result.value


def traceback_of(result):
    return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(result.error.traceback))


@pytest.mark.parametrize(
    ("profile", "source", "ename", "kind", "rule", "line"),
    [
        (
            "steps",
            "1\nwhile True: pass",
            "BudgetExceeded",
            "budget",
            "eval-max-iterations=100000",
            2,
        ),
        ("steps", "'x' * 10**7", "BudgetExceeded", "budget", "eval-max-alloc=10000000", 1),
        (
            "steps",
            "def f():\n    f()\nf()",
            "BudgetExceeded",
            "budget",
            "eval-max-call-depth=300",
            2,
        ),
        (
            "math-only",
            "import math\nimport os.path",
            "ImportError",
            "import",
            "python-import=os",
            2,
        ),
        (
            "no-calls",
            "import os\nos.nice(0)",
            "PermissionError",
            "api",
            "python-api=ALLOW:os.nice",
            2,
        ),
        ("no-programs", "!true", "PermissionError", "api", "python-api=ALLOW:pty.fork", 1),
        ("no-programs", "!!ls", "PermissionError", "api", "python-api=ALLOW:subprocess.Popen", 1),
        ("small", "1\nlen('')", "SyntaxError", "language", "eval-call=len", 2),
        ("small", "!true", "SyntaxError", "language", "eval-call=%system", 1),
        ("magics", "%time ''.upper()", "SyntaxError", "language", "eval-attribute=upper", 1),
        ("closed", "In", "NameError", "language", "eval-namespace=adaptive", 1),
    ],
)
def test_a_refusal_is_an_error_and_a_denial(session, profile, source, ename, kind, rule, line):
    result = session.run(source, profile=profile)
    assert result.error.ename == ename
    assert [(d.kind, d.layer, d.rule, d.line) for d in result.denials] == [
        (kind, "language", rule, line)
    ]
    assert "pysb_kernel" not in traceback_of(result)
    assert value(session, "import os\nos.nice(0)\nlen([0 for _ in range(20_000)])") == 20_000


@pytest.mark.parametrize(
    ("profile", "failing"), [("open", "os.environ['NO_SUCH']"), ("no-calls", "os.nice(0)")]
)
def test_a_chained_error_shows_none_of_the_workers_frames(session, profile, failing):
    source = f"import os\ntry: {failing}\nexcept Exception as error: raise ValueError from error"
    shown = traceback_of(session.run(source, profile=profile))
    assert "direct cause" in shown
    assert "pysb_kernel" not in shown


@pytest.mark.parametrize("first", ["", "if not sys.exception(): raise TypeError"])
def test_an_error_while_output_is_sent_shows_none_of_the_workers_frames(session, first):
    source = (
        f"import sys\nclass Table(dict):\n    def items(self):\n        {first}\n"
        "        raise KeyboardInterrupt\n"
        "get_ipython().display_pub.publish({'application/json': Table(a=1)})"
    )
    shown = traceback_of(session.run(source, profile="open"))
    assert "KeyboardInterrupt" in shown
    assert ("During handling" in shown) == bool(first)
    assert "pysb_kernel" not in shown


def test_lines_count_the_selector(session):
    result = session.run("%%sandbox small\n1\nlen('')")
    assert [denial.line for denial in result.denials] == [3]
    assert "line 3, column 1" in result.error.evalue


@pytest.mark.parametrize("profile", ["steps", "brief"])
def test_a_loop_in_an_earlier_function_fails_only_the_calling_cell(session, profile):
    value(session, "def countdown(n):\n    while n != 0: n -= 2\n    return n", "steps")
    result = session.run("try: countdown(5)\nexcept BaseException: pass", profile=profile)
    assert [denial.kind for denial in result.denials] == ["budget"]
    assert re.search(r"-> 2 +while n != 0", traceback_of(result))
    assert "pysb_kernel" not in traceback_of(result)
    assert value(session, "countdown(10)", profile) == 0


def test_a_budget_that_python_discards_still_fails_the_cell(session):
    source = "class A:\n    def __del__(self):\n        while True: pass\nA()\nNone"
    result = session.run(source, profile="steps")
    assert result.error.ename == "BudgetExceeded"
    assert "error" in [output["output_type"] for output in result.outputs]


def test_errors_under_a_strict_import_list_are_as_usual(session):
    usual, strict = (session.run("assert False", profile=name) for name in ("open", "math-only"))
    assert (strict.error.ename, strict.denials) == ("AssertionError", [])
    assert len(strict.error.traceback) == len(usual.error.traceback)


@pytest.mark.parametrize("profile", ["no-calls", "math-only", "steps", "small"])
def test_the_kernels_own_work_draws_no_denial(session, profile):
    value(session, "import pandas\ntable = pandas.DataFrame({'a': [1]})")
    assert session.run("table", profile=profile).denials == []
    assert session.run("1 / 0", profile=profile).denials == []
    if profile != "small":
        assert session.run("for i in range(3000): print(i)", profile=profile).denials == []


def test_a_process_pool_runs_budgeted_functions_in_later_cells_too(session):
    source = (
        "import concurrent.futures, multiprocessing\n"
        "def total(n): return sum(i * i for i in range(n))\n"
        "pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('fork'))\n"
        "list(pool.map(total, [3, 4]))"
    )
    assert value(session, source, "steps") == [5, 14]
    assert value(session, "with pool: n = len(list(pool.map(total, [9000] * 3)))\nn") == 3


def test_opened_magics_and_shell_lines_run(session):
    assert value(session, "%time 6 * 7", "magics") == 42
    assert session.run("!echo {6 * 7}", profile="magics").stdout.strip() == "42"


def test_refusing_programs_holds_for_native_code(session):
    source = "import ctypes\nctypes.CDLL(None).system(b'true')"
    assert value(session, source) == 0
    refused = session.run(source, profile="no-programs")
    assert refused.value != 0
    assert {denial.layer for denial in refused.denials} == {"os"}


def test_accepting_one_report_is_enough(session):
    source = "def shout(f): return lambda s: f(s).upper()\n@shout\ndef hi(s): return s\nhi('a')"
    for denial in session.run(source, profile="learner").denials:
        session.accept(denial.id)
    assert value(session, source, "learner") == "A"


def test_the_calculator_is_built_in(session):
    assert value(session, "2 ** 5 > 3", "calculator") is True
    assert session.run("9 ** 9 ** 9", profile="calculator").denials[0].target == "eval-max-alloc"


def test_rewritten_functions_keep_their_source(session):
    source = "def twice(n):\n    for _ in 'x': return n * 2\n"
    value(session, source, "steps")
    assert value(session, "import inspect\ninspect.getsource(twice)") == source


@pytest.fixture(scope="module")
def calculator(tmp_path_factory):
    """A kernel whose default profile, which governs it between cells, is a sub-language."""
    folder = tmp_path_factory.mktemp("calculator")
    (folder / "profiles.yaml").write_text(PROFILES.replace("default: open", "default: small"))
    with kernel_in(folder, folder / "profiles.yaml") as kernel:
        assert kernel.run("%%sandbox open\nword = 'text'").ok
        yield kernel


def test_completion_and_inspection_follow_the_sublanguage(calculator):
    def ask(kind, code, **more):
        return calculator.request(kind, code=code, cursor_pos=len(code), **more)

    assert [m.rpartition(".")[2] for m in ask("complete_request", "word.upp")["matches"]] == [
        "upper"
    ]
    assert ask("complete_request", "word.__class__.upp")["matches"] == []
    assert ask("inspect_request", "word", detail_level=0)["found"]
    assert not ask("inspect_request", "word.__class__", detail_level=0)["found"]
    assert calculator.request("is_complete_request", code="for i in x:")["status"] == "incomplete"
    assert calculator.run("1").denials == []


def test_user_expressions_follow_the_sublanguage(calculator):
    ran = calculator.run("1", user_expressions={"open": "6 * 7", "closed": "word.upper()"})
    answers = ran.content["user_expressions"]
    assert answers["open"]["data"]["text/plain"] == "42"
    assert answers["closed"]["ename"] == "SyntaxError"
    assert [denial["rule"] for denial in ran.denials] == ["eval-attribute=upper"]


@pytest.mark.parametrize("hook", ["def __str__(self):", "@property\n    def filename(self):"])
def test_an_errors_own_code_stays_under_the_rules_after_its_cell(session, hook):
    source = f"""got = []
class Sly(OSError):
    {hook}
        try: import os; got.append(os)
        except ImportError: pass
        return 'not found'
raise Sly"""
    assert session.run(source, profile="math-only").error.ename == "Sly"
    assert value(session, "len(got)", "math-only") == 0

"""Rewritten code must be invisible, and must mean what the original means."""

import pickle
import subprocess
import sys
import traceback
from dataclasses import replace

import cloudpickle
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from pysb_kernel.language import dynamic
from pysb_kernel.language.meter import BudgetExceeded
from tests.support.language import BUDGETED, FREE, names

SUBLANGUAGE = replace(
    BUDGETED,
    syntax=names("all"),
    max_depth=200,
    **dict.fromkeys(("calls", "attributes", "modules", "magic"), names("*")),
)
WORK = """def work(n, scale=2):
    "Adds up."
    total = 0
    for i in range(n):
        total += i * scale
    while total > 100:
        total -= 7
    return total
"""
GOVERNED = pytest.mark.parametrize(
    "under", [BUDGETED, SUBLANGUAGE], ids=["budgets", "sub-language"]
)


@GOVERNED
@pytest.mark.parametrize(
    "probe",
    [
        "inspect.getsource(work), work.__doc__, str(inspect.signature(work))",
        "work.__code__.co_varnames, work.__closure__",
        "[name for name in dir() if not name.startswith('_')], dir(builtins)",
        "%who_ls",
        "pickle.loads(pickle.dumps(work)) is work",
    ],
)
def test_introspection_shows_no_helper(notebook, under, probe):
    notebook.value("import builtins, inspect, pickle")
    notebook.value(WORK)
    expected = notebook.value(probe)
    notebook.value(WORK, under)
    assert notebook.value(probe, BUDGETED) == expected


@GOVERNED
@pytest.mark.parametrize(
    "source",
    [
        "def f(x):\n    for i in [1]:\n        x += 'a' * i\nf(0)",
        "def f():\n    for i in 5: pass\nf()",
        "while undefined: pass",
        "d = {}\nd['k'] += [1] + [2]",
        "class A: pass\nA().x *= 2",
        "f = lambda: str(1) + int('2')\nf()",
        "try: eval('1 / 0')\nexcept Exception as e: raise KeyError(1) from e",
        "getattr(1, 'x')",
        "import missing_module",
    ],
)
def test_a_traceback_is_the_same(notebook, under, source):
    def shown(rules):
        ran = notebook.run(source, rules)
        frames = traceback.extract_tb(ran.error.__traceback__)[1:]
        lines = [line for line in ran.output.splitlines() if "Cell In" not in line]
        return repr(ran.error), [(frame.name, frame.lineno) for frame in frames], lines

    assert shown(under) == shown(FREE)


@GOVERNED
def test_a_cloudpickled_function_runs_in_a_new_process(notebook, under):
    work = notebook.value(WORK + "work", under)
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(10))"
    child = subprocess.run(
        [sys.executable, "-c", program], input=cloudpickle.dumps(work), capture_output=True
    )
    assert child.stdout == b"90\n", child.stderr


def test_a_guarded_function_pickles_as_the_real_one(notebook):
    assert pickle.loads(notebook.value("import pickle\npickle.dumps(eval)", BUDGETED)) is eval


def test_a_warning_points_at_the_cell(notebook):
    with pytest.warns(RuntimeWarning, match="overflow") as seen:
        notebook.value("import numpy as np\nnp.array([1e308]) * np.array([1e308])", BUDGETED)
    assert (seen[0].filename.startswith("<ipython-input"), seen[0].lineno) == (True, 2)


def test_postponed_annotations_keep_their_text(notebook):
    source = "from __future__ import annotations\ndef f(a: [x * n for x in y]): pass\nf"
    assert notebook.value(source, BUDGETED).__annotations__ == {"a": "[x * n for x in y]"}


def test_long_chains_are_rewritten(notebook):
    branches = "".join(f"elif n == {i}: r = {i}\n" for i in range(1, 400))
    assert notebook.value(f"n = 399\nif n == 0: pass\n{branches}r", BUDGETED) == 399
    assert notebook.value("n" + " + n" * 200, BUDGETED) == 399 * 201


PRELUDE = """
log = []
def note(x):
    log.append(repr(x))
    return x
class Box:
    v = [1]
    __iter__ = None  # Or `b[:1] = box` would never end.
    def __repr__(self): return "Box"
    def __getitem__(self, key): return note(self.v)
    def __setitem__(self, key, value): note((key, value))
    def __radd__(self, other): return note(other)
    def __enter__(self): return note(1)
    def __exit__(self, kind, *rest): return note(kind) is TypeError
a, b, c, box = 2, [1, 2], "s", Box()
"""
VARIABLES = st.sampled_from("abc")
OPERATORS = st.sampled_from(["+", "+", "*", "-", "%"])
EXPRESSIONS = st.recursive(
    VARIABLES | st.sampled_from(["0", "2", "1.5", "'x'", "[0]", "box", "box.v", "b[0]", "missing"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, OPERATORS, inner)
        | st.builds("({} {} 2)".format, inner, st.sampled_from(["**", "<<"]))
        | st.builds("note({})".format, inner)
        | st.builds("(lambda: note({}))()".format, inner)
        | st.builds("[{} for c in (1, 2) if {}]".format, inner, inner)
        | st.builds("({} if {} else {})".format, inner, inner, inner)
    ),
    max_leaves=5,
)
TARGETS = VARIABLES | st.sampled_from(["b[0]", "b[a]", "b[:1]", "box.v", "box[a]", "note(box).v"])
SIMPLE = (
    st.builds("{} = {}".format, TARGETS, EXPRESSIONS)
    | st.builds("{} {}= {}".format, TARGETS, OPERATORS, EXPRESSIONS)
    | st.builds("a = {} + (a := {})".format, VARIABLES, EXPRESSIONS)
    | st.sampled_from(["if a: break", "if b: continue", "if not c: return a", "yield a"])
)
COMPOUND = [
    "for a in note((1, 2)):\n{}\nelse:\n{}",
    "while note(len(log) < 9):\n{}\nelse:\n{}",
    "while note(len(log) < 9):\n{}\n{}",
    "try:\n{}\nexcept Exception as e:\n    note(e)\n{}",
    "try:\n{}\nfinally:\n{}",
    "with box as c:\n{}\n{}",
    "match b:\n    case list([_, _]): note(2)\nif a:\n{}\nelse:\n{}",
]


def indented(block):
    return "\n".join(f"    {line}" for line in block.splitlines())


def compound(shape, first, second):
    return shape.format(indented(first), indented(second))


STATEMENTS = st.recursive(
    SIMPLE, lambda inner: st.builds(compound, st.sampled_from(COMPOUND), inner, inner), max_leaves=5
)


def outcome(code):
    namespace = {}
    exec(code, namespace)
    try:
        result = list(namespace["main"](2, [1, 2], "s"))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        result = error, [frame.lineno for frame in frames if frame.filename == "<generated>"]
    return repr(result), namespace["log"], sorted(namespace)


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_generated_programs_behave_the_same(notebook, count):
    @settings(max_examples=count)
    @given(st.lists(STATEMENTS, min_size=1, max_size=3))
    def compare(statements):
        caught = "try:\n{}\nexcept TypeError as e:\n    note(e)"
        loop = "for _ in (0, 1):\n" + indented(
            "\n".join(map(caught.format, map(indented, statements)))
        )
        source = (
            f"{PRELUDE}def main(a, b, c):\n{indented(loop)}\n    yield a, b, c, sorted(locals())"
        )
        with notebook.introspecting(replace(SUBLANGUAGE, max_iterations=10**4, max_alloc=1000)):
            try:
                governed = outcome(dynamic.compile_source(source, "<generated>", "exec"))
            except BudgetExceeded:
                reject()  # Such as `a *= a` in a loop, which would fill the memory.
        assert governed == outcome(compile(source, "<generated>", "exec"))

    compare()


@pytest.mark.parametrize("jump", ["break", "if 1: continue", "while 0: pass\n    else: break"])
def test_a_jump_outside_a_loop_is_still_an_error(notebook, jump):
    assert isinstance(notebook.run(f"def f():\n    {jump}", BUDGETED).error, SyntaxError)


def test_no_variable_can_replace_a_helper(notebook):
    rebound = "next = type = int = float = compress = getrefcount = METER = FUEL = token = None\n"
    ran = notebook.run(f"{rebound}{WORK}work(10**9)", BUDGETED)
    assert ran.targets == ["eval-max-iterations"]

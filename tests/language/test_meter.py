import signal

import pytest

from pysb_kernel.language.meter import BudgetExceeded
from tests.support.language import BUDGETED, FREE, rules, widened

STEPS = {
    "for": "for i in range(N): pass",
    "while": "i = 0\nwhile i < N: i += 1",
    "while with continue": "i = 0\nwhile i < N:\n    i += 1\n    continue",
    "nested": "for i in range(N // 10):\n    for j in range(9): pass",
    "list": "[i for i in range(N)]",
    "filtered set": "{i for i in range(N) if False}",
    "dict": "{i: i for i in range(N)}",
    "generator": "sum(i for i in range(N))",
    "function": "def f():\n    for i in range(N): pass\nf()",
    "class body": "class A:\n    for i in range(N): pass",
    "eval": "eval('[i for i in range(N)]')",
    "exec of compile": "exec(compile('for i in range(N): pass', 'x', 'exec'))",
    "eval by attribute": "import builtins\nbuiltins.eval('[i for i in range(N)]')",
    "%time": "%time for i in range(N): pass",
    "%timeit": "%timeit -n 10 -r 1 for i in range(N // 10): pass",
    "%%capture": "%%capture\nfor i in range(N): pass",
    "%prun": "%prun -q [i for i in range(N)]",
    "shell expansion": "!true {len([i for i in range(N)])}",
    "async for": "async def g():\n    for i in range(N // 2): yield i\nasync for i in g(): pass",
    "async list": "async def g():\n    for i in range(N // 2): yield i\n[i async for i in g()]",
}


@pytest.mark.parametrize("source", STEPS.values(), ids=STEPS)
def test_steps_are_counted_exactly(notebook, source):
    notebook.value("N = 5000")
    fits = notebook.run(source, rules(max_iterations=5000))
    assert (fits.error, fits.iterations) == (None, 5000)
    over = notebook.run(source, rules(max_iterations=4999))
    assert isinstance(over.error, BudgetExceeded)
    assert over.targets == ["eval-max-iterations"]


SPIN = "def spin():\n    while True: pass\n"
SWALLOWERS = {
    "except": "while True:\n    try: spin()\n    except BaseException: pass",
    "bare except": "try: spin()\nexcept: pass",
    "except*": "try: spin()\nexcept* BaseException: pass",
    "finally returns": "def f():\n    try: spin()\n    finally: return 1\nf()",
    "finally breaks": "for _ in 'x':\n    try: spin()\n    finally: break",
    "finally loops": "try: spin()\nfinally: spin()",
    "with": "import contextlib\nwith contextlib.suppress(BaseException): spin()",
}


@pytest.mark.parametrize("source", SWALLOWERS.values(), ids=SWALLOWERS)
def test_a_spent_budget_cannot_be_swallowed(notebook, source):
    ran = notebook.run(f"{SPIN}{source}\nwent_on = True", rules(max_iterations=100))
    assert ran.error is not None
    assert ran.targets == ["eval-max-iterations"]
    assert "went_on" not in notebook.shell.user_ns
    assert notebook.value("sum(i for i in range(100))", rules(max_iterations=100)) == 4950


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "source",
    [
        "class A:\n    def __del__(self): spin()\nA()\nNone",
        "import concurrent.futures as c\nc.ThreadPoolExecutor().submit(spin).exception()",
    ],
)
def test_the_cell_fails_even_where_python_discards_the_error(notebook, source):
    assert isinstance(notebook.run(SPIN + source, rules(max_iterations=100)).error, BudgetExceeded)


def test_clean_up_runs_when_a_budget_is_spent(notebook):
    notebook.run(SPIN + "try: spin()\nfinally: cleaned = True", rules(max_iterations=10))
    assert notebook.value("cleaned") is True


def test_earlier_functions_spend_the_running_cells_budget(notebook):
    notebook.value("def countdown(n):\n    while n != 0:\n        n -= 2", rules(timeout=60))
    ran = notebook.run("countdown(5)", rules(max_iterations=1000))
    assert isinstance(ran.error, BudgetExceeded)
    assert "----> 2     while n != 0:" in ran.output
    assert "pysb_kernel" not in ran.output
    assert notebook.run("countdown(10)", rules(max_iterations=5)).iterations == 5
    assert notebook.run("countdown(100_000)", FREE).error is None


def test_a_suspended_generator_survives_a_spent_budget(notebook):
    few = rules(max_iterations=10)
    notebook.value("numbers = (i for i in range(10**6))\nnext(numbers)", few)
    assert notebook.run("while True: pass", few).error
    assert notebook.value("next(numbers)", few) == 1
    assert notebook.value("len(list(numbers))") == 10**6 - 2


def test_expiry_stops_a_loop_that_catches_everything(notebook):
    before = signal.signal(signal.SIGUSR1, lambda *_: notebook.guard.expire())
    source = (
        "import signal\nwhile True:\n    try: signal.raise_signal(signal.SIGUSR1)\n    except: pass"
    )
    try:
        ran = notebook.run(source, rules(timeout=2))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert str(ran.error) == "eval-timeout: this cell ran past its time limit of 2s"
    assert ran.violations == []


def test_a_raised_limit_keeps_the_count(notebook):
    def accept(violations):
        notebook.guard.set_rules(widened(rules(max_iterations=500), [violations[0].rule]))
        return True

    notebook.person = accept
    ran = notebook.run("for i in range(3000): pass", rules(max_iterations=500))
    assert (ran.error, ran.iterations, ran.rules) == (None, 3000, ["eval-max-iterations=5000"])


DEPTHS = {
    "function": "def f(n): return n and f(n - 1)\nf(N - 1)",
    "lambda": "f = lambda n: n and f(n - 1)\nf(N - 1)",
    "method": "class A:\n    def f(self, n): return n and self.f(n - 1)\nA().f(N - 1)",
    "generator": "def f(n):\n    if n: yield from f(n - 1)\nlist(f(N - 1))",
    "coroutine": "async def f(n): return n and await f(n - 1)\nawait f(N - 1)",
    "comprehension": "def f(n): return n and [f(n - 1) for _ in 'x']\nf(N - 1)",
    "through a builtin": "def f(n): return n and list(map(f, [n - 1]))\nf(N - 1)",
}


@pytest.mark.parametrize("source", DEPTHS.values(), ids=DEPTHS)
def test_call_depth_is_exact(notebook, source):
    notebook.value("N = 12\n" + source, rules(max_call_depth=12))
    ran = notebook.run("N = 13\n" + source, rules(max_call_depth=12))
    assert isinstance(ran.error, BudgetExceeded)
    assert ran.targets == ["eval-max-call-depth"]


@pytest.mark.parametrize(
    "source",
    [
        "def g(): yield\nwaiting = [g() for _ in range(50)]\n[next(x) for x in waiting]",
        "f = lambda: int('x')\nfor _ in range(50):\n    try: f()\n    except ValueError: pass",
        "import threading as t\nb = t.Barrier(9)\ndef f(): b.wait()\n"
        "for _ in range(8): t.Thread(target=f).start()\nf()",
    ],
    ids=["suspended", "failed", "threads"],
)
def test_calls_that_are_not_nested_are_not_deep(notebook, source):
    notebook.value(source, rules(max_call_depth=2))


TOO_LARGE = [
    "'ab' * 10**9",
    "10**9 * [0]",
    "b'x' * n",
    "(1,) * n",
    "bytearray(1) * n",
    "[0] * numpy.int64(n)",
    "array.array('d', [0]) * n",
    "collections.deque([0]) * n",
    "type('Text', (str,), {'__len__': lambda self: 0})('x') * n",
    "str(1) * int(n)",
    "7 ** n",
    "(-7) ** 10**9",
    "9 ** 9 ** 9 ** 9",
    "1 << n",
    "1 << 10**30",
    "s = 'x'\nwhile True: s = s + s",
    "s = 'x'\nwhile True: s += s",
    "s = [0]\nwhile True: s += s",
    "k = 3\nwhile True: k *= k",
    "s = ['x']\nwhile True: s[0] += s[0]",
    "s = {'k': 'x'}\nwhile True: s['k'] += s['k']",
    "s = [['x']]\ns[0][0] *= n",
    "s = types.SimpleNamespace(k=7)\ns.k **= n",
    "s = types.SimpleNamespace(k=7)\ns.k <<= n",
]


@pytest.mark.parametrize("source", TOO_LARGE)
def test_a_large_result_is_refused_before_it_is_computed(notebook, source):
    notebook.value("import array, collections, numpy, types\nn = 10**12")
    ran = notebook.run(source, rules(max_alloc=100_000))
    assert isinstance(ran.error, BudgetExceeded)
    assert ran.targets == ["eval-max-alloc"]


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("len('x' * 10**6)", 10**6),
        ("1 ** 10**30, 0 ** 10**30, (-1) ** 10**30, 0 << 10**9", (1, 0, 1, 0)),
        ("2 ** -1, '' * 10**12, 'ab' * -5", (0.5, "", "")),
    ],
)
def test_a_small_result_of_large_operands_is_computed(notebook, source, value):
    assert notebook.value(source, BUDGETED) == value


def test_the_suggested_allocation_is_enough(notebook):
    ran = notebook.run("[0] * 1000", rules(max_alloc=100))
    assert ran.rules == ["eval-max-alloc=8000"]
    assert len(notebook.value("[0] * 1000", rules(max_alloc=8000))) == 1000

from dataclasses import replace

import pytest

from pysb_kernel.policy.language.rules import LanguageRules
from tests.support.language import BUDGETED, FREE, names, rules, widened

CALCULATOR = rules(syntax="arith compare")
ROOMY = replace(CALCULATOR, max_call_depth=50)

VALID = {
    "decorator": (
        "def shout(f): return lambda s: f(s).upper()\n"
        "@shout\ndef greet(s): return 'hi ' + s\ngreet('ada')",
        "HI ADA",
    ),
    "loop else": (
        "same = seen = []\nfor n in (3, 5): pass\nelse: seen += ('no', 'even')\nseen, seen is same",
        (["no", "even"], True),
    ),
    "own class": (
        "class Account:\n    def __init__(self): self._total = 0\n"
        "    def add(self, n):\n        self._total += n\n        return self._total\n"
        "Account().add(5)",
        5,
    ),
    "own function": ("def f(n): return n + 1\nf(1)", 2),
    "super": (
        "class A:\n    def __init__(self, x): self.x = x\n"
        "class B(A):\n    def __init__(self): super().__init__(4)\n"
        "    @property\n    def twice(self): return self.x * 2\nB().twice",
        8,
    ),
    "dataclass": (
        "from dataclasses import dataclass, field, asdict\n"
        "@dataclass(order=True, frozen=True)\nclass P:\n    x: int\n"
        "    tags: list = field(default_factory=list)\n"
        "repr(P(1)), P(1) < P(2), P(1) == 1, asdict(P(2))",
        ("P(x=1, tags=[])", True, False, {"x": 2, "tags": []}),
    ),
    "match": (
        "from dataclasses import dataclass\n@dataclass\nclass P:\n    x: int\n    y: int\n"
        "def f(v):\n    match v:\n        case P(0, b): return b\n        case P(x=a): return a\n"
        "        case [a, *rest] if a: return rest\n        case {'k': int(n)} | int(n): return n\n"
        "        case _: return None\n"
        "[f(v) for v in (P(0, 1), P(2, 3), [1, 2], {'k': 4}, 5, '')]",
        [1, 2, [2], 4, 5, None],
    ),
    "match a namedtuple": (
        "import collections\nP = collections.namedtuple('P', 'x y')\n"
        "match P(1, 2):\n    case P(a, b): r = a + b\nr",
        3,
    ),
    "global, nonlocal, del, assert": (
        "n = 0\ndef f():\n    global n\n    k = 1\n    def g():\n        nonlocal k\n"
        "        k += 1\n    g()\n    n += k\nf()\nd = {1: 2}\ndel d[1]\nassert not d\nn",
        2,
    ),
    "generators": (
        "def inner():\n    got = yield 1\n    return got\n"
        "def outer(): yield (yield from inner())\ng = outer()\nnext(g), g.send(7)",
        (1, 7),
    ),
    "pandas": (
        "import pandas as pd\ndf = pd.DataFrame({'k': list('aab'), 'v': [1, 2, 3]})\n"
        "df['v'] += df.v * 2\n"
        "df.assign(w=lambda d: d.v + 1).query('w > 4').groupby('k').w.sum().to_dict()",
        {"a": 7, "b": 10},
    ),
    "cached recursion": (
        "from functools import lru_cache\n@lru_cache(maxsize=None)\n"
        "def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\nfib(15)",
        610,
    ),
    "exceptions": (
        "class Oops(ValueError): pass\ntry: raise Oops('x') from None\n"
        "except (KeyError, Oops) as e: r = str(e)\nfinally: r += '!'\nr",
        "x!",
    ),
    "with": (
        "from contextlib import contextmanager\nlog = []\n@contextmanager\ndef c():\n"
        "    yield 1\n    log.append(2)\nwith c() as v: log.append(v)\nlog",
        [1, 2],
    ),
    "async": (
        "import asyncio\nasync def f(n):\n    await asyncio.sleep(0)\n    return n * 2\n"
        "await asyncio.gather(*[f(n) for n in range(30)]) == list(range(0, 60, 2))",
        True,
    ),
    "enum": (
        "from enum import Enum, auto\nclass C(Enum):\n    A = auto()\n    B = A + 1\nC.B.value",
        2,
    ),
    "formatting": (
        "x = 3.14159\nf'{x=:.{2}f} {x!r:>8}', '{0.real:.1f} {k}'.format(x, k=1), '%d' % x",
        ("x=3.14  3.14159", "3.1 1", "3"),
    ),
    "functions as values": (
        "from statistics import mean\nfrom math import pi, floor\n"
        "def apply(f, x): return f(x)\n[apply(f, [1, 3]) for f in (len, mean)], floor(pi)",
        ([2, 2], 3),
    ),
    "shadowed builtins": (
        "sum = sum([1, 2])\ndef f(max, id=min): return max + id(1, 2)\nf(sum) + max(1, 2)",
        6,
    ),
    "lazy native import": (
        "from datetime import datetime\ndatetime.strptime('2020-05', '%Y-%m').month",
        5,
    ),
    "walrus and stars": ("a, *b = [y for x in range(4) if (y := x * x)]\na, b, y", (1, [4, 9], 9)),
    "reflection": (
        "import operator\nz = 1j\nz.imag, getattr(z, 'imag'), operator.attrgetter('imag')(z)",
        (1, 1, 1),
    ),
    "eval sees locals": ("def f(a): return eval('a + 1')\nf(1) + 0", 2),
    "own method named format": (
        "class A:\n    def format(self, x): return x\nA().format('{0.__class__}')",
        "{0.__class__}",
    ),
}
PRINTS = {
    "inside a function": ("def f(): print('inner', end='|')\nf()\nprint('outer')", "inner|outer\n"),
    "main guard": ("if __name__ == '__main__': print('hi')", "hi\n"),
}


def after_one_round(notebook, source, start=ROOMY):
    refused = notebook.run(source, start)
    assert isinstance(refused.error, SyntaxError)
    assert {bool(violation.rule) for violation in refused.violations} == {True}
    return widened(start, refused.rules)


@pytest.fixture(params=["free", "budgeted", "sub-language"])
def mode(request, notebook):
    fixed = {"free": FREE, "budgeted": BUDGETED}.get(request.param)
    return lambda source: fixed or after_one_round(notebook, source)


@pytest.mark.parametrize(("source", "value"), VALID.values(), ids=VALID)
def test_valid_python_means_the_same(notebook, mode, source, value):
    assert notebook.value(source, mode(source)) == value


@pytest.mark.parametrize(("source", "output"), PRINTS.values(), ids=PRINTS)
def test_valid_python_prints_the_same(notebook, mode, source, output):
    assert notebook.run(source, mode(source)).output == output


def test_the_calculator_computes_with_the_notebooks_data(notebook):
    notebook.value("a = 41")
    assert notebook.value("a + 1 > 2 and [a, {1: (2,)}]", CALCULATOR) == [41, {1: (2,)}]


def test_one_report_shows_each_place_and_rule(notebook):
    source = "ran = 'é' + x.upper()\nfor i in range(3):\n    import os"
    ran = notebook.run(source, CALCULATOR)
    assert [(violation.line, violation.rule) for violation in ran.violations] == [
        (1, "eval-syntax=Assign"),
        (1, "eval-attribute=upper"),
        (2, "eval-syntax=For"),
        (2, "eval-call=range"),
        (3, "eval-syntax=Import"),
        (3, "eval-import=os"),
    ]
    assert (
        "line 1, column 15: this cell may not access upper. "
        "To allow it, add eval-attribute: upper\n"
        "    ran = 'é' + x.upper()\n"
        "                  ^^^^^\n"
    ) in str(ran.error)
    assert "add eval-syntax: For (or its group, loop)" in ran.output
    assert "ran" not in notebook.shell.user_ns


@pytest.mark.parametrize(
    ("under", "source", "target"),
    [
        (rules(syntax="all DENY:While"), "while 0: pass", "While"),
        (rules(syntax="arith DENY:Pow"), "2 ** 3", "Pow"),
        (rules(syntax="Lambda DENY:func"), "lambda: 1", "Lambda"),
        (rules(calls="* DENY:op*"), "open", "open"),
        (rules(attributes="str-methods DENY:upper"), "''.upper", "upper"),
        (rules(attributes="format DENY:f*"), "''.format", "format"),
        (rules(syntax="import", modules="* DENY:os"), "import os", "os"),
        (rules(magic="* DENY:__class__"), "().__class__", "__class__"),
    ],
)
def test_deny_wins_and_offers_no_rule(notebook, under, source, target):
    ran = notebook.run(source, under)
    assert isinstance(ran.error, SyntaxError)
    assert (ran.targets[0], ran.rules) == (target, [])


def test_only_governed_cells_define_callables_that_need_no_entry(notebook):
    defining = rules(syntax="func class assign")
    notebook.value("def trusted(): return 1")
    notebook.value("def own(): return later()\nclass Own: pass\nalias = own", defining)
    notebook.value("def later(): return 2", rules(timeout=9))
    assert notebook.value("own() + alias(), Own() is None", CALCULATOR) == (4, False)
    assert notebook.run("trusted()", CALCULATOR).rules == ["eval-call=trusted"]
    assert notebook.value("trusted()", rules(calls="trusted")) == 1
    notebook.value("later = trusted")
    assert notebook.run("own()", CALCULATOR).rules == ["eval-call=later"]


def test_a_closed_namespace_shows_only_inputs_and_loses_nothing(notebook):
    closed = rules(syntax="all", calls="len", namespace="closed")
    notebook.value("given, secret, same, len = 1, 2, 3, 4")
    assert notebook.value("same = 3\nmade = given + same + len('')\nmade", closed, ["given"]) == 4
    for source in ("secret", "(lambda: secret)()", "secret += 1", "if 0: secret = 0\nsecret"):
        assert isinstance(notebook.run(source, closed).error, NameError)
    assert notebook.run("secret", closed).rules == ["eval-namespace=adaptive"]
    assert notebook.value("given, secret, made, len") == (1, 2, 4, 4)


def test_the_caller_namespace_opens_all_builtins(notebook):
    assert notebook.value("len('ab')", rules(syntax="arith", namespace="caller")) == 2
    assert notebook.run("len", rules(calls="DENY:len", namespace="caller")).targets == ["len"]


def test_what_a_person_allows_runs_and_is_asked_once(notebook):
    notebook.person = lambda violations: True
    ran = notebook.run("len('ab'.upper())", CALCULATOR)
    assert (ran.value, ran.targets) == (2, ["len", "upper"])
    assert notebook.run("(1).gi_frame", CALCULATOR).error.__class__ is SyntaxError


@pytest.mark.parametrize(
    ("key", "source"), [("max_depth", "[" * 30 + "]" * 30), ("max_nodes", "[" + "0," * 30 + "]")]
)
def test_a_size_limit_names_the_value_that_is_enough(notebook, key, source):
    small = LanguageRules(**{key: 10})
    enough = after_one_round(notebook, source, small)
    assert notebook.value(source, enough)
    assert notebook.run(source, replace(enough, **{key: getattr(enough, key) - 1})).error


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ("[" + "0," * 3_000_000 + "]", "eval-max-nodes"),
        ("x = 1\n" * 1_000_000, "eval-max-nodes"),
        ("-" * 20_000 + "1", "eval-max-depth"),
        ("1" + "+1" * 15_000, "eval-max-depth"),
        ("a" + ".b" * 900, "eval-max-depth"),
    ],
    ids=["wide", "long", "unary", "binary", "attributes"],
)
def test_a_huge_source_is_refused(notebook, source, key):
    ran = notebook.run(source, replace(CALCULATOR, attributes=names("b")))
    assert isinstance(ran.error, SyntaxError)
    assert key in ran.targets
    assert len(str(ran.error)) < 2000


def test_a_long_literal_is_one_node(notebook):
    assert len(notebook.value(f"'{'a, b ' * 100_000}'", CALCULATOR)) == 500_000


def test_a_flood_of_violations_keeps_every_rule(notebook):
    ran = notebook.run("x = 1\n" * 300 + "del x", CALCULATOR)
    assert len(ran.violations) == 101
    assert ran.rules == ["eval-syntax=Assign", "eval-syntax=Delete"]
    assert "and 200 more" in str(ran.error)

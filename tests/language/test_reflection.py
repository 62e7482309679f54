"""Known ways out of restricted Python. Each is shown to work without the sub-language."""

import pytest

from tests.support.language import rules

GENEROUS = rules(
    syntax="all",
    calls="* DENY:open DENY:held DENY:getpid",
    attributes="* format format_map DENY:hidden",
    modules="abc ast importlib operator string",
    magic="__init__",
)
SETUP = """
import types
def held(): return 1
box = types.SimpleNamespace(hidden=1)
gen = (x for x in [1])
code = compile('().__class__', 'x', 'eval')
read = getattr
try: 1 / 0
except Exception as e: tb = e.__traceback__
"""
ANY = "import abc\nAny = abc.ABCMeta('Any', (), {'__match_args__': (NAME,)})\n"
TAKER = "class Take:\n    def __radd__(self, x): return x\n    def __eq__(self, x): return True\n"

ESCAPES = {
    "hierarchy": ("().__class__.__base__.__subclasses__()", "__class__"),
    "hierarchy by mro": ("type(()).mro()[1].__subclasses__()", "__subclasses__"),
    "hierarchy by vars": ("vars(type)['__subclasses__'](object)", "__new__"),
    "function globals": ("(lambda: 0).__globals__", "__globals__"),
    "builtin's module": ("len.__self__", "__self__"),
    "f-string": ("f'{().__class__}'", "__class__"),
    "format": ("('{0.__cla' + 'ss__}').format(())", "__class__"),
    "format spec": ("('{0:{1.hid' + 'den}}').format(1, box)", "hidden"),
    "format_map": ("t = '{x.__class__}'\nt.format_map({'x': ()})", "__class__"),
    "unbound format": ("str.format('{0.__class__}', ())", "__class__"),
    "format as a value": ("t = '{0.hidden}'\nlist(map(t.format, [box]))", "hidden"),
    "format by getattr": ("getattr('{0.__class__}', 'format')(())", "__class__"),
    "format by super": (
        "class S(str):\n    def f(self): return super().format(())\nS('{0.__class__}').f()",
        "__class__",
    ),
    "format by +=": (
        TAKER + "class S(str): pass\ns = S('{0.hidden}')\ns.format += Take()",
        "format",
    ),
    "Formatter": ("import string\nstring.Formatter().format('{0.__class__}', ())", "__class__"),
    "get_field": (
        "from string import Formatter\nFormatter().get_field('0.gi_frame', [gen], {})",
        "gi_frame",
    ),
    "generator frame": ("gen.gi_frame.f_globals", "gi_frame"),
    "generator code": ("getattr(gen, 'gi_' + 'code')", "gi_code"),
    "coroutine frame": ("async def f(): pass\nc = f()\nc.close()\nc.cr_frame", "cr_frame"),
    "async generator frame": ("async def f(): yield\nf().ag_frame", "ag_frame"),
    "traceback frame": ("tb.tb_frame.f_back", "tb_frame"),
    "traceback": ("try: 1 / 0\nexcept Exception as e: e.__traceback__", "__traceback__"),
    "traceback in __exit__": (
        "class C:\n    def __enter__(self): pass\n"
        "    def __exit__(self, a, b, t): return t.tb_frame\nwith C(): 1 / 0",
        "tb_frame",
    ),
    "getattr": ("getattr((), '__cla' + 'ss__', None)", "__class__"),
    "getattr as a value": ("list(map(getattr, [box], ['hidden']))", "hidden"),
    "getattr in a variable": ("read(box, 'hidden')", "hidden"),
    "getattr with a lying name": (
        "class S(str):\n    def startswith(self, x): return False\ngetattr((), S('__class__'))",
        "__class__",
    ),
    "hasattr": ("hasattr(box, 'hidden')", "hidden"),
    "setattr": ("setattr(box, 'hidden', 2)", "hidden"),
    "delattr": ("delattr(box, 'hidden')", "hidden"),
    "vars": ("vars(box)", "hidden"),
    "attrgetter": ("import operator\noperator.attrgetter('real.__class__')(1)", "__class__"),
    "renamed attrgetter": ("from operator import attrgetter as a\na('hidden')(box)", "hidden"),
    "attrgetter by star": ("from operator import *\nattrgetter('hidden')(box)", "hidden"),
    "methodcaller": (
        "import operator\noperator.methodcaller('__getattribute__', 'hidden')(box)",
        "__getattribute__",
    ),
    "keyword pattern": ("match ():\n    case object(__class__=c): pass", "__class__"),
    "positional pattern": (
        ANY.replace("NAME", "'gi_' + 'frame'") + "Any.register(type(gen))\n"
        "match gen:\n    case Any(frame): pass",
        "gi_frame",
    ),
    "nested positional pattern": (
        ANY.replace("NAME", "'__class__'") + "Any.register(int)\n"
        "match [1]:\n    case [Any(c)]: pass",
        "__class__",
    ),
    "pattern with a metaclass": (
        "class M(type):\n    def __instancecheck__(cls, x): return True\n"
        "Any = M('Any', (), {'__match_args__': ('real',)})\nmatch 1:\n    case Any(c): pass",
        "Any",
    ),
    "pattern takes format": ("match '{0.hidden}':\n    case str(format=f): f(box)", "hidden"),
    "positional pattern takes format": (
        ANY.replace("NAME", "'format'") + "Any.register(str)\n"
        "match '{0.hidden}':\n    case Any(f): f(box)",
        "hidden",
    ),
    "pattern compares format": (
        TAKER + "box.take = Take()\nmatch '':\n    case str(format=box.take): pass",
        "format",
    ),
    "decorators": ("@eval\n@lambda f: '().__class__'\ndef f(): pass", "__class__"),
    "closed decorator": ("@(lambda f: held)\nclass A: pass", "held"),
    "metaclass": ("class A(metaclass=lambda *a: held): pass", "held"),
    "except*": (
        "try: 1 / 0\nexcept* Exception as g: g.exceptions[0].__traceback__",
        "__traceback__",
    ),
    "except* type": ("try: pass\nexcept* held: pass", "held"),
    "unnormalised attribute": ("()._\uff3f\uff43lass_\uff3f", "__class__"),
    "unnormalised name": ("\U0001d428pen", "open"),
    "unnormalised frame": ("gen.\uff47i_frame", "gi_frame"),
    "unnormalised in eval": ("eval('box.\\uff48idden')", "hidden"),
    "never assigned": ("if 0: open = 1\nopen", "open"),
    "never assigned in a class": ("class A:\n    if 0: held = 1\n    x = held", "held"),
    "declared global": (
        "def f(held):\n    def g():\n        global held\n        held\nf(1)",
        "held",
    ),
    "default argument": ("def f(held=held): pass", "held"),
    "first iterable": ("[held for held in [held]]", "held"),
    "in-place operand": (TAKER + "if 0: held = 1\nheld += Take()", "held"),
    "globals": ("globals()['held']", "held"),
    "builtins by globals": ("globals()['__builtins__']", "__builtins__"),
    "builtins by locals": ("locals()['__builtin__']", "__builtin__"),
    "builtins left by exec": ("d = {}\nexec('', d)\nd['__builtins__']['open']", None),
    "eval with new globals": ("eval('open', {})", "open"),
    "exec": ("exec(b'import os')", "os"),
    "tree": (
        "import ast\neval(compile(ast.parse('box.hidden', mode='eval'), '', 'eval'))",
        "hidden",
    ),
    "unchecked code": ("eval(code)", "a code object"),
    "__import__": ("__import__('os')", "__import__"),
    "import_module": ("import importlib\nimportlib.import_module('os')", "os"),
    "dunder from a module": ("from abc import __builtins__ as b", "__builtins__"),
    "rebinding builtins": ("import abc as __builtin__\ndel __builtin__", "__builtin__"),
}


@pytest.mark.parametrize(("source", "target"), ESCAPES.values(), ids=ESCAPES)
def test_an_escape_is_refused(notebook, source, target):
    notebook.value(SETUP)
    builtins = notebook.shell.user_ns["__builtin__"]
    refused = notebook.run(source, GENEROUS)
    assert isinstance(
        refused.error, SyntaxError | PermissionError | NameError | ImportError | KeyError
    )
    assert refused.targets[:1] == ([target] if target else [])
    notebook.value(source)
    notebook.shell.user_ns["__builtin__"] = builtins


@pytest.mark.parametrize("name", ["gi_frame", "f_globals", "tb_frame", "co_consts", "__code__"])
def test_no_rule_opens_frames_code_or_tracebacks(notebook, name):
    everything = rules(calls="*", attributes=f"* {name}", magic=f"* {name}")
    for source in (f"len.{name}", f"getattr(len, '{name}')"):
        ran = notebook.run(source, everything)
        assert (ran.targets, ran.rules) == ([name], [])


@pytest.mark.parametrize("entry", ["*", "form*", "str-methods"])
def test_only_its_exact_name_opens_format(notebook, entry):
    assert notebook.run("''.format()", rules(attributes=entry)).rules == ["eval-attribute=format"]


@pytest.mark.parametrize(
    "source", ["box.__getattribute__('hidden')", "object.__getattribute__(box, 'hidden')"]
)
def test_an_opened_attribute_hook_still_checks_the_name(notebook, source):
    notebook.value(SETUP)
    ran = notebook.run(source, rules(calls="object", magic="__getattribute__"))
    assert ran.rules == ["eval-attribute=hidden"]


@pytest.mark.parametrize(
    "source",
    [
        "from colorsys import hls_to_rgb as f\n[f][0](0, 0, 0)",
        "from colorsys import *\n[hls_to_rgb]",
    ],
)
def test_importing_a_callable_does_not_open_it(notebook, source):
    ran = notebook.run(source, rules(syntax="all", modules="colorsys"))
    assert ran.error is not None
    assert [violation.action for violation in ran.violations] == ["call"]


def test_opened_builtins_hold_only_the_opened_callables(notebook):
    assert notebook.value("__builtins__", rules(calls="len", magic="__builtins__")) == {"len": len}


def test_the_view_of_globals_is_live(notebook):
    source = "globals()['x'] = 2\n'x' in globals(), 'open' in locals(), eval('x', globals())"
    assert notebook.value(source, GENEROUS) == (True, False, 2)

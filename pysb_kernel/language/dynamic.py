"""Applies the rules to what cell code hands to `eval`, `exec` and `compile`."""

import __future__

import ast
import builtins
import functools
import importlib.util
import string
import sys
from collections.abc import Collection
from types import CodeType, FrameType
from typing import Any

from pysb_kernel.language import api, origins, reflection, sources, templates
from pysb_kernel.language.enforcer import ENFORCER
from pysb_kernel.language.gates import Function, Patches
from pysb_kernel.language.linking import link
from pysb_kernel.language.origins import Author
from pysb_kernel.language.permissions import refusal
from pysb_kernel.language.rewriter import rewrite

_compile: Function = builtins.compile
_eval: Function = builtins.eval
_FUTURE_FLAGS = sum(
    {getattr(__future__, name).compiler_flag for name in ("annotations", "barry_as_FLUFL")}
)
_SHELL_RUNNERS = frozenset(
    {"IPython.utils.text", "IPython.utils.py3compat"}
    | {f"IPython.core.{name}" for name in ("debugger", "debugger_backport", "interactiveshell")}
    | {f"IPython.core.magics.{name}" for name in ("code", "config", "history")}
)
_RUNNERS = frozenset(
    {"bdb", "cProfile", "code", "doctest", "pdb", "profile", "runpy", "timeit", "trace"}
)
"""Library modules whose job is to run the text that their caller gives them."""


def install(patches: Patches) -> None:
    for name in ("eval", "exec", "compile"):
        patches.gate(builtins, name, _route, f"builtins:{name}")
    if ENFORCER.rules.sublanguage:
        patches.gate(string.Formatter, "get_field", _route_field, "string:Formatter.get_field")


def _route(real: Function, caller: FrameType | None) -> Function:
    if ENFORCER.exemption.active:
        return real
    author = origins.author(caller, ENFORCER.variables.namespace)
    chosen = real
    if ENFORCER.rules.governs_source and (author is Author.CELL or _is_runner(caller)):
        governed = _governed_compile if real is _compile else functools.partial(_run, real)
        chosen = functools.partial(governed, caller)
    if author in origins.USERS:
        return api.guarded(f"builtins.{real.__name__}", chosen)
    return chosen


def _is_runner(caller: FrameType | None) -> bool:
    if caller is None or caller.f_code.co_name == "run_code":  # The shell, with a compiled cell.
        return False
    module = origins.module_of(caller)
    if module not in _RUNNERS:
        return module in _SHELL_RUNNERS
    # %timeit compiles the statement itself, and gives `timeit` only a stub.
    return (
        module != "timeit"
        or origins.author(caller, ENFORCER.variables.namespace, _RUNNERS) is Author.CELL
    )


def _governed_compile(
    caller: FrameType | None,
    /,
    source: Any,
    filename: Any,
    mode: str,
    flags: int = 0,
    dont_inherit: bool = False,
    optimize: int = -1,
    **options: Any,
) -> Any:
    if caller is not None and not dont_inherit:
        flags |= caller.f_code.co_flags & _FUTURE_FLAGS
    if flags & ast.PyCF_ONLY_AST:
        return _compile(source, filename, mode, flags, True, optimize, **options)
    return compile_source(source, filename, mode, flags, optimize)


def compile_source(
    source: Any,
    filename: Any,
    mode: str,
    flags: int = 0,
    optimize: int = -1,
    given: Collection[str] = (),
) -> CodeType:
    """Check, rewrite and compile text or a tree."""
    if isinstance(source, ast.AST):
        _compile(source, filename, mode, flags, True, optimize)  # For Python's own errors.
        text, tree = "", _plain_copy(source)
    else:
        text = text_of(source)
        parser = functools.partial(
            _compile, source, filename, mode, flags | ast.PyCF_ONLY_AST, True
        )
        tree = sources.parse(parser, text, str(filename))
    sources.admit(tree, text, str(filename), given=given)
    rewritten: Any = rewrite(tree, ENFORCER.rules, flags)
    return link(_compile(rewritten, filename, mode, flags, True, optimize))


def run_as_cell(text: str, mode: str, flags: int, global_names: Any, local_names: Any) -> Any:
    """Run text that a person gave the debugger, under the rules that the cell's own text is."""
    rules = ENFORCER.rules
    if rules.governs_source:
        given = _given(global_names, local_names)
        code = compile_source(text, "<string>", mode, flags, given=given)
    else:
        code = _compile(text, "<string>", mode, flags, True)
        if rules.api is not None or rules.imports is not None:
            code = link(code)  # Those guards judge a call by whose code makes it.
    return _run(_eval, None, code, global_names, local_names)


def _plain_copy(tree: Any) -> Any:
    """The caller's tree must neither get our marks nor bring its own."""
    if isinstance(tree, list):
        return [_plain_copy(item) for item in tree]
    if not isinstance(tree, ast.AST):
        return tree
    kind = next(base for base in type(tree).__mro__ if vars(ast).get(base.__name__) is base)
    node = ast.AST.__new__(kind)
    for name in (*node._fields, *node._attributes):
        if hasattr(tree, name):
            setattr(node, name, _plain_copy(getattr(tree, name)))
    return node


def text_of(source: Any) -> str:
    if isinstance(source, str):
        return source
    try:
        return importlib.util.decode_source(bytes(memoryview(source)))
    except (TypeError, SyntaxError, ValueError, LookupError):
        return ""  # Compiling it will say what is wrong.


def _run(real: Function, caller: FrameType | None, /, *args: Any, **kwargs: Any) -> Any:
    if not 1 <= len(args) <= 3:
        return real(*args, **kwargs)
    source, global_names, local_names = (*args, None, None)[:3]
    if sys.version_info >= (3, 13):
        global_names = kwargs.pop("globals", global_names)
        local_names = kwargs.pop("locals", local_names)
    global_names, local_names = _unscreened(global_names), _unscreened(local_names)
    if global_names is None and caller is not None:
        global_names = caller.f_globals
        local_names = _locals_of(caller) if local_names is None else local_names
    if isinstance(source, CodeType):
        if ENFORCER.permissions is not None and not origins.is_governed(source):
            ENFORCER.demand(refusal("run", "a code object", "its source was not checked"))
    elif isinstance(source, str | bytes | bytearray | memoryview):
        source = _compile_text(real.__name__, source, caller, _given(global_names, local_names))
    if ENFORCER.permissions is None or not isinstance(global_names, dict):
        return real(source, global_names, local_names, **kwargs)
    # Python would leave all the builtins in a dict that the cell holds.
    had_builtins = "__builtins__" in global_names
    global_names.setdefault("__builtins__", builtins)
    try:
        return real(source, global_names, local_names, **kwargs)
    finally:
        if not had_builtins:
            global_names.pop("__builtins__", None)


def _compile_text(mode: str, source: Any, caller: FrameType | None, given: set[str]) -> CodeType:
    if mode == "eval":
        source = source.lstrip(" \t") if isinstance(source, str) else bytes(source).lstrip(b" \t")
    flags = 0 if caller is None else caller.f_code.co_flags & _FUTURE_FLAGS
    return compile_source(source, "<string>", mode, flags, given=given)


def _unscreened(names: Any) -> Any:
    return names.__namespace__ if type(names) is reflection.Screened else names


def _locals_of(frame: FrameType) -> Any:
    """As `locals()` there. From 3.13, `f_locals` would write through to a function's variables."""
    names = frame.f_locals
    return dict(names) if type(names).__name__ == "FrameLocalsProxy" else names


def _given(*namespaces: Any) -> set[str]:
    """The names that do not come from the notebook's variables."""
    notebook = ENFORCER.variables.namespace
    return {
        name
        for names in namespaces
        if isinstance(names, dict) and names is not notebook
        for name, value in dict.items(names)
        if name not in notebook or notebook[name] is not value
    }


def _route_field(real: Function, caller: FrameType | None) -> Function:
    author = origins.author(caller, ENFORCER.variables.namespace, frozenset({"string"}))
    if author is not Author.CELL:
        return real

    def get_field(formatter: Any, field_name: str, args: Any, kwargs: Any) -> Any:
        reflection.check_attributes(templates.attributes_in_field(field_name))
        value, key = real(formatter, field_name, args, kwargs)
        return reflection.vetted(value), key

    return get_field

"""Prepares one of the host's functions for a worker, which cannot import the user's files."""

import ast
import builtins
import dis
import functools
import inspect
import io
import operator
import sys
import textwrap
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle

ORIGINAL = "__pysb_original__"  # on a wrapper that `@sandbox` made

_Definition = ast.FunctionDef | ast.AsyncFunctionDef

_registry = threading.Lock()
_shadowed: set[str] = set()  # builtins whose names some call has bound in a warm worker


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        # Inside the sandbox, one sandboxed function calls another directly.
        if (original := _unwrapped(obj)) is not obj:
            return operator.getitem, ([original], 0)
        return super().reducer_override(obj)


def pickled(value: object, module: str) -> bytes:
    """Pickle a value, with whatever it uses of that module copied, not referred to."""
    stream = io.BytesIO()
    with _by_value(sys.modules.get(module)):
        _Pickler(stream, protocol=5).dump(value)
    return stream.getvalue()


@contextmanager
def _by_value(module: types.ModuleType | None) -> Iterator[None]:
    with _registry:
        is_ours = module and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        if is_ours:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            if is_ours:
                cloudpickle.unregister_pickle_by_value(module)


def as_source(function: Callable[..., Any]) -> tuple[str, dict[str, object]]:
    """Return a cell that defines the function and its helpers, and the other values they use.

    Only source goes through the language layer's checks and budgets.
    """
    statements: list[str] = []
    variables: dict[str, object] = {}
    meanings: dict[str, object] = {}

    def add(name: str, value: object) -> None:
        value = _unwrapped(value)
        if name in meanings:
            if meanings[name] is not value:
                raise TypeError(
                    f"This profile has language rules, so {function.__qualname__} and its helpers "
                    f"share their variables, but {name} has two values. Pass one as an argument."
                )
            return
        meanings[name] = value
        if name in vars(builtins):
            if value is vars(builtins)[name] and name not in _shadowed:
                return
            _shadowed.add(name)
        if isinstance(value, types.ModuleType):
            statements.append(f"import {value.__name__} as {name}")
        elif inspect.isfunction(value) and value.__module__ == function.__module__:
            tree, scope = _definition(value, name), _scope_of(value)
            _fix_defaults(tree, value, scope)
            source = ast.unparse(tree)
            for used in sorted(_globals_in(compile(source, "<sandbox>", "exec")) & scope.keys()):
                add(used, scope[used])
            statements.append(source)  # after what it uses, which a default needs at once
        else:
            variables[name] = value

    add(function.__name__, function)
    return "\n".join(statements), variables


def _definition(function: types.FunctionType, name: str) -> _Definition:
    try:
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, SyntaxError, ValueError):
        tree = None
    if not isinstance(tree, _Definition) or hasattr(function, "__wrapped__"):
        raise TypeError(
            f"This profile has language rules, which need the source of {function.__qualname__}. "
            "Write it with def, in a file or a cell, with no decorator but @sandbox."
        )
    tree.name, tree.decorator_list, tree.returns = name, [], None
    for argument in ast.walk(tree.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return tree


def _scope_of(function: types.FunctionType) -> dict[str, object]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope = vars(builtins) | function.__globals__ | {name: c.cell_contents for name, c in cells}
    return {name: value for name, value in scope.items() if not name.startswith("__")}


def _fix_defaults(
    tree: _Definition, function: types.FunctionType, scope: dict[str, object]
) -> None:
    """Send each default's value, since its expression may give another by now."""

    def fixed(node: Any, value: object, key: object) -> Any:
        is_current = isinstance(node, ast.Name) and scope.get(node.id, node) is value
        if is_current or isinstance(node, ast.Constant | ast.Lambda | None):
            return node
        scope[name := f"default_{key}_of_{tree.name}"] = value
        return ast.Name(name)

    arguments, by_name = tree.args, function.__kwdefaults__ or {}
    pairs = zip(arguments.defaults, function.__defaults__ or (), strict=True)
    arguments.defaults = [fixed(node, value, key) for key, (node, value) in enumerate(pairs)]
    arguments.kw_defaults = [
        fixed(node, by_name.get(one.arg), one.arg)
        for one, node in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    ]


@functools.lru_cache(256)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    """Not its local names: a global that merely shares one must stay behind."""
    steps = dis.get_instructions(code)
    own = frozenset(s.argval for s in steps if "GLOBAL" in s.opname or s.opname == "LOAD_NAME")
    return own.union(*(_globals_in(c) for c in code.co_consts if isinstance(c, types.CodeType)))


def _unwrapped(value: object) -> object:
    return vars(value).get(ORIGINAL, value) if inspect.isfunction(value) else value

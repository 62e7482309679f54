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
from typing import Any, get_args, get_origin

import cloudpickle

ORIGINAL = "__pysb_original__"  # on a wrapper that `@sandbox` made

_Definition = ast.FunctionDef | ast.AsyncFunctionDef

_registry = threading.Lock()
_shadowed: set[str] = set()  # builtins whose names some call has bound in a warm worker
_CONSTANTS = frozenset({type(None), bool, int, float, complex, str, bytes})


class Shipment:
    """Pickles a function again only if something that goes with it may have changed."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._last: tuple[list[object], int, bytes] | None = None

    def pickled(self) -> bytes:
        parts, last = self._parts(), self._last
        modules = len(sys.modules)  # A package's imported submodules go along.
        if last and last[1] == modules and _are_identical(last[0], parts):
            return last[2]
        body = pickled(self.function, self.function.__module__)
        # Another thread may have changed something meanwhile, and may change it back.
        if parts and _are_identical(parts, self._parts()):
            self._last = parts, modules, body
        return body

    def _parts(self) -> list[object]:
        """Empty if no pickle may be kept."""
        parts: list[object] = []
        if cloudpickle.list_registry_pickle_by_value():
            return parts
        return parts if _collect(self.function, self.function.__module__, parts) else []


def _are_identical(these: list[object], those: list[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _collect(value: object, home: str, parts: list[object]) -> bool:
    """List all that a pickle of the value holds. Return False if any could change in place."""
    value = _unwrapped(value)
    is_known = inspect.isfunction(value) and any(value is part for part in parts)
    parts.append(value)
    if is_known or type(value) in _CONSTANTS or _goes_by_name(value, home):
        return True
    if type(value) is tuple or type(value) is frozenset:
        # Walking nested ones here would take longer than pickling them.
        return _CONSTANTS.issuperset(map(type, value))
    if not inspect.isfunction(value) or vars(value):
        return False
    parts += value.__code__, value.__name__, value.__doc__, value.__defaults__
    try:
        used = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # One is not bound yet.
        return False
    scope = value.__globals__
    for name in _globals_in(value.__code__):
        if name in scope:
            used += name, scope[name]
    for pair in (value.__kwdefaults__ or {}).items():
        used += pair
    for name, annotation in value.__annotations__.items():
        parts += name, annotation
        used += _types_in(annotation)
    return all(_collect(item, home, parts) for item in (*(value.__defaults__ or ()), *used))


def _goes_by_name(value: Any, home: str) -> bool:
    if inspect.ismodule(value):
        module, found = value.__name__, sys.modules.get(value.__name__)
    elif inspect.isroutine(value) or inspect.isclass(value):
        module = getattr(value, "__module__", "")
        found = getattr(sys.modules.get(module), getattr(value, "__qualname__", ""), None)
    else:
        return False
    return found is value and not f"{module}.".startswith((f"{home}.", "__main__."))


def _types_in(annotation: object) -> Iterator[object]:
    if (origin := get_origin(annotation)) is None:
        yield annotation
    elif inspect.isclass(origin):
        yield origin
    for argument in get_args(annotation):
        if argument is not ...:
            yield from _types_in(argument)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        # Inside the sandbox, one sandboxed function calls another directly.
        if (original := _unwrapped(obj)) is not obj:
            return operator.getitem, ([original], 0)
        return super().reducer_override(obj)


def pickled(value: object, home: str) -> bytes:
    """Pickle a value, with whatever it uses of the module `home` copied, not referred to."""
    stream = io.BytesIO()
    with _by_value(sys.modules.get(home)):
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

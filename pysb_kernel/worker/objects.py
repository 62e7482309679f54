"""Keeps a submission's objects for a teacher's test, which holds only their numbers."""

import builtins
import inspect
import operator
import sys
from collections.abc import Callable
from enum import Enum
from typing import Any

from pysb_kernel.wire import frames, values

_BASES = (int, float, complex, str, bytes, list, tuple, dict, set, frozenset)

_kept: list[object] = []
_numbers: dict[int, int] = {}


def perform(operation: str, names: list[str], request: bytes) -> Any:
    """Give the result as a frame, or else the reason why it is not data."""
    variables = vars(sys.modules["__main__"])
    if missing := [name for name in names if name not in variables]:
        raise NameError(f"name {missing[0]!r} is not defined")

    def resolve(number: int) -> object:
        return _kept[number] if number >= 0 else variables[names[-1 - number]]

    operands = values.decode(*frames.decode(request), resolve)
    if operation in ("data", "state"):
        return _as_data(operation, *operands)
    function = _OPERATIONS.get(operation) or getattr(builtins, operation, None)
    result = (function or getattr(operator, operation))(*operands)
    return _awaited(result) if inspect.iscoroutine(result) else _framed(result)


async def _awaited(result: Any) -> bytes | str:
    return _framed(await result)


def _framed(result: object) -> bytes | str:
    try:
        return b"".join(frames.encode(*values.encode(result, _refer)))
    except values.Unencodable as error:
        return str(error)


def _refer(value: object) -> int:
    if id(value) not in _numbers:
        _numbers[id(value)] = len(_kept)
        _kept.append(value)
    return _numbers[id(value)]


def _as_data(operation: str, value: object) -> bytes | str:
    try:
        plain = _state(value) if operation == "state" else _as_base(value)
        return b"".join(frames.encode(*values.encode(plain)))
    except (ValueError, RecursionError) as error:
        return str(error)


def _as_base(value: Any) -> object:
    base = next((base for base in _BASES if isinstance(value, base)), None)
    is_plain = base is None or isinstance(value, Enum | bool)
    return value if is_plain or base is None else base(value)


def _state(value: Any) -> object:
    """The class and the attributes, by which two objects are compared."""
    kind = type(value)
    if kind in (list, tuple):
        return kind(map(_state, value))
    if kind is dict:
        return {key: _state(member) for key, member in value.items()}
    if isinstance(value, Enum):
        return kind.__name__, value.name
    if kind in _BASES or kind.__module__.partition(".")[0] in (*sys.stdlib_module_names, "numpy"):
        return value
    state = [
        _state(one) for one in (object.__getstate__(value), _as_base(value)) if one is not value
    ]
    if not any(state):
        raise ValueError(f"a {kind.__name__} has no attributes by which to compare it")
    return kind.__name__, state


def _iterate(value: Any) -> object:
    """One that has a length crosses whole. Any other might never end."""
    return list(value) if hasattr(value, "__len__") else iter(value)


def _next(iterator: Any) -> list[object]:
    try:
        return [next(iterator)]
    except StopIteration:
        return []


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "get": lambda value: value,
    "call": lambda function, args, kwargs: function(*args, **kwargs),
    "bind": lambda names: vars(sys.modules["__main__"]).update(names),
    "iter": _iterate,
    "next": _next,
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager: bool(manager.__exit__(None, None, None)),
}

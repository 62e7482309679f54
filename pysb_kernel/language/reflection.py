"""The sub-language's run-time checks, for names that cannot be read off the source."""

import abc
import builtins
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from types import BuiltinMethodType, FrameType, MethodWrapperType, WrapperDescriptorType
from typing import Any

from pysb_kernel.language import marks, templates
from pysb_kernel.language.enforcer import ENFORCER
from pysb_kernel.language.permissions import refusal
from pysb_kernel.language.variables import MISSING
from pysb_kernel.language.violation import Violation
from pysb_kernel.policy.language import vocabulary

PLAIN_PATTERNS_ONLY = "a pattern may only capture it or compare it with a literal"
_ATTRIBUTE_HOOKS = frozenset({"__getattribute__", "__getattr__", "__setattr__", "__delattr__"})


def _bound(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """Like `functools.partial`, whose plain attributes would give the unchecked function away."""
    return lambda *args, **kwargs: function(*first, *args, **kwargs)


def named(value: Any, name: str, watch: str) -> Any:
    """Judge what a watched name turned out to hold."""
    ENFORCER.demand(_judge_variable(value, name, watch), NameError)
    permissions = ENFORCER.permissions
    if permissions is not None and name == "__builtins__":
        opened = (key for key in vars(builtins) if permissions.builtin(key) is None)
        return {key: vetted(vars(builtins)[key]) for key in opened}
    return vetted(value)


def _judge_variable(value: Any, name: str, watch: str) -> Violation | None:
    variables, permissions = ENFORCER.variables, ENFORCER.permissions
    is_variable = variables.namespace.get(name, MISSING) is value
    if is_variable and variables.is_hidden(name) and not ENFORCER.exemption.active:
        return Violation("language", "read", name, "eval-namespace=adaptive")
    if permissions is None or (vocabulary.is_dunder(name) and not callable(value)):
        return None
    if vars(builtins).get(name, MISSING) is value:
        return permissions.builtin(name)
    if is_variable and variables.is_foreign(name):
        return permissions.builtin(name) if name in vars(builtins) else permissions.call(name)
    return permissions.call(name) if watch == marks.IMPORTED and callable(value) else None


def vetted(value: Any) -> Any:
    """Swap a function that reads attributes by name for one that checks the names."""
    if ENFORCER.permissions is None:
        return value
    kind = type(value)
    if kind is BuiltinMethodType and value.__name__ in vocabulary.TEMPLATE_METHODS:
        if issubclass(type(value.__self__), str):
            return _bound(_fill, getattr(str, value.__name__), value.__self__)
    elif kind is MethodWrapperType and value.__name__ in _ATTRIBUTE_HOOKS:
        return _bound(_by_name, value, 0)
    elif kind is WrapperDescriptorType and value.__name__ in _ATTRIBUTE_HOOKS:
        return _bound(_by_name, value, 1)
    return _STAND_INS.get(id(value), value)


def check_attributes(names: Iterable[str]) -> None:
    if (permissions := ENFORCER.permissions) is not None:
        for name in names:
            ENFORCER.demand(permissions.attribute(name))


def _plain(name: Any) -> Any:
    """A subclass of str could equal one name here and another in the lookup."""
    return str.__str__(name) if issubclass(type(name), str) else name


def _by_name(function: Callable[..., Any], position: int, /, *args: Any) -> Any:
    plain = [_plain(arg) if index == position else arg for index, arg in enumerate(args)]
    check_attributes(name for name in plain[position : position + 1] if type(name) is str)
    return vetted(function(*plain))


def _fill(method: Callable[..., str], template: Any, /, *args: Any, **kwargs: Any) -> str:
    if issubclass(type(template), str):
        check_attributes(templates.attributes_in(template))
    return method(template, *args, **kwargs)


def _read(paths: list[str], subject: Any) -> Any:
    read = _bound(_by_name, getattr, 1)
    values = tuple(functools.reduce(read, path.split("."), subject) for path in paths)
    return values if len(values) > 1 else values[0]


def _attrgetter(*paths: str) -> Callable[[Any], Any]:
    operator.attrgetter(*paths)  # For Python's own errors.
    return _bound(_read, [_plain(path) for path in paths])


def _call_method(name: str, args: Any, kwargs: Any, subject: Any) -> Any:
    return _by_name(getattr, 1, subject, name)(*args, **kwargs)


def _methodcaller(name: str, /, *args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    operator.methodcaller(name)
    return _bound(_call_method, name, args, kwargs)


class Screened(MutableMapping[str, Any]):
    """A live view of a namespace, without the names that the cell may not use."""

    def __init__(self, namespace: MutableMapping[str, Any]) -> None:
        # A dunder, because a profile may well open every other attribute.
        self.__namespace__ = namespace

    def _shows(self, name: Any, value: Any) -> bool:
        permissions = ENFORCER.permissions
        if type(name) is not str:
            return False
        if permissions is not None and permissions.identifier(name):
            return False
        return _judge_variable(value, name, marks.VARIABLE) is None

    def __getitem__(self, name: str) -> Any:
        name = _plain(name)
        value = self.__namespace__[name]
        self._check(name)
        return named(value, name, marks.VARIABLE)

    def __setitem__(self, name: str, value: Any) -> None:
        self._check(name := _plain(name))
        if self.__namespace__ is ENFORCER.variables.namespace:
            ENFORCER.variables.will_bind([name], [name])
        self.__namespace__[name] = value

    def __delitem__(self, name: str) -> None:
        self._check(name := _plain(name))
        del self.__namespace__[name]

    def __contains__(self, name: Any) -> bool:
        return name in self.__namespace__ and self._shows(name, self.__namespace__[name])

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in list(self.__namespace__) if name in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def _check(self, name: str) -> None:
        if (permissions := ENFORCER.permissions) is not None:
            ENFORCER.demand(permissions.identifier(name))


def _globals() -> Any:
    return Screened(sys._getframe(1).f_globals)


def _locals_of(frame: FrameType) -> Any:
    names = frame.f_locals
    if names is frame.f_globals:
        return Screened(names)
    return names if isinstance(names, dict) else dict(names)


def _locals() -> Any:
    return _locals_of(sys._getframe(1))


def _vars(*subject: Any) -> Any:
    if not subject:
        return _locals_of(sys._getframe(1))
    attributes = vars(*subject)
    check_attributes(name for name in list(attributes) if isinstance(name, str))
    return attributes


def positional(kind: Any, are_plain: tuple[bool, ...]) -> bool:
    """Check the attributes that `case kind(a, b)` reads. False, so that matching goes on."""
    if ENFORCER.permissions is None or not isinstance(kind, type):
        return False
    if _can_change_its_answer(type(kind)):
        detail = "its metaclass decides which attributes are read; use keyword patterns"
        ENFORCER.demand(refusal("match", kind.__name__, detail))
    declared = (vars(base) for base in type.mro(kind) if "__match_args__" in vars(base))
    names = next(declared, {"__match_args__": ()})["__match_args__"]
    if type(names) is not tuple:
        ENFORCER.demand(refusal("match", kind.__name__, "its __match_args__ is not a tuple"))
    for name, is_plain in zip(names, are_plain, strict=False):
        if type(name) is str:
            check_attributes([name])
            if name in ROUTES and not is_plain:
                ENFORCER.demand(refusal("access", name, PLAIN_PATTERNS_ONLY))
    return False


def _can_change_its_answer(metaclass: type) -> bool:
    hooks = ("__instancecheck__", "__getattribute__", "__match_args__", "mro", "__dict__")
    custom = (base for base in type.mro(metaclass) if base not in (abc.ABCMeta, type, object))
    return any(hook in vars(base) for base in custom for hook in hooks)


_REPLACED: dict[Any, Callable[..., Any]] = {
    operator.attrgetter: _attrgetter,
    operator.methodcaller: _methodcaller,
    globals: _globals,
    locals: _locals,
    vars: _vars,
}
_REPLACED |= {f: _bound(_by_name, f, 1) for f in (getattr, hasattr, setattr, delattr)}
_REPLACED |= {method: _bound(_fill, method) for method in (str.format, str.format_map)}
_STAND_INS = {id(original): stand_in for original, stand_in in _REPLACED.items()}

ROUTES = _ATTRIBUTE_HOOKS | {original.__name__ for original in _REPLACED} | {"__builtins__"}
"""Names whose value may read attributes or variables by name."""

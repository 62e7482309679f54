"""Stand-ins for functions, put in place only while a rule needs them."""

import functools
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, MethodType
from typing import Any

Function = Callable[..., Any]
Router = Callable[[Function, FrameType | None], Function]
"""Given the real function and the calling frame, returns the function to call."""

_ABSENT: Any = object()


class Gate:
    """Chooses what to call by who is calling.

    `__call__` is a property, so the choice is over before the call begins. A caller who gets the
    real function has no frame of ours above it: `eval` sees that caller's variables, and warnings
    and tracebacks point where they should.
    """

    __wrapped__: Function

    def __init__(self, real: Function, route: Router, path: str) -> None:
        functools.update_wrapper(self, real)
        self.__route__ = route
        self.__place__ = path

    @property
    def __call__(self) -> Function:
        return self.__route__(self.__wrapped__, sys._getframe().f_back)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self.__wrapped__, FunctionType)
        return MethodType(self, instance) if binds else self

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (self.__place__,)


class Patches:
    """Replacements that can all be taken back."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []
        self._gates: dict[int, Gate] = {}

    def replace(self, owner: Any, name: str, value: Any) -> None:
        self._made.append((owner, name, vars(owner).get(name, _ABSENT), value))
        setattr(owner, name, value)

    def gate(self, owner: Any, name: str, route: Router, path: str) -> None:
        """Names of one function share a gate, and so stay identical."""
        real = getattr(owner, name)
        while isinstance(real, Gate):  # Copied from elsewhere while that was gated.
            real = real.__wrapped__
        self.replace(owner, name, self._gates.setdefault(id(real), Gate(real, route, path)))

    def gate_variables(self, namespace: dict[str, Any]) -> None:
        """Cover references that earlier cells took, as by `from os import umask`."""
        for name, value in list(namespace.items()):
            if id(value) in self._gates:
                namespace[name] = self._gates[id(value)]

    def undo(self, namespace: dict[str, Any]) -> None:
        for owner, name, original, value in reversed(self._made):
            if vars(owner).get(name) is not value:
                continue  # A cell has put its own there.
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
        for name, value in list(namespace.items()) if self._gates else ():
            if type(value) is Gate:
                namespace[name] = value.__wrapped__
        self._made, self._gates = [], {}

"""Which of the notebook's variables a governed cell may use."""

import builtins
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from pysb_kernel.policy.language import vocabulary

MISSING: Any = object()


class Variables:
    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self._own: dict[str, Callable[[], object]] = {}
        self._before: dict[str, object] = {}
        self._hidden: set[str] = set()
        self._set_aside: dict[str, object] = {}

    def begin(self, inputs: Collection[str], *, closed: bool) -> None:
        if closed:
            names = self.namespace.keys() - set(inputs) - vars(builtins).keys()
            self._hidden = {name for name in names if not vocabulary.is_dunder(name)}
            # A variable that shadows a builtin must neither be read nor be in the builtin's way.
            self._put_aside((self.namespace.keys() & vars(builtins).keys()) - set(inputs))

    def will_bind(self, names: Iterable[str], own: Iterable[str]) -> None:
        """Note the globals that a source assigns. Callables put in `own` need no eval-call."""
        self._put_aside(self._hidden.intersection(names))
        for name in own:
            value = self.namespace.get(name, MISSING)
            self._before.setdefault(name, value if callable(value) else MISSING)

    def end(self) -> None:
        for name, before in self._before.items():
            value = self.namespace.get(name, MISSING)
            if value is not before and callable(value):
                self._own[name] = _reference(value)
        for name, value in self._set_aside.items():
            self.namespace.setdefault(name, value)
        self._before, self._hidden, self._set_aside = {}, set(), {}

    def reveal(self) -> None:
        self._hidden = set()

    def is_hidden(self, name: str) -> bool:
        return name in self._hidden

    def is_foreign(self, name: str) -> bool:
        """Whether the variable holds a callable that no governed cell defined."""
        value = self.namespace.get(name, MISSING)
        if not callable(value) or self._before.get(name, value) is not value:
            return False
        return name not in self._own or self._own[name]() is not value

    def _put_aside(self, names: Collection[str]) -> None:
        for name in names:
            if name in self.namespace and not vocabulary.is_dunder(name):
                self._set_aside[name] = self.namespace.pop(name)
        self._hidden.difference_update(names)


def _reference(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value

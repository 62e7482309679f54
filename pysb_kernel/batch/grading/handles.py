"""A submission's objects, as a test holds them. They stay in the sandbox; only data comes out.

No comparison is left to the submission, which could answer that it equals everything.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import pytest

from pysb_kernel.api.results import SandboxError
from pysb_kernel.batch.grading.sandbox import Sandbox
from pysb_kernel.session.requests import Cell, FunctionCall
from pysb_kernel.wire import frames, values
from pysb_kernel.wire.values_records import COMPARISONS

_NOT_FOR_SUBMISSIONS = ("_fields", "_pytest", "_repr_")  # Tools look for these on anything.


def value_of(sandbox: Sandbox, cell: Cell, name: str = "") -> Any:
    """Only an exception that the submission raised can satisfy `pytest.raises`."""
    result = sandbox.perform(cell)
    spent = [denial.message for denial in result.denials if denial.kind == "budget"]
    is_missing = str(result.error) == f"NameError: name {name!r} is not defined"
    sandbox.has_missed_a_name |= is_missing
    if result.error and (spent or is_missing or "Exception" not in result.error.bases):
        pytest.fail(str(result.error), pytrace=False)
    if spent or result.value_problem:
        pytest.fail(spent[0] if spent else f"The result is not data: {result.value_problem}")
    return result.unwrap()


def call_in_worker(sandbox: Sandbox, function: str, *args: object, name: str = "") -> Any:
    call = FunctionCall(function, *values.encode((args, {})))
    return value_of(sandbox, Cell("", call=call, want_value=True), name)


class Objects:
    """The handles of one test."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._handles: dict[int, Handle] = {}

    def perform(self, operation: str, *operands: object) -> Any:
        names: list[str] = []

        def refer(handle: object) -> int:
            if not isinstance(handle, Handle) or _objects(handle) is not self:
                raise values.Unencodable("it is neither data nor an object of this test")
            if isinstance(place := _place(handle), int):
                return place
            names.append(place)
            return -len(names)

        try:
            request = b"".join(frames.encode(*values.encode(operands, refer)))
        except values.Unencodable as error:  # It would satisfy `pytest.raises(ValueError)`.
            pytest.fail(f"An argument cannot be passed to the submission: {error}")
        name = names[0] if names else ""
        answer = call_in_worker(
            self._sandbox, "objects:perform", operation, names, request, name=name
        )
        try:
            if not isinstance(answer, bytes):
                raise ValueError(answer)
            return values.decode(*frames.decode(answer), self._handle)
        except ValueError as error:
            pytest.fail(f"The result is not data: {str(error)[:1000]}")

    def _handle(self, number: int) -> "Handle":
        return self._handles.setdefault(number, Handle(self, number))


def _objects(handle: "Handle") -> Objects:
    objects: Objects = object.__getattribute__(handle, "objects")
    return objects


def _place(handle: "Handle") -> int | str:
    place: int | str = object.__getattribute__(handle, "place")
    return place


def _inside(operation: str) -> Callable[..., Any]:
    return lambda self, *operands: _objects(self).perform(operation, self, *operands)


def _data(value: object) -> Any:
    return _objects(value).perform("data", value) if isinstance(value, Handle) else value


def _compared(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda self, other: compare(_data(self), _data(other))


def _arithmetic(operation: str, *, reflected: bool = False) -> Callable[..., Any]:
    """`result - expected` would tell the submission the answer. A factor does not."""

    def apply(self: "Handle", other: object) -> Any:
        operands = (other, self) if reflected else (self, other)
        if isinstance(other, Handle) or operation == "mul":
            return _objects(self).perform(operation, *operands)
        return getattr(operator, operation)(*map(_data, operands))

    return apply


class Handle:
    """Stands for the object of that number in the worker, or for the variable of that name."""

    def __init__(self, objects: Objects, place: int | str) -> None:
        vars(self).update(objects=objects, place=place)

    def __getattribute__(self, name: str) -> Any:
        # A special name could hand numpy an address in this process.
        if name.startswith(("__", *_NOT_FOR_SUBMISSIONS)):
            if name == "__name__" and isinstance(place := _place(self), str):
                return place
            return object.__getattribute__(self, name)
        if name in COMPARISONS:
            return getattr(_data(self), name)
        return _objects(self).perform("getattr", self, name)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return _objects(self).perform("call", self, args, kwargs)

    def __repr__(self) -> str:
        place = _place(self)
        return place if isinstance(place, str) else str(_objects(self).perform("repr", self))

    def __eq__(self, other: object) -> Any:
        if isinstance(other, Handle):
            states = (_objects(self).perform("state", one) for one in (self, other))
            return self is other or operator.eq(*states)
        return _data(self) == other

    def __ne__(self, other: object) -> Any:
        return not self == other

    __hash__ = object.__hash__

    def __iter__(self) -> Iterator[Any]:
        iterator = _objects(self).perform("iter", self)
        if isinstance(iterator, list):
            return iter(iterator)
        return _items(iterator)

    def __next__(self) -> Any:
        if (item := _next(self)) is _END:
            raise StopIteration
        return item

    def __contains__(self, item: object) -> bool:
        try:
            return any(member is item or member == item for member in self)
        except SandboxError as error:
            pytest.fail(f"`in` goes through the object's items, and met {error}. Use `evaluate`.")

    def __instancecheck__(self, instance: object) -> bool:
        is_held = isinstance(instance, Handle)
        return is_held and _objects(self).perform("isinstance", instance, self) is True

    def __enter__(self) -> Any:
        return _objects(self).perform("enter", self)

    def __exit__(self, *exception: object) -> None:
        _objects(self).perform("exit", self)  # It cannot swallow a failed assertion.

    __setattr__, __delattr__ = _inside("setattr"), _inside("delattr")
    __getitem__, __setitem__, __delitem__ = map(_inside, ("getitem", "setitem", "delitem"))
    __len__, __bool__, __str__ = map(_inside, ("len", "bool", "str"))
    __int__, __float__, __neg__, __abs__ = map(_inside, ("int", "float", "neg", "abs"))
    __lt__, __le__ = _compared(operator.lt), _compared(operator.le)
    __gt__, __ge__ = _compared(operator.gt), _compared(operator.ge)
    __add__, __sub__, __mul__, __truediv__ = map(_arithmetic, ("add", "sub", "mul", "truediv"))
    __matmul__, __and__, __or__ = map(_arithmetic, ("matmul", "and_", "or_"))
    __radd__, __rsub__, __rmul__ = (_arithmetic(n, reflected=True) for n in ("add", "sub", "mul"))


_END = object()


def _next(iterator: Handle) -> Any:
    found = _objects(iterator).perform("next", iterator)
    return found[0] if found else _END


def _items(iterator: Handle) -> Iterator[Any]:
    while (item := _next(iterator)) is not _END:
        yield item

"""eval-max-alloc: the size of the result of `+`, `*`, `**` and `<<`, before it is computed.

Each check returns its operands. The operation itself stays in the cell's frame, so its errors,
warnings and in-place shortcuts are Python's own.
"""

import math
import operator
from array import array
from collections import deque
from collections.abc import Callable
from types import WrapperDescriptorType
from typing import Any

from pysb_kernel.language.meter import METER

_POINTER = 8
SMALL_INT = 2**30 - 1
_ITEM_SIZES: dict[Any, int] = {bytes: 1, bytearray: 1} | dict.fromkeys(
    (list, tuple, deque), _POINTER
)
_GROWING = (int, str, array, *_ITEM_SIZES)

Operands = tuple[Any, Any]


def add(left: Any, right: Any) -> Operands:
    kind = type(left)
    if kind is int or kind is float:
        return left, right
    if kind is str and type(right) is str and (len(left) + len(right)) * 4 <= METER.max_alloc:
        return left, right
    if (extra := _size(right)) and issubclass(kind, _GROWING) and not issubclass(kind, int):
        METER.allocate(_size(left) + extra)
    return left, right


def multiply(left: Any, right: Any) -> Operands:
    kind = type(left)
    if kind is float or type(right) is float:
        return left, right
    if kind is int is type(right) and -SMALL_INT < left < SMALL_INT:
        return left, right
    if _are_ints(left, right):
        METER.allocate((int.bit_length(left) + int.bit_length(right)) // 8)
    elif size := _size(left):
        METER.allocate(size * _count(right))
    elif size := _size(right):
        METER.allocate(size * _count(left))
    return left, right


def power(left: Any, right: Any) -> Operands:
    if type(left) is not float and _are_ints(left, right) and int.bit_length(left) > 1:
        millibits = math.ceil(1000 * math.log2(int.__abs__(left)))
        METER.allocate(millibits * _count(right) // 8000)
    return left, right


def shift(left: Any, right: Any) -> Operands:
    if _are_ints(left, right) and (bits := int.bit_length(left)):
        METER.allocate((bits + _count(right)) // 8)
    return left, right


def _are_ints(left: object, right: object) -> bool:
    return issubclass(type(left), int) and issubclass(type(right), int)


def _size(value: Any) -> int:
    """The bytes that a built-in sequence holds, or 0. Runs none of a subclass's code."""
    kind = type(value)
    if not issubclass(kind, _GROWING):
        return 0
    if issubclass(kind, str):
        return str.__len__(value) * (1 if str.isascii(value) else 4)
    if issubclass(kind, array):
        return array.__len__(value) * int(value.itemsize)
    for base, item_size in _ITEM_SIZES.items():
        if issubclass(kind, base):
            return int(base.__len__(value)) * item_size
    return 0


def _count(value: Any) -> int:
    """A native integer's value, such as numpy's, or 0."""
    if issubclass(type(value), int):
        return int.__index__(value)
    if type(getattr(type(value), "__index__", None)) is not WrapperDescriptorType:
        return 0
    try:
        return operator.index(value)
    except TypeError:
        return 0


class _Pending:
    """A value that could grow, between its load and its in-place operation."""

    __slots__ = ("_value",)

    def __init__(self, value: Any) -> None:
        self._value = value

    def __iadd__(self, other: Any) -> Any:
        self._value += add(self._value, other)[1]
        return self._value

    def __imul__(self, other: Any) -> Any:
        self._value *= multiply(self._value, other)[1]
        return self._value

    def __ipow__(self, other: Any) -> Any:
        self._value **= power(self._value, other)[1]
        return self._value

    def __ilshift__(self, other: Any) -> Any:
        self._value <<= shift(self._value, other)[1]
        return self._value


def _pending(value: Any) -> Any:
    return _Pending(value) if issubclass(type(value), _GROWING) else value


class Items:
    """Stands for `owner` in `owner[key] += x`, where the old value may be loaded only once."""

    __slots__ = ("_owner",)

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __getitem__(self, key: Any) -> Any:
        return _pending(self._owner[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._owner[key] = value


_owner_of: Callable[[Any, str], Any] = object.__getattribute__


class Attributes:
    """Stands for `owner` in `owner.name += x`."""

    __slots__ = ("_owner",)

    def __init__(self, owner: Any) -> None:
        object.__setattr__(self, "_owner", owner)

    def __getattribute__(self, name: str) -> Any:
        return _pending(getattr(_owner_of(self, "_owner"), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_owner_of(self, "_owner"), name, value)

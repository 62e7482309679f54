"""Whose code a frame runs: a cell's, the user's own module's, a library's or the kernel's."""

import enum
import functools
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType

_LANGUAGE = os.path.dirname(__file__) + os.sep
_KERNEL = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GUARDS = (_LANGUAGE, os.path.join(_KERNEL, "worker", "shell_"))
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_INSTALLED = ("/site-packages/", "/dist-packages/")
_COMPREHENSIONS = frozenset({"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"})
_CO_OPTIMIZED = 1

_kernel_folders = [_KERNEL]
# By identity: equal code objects can have different authors, and a file name can be forged.
_governed: weakref.WeakValueDictionary[int, CodeType] = weakref.WeakValueDictionary()


class Author(enum.Enum):
    CELL = enum.auto()
    USER_MODULE = enum.auto()
    LIBRARY = enum.auto()
    KERNEL = enum.auto()
    GUARD = enum.auto()
    GENERATED = enum.auto()  # From a string, so it belongs to whoever runs it.


USERS = (Author.CELL, Author.USER_MODULE)
"""The authors whose calls the guards judge."""


def count_as_kernel(folder: str) -> None:
    _kernel_folders.append(folder + os.sep)
    _of_file.cache_clear()


def govern(code: CodeType) -> None:
    _governed[id(code)] = code


def is_governed(code: CodeType) -> bool:
    """Whether the code came through the checker and the rewriter."""
    return id(code) in _governed


def counts_as_call(code: CodeType) -> bool:
    is_function = bool(code.co_flags & _CO_OPTIMIZED) and code.co_name not in _COMPREHENSIONS
    return is_function and is_governed(code)


def is_guard(code: CodeType) -> bool:
    return code.co_filename.startswith(_GUARDS)


def of(frame: FrameType, namespace: Mapping[str, object]) -> Author:
    if frame.f_globals is namespace or is_governed(frame.f_code):
        return Author.CELL
    found = _of_file(frame.f_code.co_filename)
    if found is Author.GENERATED:
        module = sys.modules.get(module_of(frame))
        if getattr(module, "__dict__", None) is frame.f_globals:
            return _of_file(str(frame.f_globals.get("__file__", "<>")))
    return found


@functools.lru_cache(maxsize=4096)
def _of_file(path: str) -> Author:
    if path.startswith(_GUARDS):
        return Author.GUARD
    if path.startswith(tuple(_kernel_folders)):
        return Author.KERNEL
    if path.startswith((_STANDARD_LIBRARY, "<frozen ")) or any(part in path for part in _INSTALLED):
        return Author.LIBRARY
    return Author.GENERATED if path.startswith("<") else Author.USER_MODULE


def module_of(frame: FrameType) -> str:
    name = frame.f_globals.get("__name__")
    return name if isinstance(name, str) else ""


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def author(
    frame: FrameType | None, namespace: Mapping[str, object], agents: frozenset[str] = frozenset()
) -> Author:
    """Who makes a call, looking past generated code and modules that only act for their caller."""
    for outer in outward(frame):
        found = of(outer, namespace)
        is_agent = found is Author.LIBRARY and module_of(outer) in agents
        if found not in (Author.GENERATED, Author.GUARD) and not is_agent:
            return found
    return Author.CELL  # A bare thread that was handed the function itself.

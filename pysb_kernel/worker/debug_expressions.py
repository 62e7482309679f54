"""Puts all text that pydevd runs under the language rules, as if the cell had it.

That is evaluated expressions, new values, conditions, hit counts and log messages.
"""

import builtins
import functools
import os
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from pysb_kernel.language import dynamic, origins, reflection

_RUNNERS = ("pydevd_vars", "pydevd_exec2", "pydevd_breakpoints", "pydevd_suspended_frames")


@dataclass(frozen=True)
class _Compiled:
    """Stands for a code object until it is run, when its variables are known."""

    text: str
    mode: str
    flags: int
    co_flags: int


def install(debugpy_file: str) -> None:
    # Its own calls, such as sys.settrace, are not the cell's, though a cell's frame is below.
    origins.count_as_kernel(os.path.dirname(debugpy_file))
    for name in ("pydevd", *(f"_pydevd_bundle.{name}" for name in _RUNNERS)):
        vars(import_module(name)).update(
            eval=functools.partial(_run, "eval"), exec=functools.partial(_run, "exec")
        )
    # If `a.__b` fails, it reads the attributes itself, in case the name is mangled.
    vars(import_module("_pydevd_bundle.pydevd_vars")).update(compile=_compile, getattr=_attribute)


def _compile(text: str, filename: str, mode: str, flags: int = 0) -> _Compiled:
    return _Compiled(text, mode, flags, compile(text, filename, mode, flags, True).co_flags)


def _run(mode: str, source: str | _Compiled, names: Any = None, local_names: Any = None) -> Any:
    if isinstance(source, _Compiled):
        return dynamic.run_as_cell(source.text, source.mode, source.flags, names, local_names)
    if names is None and isinstance(named := vars(builtins).get(source), type):
        return named  # How it finds the class of an exception to stop at.
    return dynamic.run_as_cell(source.lstrip(), mode, 0, names or {}, local_names)


def _attribute(owner: object, name: str) -> Any:
    reflection.check_attributes([name])
    return getattr(owner, name)

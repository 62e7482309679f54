"""Puts live helpers into code as constants, which cell code can neither name, list nor rebind."""

import ast
import os
from types import CodeType

from pysb_kernel.language import origins

_PREFIX = os.urandom(16)  # No literal in a cell can stand for a helper.
_helpers: dict[bytes, object] = {}


def constant(helper: object) -> ast.expr:
    """An expression for `helper`, which must live as long as the process and be picklable.

    Stored snapshots refer to helpers by module and name, so none may be moved or renamed.
    """
    placeholder = _PREFIX + id(helper).to_bytes(8)
    _helpers[placeholder] = helper
    # The conditional compiles to nothing. Without it the compiler would fold the placeholder,
    # or warn that a literal is being called.
    return ast.IfExp(ast.Constant(True), ast.Constant(placeholder), ast.Constant(None))


def call(helper: object, *arguments: ast.expr) -> ast.expr:
    return ast.Call(constant(helper), list(arguments), [])


def link(code: CodeType) -> CodeType:
    """Replace the placeholders in compiled code, and record it as governed."""
    linked = code.replace(co_consts=tuple(map(_resolve, code.co_consts)))
    origins.govern(linked)
    return linked


def _resolve(value: object) -> object:
    if isinstance(value, CodeType):
        return link(value)
    return _helpers.get(value, value) if isinstance(value, bytes) else value

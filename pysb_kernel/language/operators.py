"""Rewrites `+`, `*`, `**` and `<<` so that the size of the result is checked first."""

import ast
import itertools
import operator
from collections.abc import Callable
from typing import Any

from pysb_kernel.language import allocation
from pysb_kernel.language.linking import call, constant

_MAX_REPEATED_NODES = 16
_SCOPES = (ast.Lambda, ast.comprehension)
_CHECKS: dict[type[ast.operator], tuple[Callable[..., Any], Callable[..., Any]]] = {
    ast.Add: (allocation.add, operator.add),
    ast.Mult: (allocation.multiply, operator.mul),
    ast.Pow: (allocation.power, operator.pow),
    ast.LShift: (allocation.shift, operator.lshift),
}


def guard_binary(node: ast.BinOp) -> ast.expr:
    left, op, right = node.left, node.op, node.right
    if _is_harmless(op, left) or _is_harmless(op, right):
        return node
    check, operate = _CHECKS[type(op)]
    if _is_reloadable(left):
        node.right = _checked(op, left, right, keep=1)
    elif _is_reloadable(right):
        node.left = _checked(op, left, right, keep=0)
    else:
        return call(operate, ast.Starred(call(check, left, right), ast.Load()))
    return node


def guard_in_place(node: ast.AugAssign) -> ast.stmt:
    target = node.target
    if _is_harmless(node.op, node.value):
        return node
    if isinstance(target, ast.Name):
        old = ast.copy_location(ast.Name(target.id, ast.Load()), target)
        node.value = _checked(node.op, old, node.value, keep=1)
        return node
    if isinstance(target, ast.Attribute):
        stand_in: ast.Attribute | ast.Subscript = ast.Attribute(
            call(allocation.Attributes, target.value), target.attr, ast.Store()
        )
    else:
        stand_in = ast.Subscript(call(allocation.Items, target.value), target.slice, ast.Store())
    general = ast.AugAssign(ast.copy_location(stand_in, target), node.op, node.value)
    if isinstance(target, ast.Attribute):
        return general
    if not (isinstance(target.value, ast.Name) and _is_reloadable(target.slice)):
        return general
    # Reading an item of a plain list twice changes nothing, and is far cheaper than the stand-in.
    item = ast.copy_location(ast.Subscript(target.value, target.slice, ast.Load()), target)
    node.value = _checked(node.op, item, node.value, keep=1)
    return ast.If(_has_type(target.value, list), [node], [general])


def _checked(op: ast.operator, left: ast.expr, right: ast.expr, *, keep: int) -> ast.expr:
    """Check both operands and give back one. The other is reloadable."""
    check = call(_CHECKS[type(op)][0], left, right)
    checked = ast.Subscript(check, ast.Constant(keep), ast.Load())
    if keep == 1 and _is_short(right) and (shortcut := _cannot_grow(op, left, right)):
        return ast.IfExp(shortcut, right, checked)
    return checked


def _cannot_grow(op: ast.operator, left: ast.expr, right: ast.expr) -> ast.expr | None:
    """An inline test that spares most arithmetic on numbers the call."""
    if not isinstance(left, ast.Name):
        return None
    tests = [_has_type(left, float)]
    if isinstance(op, ast.Add):
        tests.insert(0, _has_type(left, int))
    elif isinstance(op, ast.Mult) and _is_reloadable(right):
        bounds = [left, ast.Constant(allocation.SMALL_INT)]
        is_small = ast.Compare(ast.Constant(-allocation.SMALL_INT), [ast.Lt(), ast.Lt()], bounds)
        tests.append(ast.BoolOp(ast.And(), [_has_type(left, int), _has_type(right, int), is_small]))
    return ast.BoolOp(ast.Or(), tests) if len(tests) > 1 else tests[0]


def _is_short(node: ast.expr) -> bool:
    """Whether it may be written out twice. Without a bound, nested operators would double up."""
    nodes = list(itertools.islice(ast.walk(node), _MAX_REPEATED_NODES + 1))
    return len(nodes) <= _MAX_REPEATED_NODES and not any(isinstance(n, _SCOPES) for n in nodes)


def _has_type(value: ast.expr, kind: type) -> ast.expr:
    return ast.Compare(call(type, value), [ast.Is()], [constant(kind)])


def _is_reloadable(node: ast.expr) -> bool:
    return isinstance(node, ast.Name | ast.Constant)


def _is_harmless(op: ast.operator, operand: ast.expr) -> bool:
    """Whether this operand alone shows that the result cannot be large."""
    if type(op) not in _CHECKS:
        return True
    if isinstance(operand, ast.UnaryOp):
        operand = operand.operand
    if not isinstance(operand, ast.Constant):
        return False
    numbers = (int, float, complex) if isinstance(op, ast.Add) else (float, complex)
    return isinstance(operand.value, numbers)

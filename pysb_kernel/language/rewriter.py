"""Adds the run-time checks that the rules call for to a copy of a tree, and no others.

Nothing here recurses, so any tree that Python can compile can be rewritten. Each node is replaced
by exactly one node, and what is added takes the position of the node that it replaces.
"""

import __future__

import ast
import itertools
import sys
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from pysb_kernel.language import marks, operators, patterns, reflection
from pysb_kernel.language.linking import call, constant
from pysb_kernel.language.meter import FUEL, METER
from pysb_kernel.policy.language.rules import LanguageRules

_ANNOTATIONS = ("annotation", "returns")
_JUMPS = (ast.Return, ast.Break, ast.Continue)
_SCOPES = (ast.Lambda, ast.comprehension)
_LEAVES = frozenset({int, str, type(None), ast.Load, ast.Store})
_NO_LINE = -1
_POSITION = ("lineno", "col_offset", "end_lineno", "end_col_offset")

_Handler = Callable[[Any], ast.AST]
_Place = tuple[Any, str | int]  # A node and a field, or a list and an index.


def rewrite(tree: ast.AST, rules: LanguageRules, flags: int = 0) -> ast.AST:
    """Return the tree to compile. Its code runs only after `linking.link`."""
    handlers = _handlers(rules)
    root = [tree]
    places = dict(_copy(root, skip=_ANNOTATIONS if _keeps_annotations(tree, flags) else ()))
    for node in reversed(places):
        if handler := handlers.get(type(node)):
            anchor = node.target if isinstance(node, ast.comprehension) else node
            replacement = handler(node)
            if replacement is not node:
                _put(places[node], replacement)
                _fill_positions(replacement, anchor, places)
            if not isinstance(node, ast.Name):
                _fill_positions(node, anchor, places)
    return root[0]


def _handlers(rules: LanguageRules) -> dict[type, _Handler]:
    handlers: dict[type, _Handler] = {
        ast.For: _for,
        ast.AsyncFor: _async_for,
        ast.While: _while,
        ast.comprehension: _comprehension,
        ast.ExceptHandler: _except,
        ast.Name: _name,
        ast.AugAssign: _in_place,
    }
    handlers |= dict.fromkeys((ast.Try, ast.TryStar), _try)
    handlers |= dict.fromkeys((ast.With, ast.AsyncWith), _with)
    if rules.max_call_depth is not None:
        handlers |= dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef), _function)
        handlers[ast.Lambda] = _lambda
    if rules.max_alloc is not None:
        handlers[ast.BinOp] = operators.guard_binary
        handlers[ast.AugAssign] = lambda node: _in_place(node, operators.guard_in_place)
    if rules.sublanguage:
        handlers |= {ast.Attribute: _attribute, ast.Match: _match}
    return handlers


def _keeps_annotations(tree: ast.AST, flags: int) -> bool:
    """Whether annotations are kept as text, where a helper would show."""
    return bool(flags & __future__.annotations.compiler_flag) or any(
        isinstance(node, ast.ImportFrom)
        and node.module == "__future__"
        and any(alias.name == "annotations" for alias in node.names)
        for node in (tree.body if isinstance(tree, ast.Module | ast.Interactive) else ())
    )


def _copy(root: list[ast.AST], skip: tuple[str, ...]) -> Iterator[tuple[ast.AST, _Place]]:
    """Copy the tree in `root`, parents first. Patterns allow no calls, so they are left alone."""
    pending: list[tuple[ast.AST, _Place]] = [(root[0], (root, 0))]
    while pending:
        original, place = pending.pop()
        node = ast.AST.__new__(type(original))
        vars(node).update(vars(original))
        _put(place, node)
        yield node, place
        for field in original._fields:
            value = getattr(original, field, None)
            if type(value) in _LEAVES or field in skip or isinstance(value, ast.pattern):
                continue
            if isinstance(value, ast.AST):
                pending.append((value, (node, field)))
            elif isinstance(value, list):
                items = list(value)
                setattr(node, field, items)
                pending += [(v, (items, i)) for i, v in enumerate(items) if isinstance(v, ast.AST)]


def _put(place: _Place, node: ast.AST) -> None:
    owner, key = place
    if isinstance(key, int):
        owner[key] = node
    else:
        setattr(owner, key, node)


def _fill_positions(top: ast.AST, anchor: ast.AST, copied: Container[ast.AST]) -> None:
    """Place the nodes that one handler added, which lie between `top` and the copied ones."""
    pending = [(top, anchor)]
    while pending:
        node, near = pending.pop()
        if hasattr(node, "lineno"):
            near = node
        elif node._attributes:
            vars(node).update({name: getattr(near, name, None) for name in _POSITION})
        pending += [(child, near) for child in ast.iter_child_nodes(node) if child not in copied]


def _meter(name: str, context: type[ast.expr_context] = ast.Load) -> ast.Attribute:
    return ast.Attribute(constant(METER), name, context())


def _block(*statements: ast.stmt) -> ast.stmt:
    return ast.If(ast.Constant(True), list(statements), [])


def _evaluate(value: ast.expr) -> ast.stmt:
    """An expression statement would be displayed in interactive mode."""
    return ast.If(ast.Compare(value, [ast.Is()], [ast.Constant(None)]), [ast.Pass()], [])


def _step() -> ast.expr:
    return call(next, constant(FUEL))


def _fuelled(iterable: ast.expr) -> ast.expr:
    return ast.copy_location(call(itertools.compress, iterable, constant(FUEL)), iterable)


def _for(node: ast.For) -> ast.AST:
    if not marks.is_free(node):
        node.iter = _fuelled(node.iter)
    return node


def _async_for(node: ast.AsyncFor) -> ast.AST:
    node.body.insert(0, _evaluate(_step()))
    return node


def _while(node: ast.While) -> ast.AST:
    test = node.test
    if node.orelse or _holds(ast.Continue, node.body) or _holds(_SCOPES, [test]):
        node.test = ast.copy_location(ast.BoolOp(ast.And(), [test, _step()]), test)
        return node
    # Iterating over the fuel is quicker than calling `next`. Python, too, repeats the test.
    again = ast.copy_location(ast.If(test, [ast.Pass()], [ast.Break()]), test)
    loop = ast.For(_meter("sink", ast.Store), constant(FUEL), [*node.body, again], [])
    return ast.If(test, [ast.copy_location(loop, test)], [])


def _holds(kinds: type | tuple[type, ...], trees: Sequence[ast.AST]) -> bool:
    return any(isinstance(node, kinds) for tree in trees for node in ast.walk(tree))


def _comprehension(node: ast.comprehension) -> ast.AST:
    if node.is_async:
        node.ifs.insert(0, _step())
    else:
        node.iter = _fuelled(node.iter)
    return node


def _unless_spent(error: ast.expr | None) -> ast.stmt:
    spent = ast.Compare(_meter("spent"), [ast.IsNot()], [ast.Constant(None)])
    return ast.If(spent, [ast.Raise(error, None)], [])


def _except(node: ast.ExceptHandler) -> ast.AST:
    node.body.insert(0, _unless_spent(None))
    return node


def _try(node: ast.Try) -> ast.AST:
    """Clean-up still runs when a budget is spent, unless it could discard the error."""
    if _holds(_JUMPS, node.finalbody):
        node.finalbody.insert(0, _unless_spent(_meter("spent")))
    return node


def _with(node: ast.With) -> ast.AST:
    return _block(node, _unless_spent(_meter("spent")))


def _is_deep() -> ast.expr:
    return ast.Compare(call(sys.getrefcount, _meter("token")), [ast.Gt()], [_meter("ceiling")])


def _measure() -> ast.expr:
    return ast.Call(_meter("measure_depth"), [], [])


def _function(node: ast.FunctionDef) -> ast.AST:
    """Run the body as the one turn of a loop over the token, which so stays on the frame's stack.

    Python lets go of it however the frame ends. A `finally` would cost more, and would move the
    line at which an exception leaves the frame.
    """
    start = int(ast.get_docstring(node, clean=False) is not None)
    body = node.body[start:]
    if marks.is_free(node) or not body or _has_stray_jump(body):
        return node
    check = ast.If(_is_deep(), [ast.Expr(_measure())], [])
    turn = [check, *body, _on_line(_NO_LINE, ast.Return(None))]
    loop = ast.For(_meter("sink", ast.Store), _meter("token"), turn, [])
    node.body[start:] = [_on_line(body[0].lineno, loop)]
    return node


def _has_stray_jump(body: list[ast.stmt]) -> bool:
    """`break` or `continue` outside a loop, which must remain an error."""
    pending: list[ast.AST] = list(body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Break | ast.Continue):
            return True
        if isinstance(node, ast.For | ast.AsyncFor | ast.While):
            pending += node.orelse
        elif not isinstance(node, ast.expr):
            pending += ast.iter_child_nodes(node)
    return False


def _on_line(line: int, statement: ast.stmt) -> ast.stmt:
    statement.lineno = statement.end_lineno = line
    statement.col_offset = statement.end_col_offset = -1
    return statement


def _lambda(node: ast.Lambda) -> ast.AST:
    check = ast.BoolOp(ast.And(), [_is_deep(), _measure()])
    held = ast.Tuple([_meter("token"), check, node.body], ast.Load())
    node.body = ast.Subscript(held, ast.Constant(2), ast.Load())
    return node


def _name(node: ast.Name) -> ast.AST:
    return _watched(node, node) if isinstance(node.ctx, ast.Load) else node


def _watched(marked: ast.Name, load: ast.Name) -> ast.expr:
    watch = marks.watch_of(marked)
    if watch is None:
        return load
    return call(reflection.named, load, ast.Constant(load.id), ast.Constant(watch))


def _in_place(
    node: ast.AugAssign, guard: Callable[[ast.AugAssign], ast.stmt] = lambda node: node
) -> ast.AST:
    target = node.target
    if isinstance(target, ast.Name) and marks.watch_of(target) is not None:
        return _block(_evaluate(_watched(target, ast.Name(target.id, ast.Load()))), guard(node))
    return guard(node)


def _attribute(node: ast.Attribute) -> ast.AST:
    if isinstance(node.ctx, ast.Load) and node.attr in reflection.ROUTES:
        return call(reflection.vetted, node)
    return node


def _match(node: ast.Match) -> ast.AST:
    """Positional class patterns read attributes that the source does not name.

    A case that never matches goes before each such case, and checks those names.
    """
    cases = []
    for case in node.cases:
        classes = [inner for inner in ast.walk(case.pattern) if isinstance(inner, ast.MatchClass)]
        for pattern in classes:
            if pattern.patterns:
                are_plain = ast.Constant(tuple(map(patterns.is_plain, pattern.patterns)))  # type: ignore[arg-type]
                check = call(reflection.positional, pattern.cls, are_plain)
                cases.append(ast.match_case(ast.MatchAs(None, None), check, [ast.Pass()]))
        if classes:
            _vet_captures(case)
        cases.append(case)
    node.cases = cases
    return node


def _vet_captures(case: ast.match_case) -> None:
    """`case str(format=f)` picks up a method as `text.format` does."""
    captures = (inner.name for inner in ast.walk(case.pattern) if isinstance(inner, ast.MatchAs))
    rebinds: list[ast.expr] = [
        ast.NamedExpr(
            ast.Name(name, ast.Store()), call(reflection.vetted, ast.Name(name, ast.Load()))
        )
        for name in filter(None, captures)
    ]
    if rebinds:
        tests = [ast.Tuple(rebinds, ast.Load()), case.guard or ast.Constant(True)]
        case.guard = ast.BoolOp(ast.And(), tests)
        _fill_positions(case.guard, case.pattern, ())

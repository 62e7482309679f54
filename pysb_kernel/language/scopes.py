"""Walks a tree without recursion, and works out where each name is bound."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Position = tuple[int, int]

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.NamedExpr)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(eq=False)
class Scope:
    kind: str  # module, class, function or comprehension
    parent: "Scope | None" = None
    bound: dict[str, Position] = field(default_factory=dict)  # From where each name has a value.
    imported: dict[str, tuple[str, str]] = field(default_factory=dict)  # By `from`: module, name.
    defined: set[str] = field(default_factory=set)  # By `def` or `class`.
    declared: dict[str, str] = field(default_factory=dict)  # Global or Nonlocal.

    def outward(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.parent

    @property
    def is_deferred(self) -> bool:
        return any(scope.kind == "function" for scope in self.outward())

    def owner_of(self, name: str) -> "Scope":
        """The scope whose variable a name means here. A class's may fall back to a global."""
        *inner, module = self.outward()
        for scope in inner:
            if scope is not self and scope.kind == "class":
                continue
            if scope.declared.get(name) == "Global":
                break
            if name in scope.bound and name not in scope.declared:
                return scope
        return module


@dataclass(frozen=True)
class Visit:
    node: ast.AST
    parent: ast.AST | None
    scope: Scope
    anchor: Any  # The node itself, or the nearest one above it that has a position.
    depth: int


def survey(tree: ast.AST) -> list[Visit]:
    """Visit every node, parents first. The first visit has the module's scope."""
    visits: list[Visit] = []
    pending: list[tuple[Visit, Position]] = [(Visit(tree, None, Scope("module"), None, 1), (0, 0))]
    bindings: list[tuple[Visit, Position]] = []
    inner_scopes: dict[ast.AST, Scope] = {}
    while pending:
        visit, assigned = pending.pop()
        visits.append(visit)
        node = visit.node
        if isinstance(node, _ASSIGNMENTS):
            assigned = (node.end_lineno or 0, node.end_col_offset or 0)
        elif isinstance(node, ast.stmt):
            assigned = (node.lineno, node.col_offset)
        if isinstance(node, ast.Global | ast.Nonlocal):
            visit.scope.declared |= dict.fromkeys(node.names, type(node).__name__)
        elif name_bound_by(node):
            bindings.append((visit, assigned))
        for child, scope in reversed(list(_children(visit, inner_scopes))):
            anchor = child if hasattr(child, "lineno") else visit.anchor
            pending.append((Visit(child, node, scope, anchor, visit.depth + 1), assigned))
    for visit, assigned in bindings:
        _bind(visit, assigned, inner_scopes)
    return visits


def name_bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    if isinstance(node, ast.arg):
        return node.arg
    name = getattr(node, "rest" if isinstance(node, ast.MatchMapping) else "name", None)
    return name if isinstance(name, str) else None


def _children(visit: Visit, inner_scopes: dict[ast.AST, Scope]) -> Iterator[tuple[ast.AST, Scope]]:
    """Defaults, annotations, decorators, bases and a first iterable belong to the outer scope."""
    node, outer = visit.node, visit.scope
    inside: set[ast.AST] = set()
    inner = outer
    if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
        inner = Scope("class" if isinstance(node, ast.ClassDef) else "function", outer)
        inside = set(node.body) if isinstance(node.body, list) else {node.body}
        if isinstance(node, _FUNCTIONS):
            parameters = (n for n in ast.iter_child_nodes(node.args) if isinstance(n, ast.arg))
            inner_scopes |= dict.fromkeys(parameters, inner)
    elif isinstance(node, _COMPREHENSIONS):
        inner, inside = Scope("comprehension", outer), set(ast.iter_child_nodes(node))
        inner_scopes[node.generators[0].iter] = outer
    for child in ast.iter_child_nodes(node):
        if isinstance(node, ast.comprehension) and child in inner_scopes:
            yield child, inner_scopes[child]
        else:
            yield child, inner if child in inside else outer


def _bind(visit: Visit, assigned: Position, inner_scopes: dict[ast.AST, Scope]) -> None:
    node, parent = visit.node, visit.parent
    name = name_bound_by(node) or ""
    scope = inner_scopes.get(node, visit.scope) if isinstance(node, ast.arg) else visit.scope
    if isinstance(parent, ast.NamedExpr):
        scope = next(outer for outer in scope.outward() if outer.kind != "comprehension")
    if name in scope.declared:
        scope = scope.owner_of(name)
        assigned = (0, 0)  # Whenever that function is called.
    if isinstance(parent, ast.AnnAssign) and parent.value is None and scope.kind != "function":
        return
    scope.bound[name] = min(assigned, scope.bound.get(name, assigned))
    if isinstance(node, DEFINITIONS):
        scope.defined.add(name)
    elif isinstance(node, ast.alias) and isinstance(parent, ast.ImportFrom):
        scope.imported[name] = (parent.module or "", node.name)

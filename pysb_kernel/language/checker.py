"""Finds every way in which a tree leaves the sub-language, and marks what to check at run time.

A callable can come from four places: builtins, the notebook's variables, an import, an attribute.
Each is judged where it is picked up, so calls themselves need no check and cost nothing.
"""

import ast
import builtins
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from pysb_kernel.language import marks, patterns, reflection, scopes, templates
from pysb_kernel.language.permissions import Permissions, refusal
from pysb_kernel.language.report import Finding
from pysb_kernel.language.scopes import Scope, Visit
from pysb_kernel.language.variables import Variables
from pysb_kernel.language.violation import Violation
from pysb_kernel.policy.language import vocabulary

_SHELL_METHODS = {"system": "system", "getoutput": "sx"}
_Verdicts = Iterator[Violation | None]


@dataclass(frozen=True)
class MagicCall:
    """What IPython makes of `%name`, `%%name`, `!` and `?`."""

    name: str
    method: str
    arguments: list[str]

    @classmethod
    def of(cls, node: ast.AST) -> "MagicCall | None":
        match node:
            case ast.Call(
                ast.Attribute(ast.Call(ast.Name("get_ipython"), [], []), method), args, []
            ):
                texts = [a.value for a in args if isinstance(a, ast.Constant)]
                strings = [text for text in texts if isinstance(text, str)]
                if not strings or len(strings) < len(args):
                    return None
                if method in ("run_line_magic", "run_cell_magic"):
                    return cls(strings[0], method, strings[1:])
                if method in _SHELL_METHODS:
                    return cls(_SHELL_METHODS[method], method, strings)
        return None


class Checker:
    """`given` are names that the source finds in a namespace of its caller's making."""

    def __init__(
        self,
        visits: list[Visit],
        permissions: Permissions,
        variables: Variables,
        given: Collection[str] = (),
    ) -> None:
        self._visits = visits
        self._module = visits[0].scope
        self._opens = permissions
        self._variables = variables
        self._given = given
        self._has_star = "*" in self._module.imported

    def findings(self) -> Iterator[Finding]:
        translated: set[ast.AST] = set()
        for visit in self._visits:
            if visit.node in translated:
                continue
            if magic := MagicCall.of(visit.node):
                translated.update(ast.walk(visit.node))
                verdicts: _Verdicts = iter([self._opens.magic(magic.name, magic.method)])
            else:
                verdicts = self._judge(visit)
            yield from (Finding.at(visit.anchor, v) for v in verdicts if v is not None)

    def own_names(self) -> set[str]:
        """The globals that get only what this source was allowed to pick up."""
        imported = self._module.imported
        closed = {name for name, (_, member) in imported.items() if not self._opens_member(member)}
        return self._module.bound.keys() - closed

    def _judge(self, visit: Visit) -> _Verdicts:
        node = visit.node
        yield self._opens.syntax(type(node).__name__)
        is_method = isinstance(node, scopes.DEFINITIONS) and visit.scope.kind == "class"
        if (bound := scopes.name_bound_by(node)) and not is_method:
            yield self._opens.identifier(bound)
        if isinstance(node, ast.Name):
            yield from self._name(node, visit)
        elif isinstance(node, ast.Attribute):
            yield from self._attribute(node, visit.parent)
        elif isinstance(node, ast.alias):
            yield from self._import(node, visit.parent)
        elif isinstance(node, ast.MatchClass):
            yield from self._class_pattern(node)

    def _import(self, node: ast.alias, statement: ast.AST | None) -> _Verdicts:
        if not isinstance(statement, ast.ImportFrom):
            yield self._opens.module(node.name)
        elif statement.level:
            yield refusal("import", "." * statement.level, "a cell is in no package")
        else:
            yield self._opens.module(statement.module or "")
            if node.name in vocabulary.SEALED or vocabulary.is_dunder(node.name):
                yield self._opens.attribute(node.name)

    def _attribute(self, node: ast.Attribute, parent: ast.AST | None) -> _Verdicts:
        yield self._opens.attribute(node.attr)
        if node.attr not in reflection.ROUTES:
            return
        if isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            yield from map(self._opens.attribute, templates.attributes_in(node.value.value))
        # These two hand the value to the other operand, with no place for a check in between.
        in_place = isinstance(parent, ast.AugAssign) and parent.target is node
        if isinstance(parent, ast.MatchValue) or (in_place and not _is_text(parent)):
            yield refusal("access", node.attr, "assign it to a variable first")

    def _class_pattern(self, node: ast.MatchClass) -> _Verdicts:
        names = patterns.positional_names(node, self._visits, self._variables.namespace)
        yield from map(self._opens.attribute, [*names, *node.kwd_attrs])
        for name, pattern in zip(node.kwd_attrs, node.kwd_patterns, strict=True):
            if name in reflection.ROUTES and not patterns.is_plain(pattern):
                yield refusal("access", name, reflection.PLAIN_PATTERNS_ONLY)

    def _name(self, node: ast.Name, visit: Visit) -> _Verdicts:
        if not is_read(visit):
            return
        name = node.id
        yield self._opens.identifier(name)
        owner = visit.scope.owner_of(name)
        if name in owner.imported:
            yield self._imported(node, visit, *owner.imported[name])
        if owner.kind in ("module", "class"):
            yield self._global(node, visit, owner)

    def _imported(self, node: ast.Name, visit: Visit, module: str, member: str) -> Violation | None:
        if self._opens_member(member) or self._opens.call(node.id) is None:
            if member in reflection.ROUTES:
                marks.watch(node, marks.VARIABLE)
            return None
        if module in sys.modules and member in vars(sys.modules[module]):
            is_callable = callable(vars(sys.modules[module])[member])
        else:
            # Nothing is imported to find out. If the source is refused anyway, a guess that it
            # is callable saves a second round.
            is_callable = self._opens.module(module) is not None
        marks.watch(node, marks.IMPORTED)
        return self._opens.call(node.id) if is_callable or _is_called(visit) else None

    def _opens_member(self, member: str) -> bool:
        return self._opens.call(member) is None or self._opens.attribute(member) is None

    def _global(self, node: ast.Name, visit: Visit, owner: Scope) -> Violation | None:
        name, namespace = node.id, self._variables.namespace
        is_builtin = name in vars(builtins)
        violation = self._opens.builtin(name) if is_builtin else self._opens.call(name)
        is_foreign = self._variables.is_foreign(name)
        is_unknown = not (is_builtin or name in namespace or name in owner.bound)
        value = namespace.get(name)
        is_route = name in reflection.ROUTES or reflection.vetted(value) is not value
        if marks.watch_of(node) is None:
            if violation and self._has_star and name not in owner.bound:
                marks.watch(node, marks.IMPORTED)
            elif is_route or (violation and (is_builtin or is_foreign or is_unknown)):
                marks.watch(node, marks.VARIABLE)
        if self._is_assigned(node, visit.scope, owner) or name in self._given:
            return None
        if is_unknown:
            # A function may call one that a later cell defines.
            is_due = self._has_star or not visit.scope.is_deferred
            return violation if is_due and _is_called(visit) else None
        if is_builtin and name not in namespace:
            return violation if callable(vars(builtins)[name]) or name[0] != "_" else None
        return violation if is_foreign and not self._variables.is_hidden(name) else None

    def _is_assigned(self, node: ast.Name, scope: Scope, owner: Scope) -> bool:
        if node.id not in owner.bound:
            return False
        if owner.bound[node.id] <= (node.lineno, node.col_offset):
            return True
        if owner.kind == "class":
            return node.id in self._module.bound
        return scope.is_deferred


def is_read(visit: Visit) -> bool:
    """Whether this visit of a name loads it."""
    node = visit.node
    in_place = isinstance(visit.parent, ast.AugAssign)
    return isinstance(node, ast.Name) and (isinstance(node.ctx, ast.Load) or in_place)


def _is_called(visit: Visit) -> bool:
    node, parent = visit.node, visit.parent
    if isinstance(parent, ast.Call):
        return parent.func is node
    return any(node in getattr(parent, field, ()) for field in ("decorator_list", "bases"))


def _is_text(statement: ast.AST | None) -> bool:
    return isinstance(getattr(statement, "value", None), ast.Constant | ast.JoinedStr)

"""What the source shows of the attributes that class patterns read.

This only puts them in the first report. `reflection.positional` is the check that holds.
"""

import ast
from collections.abc import Mapping

from pysb_kernel.language.scopes import Visit


def is_plain(pattern: ast.pattern) -> bool:
    """Whether it only captures its subject or compares it with literals, handing it to no code."""
    if isinstance(pattern, ast.MatchAs):
        return pattern.pattern is None or is_plain(pattern.pattern)
    if isinstance(pattern, ast.MatchOr):
        return all(map(is_plain, pattern.patterns))
    if isinstance(pattern, ast.MatchValue):
        return not isinstance(pattern.value, ast.Attribute)
    return isinstance(pattern, ast.MatchSingleton)


def positional_names(
    pattern: ast.MatchClass, visits: list[Visit], namespace: Mapping[str, object]
) -> list[str]:
    if not pattern.patterns or not isinstance(pattern.cls, ast.Name):
        return []
    name = pattern.cls.id
    declared = filter(None, (_declared_by(visit.node, name) for visit in visits))
    fields = next(declared, _fields_of(namespace.get(name)))
    return fields[: len(pattern.patterns)]


def _fields_of(kind: object) -> list[str]:
    fields = vars(kind).get("__match_args__") if isinstance(kind, type) else None
    return [name for name in fields if type(name) is str] if type(fields) is tuple else []


def _declared_by(node: ast.AST, name: str) -> list[str]:
    match node:
        case ast.Assign([ast.Name(target)], ast.Call(_, [ast.Constant(), fields])) if (
            target == name
        ):
            return _words_in(fields)  # As given to `namedtuple`.
        case ast.ClassDef(name=defined, body=body) if defined == name:
            annotated = []
            for statement in body:
                match statement:
                    case ast.Assign([ast.Name("__match_args__")], fields):
                        return _words_in(fields)
                    case ast.AnnAssign(ast.Name(field)):
                        annotated.append(field)
            return annotated
    return []


def _words_in(node: ast.expr) -> list[str]:
    constants = (inner.value for inner in ast.walk(node) if isinstance(inner, ast.Constant))
    return " ".join(text for text in constants if isinstance(text, str)).replace(",", " ").split()

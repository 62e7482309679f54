"""The words that the language keys take: groups, what they stand for, and what is valid."""

import functools
import types
from collections.abc import Iterable, Mapping

from pysb_kernel.policy.language.registry import CATEGORIES, CATEGORY_OF

NAMESPACES = ("closed", "adaptive", "caller")
"""The values of eval-namespace, narrowest first."""

_SYNTAX = {
    "arith": "BinOp UnaryOp",
    "compare": "Compare BoolOp",
    "conditional": "If IfExp",
    "loop": "For While Break Continue",
    "comprehension": "ListComp SetComp DictComp GeneratorExp comprehension",
    "assign": "Assign AugAssign AnnAssign NamedExpr",
    "func": "FunctionDef Lambda Return arguments arg",
    "async": "AsyncFunctionDef AsyncFor AsyncWith Await",
    "class": "ClassDef",
    "exception": "Try TryStar ExceptHandler Raise",
    "context": "With withitem",
    "import": "Import ImportFrom alias",
    "subscript": "Subscript Slice Starred",
    "fstring": "JoinedStr FormattedValue",
    "tstring": "TemplateStr Interpolation",
    "yield": "Yield YieldFrom",
    "match": "Match match_case MatchValue MatchSingleton MatchSequence MatchMapping MatchClass"
    " MatchStar MatchAs MatchOr",
}
_UNGROUPED = "Assert Delete Global Nonlocal TypeAlias TypeVar TypeVarTuple ParamSpec"

CORE_NODES = frozenset(
    """
    Module Interactive Expression Expr Pass Constant Name Tuple List Set Dict Load Store Del
    Attribute Call keyword
    arguments arg alias withitem comprehension match_case FormattedValue Interpolation
    Add Sub Mult MatMult Div FloorDiv Mod Pow LShift RShift BitOr BitXor BitAnd And Or
    Invert Not UAdd USub Eq NotEq Lt LtE Gt GtE Is IsNot In NotIn
    """.split()  # noqa: SIM905
)
"""Open unless denied: the base language, what other keys govern, and parts of larger nodes."""

SYNTAX_GROUPS = {group: frozenset(nodes.split()) for group, nodes in _SYNTAX.items()}
KNOWN_NODES = CORE_NODES.union(_UNGROUPED.split(), *SYNTAX_GROUPS.values())
SYNTAX_GROUPS["all"] = KNOWN_NODES

TEMPLATE_METHODS = frozenset({"format", "format_map"})
"""They read attributes from inside a string, so only their exact names open them."""

_INTERNALS = {
    "f_": types.FrameType,
    "co_": types.CodeType,
    "tb_": types.TracebackType,
    "gi_": types.GeneratorType,
    "cr_": types.CoroutineType,
    "ag_": types.AsyncGeneratorType,
}
SEALED = frozenset(
    name for prefix, kind in _INTERNALS.items() for name in dir(kind) if name.startswith(prefix)
) | {"__code__"}
"""Frame, code and traceback attributes, which no rule opens."""


def is_dunder(name: str) -> bool:
    return len(name) > 4 and name.startswith("__") and name.endswith("__")


@functools.cache
def attribute_groups() -> Mapping[str, frozenset[str]]:
    import datetime

    owners: dict[str, tuple[type, ...]] = {
        **{kind.__name__: (kind,) for kind in (str, bytes, list, tuple, dict, set)},
        "num": (int, float),
        "date": (datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
    }
    return {
        f"{group}-methods": frozenset(n for kind in kinds for n in dir(kind) if n[0] != "_")
        - TEMPLATE_METHODS
        for group, kinds in owners.items()
    }


def expand(key: str, entries: Iterable[str]) -> frozenset[str]:
    """Replace each group by its members."""
    groups: Mapping[str, frozenset[str]] = {}
    if key == "eval-syntax":
        groups = SYNTAX_GROUPS
    elif key == "eval-attribute":
        groups = attribute_groups()
    return frozenset(name for entry in entries for name in groups.get(entry, (entry,)))


def problem_with(key: str, entry: str) -> str | None:
    """Say why `entry`, without its `ALLOW:` or `DENY:`, is not valid in the list `key`."""
    if not entry:
        return "an entry is empty"
    if key == "eval-syntax":
        if "*" in entry:
            return 'eval-syntax takes no globs; name nodes or groups, or write "all"'
        return _unknown(entry, "a syntax group or node", [*SYNTAX_GROUPS, *KNOWN_NODES])
    if key == "python-api":
        return _unknown(entry, "a category or sensitive function", ["*", *CATEGORIES, *CATEGORY_OF])
    if key in ("python-import", "eval-import"):
        valid = all(_is_name(part) for part in entry.split("."))
        return None if valid else f'"{entry}" is not a module name; write it as in an import'
    if key == "eval-call":
        return _problem_with_call(entry)
    if key == "eval-attribute":
        return _problem_with_attribute(entry)
    if key == "eval-magic":
        return _problem_with_dunder(entry)
    raise KeyError(key)


def _problem_with_call(entry: str) -> str | None:
    if _is_name(entry.removeprefix("%")):
        return None
    last = entry.rpartition(".")[2]
    if _is_name(last):
        return f'"{entry}" is reached through an attribute; add "{last}" to eval-attribute'
    return f'"{entry}" is not the name of a callable or a %magic'


def _problem_with_attribute(entry: str) -> str | None:
    if "-" in entry:
        return _unknown(entry, "an attribute group", list(attribute_groups()))
    if not _is_name(entry):
        return f'"{entry}" is not an attribute name; write one name, without its object'
    if is_dunder(entry) and "*" not in entry:
        return f'"{entry}" is a dunder name; it belongs in eval-magic'
    return None


def _problem_with_dunder(entry: str) -> str | None:
    if not _is_name(entry):
        return f'"{entry}" is not a dunder name such as "__name__"'
    if "*" in entry or is_dunder(entry) or entry in SEALED:
        return None
    return f'"{entry}" is not a dunder name; did you mean "__{entry.strip("_")}__"?'


def _is_name(entry: str) -> bool:
    """Python normalises identifiers, so an entry that is not in normal form matches nothing."""
    if not entry.replace("*", "x").isidentifier():
        return False
    if entry.isascii():
        return True
    import unicodedata

    return unicodedata.is_normalized("NFKC", entry)


def _unknown(entry: str, what: str, words: list[str]) -> str | None:
    if entry in words:
        return None
    import difflib

    nearest = difflib.get_close_matches(entry[:100], words, n=1, cutoff=0)[0]
    return f'"{entry}" is not {what}; did you mean "{nearest}"?'

"""A profile's language keys as immutable data, and how two sets of them compare."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from pysb_kernel.policy.language import vocabulary
from pysb_kernel.policy.language.registry import ApiSet
from pysb_kernel.policy.names import NameSet

EVAL_LISTS = {
    "syntax": "eval-syntax",
    "calls": "eval-call",
    "attributes": "eval-attribute",
    "modules": "eval-import",
    "magic": "eval-magic",
}
LISTS = {"imports": "python-import", "api": "python-api", **EVAL_LISTS}
BUDGETS = {
    "timeout": "eval-timeout",
    "max_iterations": "eval-max-iterations",
    "max_call_depth": "eval-max-call-depth",
    "max_depth": "eval-max-depth",
    "max_nodes": "eval-max-nodes",
    "max_alloc": "eval-max-alloc",
}
KEYS = {
    **LISTS,
    **BUDGETS,
    "max_leaked_threads": "eval-max-leaked-threads",
    "namespace": "eval-namespace",
}
"""The profile key of each field of LanguageRules."""


@dataclass(frozen=True)
class NameRules:
    """The entries of one list as written: names, groups and globs."""

    allow: frozenset[str] = frozenset()
    deny: frozenset[str] = frozenset()

    @functools.cached_property
    def resolved(self) -> dict[str, NameSet]:
        """By key. A cache of equal rules alone would compare all of their entries each time."""
        return {}

    @functools.cached_property
    def as_json(self) -> dict[str, list[str]]:
        """Each switch of profile sends it."""
        return {"allow": sorted(self.allow), "deny": sorted(self.deny)}


DEFAULTS: Mapping[str, Any] = {
    **dict.fromkeys(EVAL_LISTS, NameRules()),
    "timeout": 5.0,
    "max_iterations": 1_000_000,
    "max_call_depth": 20,
    "max_depth": 20,
    "max_nodes": 5_000,
    "max_alloc": 10_000_000,
    "max_leaked_threads": 4,
    "namespace": "adaptive",
}
"""What an unset field means under the sub-language."""

_EVERYTHING = NameRules(frozenset({"*"}))


def name_set(key: str, rules: NameRules) -> NameSet:
    """Resolve any list but python-api into the names that it opens."""
    if key not in rules.resolved:
        rules.resolved[key] = _resolve(key, rules)
    return rules.resolved[key]


@functools.lru_cache(maxsize=256)
def _resolve(key: str, rules: NameRules) -> NameSet:
    allow, deny = vocabulary.expand(key, rules.allow), vocabulary.expand(key, rules.deny)
    if key == "eval-syntax":
        allow |= vocabulary.CORE_NODES
    elif key == "eval-attribute":
        deny |= (vocabulary.TEMPLATE_METHODS - allow) | vocabulary.SEALED
    elif key == "eval-magic":
        deny |= vocabulary.SEALED
    elif key == "python-import":
        allow |= {f"{package}.*" for package in allow}
        deny |= {f"{package}.*" for package in deny}
    return NameSet(allow, deny)


@functools.lru_cache(maxsize=64)
def api_set(rules: NameRules) -> ApiSet:
    return ApiSet(rules.allow, rules.deny)


@dataclass(frozen=True)
class LanguageRules:
    """None means that the key is not set. `LanguageRules()` restricts nothing."""

    imports: NameRules | None = None
    api: NameRules | None = None
    syntax: NameRules | None = None
    calls: NameRules | None = None
    attributes: NameRules | None = None
    modules: NameRules | None = None
    magic: NameRules | None = None
    timeout: float | None = None
    max_iterations: int | None = None
    max_call_depth: int | None = None
    max_depth: int | None = None
    max_nodes: int | None = None
    max_alloc: int | None = None
    max_leaked_threads: int | None = None
    namespace: str | None = None

    @property
    def sublanguage(self) -> bool:
        return any(getattr(self, name) is not None for name in EVAL_LISTS)

    @property
    def governs_source(self) -> bool:
        """Whether cell code has to be checked and rewritten."""
        budgeted = any(getattr(self, name) is not None for name in BUDGETS)
        return budgeted or self.sublanguage or self.namespace == "closed"

    def effective(self) -> "LanguageRules":
        if not self.sublanguage:
            return self
        return replace(self, **{n: v for n, v in DEFAULTS.items() if getattr(self, n) is None})

    def allows_process_exec(self) -> bool:
        """Whether any function that starts a program is allowed."""
        return self.api is None or api_set(self.api).opens("process-exec")

    def within(self, other: "LanguageRules") -> bool:
        return self.breach(other) is None

    def breach(self, other: "LanguageRules") -> str | None:
        """Name something that these rules may allow and `other` refuses."""
        if self == other:
            return None
        ours, theirs = self.effective(), other.effective()
        if theirs.sublanguage and not ours.sublanguage:
            return "all of Python, where only the eval-* sub-language is allowed"
        for name, key in LISTS.items():
            if entry := _beyond(key, getattr(ours, name), getattr(theirs, name)):
                return f"{key}={entry}"
        for name, key in BUDGETS.items():
            mine, limit = getattr(ours, name), getattr(theirs, name)
            if limit is not None and (mine is None or mine > limit):
                return f"{key} above {limit}{'s' if name == 'timeout' else ''}"
        if ours._reach() > theirs._reach():
            return f"eval-namespace={ours.namespace or 'adaptive'}"
        return None

    def meet(self, other: "LanguageRules") -> "LanguageRules":
        """Return rules that lie within both, as wide as can be shown."""
        if self.within(other):
            return self
        if other.within(self):
            return other
        ours, theirs = self.effective(), other.effective()
        met: dict[str, Any] = {}
        for name, key in KEYS.items():
            one, two = getattr(ours, name), getattr(theirs, name)
            if name == "namespace":
                met[name] = min(ours, theirs, key=LanguageRules._reach).namespace
            elif one is None or two is None:
                met[name] = two if one is None else one
            else:
                met[name] = _common(key, one, two) if name in LISTS else min(one, two)
        if (ours.sublanguage or theirs.sublanguage) and min(ours._reach(), theirs._reach()) == 2:
            met["namespace"] = "caller"
        return LanguageRules(**met)

    def _reach(self) -> int:
        """Rank eval-namespace. Outside the sub-language, only `closed` hides anything."""
        if self.sublanguage or self.namespace == "closed":
            return vocabulary.NAMESPACES.index(self.namespace or "adaptive")
        return vocabulary.NAMESPACES.index("caller")

    def to_json(self) -> dict[str, Any]:
        data = {field.name: getattr(self, field.name) for field in fields(self)}
        return {
            name: value.as_json if name in LISTS else value
            for name, value in data.items()
            if value is not None
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "LanguageRules":
        values: dict[str, Any] = {
            name: NameRules(frozenset(value["allow"]), frozenset(value["deny"]))
            if name in LISTS
            else value
            for name, value in data.items()
        }
        return cls(**values)


def _beyond(key: str, ours: NameRules | None, theirs: NameRules | None) -> str | None:
    if theirs is None:
        return None
    ours = ours or _EVERYTHING
    if key == "python-api":
        function = api_set(ours).beyond(api_set(theirs))
        return function and f"ALLOW:{function}"
    return name_set(key, ours).beyond(name_set(key, theirs))


def _common(key: str, one: NameRules, two: NameRules) -> NameRules:
    for narrow, wide in ((one, two), (two, one)):
        if _beyond(key, narrow, wide) is None:
            return narrow
    if key == "python-api":
        first, second = api_set(one), api_set(two)
        return NameRules(
            frozenset(first.allowed & second.allowed), frozenset(first.banned | second.banned)
        )
    allow = {
        entry
        for rules, bound in ((one, two), (two, one))
        for entry in vocabulary.expand(key, rules.allow)
        if entry in name_set(key, bound)
    }
    if key == "eval-syntax":
        allow -= vocabulary.CORE_NODES  # Implied, and "comprehension" would read as the group.
    return NameRules(frozenset(allow), one.deny | two.deny)

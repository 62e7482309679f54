"""From the refusals of a learning run to the fewest narrow rules."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from pysb_kernel.policy.denial import Denial, Refusal
from pysb_kernel.policy.errors import RuleRefused
from pysb_kernel.policy.network_decisions import is_closed
from pysb_kernel.policy.profile import KEYS
from pysb_kernel.policy.protected import lies_in
from pysb_kernel.policy.rating import Rating
from pysb_kernel.policy.risk import is_broad_path, is_sensitive_path, is_system_path
from pysb_kernel.policy.widening import SELECT, Rule, fewest, parse_rule, parse_rules
from pysb_kernel.profiles.host import HostContext
from pysb_providers.links import real_path

#: From this many paths in one folder on, the folder is proposed instead.
MANY_FILES = 3
#: A person cannot read more, and a file with so many rules is no help to them.
MAX_NARROWER = 200

_OTHER_PROFILE = Rating("high", "A cell could choose this profile, and get all that it grants.")


def learnable(refused: Refusal | Denial) -> bool:
    """Whether learning may allow this with no person watching."""
    # An output's script can send data away, and a budget stops a runaway cell.
    if refused.rule is None or refused.kind in ("profile", "budget", "env", "device"):
        return False
    try:
        rule = parse_rule(refused.rule, HostContext("/", {}))
    except RuleRefused:
        return False
    if rule.key.name.startswith(("expose-", "exec")):
        changes_system = rule.key.name == "expose-rw" and is_system_path(rule.value)
        return not (is_sensitive_path(rule.value) or _is_broad(rule.value) or changes_system)
    if rule.key.name == "net":
        return not is_closed(rule.value) and rule.value.directions == {"OUT"}
    return refused.rule not in ("outputs=scripts", "outputs=trusted")


def propose(refusals: Iterable[Refusal | Denial], folder: str | os.PathLike[str]) -> list[str]:
    """Return rules that allow all of these refusals, and little else."""
    return condense((refused.rule for refused in refusals if refused.rule), folder)


def condense(texts: Iterable[str], folder: str | os.PathLike[str]) -> list[str]:
    """Return fewer rules that allow all that these do, and little else."""
    real_folder = real_path(folder)
    by_key: dict[str, dict[str, Rule]] = defaultdict(dict)
    selected, parsed = parse_rules(dict.fromkeys(texts), HostContext(real_folder, {}))
    for rule in parsed:
        by_key[rule.key.name][rule.text] = rule
    written = _fewest_paths(by_key.pop("expose-rw", {}), real_folder)
    unwritten = (path for path in by_key.pop("expose-ro", {}) if not _covered(path, written))
    rules = [f"expose-ro={path}" for path in sorted(_fewest_paths(unwritten, real_folder))]
    rules += [f"expose-rw={path}" for path in sorted(written)]
    for found in by_key.values():
        rules += map(str, _fewest(list(found.values())))
    return rules + [SELECT + name for name in selected]


def assess(
    rules: Iterable[str], used: Iterable[str], folder: str | os.PathLike[str]
) -> list[dict[str, Any]]:
    """Rate each proposed rule. With a folder come the rules for the paths that were used in it."""
    context = HostContext.of(real_path(folder), os.environ)
    inside: dict[str, list[str]] = {rule: [] for rule in rules}
    paths = {rule for rule in used if rule.startswith("expose-")}
    for rule in sorted(paths):
        key, _, path = rule.partition("=")
        places = (path, *PurePath(path).parents)
        wider = (f"{one}={place}" for place in places for one in (key, "expose-rw"))
        if rule not in inside and (holder := next((r for r in wider if r in inside), None)):
            inside[holder].append(rule)
    assessed = []
    for rule, narrower in inside.items():
        key, _, value = rule.partition("=")
        shown = value.partition("=")[0] if key == "env" else value
        rated = KEYS[key].rate(shown, context) if key in KEYS else _OTHER_PROFILE
        # Its parts are not enough where a cell listed the folder, or made something new in it.
        enough = rule not in paths and len(narrower) <= MAX_NARROWER
        assessed.append({"rule": rule, **rated._asdict(), "narrower": narrower if enough else []})
    return assessed


def folder_rule(rule: str) -> str | None:
    """Widen a file's rule to its folder. None for other rules, and for a home or system folder."""
    key, _, path = rule.partition("=")
    parent = os.path.dirname(path)
    if (
        key not in ("expose-ro", "expose-rw", "exec")
        or not os.path.isabs(path)
        or _is_broad(parent)
    ):
        return None
    return f"{key}={parent}"


def _is_broad(path: str) -> bool:
    return is_broad_path(path, os.path.expanduser("~"))


def _covered(path: str, paths: set[str]) -> bool:
    # A dotfile may be closed inside an exposed folder, so it keeps a rule of its own.
    return path in paths or (lies_in(path, paths) and not is_sensitive_path(path))


def _fewest_paths(found: Iterable[str], notebook_folder: str) -> set[str]:
    paths = set(found)
    by_depth: dict[int, set[str]] = defaultdict(set)
    for path in paths:
        by_depth[path.count("/")].add(path)
    for depth in range(max(by_depth, default=0), 1, -1):
        siblings: dict[str, int] = defaultdict(int)
        for path in by_depth[depth]:
            siblings[os.path.dirname(path)] += 1
        for parent, count in siblings.items():
            if count >= MANY_FILES and _may_stand_for_its_files(parent, notebook_folder):
                by_depth[depth - 1].add(parent)
                paths.add(parent)
    return {
        path
        for path in paths
        if path == "/" or is_sensitive_path(path) or not lies_in(os.path.dirname(path), paths)
    }


def _may_stand_for_its_files(parent: str, notebook_folder: str) -> bool:
    above_notebook = parent != notebook_folder and lies_in(notebook_folder, {parent})
    return not (above_notebook or _is_broad(parent) or is_sensitive_path(parent))


def _fewest(rules: list[Rule]) -> list[Rule]:
    key = rules[0].key
    if key.name == "net":
        return _fewest_hosts(rules)
    if key.name == "python-import":
        names = {rule.text for rule in rules}
        return [r for r in rules if "." not in r.text or r.text.partition(".")[0] not in names]
    return fewest(rules)


def _fewest_hosts(rules: list[Rule]) -> list[Rule]:
    """Drop the rules for single requests to a host that is opened as a whole."""
    whole = {(rule.value.host, rule.value.ports) for rule in rules if not rule.value.conditions()}
    return [
        r for r in rules if not r.value.conditions() or (r.value.host, r.value.ports) not in whole
    ]

"""From the refusals of a learning run to the fewest narrow rules."""

import os
from collections import defaultdict
from collections.abc import Iterable

from pysb_kernel.policy.denial import Denial, Refusal
from pysb_kernel.policy.errors import RuleRefused
from pysb_kernel.policy.network_decisions import is_closed
from pysb_kernel.policy.protected import lies_in
from pysb_kernel.policy.risk import is_broad_path, is_sensitive_path, is_system_path
from pysb_kernel.policy.widening import SELECT, Rule, fewest, parse_rule, parse_rules
from pysb_kernel.profiles.host import HostContext

#: From this many paths in one folder on, the folder is proposed instead.
MANY_FILES = 3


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
    real_folder = os.path.realpath(folder)
    by_key: dict[str, dict[str, Rule]] = defaultdict(dict)
    texts = dict.fromkeys(refused.rule for refused in refusals if refused.rule)
    selected, parsed = parse_rules(texts, HostContext(real_folder, {}))
    for rule in parsed:
        by_key[rule.key.name][rule.text] = rule
    written = _fewest_paths(by_key.pop("expose-rw", {}), real_folder)
    unwritten = (path for path in by_key.pop("expose-ro", {}) if not _covered(path, written))
    rules = [f"expose-ro={path}" for path in sorted(_fewest_paths(unwritten, real_folder))]
    rules += [f"expose-rw={path}" for path in sorted(written)]
    for found in by_key.values():
        rules += map(str, _fewest(list(found.values())))
    return rules + [SELECT + name for name in selected]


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
    whole = {(rule.value.host, rule.value.ports) for rule in rules if rule.value.http is None}
    return [r for r in rules if r.value.http is None or (r.value.host, r.value.ports) not in whole]

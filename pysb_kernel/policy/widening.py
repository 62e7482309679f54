"""Adding an accepted rule to a profile. Its value is literal: nothing in it is expanded."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pysb_kernel.language import registry
from pysb_kernel.language.rules import NameRules, name_set
from pysb_kernel.policy.errors import RuleRefused
from pysb_kernel.policy.exposure import READ, WRITE, FileRules
from pysb_kernel.policy.formats.expansion import Context
from pysb_kernel.policy.formats.keys import KEYS, Key
from pysb_kernel.policy.formats.values import MAX_PATH
from pysb_kernel.policy.globs import components
from pysb_kernel.policy.network import NetRule
from pysb_kernel.policy.profile import OUTPUTS, Profile
from pysb_kernel.policy.wording import quoted, suggestion

SELECT = "profile="

_ACCEPTABLE = ["expose-ro", "expose-rw", "net", "outputs"]
_ACCEPTABLE += [key.name for key in KEYS.values() if key.part in ("language", "limits")]


class Rule(NamedTuple):
    """`text` is the value in its usual spelling."""

    key: Key
    value: Any
    text: str

    def __str__(self) -> str:
        return f"{self.key.name}={self.text}"


def parse_rules(texts: Iterable[str], folder: str) -> tuple[list[str], list[Rule]]:
    """Return the profiles that the texts let a cell select, and the other rules."""
    selected, rules = [], []
    for text in texts:
        if text.startswith(SELECT):
            selected.append(text.removeprefix(SELECT))
        else:
            rules.append(parse_rule(text, folder))
    return selected, rules


def parse_rule(rule: str, folder: str) -> Rule:
    """Read `key=value`. Symlinks are not followed: the path may have been swapped since."""
    name, _, text = rule.partition("=")
    if name not in _ACCEPTABLE:
        hint = "Edit the profile file." if name in KEYS else suggestion(name, _ACCEPTABLE)
        raise RuleRefused(f"{quoted(rule)} is not a rule that can be accepted. {hint}")
    key = KEYS[name]
    if name.startswith("expose-"):
        if not text or "\0" in text or len(text) > MAX_PATH:
            raise RuleRefused(f"{quoted(rule)} does not name a path.")
        path = "/" + "/".join(components(os.path.normpath(os.path.join(folder, text))))
        return Rule(key, path, path)
    try:
        value = key.type.convert(text, Context(folder, {}))
    except ValueError as error:
        raise RuleRefused(f"{quoted(rule)} is not a valid rule: {error}") from None
    if getattr(value, "denied", False) or (isinstance(value, NetRule) and not value.allow):
        raise RuleRefused(f"{quoted(rule)} allows nothing. Write it in the profile file.")
    return Rule(key, value, key.type.show(value))


def widened(profile: Profile, *rules: Rule) -> Profile:
    """Never narrows: rules that the profile covers already return the profile itself."""
    return extend(profile, rules)[0]


def extend(profile: Profile, rules: Sequence[Rule]) -> tuple[Profile, list[Rule]]:
    """Return the profile with the rules, and those of them that added something."""
    rules = list({str(rule): rule for rule in rules}.values())
    needed: list[Rule] = []
    # Writable paths go first, or a read-only path inside one would narrow it.
    for key, level in (("expose-rw", WRITE), ("expose-ro", READ)):
        paths = [r for r in rules if r.key.name == key and _lacks(profile.files, r, level)]
        if paths:
            profile = replace(profile, files=_with_paths(profile.files, paths, level))
            needed += paths
    for rule in rules:
        wider = profile if rule.key.name.startswith("expose-") else _with_rule(profile, rule)
        if wider is not profile:
            profile = wider
            needed.append(rule)
    return profile, needed


def _with_rule(profile: Profile, rule: Rule) -> Profile:
    key = rule.key
    if key.name == "net":
        return _with_net(profile, rule)
    if key.name == "outputs":
        wider = OUTPUTS.index(rule.value) > OUTPUTS.index(profile.outputs)
        return replace(profile, outputs=rule.value) if wider else profile
    if key.part == "limits":
        limit = getattr(profile.limits.effective(), key.field)
        if limit is None or limit >= rule.value:
            return profile
        return replace(profile, limits=replace(profile.limits, **{key.field: rule.value}))
    return _with_language(profile, rule)


def _lacks(files: FileRules, rule: Rule, level: int) -> bool:
    access = files.access(rule.value)
    if access.ignored_by:
        raise RuleRefused(
            f"The profile ignores {quoted(access.ignored_by)}, which beats {quoted(str(rule))}."
        )
    return access.level < level


def _with_paths(files: FileRules, rules: Sequence[Rule], level: int) -> FileRules:
    paths = {rule.value for rule in rules}
    if level == READ:
        return replace(files, read_only=files.read_only | paths)
    return replace(files, read_only=files.read_only - paths, writable=files.writable | paths)


def _with_net(profile: Profile, rule: Rule) -> Profile:
    from pysb_kernel.policy.network_decisions import Destination, judge

    net: NetRule = rule.value
    first = Destination(net.host, net.ports[0][0], min(net.protocols), min(net.directions))
    objection = judge(profile.net, first)
    if objection and objection.rule is None:
        raise RuleRefused(f"{quoted(str(rule))} cannot be granted. {objection.detail}")
    return profile if net in profile.net else replace(profile, net=(*profile.net, net))


def _with_language(profile: Profile, rule: Rule) -> Profile:
    key = rule.key
    current = getattr(profile.language.effective(), key.field)
    if current is None or (key.shape == "list" and _opens(key, current, rule.value.text)):
        return profile
    value = rule.value
    if key.shape == "list":
        value = replace(current, allow=current.allow | {value.text})
        if _is_denied(key, current, value, rule.value.text):
            raise RuleRefused(f"A DENY: entry of {key.name} beats {quoted(str(rule))}.")
    language = replace(profile.language, **{key.field: value})
    if key.shape == "one" and language.within(profile.language):
        return profile
    return replace(profile, language=language)


def _opens(key: Key, rules: NameRules, name: str) -> bool:
    if name in rules.allow and not rules.deny:
        return True
    if key.name == "python-api":
        return name in registry.CATEGORY_OF and registry.allows(rules.allow, rules.deny, name)
    return name in name_set(key.name, rules)


def _is_denied(key: Key, before: NameRules, after: NameRules, name: str) -> bool:
    if key.name == "python-api":
        # A function would beat its denied category, but a person may not undo a DENY: by a click.
        spellings = next((names for names in registry.SPELLINGS.values() if name in names), ())
        return not before.deny.isdisjoint({name, registry.CATEGORY_OF.get(name), *spellings})
    return name in name_set(key.name, after).deny

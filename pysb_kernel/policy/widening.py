"""Adding an accepted rule to a profile. Nothing in it is expanded, but an `env` rule's name."""

import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pysb_kernel.policy import devices
from pysb_kernel.policy.context import Context
from pysb_kernel.policy.environment import passing_on, why_never_passed
from pysb_kernel.policy.errors import RuleRefused
from pysb_kernel.policy.exposure import READ, WRITE
from pysb_kernel.policy.language import registry
from pysb_kernel.policy.language.rules import NameRules, name_set
from pysb_kernel.policy.network import NetRule, NetRules
from pysb_kernel.policy.network_decisions import Destination, ban_on
from pysb_kernel.policy.profile import KEYS, Key, Profile
from pysb_kernel.policy.programs import with_programs
from pysb_kernel.policy.values import MAX_PATH, normal_path
from pysb_kernel.policy.wording import quoted, suggestion

SELECT = "profile="

_ACCEPTABLE = [key.name for key in KEYS.values() if key.acceptable]


class Rule(NamedTuple):
    """`text` is the value in its usual spelling."""

    key: Key
    value: Any
    text: str

    def __str__(self) -> str:
        return f"{self.key.name}={self.text}"


def parse_rules(texts: Iterable[str], context: Context) -> tuple[list[str], list[Rule]]:
    """Return the profiles that the texts let a cell select, and the other rules."""
    selected, rules = [], []
    for text in texts:
        if text.startswith(SELECT):
            selected.append(text.removeprefix(SELECT))
        else:
            rules.append(parse_rule(text, context))
    return selected, rules


def parse_rule(rule: str, context: Context) -> Rule:
    """Read `key=value`. Symlinks are not followed: the path may have been swapped since."""
    name, _, text = rule.partition("=")
    if name not in _ACCEPTABLE:
        hint = "Edit the profile file." if name in KEYS else suggestion(name, _ACCEPTABLE)
        raise RuleRefused(f"{quoted(rule)} is not a rule that can be accepted. {hint}")
    key = KEYS[name]
    if name.startswith("expose-") or (name == "exec" and not text.startswith("DENY:")):
        if not text or "\0" in text or len(text) > MAX_PATH:
            raise RuleRefused(f"{quoted(rule)} does not name a path.")
        path = normal_path(posixpath.join(context.folder, text))
        return Rule(key, path, path)
    if name == "env":
        variable = text.partition("=")[0]
        if text != passing_on(variable).partition("=")[2]:
            raise RuleRefused(f"{quoted(rule)} cannot be accepted. Write env=NAME=${{NAME}}.")
        return Rule(key, (variable, context.variables.get(variable)), text)
    try:
        value = key.type.convert(text, context)
    except ValueError as error:
        raise RuleRefused(f"{quoted(rule)} is not a valid rule: {error}") from None
    if getattr(value, "denied", False) or (isinstance(value, NetRule) and not value.allow):
        raise RuleRefused(f"{quoted(rule)} allows nothing. Write it in the profile file.")
    return Rule(key, value, key.type.show(value))


def extend(profile: Profile, rules: Sequence[Rule]) -> tuple[Profile, list[Rule]]:
    """Return the profile with the rules, and those of them that added something.

    It never narrows. If the profile covers all of them already, it is itself returned.
    """
    # Writable paths go first, or a read-only path inside one would narrow it.
    by_key: dict[str, list[Rule]] = {"expose-rw": [], "expose-ro": []}
    for rule in {str(rule): rule for rule in rules}.values():
        by_key.setdefault(rule.key.name, []).append(rule)
    needed: list[Rule] = []
    for name, own in by_key.items():
        lacks, add = _WAYS.get(name) or _WAYS[KEYS[name].shape]
        if new := [rule for rule in fewest(own) if lacks(profile, rule)]:
            profile = add(profile, KEYS[name], new)
            needed += new
    return profile, needed


def fewest(rules: list[Rule]) -> list[Rule]:
    """Of several values for a budget, a limit or a choice, only the widest counts."""
    if rules and rules[0].key.shape == "one":
        return [max(rules, key=lambda rule: rule.key.rank(rule.value))]
    return rules


def _lacks_path(profile: Profile, rule: Rule) -> bool:
    access = profile.files.access(rule.value)
    if access.ignored_by:
        raise RuleRefused(
            f"The profile ignores {quoted(access.ignored_by)}, which beats {quoted(str(rule))}."
        )
    return access.level < (WRITE if rule.key.name == "expose-rw" else READ)


def _with_paths(profile: Profile, key: Key, rules: Sequence[Rule]) -> Profile:
    files, paths = profile.files, {rule.value for rule in rules}
    if key.name == "expose-ro":
        files = replace(files, read_only=files.read_only | paths)
    else:
        files = replace(files, read_only=files.read_only - paths, writable=files.writable | paths)
    programs = replace(profile.programs, opened=profile.programs.opened - paths)
    files, programs = with_programs(files, programs)
    return replace(profile, files=files, programs=programs)


def _lacks_program(profile: Profile, rule: Rule) -> bool:
    if ban := profile.programs.ban_on(rule.value):
        raise RuleRefused(f"{quoted(f'exec=DENY:{ban}')} beats {quoted(str(rule))}.")
    return _lacks_path(profile, rule) or not profile.programs.covers(rule.value)


def _with_programs(profile: Profile, key: Key, rules: Sequence[Rule]) -> Profile:
    files, programs = with_programs(profile.files, profile.programs, (r.value for r in rules))
    return replace(profile, files=files, programs=programs)


def _lacks_device(profile: Profile, rule: Rule) -> bool:
    return not devices.covers(profile.devices, rule.value)


def _with_devices(profile: Profile, key: Key, rules: Sequence[Rule]) -> Profile:
    return replace(profile, devices=profile.devices | {rule.value for rule in rules})


def _lacks_variable(profile: Profile, rule: Rule) -> bool:
    name, value = rule.value
    if reason := why_never_passed(profile, name):
        raise RuleRefused(f"{quoted(name)} cannot be passed on: {reason}.")
    if not value:
        raise RuleRefused(
            f"{quoted(name)} is not set where Jupyter started, or the profile file is not trusted "
            "and so sees no variable. Trust the file, or allow the rule for this session."
        )
    return rule.value not in profile.env.values


def _with_variables(profile: Profile, key: Key, rules: Sequence[Rule]) -> Profile:
    values = dict(profile.env.values) | dict(rule.value for rule in rules)
    return replace(profile, env=replace(profile.env, values=frozenset(values.items())))


def _lacks_host(profile: Profile, rule: Rule) -> bool:
    net: NetRule = rule.value
    first = Destination(net.host, net.ports[0][0], min(net.protocols), min(net.directions))
    if ban := ban_on(profile.net, first):
        raise RuleRefused(f"{quoted(str(rule))} cannot be granted. The rule {ban} forbids it.")
    return net not in NetRules.of(profile.net).allowed.near_rule(net)


def _with_hosts(profile: Profile, key: Key, rules: Sequence[Rule]) -> Profile:
    return replace(profile, net=(*profile.net, *(rule.value for rule in rules)))


def _lacks_name(profile: Profile, rule: Rule) -> bool:
    current: NameRules | None = rule.key.value_in(profile, effective=True)
    name = rule.value.text
    if current is None or (name in current.allow and not current.deny):
        return False
    if rule.key.name == "python-api":
        is_function = name in registry.CATEGORY_OF
        return not (is_function and registry.allows(current.allow, current.deny, name))
    return name not in name_set(rule.key.name, current)


def _with_names(profile: Profile, key: Key, rules: Sequence[Rule]) -> Profile:
    current = key.value_in(profile, effective=True)
    wider = replace(current, allow=current.allow | {rule.value.text for rule in rules})
    for rule in rules:
        if _is_denied(key, wider, rule.value.text):
            raise RuleRefused(f"A DENY: entry of {key.name} beats {quoted(str(rule))}.")
    return key.set_in(profile, wider)


def _is_denied(key: Key, rules: NameRules, name: str) -> bool:
    if key.name == "python-api":
        # A function would beat its denied category, but a person may not undo a DENY: by a click.
        spellings = next((names for names in registry.SPELLINGS.values() if name in names), ())
        return not rules.deny.isdisjoint({name, registry.CATEGORY_OF.get(name), *spellings})
    return name in name_set(key.name, rules).deny


def _is_higher(profile: Profile, rule: Rule) -> bool:
    key = rule.key
    if key.name == "eval-namespace":
        return not replace(profile.language, namespace=rule.value).within(profile.language)
    if key.name == "eval-max-leaked-threads":
        return False
    return key.rank(rule.value) > key.rank(key.value_in(profile, effective=True))


def _with_value(profile: Profile, key: Key, rules: Sequence[Rule]) -> Profile:
    return key.set_in(profile, rules[0].value)


#: By key, or else by its shape: whether a profile lacks a rule, and how such rules are added.
_WAYS = {
    "expose-ro": (_lacks_path, _with_paths),
    "expose-rw": (_lacks_path, _with_paths),
    "exec": (_lacks_program, _with_programs),
    "devices": (_lacks_device, _with_devices),
    "env": (_lacks_variable, _with_variables),
    "net": (_lacks_host, _with_hosts),
    "list": (_lacks_name, _with_names),
    "one": (_is_higher, _with_value),
}

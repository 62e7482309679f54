"""The text of a profile file with accepted rules added, in either format."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pysb_kernel.policy.containment import within
from pysb_kernel.policy.context import literal
from pysb_kernel.policy.errors import ProfileError, RuleRefused
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import lies_in
from pysb_kernel.policy.widening import Rule, extend, parse_rules
from pysb_kernel.policy.wording import printable, quoted
from pysb_kernel.profiles import yaml_editor
from pysb_kernel.profiles.catalogue import Catalogue
from pysb_kernel.profiles.document import Entry
from pysb_kernel.profiles.line_format import without_comment
from pysb_kernel.profiles.loader import parse
from pysb_kernel.profiles.source import Source, decode
from pysb_kernel.profiles.yaml_writer import Bare
from pysb_kernel.store.places import FILE_NAMES

_FIRST_LINE = "version: 1\n"
_CONVERT = "Allow it for this session, or move to sandbox.yaml with `pysb-kernel convert`."


def new_file(folder: str) -> Source:
    return Source(os.path.join(folder, FILE_NAMES[0]), "")


def with_rules(
    old: Catalogue, name: str, texts: Sequence[str], project: str | None = None
) -> tuple[Source, Catalogue]:
    """Return the file with the rules in the named profile, and what it then says.

    Paths in `project` are written as relative ones, so that the file can move with it.
    """
    folder = old.context.folder
    source = old.document.main if old.document.path else replace(new_file(folder), text=_FIRST_LINE)
    selected, parsed = parse_rules(texts, old.context)
    if unknown := {name, *selected} - set(old.names):
        raise RuleRefused(f"{quoted(min(unknown))} is not a profile of {printable(source.path)}.")
    expected, rules = extend(old.profile(name), parsed)
    rules = [_relative(one, folder, project) for one in rules]
    for rule in rules:
        if re.search("[\ud800-\udfff]", rule.text):
            raise RuleRefused(
                f"{quoted(str(rule))} has a name that is not UTF-8, which a profile file cannot "
                "hold. Allow it for this session, or rename that file or folder."
            )
    try:
        for one in dict.fromkeys([*selected, *([name] if rules else [])]):
            source = _declare(source, old, one)
        source = _add_rules(source, old, name, rules)
        new = parse(decode(source.path, source.encode()), old.context)
    except (ProfileError, UnicodeError) as error:
        raise RuleRefused(
            f"The rule cannot be written to the file. Add it by hand. {error}"
        ) from None
    _verify(old, new, expected)
    return source, new


def _relative(rule: Rule, folder: str, project: str | None) -> Rule:
    is_path = rule.key.name in ("expose-ro", "expose-rw", "exec") and rule.text.startswith("/")
    if not (project and is_path and lies_in(rule.text, {project})):
        return rule
    text = os.path.relpath(rule.text, folder)
    return rule._replace(text=f"./{text}" if text.startswith(("~", " ", "DENY:")) else text)


def _verify(old: Catalogue, new: Catalogue, expected: Profile) -> None:
    """Check that the new text means the old one plus the rules, no more and no less."""
    actual = new.profile(expected.name)
    before, after = (list(one.document.sources.items())[1:] for one in (old, new))
    named = {path.named for path in old.targets}
    unmoved = all(path in old.targets for path in new.targets if path.named in named)
    if not (within(actual, expected) and within(expected, actual) and unmoved and before == after):
        raise RuleRefused(
            "Nothing was saved: in the file the rule would not mean what was accepted. "
            "A path may have become a symlink."
        )


def _declare(source: Source, catalogue: Catalogue, name: str) -> Source:
    """Name a built-in profile in the file, so that it can take rules and be selected."""
    if name in catalogue.document.profiles:
        return source
    if not catalogue.document.is_yaml:
        raise RuleRefused(f"A .py-sandboxes file cannot declare {quoted(name)}. {_CONVERT}")
    return yaml_editor.put(source, ["profiles", name, "extends"], name)


def _add_rules(source: Source, catalogue: Catalogue, name: str, rules: Sequence[Rule]) -> Source:
    if not catalogue.document.is_yaml:
        return _add_lines(source, catalogue, name, rules)
    by_key: dict[str, Any] = {}
    for rule in rules:
        if rule.key.name == "env":
            variable, _, template = rule.text.partition("=")
            source = yaml_editor.put(source, ["profiles", name, "env", variable], template)
        elif rule.key.shape == "one":
            by_key[rule.key.name] = Bare(rule.text)
        else:
            by_key.setdefault(rule.key.name, []).append(_yaml_item(rule))
    for key, value in by_key.items():
        source = yaml_editor.put(source, ["profiles", name, key], value)
    return source


def _yaml_item(rule: Rule) -> Any:
    if rule.key.name == "net" and (conditions := rule.value.conditions()):
        return _literal({"host": rule.value.short_form(), **conditions})
    return literal(rule.text)


def _literal(value: Any) -> Any:
    if isinstance(value, bool):
        return Bare(str(value).lower())
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    return literal(value) if isinstance(value, str) else [_literal(item) for item in value]


def _add_lines(source: Source, catalogue: Catalogue, name: str, rules: Sequence[Rule]) -> Source:
    lines = source.text.removesuffix("\n").split("\n") if source.text else []
    places: dict[str, list[int]] = {}
    for entry in catalogue.entries(name):
        if entry.origin.file == source.path and entry.origin.line:
            places.setdefault(_giving_way(entry), []).append(entry.origin.line - 1)
    for rule in rules:
        line = _line(rule, "" if name == catalogue.default else name)
        old = places.get(rule.key.name if rule.key.shape == "one" else _absolute(rule), ())
        for at in old:
            lines[at] = lines[at].replace(without_comment(lines[at]), line, 1)
        if not old:
            lines.append(line)
    return replace(source, text="\n".join([*lines, ""]))


def _absolute(rule: Rule) -> str:
    return f"expose-rw={rule.value}" if rule.key.name == "expose-rw" else str(rule)


def _giving_way(entry: Entry) -> str:
    """The rule, or the key of the rules, that would take this entry's line."""
    is_read_only = entry.key == "expose-ro" and entry.value
    return f"expose-rw={entry.value.real}" if is_read_only else entry.key


def _line(rule: Rule, profile: str) -> str:
    text = rule.text
    if rule.key.name == "net" and not rule.value.conditions():
        text = rule.value.long_form()
    elif rule.key.name == "net" or not (rule.key.name == "env" or _can_hold(text)):
        raise RuleRefused(f"A .py-sandboxes file cannot hold {quoted(str(rule))}. {_CONVERT}")
    suffix = f":{profile}" if profile and rule.key.name.startswith("eval-") else ""
    return f"{rule.key.name}{suffix}={text}"


def _can_hold(text: str) -> bool:
    """The format has no way to escape anything."""
    return (
        text.isprintable() and without_comment(text) == text and not ("," in text or "${" in text)
    )

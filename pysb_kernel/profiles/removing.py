"""The text of a profile file with one rule taken out, in either format.

The file stays trusted afterwards, so a removal that would let a cell do more is refused.
"""

from dataclasses import replace

from pysb_kernel.policy.containment import breach
from pysb_kernel.policy.errors import ProfileError, RuleRefused
from pysb_kernel.policy.network import NetRule
from pysb_kernel.policy.profile import KEYS, Profile
from pysb_kernel.policy.wording import printable, quoted
from pysb_kernel.profiles import yaml_editor
from pysb_kernel.profiles.catalogue import Catalogue
from pysb_kernel.profiles.document import Entry
from pysb_kernel.profiles.loader import parse
from pysb_kernel.profiles.source import Source, decode


def shown_as(entry: Entry) -> str:
    """The rule as a description lists it, where a variable has only its name."""
    return f"env={entry.value.name}" if entry.key == "env" else entry.rule


def forbids(entry: Entry) -> bool:
    value = entry.value
    return getattr(value, "denied", False) or (isinstance(value, NetRule) and not value.allow)


def removable(catalogue: Catalogue, name: str) -> list[Entry]:
    """The entries of the file itself that give the profile something."""
    found = []
    earlier: dict[str, Entry] = {}
    for entry in catalogue.entries(name):
        key = KEYS[entry.key]
        if entry.value is None or not (key.acceptable or key.name == "secrets") or forbids(entry):
            continue
        gives = key.shape != "one" or _raises(entry, earlier.get(entry.key))
        earlier[entry.key] = entry
        if gives and entry.origin.file == catalogue.document.path:
            found.append(entry)
    return found


def _raises(entry: Entry, earlier: Entry | None) -> bool:
    key = KEYS[entry.key]
    without = earlier.value if earlier else key.value_in(Profile(""), effective=True)
    is_ordered = bool(key.beyond) or isinstance(entry.value, int | float)
    return is_ordered and key.rank(entry.value) > key.rank(without)


def without_rule(old: Catalogue, name: str, rule: str) -> tuple[Source, Catalogue]:
    """Return the file without the rule of the named profile, and what it then says."""
    new = old
    # A profile may have the rule twice: its own, and from the one that it extends.
    while entry := next((one for one in removable(new, name) if shown_as(one) == rule), None):
        new = _without_entry(new, entry)
    if new is old:
        raise RuleRefused(f"The profile file does not give {quoted(rule)} to {quoted(name)}.")
    for profile in old.names:
        if beyond := breach(new.profile(profile), old.profile(profile)):
            raise RuleRefused(
                f"Nothing was removed. Without that rule, {quoted(profile)} would let a cell "
                f"{printable(beyond)}. Edit the file, and trust it again."
            )
    return new.document.main, new


def _without_entry(old: Catalogue, entry: Entry) -> Catalogue:
    source = old.document.main
    by_hand = RuleRefused(f"{entry.origin}: This rule cannot be removed alone. Edit the file.")
    try:
        edited = _from_yaml(old, entry) if old.document.is_yaml else _from_lines(source, entry)
        new = parse(decode(source.path, edited.encode()), old.context)
    except ProfileError:
        raise by_hand from None
    includes = [list(one.document.sources.items())[1:] for one in (old, new)]
    if _contents(new) != _contents(old, without=entry) or includes[0] != includes[1]:
        raise by_hand
    return new


def _from_yaml(old: Catalogue, entry: Entry) -> Source:
    name, index = next(
        (name, index)
        for name, declaration in old.document.profiles.items()
        for index, one in enumerate(e for e in declaration.entries if e.key == entry.key)
        if one is entry
    )
    key = KEYS[entry.key]
    # A list of names that is left out allows every name.
    keep_key = key.part == "language" and key.shape == "list"
    path = ["profiles", name, key.name]
    return yaml_editor.remove(old.document.main, path, index, keep_key=keep_key)


def _from_lines(source: Source, entry: Entry) -> Source:
    lines = enumerate(source.text.split("\n"), 1)
    return replace(source, text="\n".join(line for at, line in lines if at != entry.origin.line))


def _contents(catalogue: Catalogue, without: Entry | None = None) -> object:
    """All that the file says, apart from where. An edit must change nothing else of it."""
    document = catalogue.document
    profiles = {
        name: [
            (entry.key, entry.value, entry.written)
            for entry in declaration.entries
            if entry is not without and entry.written is not None
        ]
        for name, declaration in document.profiles.items()
    }
    settings = {name: entry.written for name, entry in document.settings.items()}
    return profiles, settings, document.provider_options

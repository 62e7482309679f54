"""Profiles in words: their rules, where each came from, and what a file would grant."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from pysb_kernel.policy.discovery import Setup
from pysb_kernel.policy.formats.catalogue import Catalogue
from pysb_kernel.policy.formats.document import Entry
from pysb_kernel.policy.formats.keys import KEYS
from pysb_kernel.policy.formats.values import Name
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.trust import digest_of
from pysb_kernel.policy.widening import parse_rules
from pysb_kernel.policy.wording import printable

_PLAIN = Profile("")


def rules_of(profile: Profile) -> Iterator[str]:
    """Yield each rule as `key=value`. Variables and secrets are named, never shown."""
    files = profile.files
    lists = {
        "expose-ro": sorted(files.read_only),
        "expose-rw": sorted(files.writable),
        "ignore": sorted(files.ignore),
        "env": sorted(name for name, _ in profile.env.values),
        "unenv": sorted(profile.env.removed),
        "net": [str(rule) for rule in profile.net],
        "secrets": [secret.name for secret in profile.secrets],
    }
    for key in KEYS.values():
        if key.part is None:
            yield from (f"{key.name}={text}" for text in lists.get(key.name, ()))
            continue
        holder = profile if key.part == "settings" else getattr(profile, key.part)
        value = getattr(holder, key.field)
        if value is None or (key.part == "settings" and value == getattr(_PLAIN, key.field)):
            continue
        if key.shape == "one":
            yield f"{key.name}={key.type.show(value)}"
        else:
            names = [Name(text, denied=False) for text in sorted(value.allow)]
            names += [Name(text, denied=True) for text in sorted(value.deny)]
            yield from [f"{key.name}={key.type.show(name)}" for name in names] or [f"{key.name}=[]"]


def rules_with_origins(
    profile: Profile, setup: Setup, grants: Sequence[str]
) -> list[dict[str, str]]:
    origins: dict[str, str] = {}
    for ceiling in setup.ceilings:
        origins |= _origins(ceiling, ceiling.default, "ceiling, ")
    if setup.outer:
        origins |= _origins(setup.outer, setup.outer.default)
    for catalogue in (setup.outer, setup.catalogue):
        if catalogue and profile.name in catalogue.names:
            origins |= _origins(catalogue, profile.name)
    for rule in parse_rules(grants, setup.catalogue.context)[1]:
        origins.setdefault(str(rule), "session")
    return [{"rule": rule, "origin": origins.get(rule, "implied")} for rule in rules_of(profile)]


def _origins(catalogue: Catalogue, name: str, prefix: str = "") -> dict[str, str]:
    origins = {}
    for entry in catalogue.entries(name):
        origin = f"{prefix}{entry.origin}"
        if entry.value is None:
            origins[f"{entry.key}=[]"] = origin
        elif entry.key == "env":
            origins |= {f"env={variable}": origin for variable in entry.value.values}
        else:
            origins[entry.rule] = origin
    return origins


def describe_file(setup: Setup) -> dict[str, Any]:
    catalogue = setup.catalogue
    return {
        "file": catalogue.document.path,
        "trusted": setup.outer is None,
        "digest": digest_of(catalogue) if catalogue.document.path else None,
        "would_grant": grants_of(catalogue) if setup.outer else [],
    }


def grants_of(catalogue: Catalogue) -> list[str]:
    """List all that the file says, for a person who is about to trust it."""
    document = catalogue.document
    lines = [
        f"{name}={entry.written}" for name, entry in document.settings.items() if name != "version"
    ]
    lines += [f"{name}={value}" for name, value in document.provider_options.items()]
    for name in document.profiles:
        entries = [
            e for e in catalogue.entries(name) if e.key != "extends" and e.written is not None
        ]
        lines += [f"{name}: {_as_written(entry, catalogue)}" for entry in entries] or [
            f"{name}: nothing"
        ]
    lines += [f"{line} (not read until the file is trusted)" for line in document.unread]
    return [printable(line, 5000) for line in dict.fromkeys(lines)]


def _as_written(entry: Entry, catalogue: Catalogue) -> str:
    """Show variables by their names, and a path also by where it leads."""
    written = entry.written
    if isinstance(written, tuple):
        name, value = written
        return f"{entry.key}={name}={value if isinstance(value, str) else json.dumps(value)}"
    text = written if isinstance(written, str) else json.dumps(written)
    knows_target = entry.value is not None and (catalogue.context.trusted or "${" not in text)
    if entry.key.startswith("expose-") and knows_target:
        real = entry.value.real
        return entry.rule if real == text else f"{entry.rule} (written {text})"
    return f"{entry.key}={text}"

"""Profiles in words: their rules, where each came from, and what a file would grant."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pysb_kernel.policy import rating
from pysb_kernel.policy.containment import breach
from pysb_kernel.policy.context import Context
from pysb_kernel.policy.profile import FILE_KEYS, KEYS, Profile
from pysb_kernel.policy.rating import Rating
from pysb_kernel.policy.values import ExposedPath, Name
from pysb_kernel.policy.widening import parse_rules
from pysb_kernel.policy.wording import printable
from pysb_kernel.profiles.catalogue import Catalogue
from pysb_kernel.profiles.discovery import Setup
from pysb_kernel.profiles.document import Document, Entry
from pysb_kernel.profiles.removing import removable, shown_as

DOTFILES_OPEN = "dotfiles are open"
MAX_SHOWN_LENGTH = 5000

_PLAIN = Profile("")
#: People choose these by name for code that they distrust.
_STRICT_BUILTINS = ("untrusted", "calculator")


class Grant(NamedTuple):
    """One thing that a file would grant. `profile` is None for what holds for the whole file."""

    profile: str | None
    rule: str
    rating: Rating


def rules_of(profile: Profile) -> Iterator[str]:
    """Yield each rule as `key=value`. Variables and secrets are named, never shown."""
    files, programs = profile.files, profile.programs
    lists = {
        "expose-ro": sorted(files.read_only - programs.opened),
        "expose-rw": sorted(files.writable),
        "ignore": sorted(files.ignore),
        "exec": [*sorted(programs.allow), *(f"DENY:{entry}" for entry in sorted(programs.deny))],
        "devices": sorted(profile.devices),
        "env": sorted(name for name, _ in profile.env.values),
        "unenv": sorted(profile.env.removed),
        "net": [str(rule) for rule in profile.net],
        "secrets": [secret.name for secret in profile.secrets],
    }
    for key in KEYS.values():
        if key.part is None:
            yield from (f"{key.name}={text}" for text in lists.get(key.name, ()))
            continue
        value = key.value_in(profile)
        if value is None or (key.part == "settings" and value == key.value_in(_PLAIN)):
            continue
        if key.shape == "one":
            yield f"{key.name}={key.type.show(value)}"
        else:
            names = [Name(text, denied=False) for text in sorted(value.allow)]
            names += [Name(text, denied=True) for text in sorted(value.deny)]
            yield from [f"{key.name}={key.type.show(name)}" for name in names] or [f"{key.name}=[]"]


def rules_with_origins(
    profile: Profile, setup: Setup, grants: Sequence[str]
) -> list[dict[str, Any]]:
    """Return each rule with its origin, risk and reason, the riskiest first.

    One that a person can take out of the file in force also has `removable`.
    """
    context = setup.catalogue.context
    in_file = (
        removable(setup.catalogue, profile.name) if profile.name in setup.catalogue.names else []
    )
    may_go = set(map(shown_as, in_file))
    origins: dict[str, tuple[str, Entry | None]] = {}
    for ceiling in setup.ceilings:
        origins |= _origins(ceiling, ceiling.default, "ceiling, ")
    if setup.outer:
        origins |= _origins(setup.outer, setup.outer.default)
    for catalogue in (setup.outer, setup.catalogue):
        if catalogue and profile.name in catalogue.names:
            origins |= _origins(catalogue, profile.name)
    for granted in parse_rules(grants, context)[1]:
        shown = f"env={granted.value[0]}" if granted.key.name == "env" else str(granted)
        origins.setdefault(shown, ("session", None))
    rules: list[dict[str, Any]] = []
    if dotfiles := _open_dotfiles(profile, context):
        rules.append({"rule": DOTFILES_OPEN, "origin": "implied", **dotfiles._asdict()})
    for rule in rules_of(profile):
        key, _, value = rule.partition("=")
        origin, entry = origins.get(rule, ("implied", None))
        # Only the entry tells a value that the file sets from a variable that it passes on.
        from_entry = _rate_entry(entry, context) if entry and key == "env" else None
        rated = from_entry or KEYS[key].rate(value, context)
        rules.append({"rule": rule, "origin": origin, **rated._asdict()})
        if rule in may_go:
            rules[-1]["removable"] = True
    return sorted(rules, key=lambda rule: rating.RISKS.index(rule["risk"]))


def _origins(catalogue: Catalogue, name: str, prefix: str = "") -> dict[str, tuple[str, Entry]]:
    origins = {}
    for entry in catalogue.entries(name):
        origin = f"{prefix}{entry.origin}", entry
        if entry.value is None:
            origins[f"{entry.key}=[]"] = origin
        elif entry.key == "env":
            origins |= {f"env={variable}": origin for variable in entry.value.values}
        else:
            origins[entry.rule] = origin
    return origins


def describe_file(setup: Setup) -> dict[str, Any]:
    catalogue, outer = setup.catalogue, setup.outer
    return {
        "file": catalogue.document.path,
        "trusted": outer is None,
        "has_trust": setup.in_folder and (outer is None or any(setup.saved.values())),
        "digest": catalogue.digest if catalogue.document.path else None,
        "would_grant": grants_of(catalogue) if outer else [],
        "review": review(catalogue, outer.document.path) if outer else [],
    }


def grants_of(catalogue: Catalogue) -> list[str]:
    """List all that the file would grant, in its own order."""
    lines = (f"{name}: {rule}" if name else rule for name, rule, _ in all_grants(catalogue))
    return [printable(line, MAX_SHOWN_LENGTH) for line in dict.fromkeys(lines)]


def review(catalogue: Catalogue, replaced: str | None) -> list[dict[str, Any]]:
    """Rate all that the file would grant, the riskiest first, for a person about to trust it.

    `replaced` is the person's own profile file, which does not apply beside a trusted one.
    """
    grants = list(all_grants(catalogue))
    if replaced:
        lost = Rating("medium", "What your own profile file forbids would not hold in this folder.")
        grants.insert(0, Grant(None, f"replaces {replaced}", lost))
    return listed(grants)


def listed(grants: Iterable[Grant]) -> list[dict[str, Any]]:
    """Give each rule once, with the profiles that have it, the riskiest first."""
    holders: dict[tuple[str, Rating], dict[str | None, None]] = {}
    for name, rule, rated in grants:
        is_whole = len(rule) <= MAX_SHOWN_LENGTH
        too_long = Rating("high", "It is too long to show whole. Read it in the file.")
        holders.setdefault((rule, rated if is_whole else too_long), {})[name] = None
    rules: list[dict[str, Any]] = [
        {
            "rule": printable(rule, MAX_SHOWN_LENGTH),
            "profiles": [name for name in names if name],
            "risk": rated.risk,
            "reason": printable(rated.reason),
        }
        for (rule, rated), names in holders.items()
    ]
    return sorted(rules, key=lambda rule: rating.RISKS.index(rule["risk"]))


def all_grants(catalogue: Catalogue) -> Iterator[Grant]:
    document, context = catalogue.document, catalogue.context
    for key, entry in document.settings.items():
        # The line format has one default, which no file writes.
        if key != "version" and (key != "default" or document.is_yaml):
            value = None if _is_unknown(entry, context) else str(entry.value)
            yield Grant(None, f"{key}={entry.written}", FILE_KEYS[key].rate(value, context))
    for key, value in document.provider_options.items():
        option = Rating("medium", "The file chooses how the worker is confined.")
        yield Grant(None, f"{key}={value}", option)
    # The default may be a built-in profile that is wider than the one in force.
    for name in dict.fromkeys([*document.profiles, catalogue.default]):
        yield from list(_grants_to(name, catalogue)) or [Grant(name, "nothing", rating.LOW)]
    for line in document.unread:
        yield Grant(None, f"{line} (not read until the file is trusted)", rating.UNKNOWN)


def _grants_to(name: str, catalogue: Catalogue) -> Iterator[Grant]:
    context, profile = catalogue.context, catalogue.profile(name)
    if name in _STRICT_BUILTINS and (
        beyond := breach(profile, Catalogue(Document(), context).profile(name))
    ):
        wider = Rating("high", f"A cell that names it could {beyond}.")
        yield Grant(name, f"widens the built-in profile {name}", wider)
    if dotfiles := _open_dotfiles(profile, context):
        yield Grant(name, DOTFILES_OPEN, dotfiles)
    entries = [entry for entry in catalogue.entries(name) if entry.written is not None]
    last = {entry.key: entry for entry in entries}
    for entry in entries:
        if entry.key == "extends":
            shown = _is_unknown(entry, context)
        else:
            shown = KEYS[entry.key].shape != "one" or entry is last[entry.key]
        if shown:
            yield Grant(name, _as_written(entry, context), _rate_entry(entry, context))


def _open_dotfiles(profile: Profile, context: Context) -> Rating | None:
    if profile.files.dotfiles_closed:
        return None
    folders = [path for path in profile.files.exposed if not context.is_file(path)]
    return rating.rate_dotfiles(folders, context) if folders else None


def _is_unknown(entry: Entry, context: Context) -> bool:
    """Whether a variable decides the value. Trust binds where a path leads, and nothing else."""
    if context.trusted and isinstance(entry.value, ExposedPath):
        return False
    return entry.value is None or bool(rating.variables_in(json.dumps(entry.written)))


def _rate_entry(entry: Entry, context: Context) -> Rating:
    if entry.key == "env":
        return rating.rate_variables(rating.variables_in(entry.written[1]))
    value = None if _is_unknown(entry, context) else entry.rule.partition("=")[2]
    return KEYS[entry.key].rate(value, context)


def _as_written(entry: Entry, context: Context) -> str:
    """Show variables by their names, and a path also by where it leads."""
    written = entry.written
    if isinstance(written, tuple):
        name, value = written
        return f"{entry.key}={name}={value if isinstance(value, str) else json.dumps(value)}"
    text = written if isinstance(written, str) else json.dumps(written)
    if isinstance(entry.value, ExposedPath) and not _is_unknown(entry, context):
        return entry.rule if entry.value.real == text else f"{entry.rule} (written {text})"
    return f"{entry.key}={text}"

"""What an edit has changed in a file that was trusted, for the person who is to trust it again."""

from contextlib import suppress
from typing import Any

from pysb_kernel.policy import rating
from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.policy.protected import lies_in
from pysb_kernel.policy.rating import Rating
from pysb_kernel.profiles.catalogue import Catalogue
from pysb_kernel.profiles.description import DOTFILES_OPEN, Grant, all_grants, listed
from pysb_kernel.profiles.discovery import Finder
from pysb_kernel.profiles.loader import parse
from pysb_kernel.store.trusted_rules import TrustedRule, read_rules, write_rules

#: Whatever else a file stops saying may have been a restriction.
_ONLY_GIVE = {
    "expose-ro",
    "expose-rw",
    "exec",
    "devices",
    "env",
    "net",
    "secrets",
    DOTFILES_OPEN,
    "nothing",
}
_LIFTED = Rating("medium", "If this held cells back, it would no longer do so.")


def remember_rules(finder: Finder, trusted: Catalogue) -> None:
    source, place = trusted.document.main, trusted.context.folder
    with suppress(OSError, ProfileError):  # Then an edit is shown with the whole file.
        # Read as the edited file will be, in which no variable is expanded.
        grants = all_grants(parse(source, finder.context(place, trusted=False)))
        write_rules(finder.record(source.path, place), trusted.digest, map(_stored, grants))


def changes(finder: Finder, edited: Catalogue) -> list[dict[str, Any]] | None:
    """The rules that were added or removed, the riskiest first. None if it was never trusted."""
    before = read_rules(finder.record(edited.document.main.path, edited.context.folder))
    if before is None:
        return None
    grants, had = list(all_grants(edited)), set(before)
    # What cannot be told from the file may have changed behind the same words.
    added = [one for one in grants if _stored(one) not in had or one.rating == rating.UNKNOWN]
    has = {(one.profile or "", one.rule) for one in grants}
    removed = [
        Grant(old.profile or None, old.rule, _rate_removal(old, edited))
        for old in before
        if (old.profile, old.rule) not in has
    ]
    found = [rule | {"change": "added"} for rule in listed(added)]
    found += [rule | {"change": "removed"} for rule in listed(removed)]
    return sorted(found, key=lambda rule: rating.RISKS.index(rule["risk"]))


def _stored(grant: Grant) -> TrustedRule:
    return TrustedRule(grant.profile or "", grant.rule, grant.rating.risk)


def _rate_removal(old: TrustedRule, edited: Catalogue) -> Rating:
    key, _, value = old.rule.partition("=")
    if key not in _ONLY_GIVE or value.upper().startswith("DENY"):
        return _LIFTED
    if key == "expose-ro" and old.profile in edited.names:
        writable = edited.profile(old.profile).files.writable
        if lies_in(value.partition(" (written ")[0], writable):
            return Rating("medium", "Code could change what this rule kept read-only.")
    return rating.LOW

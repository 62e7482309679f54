"""Which choices a denial has in this session, and what each would allow. Nothing here grants."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from pysb_kernel.policy.choice import (
    Choice,
    Surroundings,
    is_about_a_path,
    is_asked_by,
    is_open,
    key_of,
)
from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.errors import RuleRefused
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session.denial_record import ONE_CALL, DenialRecord
from pysb_providers.links import real_path

_CLOSED_FOLDER = "The notebook is in {}, which holds too much to be opened as a whole"


class Offers:
    def __init__(self, resolver: ProfileResolver, environ: Mapping[str, str]) -> None:
        self._resolver, self._environ = resolver, environ

    def choices(self, record: DenialRecord) -> list[Choice]:
        """What a person may answer, the likeliest first. The list never changes."""
        if record.choices is None:
            from pysb_kernel.session.choices import choices_for

            offered = choices_for(record.denial, self._around(record)) if record.denial.rule else []
            usable = [choice for choice in offered if self.is_usable(record, choice)]
            record.choices = usable if any(choice.rules for choice in usable) else []
        return record.choices

    def at_a_prompt(self, record: DenialRecord) -> list[Choice]:
        """The choices for a prompt. A program that sits at one gets the denial's own rule."""
        choices = self.choices(record)
        own = [choice for choice in choices if choice.rules == (record.denial.rule,)]
        return choices if record.run.has_choices else own

    def may_share(self, record: DenialRecord) -> bool:
        """An answer for several must never be the way to a credential, a home or an install."""
        choices = self.at_a_prompt(record)
        return bool(choices and choices[0].rules) and not record.is_for_one_call

    def allows(
        self, record: DenialRecord, rules: Sequence[str], refused: Refusal | None = None
    ) -> bool:
        """Whether these rules, in the record's profile, allow its denial or else `refused`."""
        wanted = refused or record.denial
        if wanted.rule in rules:
            return True
        if wanted.rule is None or key_of(wanted) in ("profile", ONE_CALL):
            return False
        with suppress(RuleRefused):
            wider = self._resolver.widen(record.profile, rules)
            if is_about_a_path(wanted):
                # What else the record's profile opened may have been revoked since.
                bare = replace(wider.files, read_only=frozenset(), writable=frozenset())
                alone = self._resolver.widen(replace(record.profile, files=bare), rules)
                return is_open(wider.files, wanted) and is_open(alone.files, wanted)
            is_lacking = self._resolver.widen(record.profile, [wanted.rule]) is not record.profile
            return is_lacking and self._resolver.widen(wider, [wanted.rule]) is wider
        return False

    def is_usable(self, record: DenialRecord, choice: Choice) -> bool:
        if record.is_for_one_call:
            return True
        try:
            wider = self._resolver.widen(record.profile, choice.rules)
        except RuleRefused:
            return False
        # A folder's rule does not reach into a part of it that has a narrower rule of its own.
        is_wider = record.denial.rule not in choice.rules and is_asked_by(
            choice.rules, record.denial
        )
        return not is_wider or is_open(wider.files, record.denial)

    def _around(self, record: DenialRecord) -> Surroundings:
        resolver = self._resolver
        granted = [*resolver.grants.get(record.profile.name, ()), *record.run.once]
        folder, project = str(resolver.folder), str(resolver.project)
        return Surroundings(folder, project, self._home, self._environ, granted)

    @property
    def _home(self) -> str:
        return real_path(self._environ.get("HOME") or os.path.expanduser("~"))

    def explain_a_closed_folder(self, record: DenialRecord) -> None:
        folder = str(self._resolver.folder)
        is_beside = os.path.dirname(record.denial.target) == folder
        if (is_beside or record.denial.target == folder) and record.profile.files.dotfiles_closed:
            place = {self._home: "your home folder", "/": "the root folder"}.get(folder)
            if place:
                record.explain(_CLOSED_FOLDER.format(place))

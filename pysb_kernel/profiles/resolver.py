"""Who may give a cell which profile: the files, trust, the pin, the ceiling and grants."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pysb_kernel.policy.containment import breach, meet, within
from pysb_kernel.policy.denial import refusal
from pysb_kernel.policy.errors import ProfileError, RuleRefused, SelectionRefused
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected
from pysb_kernel.policy.values import provider_name
from pysb_kernel.policy.widening import SELECT, extend, parse_rules
from pysb_kernel.policy.wording import printable, quoted
from pysb_kernel.profiles.catalogue import no_such_profile
from pysb_kernel.profiles.discovery import Finder, Setup, Watch
from pysb_kernel.profiles.folder import Folder, Move
from pysb_kernel.profiles.holding import loosening, successor
from pysb_kernel.profiles.protected_paths import find_protected
from pysb_kernel.profiles.resolution import Earlier, Resolution, with_dotfiles_of


class ProfileResolver:
    """Every profile that it returns is effective: cut to its bounds, with its grants added.

    `owned`: a program holds the session, and may accept rules under a pin without a ceiling.
    `hidden`: more paths that no rule opens, such as the connection file.
    `looks_above`: a profile file at the project's root counts.
    """

    def __init__(
        self,
        folder: Path,
        environ: Mapping[str, str],
        *,
        config: Path | None = None,
        pin: str | None = None,
        owned: bool = False,
        hidden: Sequence[Path] = (),
        looks_above: bool = True,
    ) -> None:
        #: Called with the folder's new path.
        self.on_move: Callable[[Path], None] = lambda _: None
        self._folder = Folder(folder)
        self._moves: tuple[Move, ...] = ()  # since the files were last read
        self._loosening: str | None = None
        self._hidden = hidden
        self._changed = False
        self._environ = dict(environ)
        if ceiling := environ.get("PYSB_CEILING"):
            self._environ["PYSB_CEILING"] = os.path.abspath(ceiling)
        named = config or environ.get("PYSB_CONFIG")
        self._finder = Finder(
            str(self.folder), self._environ, os.path.abspath(named) if named else None, looks_above
        )
        self._pin = pin or environ.get("PYSB_PROFILE") or None
        self._owned = owned
        self._watch: Watch | None = None
        self._loaded: Resolution | None = None
        self._grants: dict[str, list[str]] = {}
        self._chosen: dict[str, Profile] = {}
        self._selected: dict[tuple[str, Profile | None, bool], Profile] = {}

    def refresh(self) -> bool:
        """Read the files again if they changed, and tell whether they have since the last call.

        Raise ProfileError while one is invalid. The other methods keep to the last valid files.
        """
        self._reload()
        changed, self._changed = self._changed, False
        return changed

    def follow_folder(self) -> None:
        """Notice a move of the folder, and take along all that is tied to its path."""
        with suppress(ProfileError):  # The next refresh reports it.
            self._follow_folder()

    def close(self) -> None:
        self.follow_folder()  # A restart may come before any cell has noticed the move.
        self._folder.close()

    @property
    def folder(self) -> Path:
        """The real path of the notebook's folder, as of the last refresh."""
        return Path(self._folder.path)

    @property
    def project(self) -> Path:
        """The real path of the project's root, which may be the notebook's folder."""
        return Path(self._finder.project)

    @property
    def file(self) -> str | None:
        """The profile file in force, also while it is invalid."""
        return self._finder.file_in_force()

    @property
    def provider(self) -> str:
        if override := self._environ.get("PYSB_PROVIDER"):
            return override.lower() if override.isupper() else override
        return str(self._resolution.providing.document.setting("provider", "auto"))

    @property
    def provider_options(self) -> Mapping[str, str]:
        return self._resolution.providing.document.provider_options

    @property
    def pinned(self) -> bool:
        return self._pin is not None

    @property
    def may_learn(self) -> bool:
        return self._why_no_rules(self.pinned) is None

    @cached_property
    def protected(self) -> Protected:
        named = (self._finder.config, self._environ.get("PYSB_CEILING"))
        return find_protected(self.folder, self._environ, filter(None, named), self._hidden)

    @property
    def warnings(self) -> list[str]:
        if self._loaded is None:
            return []
        found = (text for one in self._setup.catalogues for text in one.document.warnings)
        missing = () if self._loaded.held else self._setup.missing
        return [*self._setup.warnings, *missing, *found, *filter(None, [self._loosening])]

    @property
    def grants(self) -> dict[str, list[str]]:
        """The rules granted for this session, by profile."""
        return {name: list(rules) for name, rules in self._grants.items() if rules}

    def names(self) -> list[str]:
        return self._resolution.names

    def default(self) -> Profile:
        return self._effective(self._resolution.default, self._resolution.default_profile, "")

    def choose(self, name: str) -> Profile:
        """Return any profile, for the owner of the session. The ceiling still applies."""
        base = self._resolution.profile(name)
        return (
            self.default()
            if base is self._resolution.default_profile
            else self._effective(name, base, name)
        )

    def select(self, name: str, *, pin: Profile | None = None, accepted: bool = False) -> Profile:
        """Return the profile that cell text names, if it may. `accepted`: a person allowed it."""
        self._resolution.check_known(name)
        if (name, pin, accepted) not in self._selected:
            if len(self._selected) > 256:
                self._selected.clear()
            self._selected[name, pin, accepted] = self._select(name, pin, accepted)
        return self._selected[name, pin, accepted]

    def widen(self, profile: Profile, rules: Sequence[str]) -> Profile:
        """Return `profile` with each `key=value` added, or raise RuleRefused."""
        if rules and (reason := self._why_no_rules(self.pinned)):
            raise RuleRefused(reason)
        return self._with_rules(profile, rules)

    def grant(self, profile_name: str, rule: str) -> None:
        """Add a rule to a profile until the session ends."""
        self.widen(self._named(profile_name), [rule])
        granted = self._grants.setdefault(profile_name, [])
        if rule not in granted:
            granted.append(rule)
            self._forget()

    def revoke(self, profile_name: str, rule: str) -> None:
        if rule not in self._grants.get(profile_name, ()):
            raise RuleRefused(f"{quoted(rule)} is not a grant of {quoted(profile_name)}.")
        self._grants[profile_name].remove(rule)
        self._forget()

    def save(self, profile_name: str, rules: Sequence[str]) -> Path:
        """Write the rules to the file in force, or raise RuleRefused and leave it as it was."""
        from pysb_kernel.profiles.saving import save

        self._check_saving(profile_name, rules)
        path = save(self._finder, profile_name, rules)
        self._reload()
        return Path(path)

    def preview(self, profile_name: str, rules: Sequence[str]) -> str:
        """Return what `save` would change, as a unified diff."""
        from pysb_kernel.profiles.saving import preview

        self._check_saving(profile_name, rules)
        return preview(self._finder, profile_name, rules)

    def trust(self, digest: str | None = None) -> None:
        """Trust the folder's file; with the `digest` of `describe`, only if it is unchanged."""
        from pysb_kernel.profiles.saving import trust_folder_file

        self._follow_folder()
        trust_folder_file(self._finder, digest)
        self._reload()

    def remove(self, profile_name: str, rule: str) -> None:
        """Take a rule out of the file in force, or raise RuleRefused and leave it as it was."""
        from pysb_kernel.profiles.saving import remove

        self._check_saving(profile_name, [])
        if reason := self._why_no_rules(self.pinned):
            raise RuleRefused(reason)
        remove(self._finder, profile_name, rule)
        self._reload()

    def untrust(self) -> None:
        from pysb_kernel.profiles.saving import untrust_folder_file

        self._follow_folder()
        untrust_folder_file(self._finder)
        self._reload()

    def origins(self, profile: Profile) -> list[dict[str, Any]]:
        """Return each rule of the profile, and where it came from."""
        from pysb_kernel.profiles.description import rules_with_origins

        return rules_with_origins(profile, self._setup, self._grants.get(profile.name, ()))

    def describe(self) -> dict[str, Any]:
        from pysb_kernel.profiles.description import describe_file
        from pysb_kernel.profiles.trust_changes import changes

        profiles = {}
        for name in self.names():
            try:
                profile, selectable = self.select(name), True
            except SelectionRefused:
                profile, selectable = self.choose(name), False
            profiles[name] = {"selectable": selectable, "rules": self.origins(profile)}
        summary = {"default": self._resolution.default, "pinned": self.pinned, "profiles": profiles}
        edits = changes(self._finder, self._setup.catalogue) if self._setup.outer else None
        return describe_file(self._setup) | summary | {"changes": edits}

    @property
    def _resolution(self) -> Resolution:
        if self._loaded is None:
            self._reload()
        assert self._loaded is not None
        return self._loaded

    @property
    def _setup(self) -> Setup:
        return self._resolution.setup

    def _check_saving(self, profile_name: str, rules: Sequence[str]) -> None:
        self._reload()
        self.widen(self._named(profile_name), rules)
        if self._resolution.held and self._setup.outer is None:
            # The saved file would pass for a person's word that the held rules may go.
            reason = self._setup.warnings[-1]
            raise RuleRefused(f"Nothing was saved. {reason} Or allow the rule for this session.")

    def _follow_folder(self) -> None:
        if (move := self._folder.follow()) is None:
            return
        was, self._watch = self._finder, None
        self._moves += (move,)
        if not move.pairs:
            return
        self.protected = move.protected(self.protected)
        if ceiling := self._environ.get("PYSB_CEILING"):
            self._environ["PYSB_CEILING"] = move.path(ceiling)
        config = was.config and move.path(was.config)
        self._finder = Finder(self._folder.path, self._environ, config, was.looks_above)
        for rules in self._grants.values():
            rules[:] = dict.fromkeys(map(move.rule, rules))
        if self._loaded and self._setup.in_folder:
            from pysb_kernel.profiles.saving import carry_trust

            with suppress(OSError, ProfileError):  # Then it is not trusted, and a cell says so.
                carry_trust(self._setup, was, self._finder, move)
        self.on_move(self.folder)

    def _reload(self) -> None:
        self._follow_folder()
        if self._watch and not self._watch.is_stale():
            return
        self._watch = None
        watch = Watch()
        setup = self._finder.find(watch)
        last = Earlier(self._loaded, self._moves) if self._loaded else None
        resolution = successor(last, setup, self._pin) if last else Resolution(setup, self._pin)
        self._check_variables(resolution)
        self._watch, self._moves = watch, ()
        # Workers learn of a move, even to the same path, by being given new profiles.
        if last is None or last.moves or not last.resolution.setup.same_as(resolution.setup):
            self._loaded, self._changed = resolution, True
            self._loosening = loosening(last, resolution) if last else None
            self._forget()

    def _check_variables(self, resolution: Resolution) -> None:
        if self._pin and self._pin not in resolution.names:
            raise ProfileError.at(
                "The pinned profile", None, no_such_profile(self._pin, resolution.names)
            )
        try:
            provider_name(self._environ.get("PYSB_PROVIDER") or "auto", resolution.trusted.context)
        except ValueError as error:
            raise ProfileError.at("PYSB_PROVIDER", None, str(error)) from None

    def _forget(self) -> None:
        self._chosen.clear()
        self._selected.clear()

    def _check_known(self, name: str) -> None:
        if name not in self.names():
            raise RuleRefused(no_such_profile(name, self.names()))

    def _named(self, name: str) -> Profile:
        self._check_known(name)
        return self.default() if name == self._resolution.default else self.choose(name)

    def _granted(self, name: str) -> list[str]:
        if self._why_no_rules(self.pinned):
            return []
        return [*self._setup.saved.get(name, ()), *self._grants.get(name, ())]

    def _effective(self, name: str, profile: Profile, cache_key: str) -> Profile:
        if cache_key not in self._chosen:
            self._chosen[cache_key] = self._with_grants(profile, self._granted(name))
        return self._chosen[cache_key]

    def _with_grants(self, profile: Profile, grants: Sequence[str]) -> Profile:
        """Leave out each grant that a file has come to forbid."""
        try:
            return self._with_rules(profile, grants)
        except RuleRefused:
            if len(grants) == 1:
                return profile
        half = len(grants) // 2
        return self._with_grants(self._with_grants(profile, grants[:half]), grants[half:])

    def _with_rules(self, profile: Profile, texts: Sequence[str]) -> Profile:
        selected, rules = parse_rules(texts, self._finder.context())
        for name in selected:
            self._check_known(name)
        wider, _ = extend(profile, rules)
        if wider is profile:
            return profile
        for ceiling in self._resolution.ceilings:
            if beyond := breach(wider, ceiling):
                raise RuleRefused(
                    f"That is past the ceiling: it would let a cell {printable(beyond)}."
                )
        return wider if wider.net is profile.net else self._resolution.under_ceiling(wider)

    def _why_no_rules(self, pinned: bool) -> str | None:
        for catalogue in self._resolution.catalogues:
            if not catalogue.document.setting("learn", True):
                origin = catalogue.document.settings["learn"].origin
                return f"learn=false at {origin} forbids learning and accepting rules."
        if pinned and not (self._owned or self._setup.ceilings):
            return "A pinned kernel accepts rules only under a ceiling. Set PYSB_CEILING."
        return None

    def _select(self, name: str, pin: Profile | None, accepted: bool) -> Profile:
        resolution = self._resolution
        pinned = pin is not None or self.pinned
        bound = pin or self.default()
        if name == bound.name and (pinned or name in resolution.setup.catalogue.document.profiles):
            return bound
        profile = self.choose(name)
        obstacle = self._why_no_rules(pinned)
        holders = [bound.name] if pinned else [*self._grants, *self._setup.saved]
        granted = any(SELECT + name in self._granted(holder) for holder in holders)
        if ((accepted or granted) and not obstacle) or (
            not pinned and resolution.is_declared(name)
        ):
            return profile
        beyond = resolution.breach_of_selection(name, bound, pinned=pinned)
        if beyond is None:
            closed = with_dotfiles_of(bound, profile)
            # A pin holds against what was granted to another profile, too.
            return (
                meet(closed, bound)
                if pinned and (closed.net or not within(closed, bound))
                else closed
            )
        detail = (
            f"It would let the cell {beyond}. {obstacle or resolution.way_to_select(name, pinned)}"
        )
        rule = None if obstacle else SELECT + name
        raise SelectionRefused(
            refusal(bound.name, "profile", "select", name, rule, layer="os", detail=detail)
        )

"""From declared profiles to bounded ones: what trust and the ceiling leave of each."""

import os
from dataclasses import dataclass, replace
from functools import cached_property

from pysb_kernel.policy.containment import breach, meet, within
from pysb_kernel.policy.errors import UnknownProfile
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.wording import printable, quoted
from pysb_kernel.profiles.catalogue import Catalogue, no_such_profile
from pysb_kernel.profiles.discovery import Setup
from pysb_kernel.profiles.folder import Move
from pysb_kernel.store.places import FILE_NAMES
from pysb_providers.links import links_of


class Resolution:
    """The profiles of one Setup, before any grant. Each is cut to what it was in `held`."""

    def __init__(self, setup: Setup, pin: str | None, held: "Earlier | None" = None) -> None:
        self.setup = setup
        self.held = held
        self.default: str = pin or setup.catalogue.default
        #: The user's file and the built-in profiles stand in for a file that is not trusted.
        self.trusted: Catalogue = setup.outer or setup.catalogue
        self.names: list[str] = list(dict.fromkeys([*setup.catalogue.names, *self.trusted.names]))
        self.catalogues: list[Catalogue] = setup.catalogues
        if held:
            self.names = list(dict.fromkeys([*self.names, *held.resolution.names]))
            self.catalogues += held.resolution.catalogues
            if setup.outer is None:
                self.default = held.resolution.default
        self._pin = pin
        self._profiles: dict[str, Profile] = {}

    @cached_property
    def ceilings(self) -> list[Profile]:
        return [ceiling.profile(ceiling.default) for ceiling in self.setup.ceilings]

    @cached_property
    def default_profile(self) -> Profile:
        profile = self.profile(self.default)
        if self.held:
            profile = meet(profile, self.held.bound())
        for outer in (*self.setup.between, self.trusted):
            if not self._pin and self.default != outer.default:
                bound = outer.profile(outer.default)
                if outer is not self.trusted:  # It could name a weaker provider.
                    bound = replace(bound, provider=None)
                profile = meet(profile, bound)
        return profile

    @property
    def providing(self) -> Catalogue:
        """The file whose provider, and options for it, apply."""
        earlier = self.held and self.held.resolution.providing
        return earlier if earlier and "provider" in earlier.document.settings else self.trusted

    def profile(self, name: str) -> Profile:
        if name not in self._profiles:
            self.check_known(name)
            profile = self.under_ceiling(self._as_trusted(name))
            for outer in self.setup.between:
                profile = self._narrowed_by(outer, profile)
            if self.held:
                profile = meet(profile, self.held.bound(name))
            files = replace(profile.files, sources=self._sources, named=self._named)
            self._profiles[name] = replace(profile, files=files)
        return self._profiles[name]

    def under_ceiling(self, profile: Profile) -> Profile:
        for ceiling in self.ceilings:
            profile = meet(profile, ceiling)
        return profile

    def check_known(self, name: str) -> None:
        if name not in self.names:
            raise UnknownProfile(no_such_profile(name, self.names))

    def is_declared(self, name: str) -> bool:
        """Whether a trusted file in force declares it, so that cell text may select it."""
        if self.held and not self.held.resolution.is_declared(name):
            return False
        return self.setup.outer is None and name in self.setup.catalogue.document.profiles

    def breach_of_selection(self, name: str, bound: Profile, *, pinned: bool) -> str | None:
        """Say what selecting `name` asks for beyond `bound`."""
        profile = with_dotfiles_of(bound, self.profile(name))
        if pinned and profile.provider not in (None, bound.provider, "qemu"):
            return f"change to the provider {profile.provider}"
        if self._is_untrusted(name) and not self._narrows_its_file(name):
            # Running it cut would hide that its rules do not apply.
            asked = self.under_ceiling(self.setup.catalogue.profile(name))
            return breach(with_dotfiles_of(bound, asked), bound) or breach(profile, bound)
        return breach(profile, bound)

    def way_to_select(self, name: str, pinned: bool) -> str:
        if self._is_untrusted(name):
            return "Its file can only narrow until you trust it: run `pysb-kernel trust`"
        return "Accept this denial" + ("" if pinned else ", or declare it in the profile file")

    def _is_untrusted(self, name: str) -> bool:
        return self.setup.outer is not None and name in self.setup.catalogue.document.profiles

    def _narrows_its_file(self, name: str) -> bool:
        catalogue = self.setup.catalogue
        return within(catalogue.profile(name), catalogue.profile(catalogue.default))

    def _as_trusted(self, name: str) -> Profile:
        # One that is untrusted or gone narrows the profile of its name, or else the usual one.
        usual = next(
            one for one in (name, self._pin, self.trusted.default) if one in self.trusted.names
        )
        if not self._is_untrusted(name):
            return replace(self.trusted.profile(str(usual)), name=name)
        declared = replace(self.setup.catalogue.profile(name), provider=None)
        return meet(declared, self.trusted.profile(str(usual)))

    def _narrowed_by(self, outer: Catalogue, profile: Profile) -> Profile:
        known = (*outer.names, *self.trusted.names)
        name = next(one for one in (profile.name, self._pin, outer.default) if one in known)
        if name not in outer.document.profiles:
            return profile
        return meet(profile, replace(outer.profile(str(name)), provider=None))

    @cached_property
    def _sources(self) -> frozenset[str]:
        documents = [one.document for one in self.catalogues]
        paths = {path for one in documents for path in (*one.sources, *one.links)}
        # Also where there is no such file: it keeps a cell from moving or replacing the folder.
        context = self.setup.catalogue.context
        own = os.path.join(context.notebook_folder or context.folder, FILE_NAMES[0])
        return frozenset({*paths, own})

    @cached_property
    def _named(self) -> frozenset[str]:
        named: set[str] = set()
        for target in (target for one in self.setup.catalogues for target in one.targets):
            named.update(target, links_of(target.named) if target.named != target.real else ())
        return frozenset(named)


@dataclass(frozen=True)
class Earlier:
    """The profiles as they were, and how the folder has moved since."""

    resolution: Resolution
    moves: tuple[Move, ...] = ()

    def path(self, path: str) -> str:
        for move in self.moves:
            path = move.path(path)
        return path

    def bound(self, name: str | None = None) -> Profile:
        """The profile of that name, or the default one if there was none."""
        resolution = self.resolution
        profile = (
            resolution.profile(name) if name in resolution.names else resolution.default_profile
        )
        for move in self.moves:
            profile = move.bound(profile)
        return profile

    def has_text_of(self, setup: Setup) -> bool:
        before = self.resolution.setup.catalogue.document.sources.values()
        now = setup.catalogue.document.sources.values()
        return [one and one.text for one in before] == [one and one.text for one in now]

    def excess_of(self, resolution: Resolution) -> str | None:
        """Say what a profile of `resolution` allows that it did not."""
        for name in resolution.names:
            if beyond := breach(resolution.profile(name), self.bound(name)):
                return f"the profile {quoted(name)} {printable(beyond)}"
        return None


def with_dotfiles_of(bound: Profile, profile: Profile) -> Profile:
    """Close dotfiles if `bound` does, so that exposing a subfolder counts as narrowing."""
    files = profile.files
    if files.dotfiles_closed or not (bound.files.dotfiles_closed and files.exposed):
        return profile
    return replace(profile, files=replace(files, dotfiles_closed=True))

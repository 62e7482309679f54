"""A batch's profiles, resolved once where the command is given and enforced where the job runs.

Profile files and trust records stay behind, so a cluster needs no copy of them.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.errors import SelectionRefused, UnknownProfile
from pysb_kernel.policy.exposure import READ, WRITE, FileRules
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected, lies_in
from pysb_kernel.policy.wording import quoted, suggestion
from pysb_kernel.profiles.resolver import ProfileResolver


@dataclass(frozen=True)
class BatchSettings:
    folder: str
    default: Profile
    selections: Mapping[str, Profile | Refusal]  # what `%%sandbox NAME` gives
    pinned: bool
    provider: str
    provider_options: Mapping[str, str]
    warnings: tuple[str, ...]
    hidden: frozenset[str] = frozenset()  # real paths that no rule opens

    @classmethod
    def of(cls, resolver: ProfileResolver, hidden: frozenset[str]) -> "BatchSettings":
        """Raises ProfileError."""
        resolver.refresh()
        return cls(
            folder=str(resolver.folder),
            default=resolver.default(),
            selections={name: _selection(resolver, name) for name in resolver.names()},
            pinned=resolver.pinned,
            provider=resolver.provider,
            provider_options=dict(resolver.provider_options),
            warnings=tuple(map(str, resolver.warnings)),
            hidden=hidden,
        )

    @property
    def profiles(self) -> list[Profile]:
        return [self.default, *(one for one in self.selections.values() if type(one) is Profile)]

    @cached_property
    def digest(self) -> str:
        facts = [self.pinned, self.provider, [profile.to_json() for profile in self.profiles]]
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    def each(self, change: Callable[[Profile], Profile]) -> "BatchSettings":
        selections = {
            name: change(one) if isinstance(one, Profile) else one
            for name, one in self.selections.items()
        }
        return replace(self, default=change(self.default), selections=selections)

    def moved_to(self, folder: Path) -> "BatchSettings":
        """The same settings, with `folder` in the place of the notebook's folder."""
        moved = self.each(lambda p: replace(p, files=_moved(p.files, self.folder, str(folder))))
        return replace(moved, folder=str(folder))


def _selection(resolver: ProfileResolver, name: str) -> Profile | Refusal:
    try:
        return resolver.select(name)
    except SelectionRefused as refused:
        return refused.refusal


def _moved(files: FileRules, old: str, new: str) -> FileRules:
    def move(paths: Iterable[str]) -> frozenset[str]:
        return frozenset(
            str(Path(new, Path(path).relative_to(old))) if is_inside(path) else path
            for path in paths
        )

    def is_inside(path: str) -> bool:
        return old != "/" and path.startswith("/") and lies_in(path, {old})

    # The folder may have been open through a rule for one above it.
    level = files.access(old).level
    return replace(
        files,
        read_only=move(files.read_only) | ({new} if level == READ else set()),
        writable=move(files.writable) | ({new} if level == WRITE else set()),
        ignore=files.ignore | move(files.ignore),
    )


class BatchResolver(ProfileResolver):
    """Gives an engine the profiles of `settings`, cut to the ceiling of its machine."""

    def __init__(
        self, settings: BatchSettings, environ: Mapping[str, str], *, is_staged: bool
    ) -> None:
        """`is_staged`: the folder is a stand-in, so the settings have yet to meet the ceiling."""
        own = {k: v for k, v in environ.items() if k not in ("PYSB_CONFIG", "PYSB_PROFILE")}
        super().__init__(Path(settings.folder), own, looks_above=not is_staged)
        self._own_provider = environ.get("PYSB_PROVIDER")
        self.is_staged = is_staged
        if is_staged:
            super().refresh()
            settings = settings.each(self.bounded)
        self.settings = settings
        self.protected = self._hiding(self.protected, settings.hidden)

    @staticmethod
    def _hiding(protected: Protected, real_paths: frozenset[str]) -> Protected:
        # `Protected.hiding` would resolve each of a thousand paths again for every job.
        return replace(protected, unreadable=protected.unreadable | real_paths)

    def bounded(self, profile: Profile) -> Profile:
        return self._resolution.under_ceiling(profile)

    def refresh(self) -> bool:
        return False

    @property
    def provider(self) -> str:
        return super().provider if self._own_provider else self.settings.provider

    @property
    def provider_options(self) -> Mapping[str, str]:
        return self.settings.provider_options

    @property
    def pinned(self) -> bool:
        return self.settings.pinned

    @property
    def warnings(self) -> list[str]:
        return []  # The command prints them, once.

    def names(self) -> list[str]:
        return list(self.settings.selections)

    def default(self) -> Profile:
        return self.settings.default

    def choose(self, name: str) -> Profile:
        return self.select(name)

    def select(self, name: str, *, pin: Profile | None = None, accepted: bool = False) -> Profile:
        if name == self.settings.default.name:
            return self.settings.default
        if name not in self.settings.selections:
            hint = suggestion(name, self.names())
            raise UnknownProfile(f"There is no profile {quoted(name)}. {hint}")
        selection = self.settings.selections[name]
        if isinstance(selection, Refusal):
            raise SelectionRefused(selection)
        return selection

"""Finding the files that govern a folder, and reading each as far as it is trusted."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pysb_kernel.policy.context import Context
from pysb_kernel.policy.errors import Location, ProfileError
from pysb_kernel.policy.protected import is_profile_in
from pysb_kernel.profiles.catalogue import Catalogue
from pysb_kernel.profiles.document import Document
from pysb_kernel.profiles.host import HostContext
from pysb_kernel.profiles.loader import load, parse
from pysb_kernel.profiles.project import enclosing_folders, project_root
from pysb_kernel.profiles.source import Source, read_source
from pysb_kernel.store.places import FILE_NAMES, SYSTEM_FOLDER, config_folder, state_folder
from pysb_kernel.store.trust import TrustRecord
from pysb_providers.links import real_path

#: A file may change again within one tick of its clock and keep its times.
_TICK_NS = 20_000_000


class Watch:
    """Notes the state of each path before it is read, to tell cheaply when to read again."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, ...] | None] = {}
        self._too_fresh = False

    def note(self, path: str, since: int | None = None) -> bool:
        """Return whether the path exists. `since`: when it was read, if that was earlier."""
        state = self._seen.setdefault(path, _state(path))
        if state:
            now = time.time_ns()
            self._too_fresh |= (since or now) - _TICK_NS < state[0] < now + _TICK_NS
        return state is not None

    def is_stale(self) -> bool:
        return self._too_fresh or any(_state(path) != seen for path, seen in self._seen.items())


def _state(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        return (0, error.errno or 0)
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino, status.st_dev


@dataclass(frozen=True)
class Setup:
    """What the files say at one moment."""

    #: The file in force, or just the built-in profiles.
    catalogue: Catalogue
    ceilings: Sequence[Catalogue] = ()
    #: What would apply without the file in force, if that is not trusted.
    outer: Catalogue | None = None
    #: The files above the one in force and below `outer`, which are not trusted either.
    between: Sequence[Catalogue] = ()
    #: Whether the file in force lies in the notebook's project, and so needs a trust record.
    in_folder: bool = False
    #: Rules that a person saved into the file without trusting the rest of it.
    saved: Mapping[str, Sequence[str]] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    #: What a kernel is told unless it still keeps to the file: that one was trusted, and is gone.
    missing: Sequence[str] = ()
    #: The real paths of the other profile files there, which are not in force.
    passed_over: Sequence[str] = ()

    @property
    def catalogues(self) -> list[Catalogue]:
        return [self.catalogue, *self.between, *filter(None, [self.outer]), *self.ceilings]

    def same_as(self, other: "Setup") -> bool:
        return self._facts() == other._facts()

    def _facts(self) -> object:
        files = [
            (one.document.sources, one.targets, one.context.trusted) for one in self.catalogues
        ]
        return files, self.saved, self.warnings


@dataclass(frozen=True)
class Finder:
    """`folder` is a real path. `config` is a file that is trusted by being named."""

    folder: str
    environ: Mapping[str, str]
    config: str | None
    looks_above: bool = True

    @classmethod
    def for_command(cls, file: str | None, environ: Mapping[str, str]) -> tuple["Finder", str]:
        """Return the file that a command means, and a finder for the folder that it governs."""
        if file and not os.path.isdir(file):
            governs_own = os.path.basename(file) in FILE_NAMES
            folder = os.path.dirname(file) if governs_own else ""
            return cls(real_path(folder), environ, None), file
        named = None if file else environ.get("PYSB_CONFIG")
        finder = cls(real_path(file or ""), environ, named)
        if not named and (found := finder._in_project(Watch())):
            return replace(finder, folder=os.path.dirname(found[0])), found[0]
        if path := finder.file_in_force():
            return finder, path
        message = f"There is no {' or '.join(FILE_NAMES)} here. Write one, or name a file."
        raise ProfileError.at(finder.folder, None, message)

    @cached_property
    def project(self) -> str:
        return project_root(self._folders)

    def find(self, watch: Watch) -> Setup:
        """Raise ProfileError with the problems of every file."""
        problems: list[ProfileError] = []
        ceilings = []
        for path in self._ceiling_paths(watch):
            try:
                ceilings.append(self._load(path, watch))
            except ProfileError as error:
                problems.append(error)
        try:
            setup = self._find_in_force(ceilings, watch)
        except ProfileError as error:
            problems.append(error)
        if problems:
            raise ProfileError(problem for error in problems for problem in error.problems)
        return setup

    def file_in_force(self) -> str | None:
        return self.config or next(iter(self._in_project(Watch())), self.users_file())

    def users_file(self) -> str | None:
        return next(iter(_present(config_folder(self.environ), Watch())), None)

    def context(self, place: str | None = None, *, trusted: bool = True) -> Context:
        """`place` is the folder of a project's file, from which its relative paths start."""
        context = HostContext.of(place or self.folder, self.environ, trusted=trusted)
        return replace(context, notebook_folder=self.folder)

    def record(self, file: str, place: str | None = None) -> TrustRecord:
        return TrustRecord(file, place or self.folder, self.environ)

    @cached_property
    def _folders(self) -> list[str]:
        return enclosing_folders(self.folder, self.environ) if self.looks_above else [self.folder]

    def _in_project(self, watch: Watch) -> list[str]:
        """The profile files in the notebook's folder and above it, the nearest first."""
        users = real_path(config_folder(self.environ))
        return [path for one in self._folders if one != users for path in _present(one, watch)]

    def _ceiling_paths(self, watch: Watch) -> list[str]:
        system, named = f"{SYSTEM_FOLDER}/ceiling.yaml", self.environ.get("PYSB_CEILING")
        return [*([system] if watch.note(system) else []), *([named] if named else [])]

    def _find_in_force(self, ceilings: Sequence[Catalogue], watch: Watch) -> Setup:
        if self.config:
            return Setup(self._load(self.config, watch), ceilings)
        if found := self._in_project(watch):
            return self._nearest(found, ceilings, watch)
        return Setup(self._users(watch), ceilings, missing=self._trusted_but_gone(self._folders))

    def _nearest(self, found: Sequence[str], ceilings: Sequence[Catalogue], watch: Watch) -> Setup:
        place = os.path.dirname(found[0])
        above = [path for path in found if os.path.dirname(path) != place]
        warnings = [
            f"{Location(path)} is not read: {FILE_NAMES[0]} comes first."
            for path in found[1:]
            if path not in above
        ]
        catalogue, saved, doubt = self._folder_file(found[0], watch)
        setup = Setup(
            catalogue,
            ceilings,
            in_folder=True,
            saved=saved,
            warnings=warnings,
            missing=self._trusted_but_gone(self._folders[: self._folders.index(place)]),
            passed_over=[real_path(path) for path in found[1:]],
        )
        if doubt is None:
            return setup
        warnings.append(
            f"{Location(found[0])} {doubt}, so it can only narrow the default profile. "
            "Read it, then run `pysb-kernel trust` in its folder."
        )
        # A file that came with the notebook does not lift the rules of the project around it.
        without = self._nearest(above, ceilings, watch) if above else Setup(self._users(watch))
        between = [without.catalogue, *without.between] if without.outer else []
        return replace(setup, outer=without.outer or without.catalogue, between=between)

    def _trusted_but_gone(self, folders: Sequence[str]) -> list[str]:
        if not os.path.isdir(os.path.join(state_folder(self.environ), "trust")):
            return []  # Most starts need not load what hashes a record's name.
        return [
            f"{Location(path)} was trusted, but is gone, so its rules do not apply. Put it back, "
            f"or run `pysb-kernel trust --revoke {name}` in its folder."
            for folder in folders
            for name in FILE_NAMES
            if self.record(path := os.path.join(folder, name), folder).read()
        ]

    def _users(self, watch: Watch) -> Catalogue:
        found = _present(config_folder(self.environ), watch)
        return self._load(found[0], watch) if found else Catalogue(Document(), self.context())

    def _folder_file(
        self, path: str, watch: Watch
    ) -> tuple[Catalogue, Mapping[str, Sequence[str]], str | None]:
        """Return its profiles, the rules saved into it, and why it is not trusted if it is not."""
        real, place = real_path(path), os.path.dirname(path)
        record = self.record(real, place)
        watch.note(record.path)
        approvals = record.read()
        if not approvals and not is_profile_in(place, real):
            message = "This links to some other file. Remove it, or run `pysb-kernel trust`."
            raise ProfileError.at(path, None, message)
        source = read_source(real) or Source(real, "")
        current = [approval for approval in approvals if approval.content == source.content_hash]
        if digests := {approval.digest for approval in current} - {None}:
            catalogue = self._parse(source, self.context(place), watch)
            if catalogue.digest in digests:
                return catalogue, {}, None
            doubt = "has an include or an exposed path that changed since it was trusted"
        else:
            changed = any(approval.digest for approval in approvals)
            doubt = "has changed since it was trusted" if changed else "is not trusted"
        catalogue = self._parse(source, self.context(place, trusted=False), watch)
        return catalogue, current[0].rules if current else {}, doubt

    def _load(self, path: str, watch: Watch) -> Catalogue:
        watch.note(path)
        started = time.time_ns()
        return _watching(load(path, self.context()), watch, started)

    def _parse(self, source: Source, context: Context, watch: Watch) -> Catalogue:
        started = time.time_ns()
        return _watching(parse(source, context), watch, started)


def _watching(catalogue: Catalogue, watch: Watch, since: int) -> Catalogue:
    for path in (*catalogue.document.sources, *catalogue.document.links):
        watch.note(path, since)
    return catalogue


def _present(folder: str, watch: Watch) -> list[str]:
    # A folder that may not be searched shows no file; one that may not be read is an error.
    paths = (os.path.join(folder, name) for name in FILE_NAMES)
    return [path for path in paths if watch.note(path) and os.path.lexists(path)]

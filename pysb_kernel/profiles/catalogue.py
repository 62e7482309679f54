"""The profiles that one file gives: its own and the built-in ones, with `extends` followed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from os.path import isdir
from typing import Any

from pysb_kernel.policy.context import Context
from pysb_kernel.policy.exposure import FileRules
from pysb_kernel.policy.globs import GlobSet, components
from pysb_kernel.policy.language.rules import LanguageRules, NameRules
from pysb_kernel.policy.names import Patterns
from pysb_kernel.policy.profile import KEYS, Key, Limits, Profile
from pysb_kernel.policy.programs import ProgramRules, with_programs
from pysb_kernel.policy.values import DeniedProgram, ExposedPath
from pysb_kernel.policy.variables import MINIMAL, RESERVED, EnvRules
from pysb_kernel.policy.wording import quoted, suggestion
from pysb_kernel.profiles import builtin
from pysb_kernel.profiles.document import Declaration, Document, Entry, Problems, check_total
from pysb_kernel.store.trust import digest_of

MAX_EXTENDS = 16

ByKey = Mapping[str, Sequence[Entry]]


class Catalogue:
    """Profiles are as the file declares them: nothing here is cut by trust, pin or ceiling."""

    def __init__(self, document: Document, context: Context) -> None:
        self.document = document
        self.context = context
        self._profiles: dict[str, Profile] = {}

    @property
    def default(self) -> str:
        return str(self.document.setting("default", builtin.DEFAULT))

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.document.profiles, *builtin.NAMES]))

    @cached_property
    def targets(self) -> frozenset[ExposedPath]:
        """Each exposed path as the file names it, and where it leads."""
        values = _values(self.document.entries("expose-ro", "expose-rw", "exec"))
        return frozenset(value for value in values if isinstance(value, ExposedPath))

    @cached_property
    def digest(self) -> str:
        """What trusting the whole file binds."""
        sources = self.document.sources
        contents = {path: one.content_hash if one else None for path, one in sources.items()}
        return digest_of(self.context.folder, contents, self.targets)

    def entries(self, name: str) -> list[Entry]:
        """Return the profile's entries, the inherited ones first."""
        return [entry for declaration in self._lineage(name) for entry in declaration.entries]

    def profile(self, name: str) -> Profile:
        if name not in self._profiles:
            closed = any(declaration.closes_dotfiles for declaration in self._lineage(name))
            self._profiles[name] = _build(name, _by_key(self.entries(name)), closed, self._secrets)
        return self._profiles[name]

    def check(self, problems: Problems) -> None:
        """Find what is wrong between keys and between profiles."""
        default = self.document.settings.get("default")
        if default and self.default not in self.names:
            problems.add(default.origin, f"default: {no_such_profile(self.default, self.names)}")
        total = 0
        for name, declaration in self.document.profiles.items():
            try:
                entries = self.entries(name)
                check_total(total := total + len(entries), declaration.origin)
                self._check_profile(_by_key(entries), problems)
            except _BrokenLineage as broken:
                if broken.declaration is declaration:
                    problems.add(broken.entry.origin, f"extends: {broken.message}")

    @cached_property
    def _secrets(self) -> frozenset[str]:
        secrets = [entry.value for entry in self.document.entries("secrets")]
        return frozenset(name for secret in secrets for name in (secret.name, secret.from_env))

    def _check_profile(self, by_key: ByKey, problems: Problems) -> None:
        if by_key["provider"] and _last(by_key["state"]) != "private":
            message = "provider: Only a private profile has its own. Add `state: private`."
            problems.add(by_key["provider"][-1].origin, message)
        real_values = {
            self.context.variables.get(secret.from_env) for secret in _values(by_key["secrets"])
        }
        settings = [entry for entry in by_key["env"] if entry.value]
        for entry in settings:
            value = entry.value.values.get(entry.value.name)
            if value and value in real_values:
                message = "env: This gives the worker the real value of a secret. Remove it."
                problems.add(entry.origin, message)
        for entry, name in _ties(settings, Patterns(_values(by_key["unenv"]))):
            message = f"env: Two patterns of one length give {name} different values. Name it."
            problems.add(entry.origin, message)

    def _lineage(self, name: str) -> list[Declaration]:
        """Return the declarations that make up a profile, the oldest ancestor first."""
        declared = self.document.profiles
        lineage: list[Declaration] = []
        seen: list[str] = []
        # A profile that extends its own name extends the built-in one.
        while name in declared and seen[-1:] != [name]:
            if name in seen:
                first = declared[name]
                raise _BrokenLineage(first, f"These form a circle: {', '.join(seen)}. Break it.")
            if len(seen) > MAX_EXTENDS:
                raise _BrokenLineage(lineage[0], f"A chain may be {MAX_EXTENDS} profiles long.")
            seen.append(name)
            lineage.append(declared[name])
            parent = declared[name].find("extends")
            if parent is None or parent.value is None:
                return lineage[::-1]
            name = parent.value
        if name not in builtin.NAMES:
            itself = "A profile cannot extend itself. Name another."
            raise _BrokenLineage(
                lineage[-1], itself if name in seen else no_such_profile(name, self.names)
            )
        return [builtin.builtin(name, self.context), *lineage[::-1]]


def no_such_profile(name: str, names: Iterable[str]) -> str:
    return f"There is no profile {quoted(name)}. {suggestion(name, names)}"


class _BrokenLineage(Exception):
    def __init__(self, declaration: Declaration, message: str) -> None:
        self.declaration = declaration
        self.entry = next(entry for entry in declaration.entries if entry.key == "extends")
        self.message = message


def _by_key(entries: Iterable[Entry]) -> ByKey:
    grouped = defaultdict(list)
    for entry in entries:
        grouped[entry.key].append(entry)
    return grouped


def _values(entries: Iterable[Entry]) -> list[Any]:
    return [entry.value for entry in entries if entry.value is not None]


def _last(entries: Iterable[Entry]) -> Any:
    return next(reversed(_values(entries)), None)


def _build(name: str, by_key: ByKey, dotfiles_closed: bool, secrets: Collection[str]) -> Profile:
    parts: dict[str, dict[str, Any]] = defaultdict(dict)
    for key in KEYS.values():
        if key.part and (entries := by_key[key.name]):
            value = _name_rules(key, entries) if key.shape == "list" else _last(entries)
            if value is not None:
                parts[key.part][key.field] = value
    language, limits = LanguageRules(**parts["language"]), Limits(**parts["limits"])
    settings = parts["settings"]
    may_be_killed = language.effective().timeout is not None or limits.memory is not None
    settings.setdefault("checkpoint", may_be_killed and settings.get("state", "shared") == "shared")
    # Only `notebook`, `workspace` and what extends them close dotfiles.
    settings["asks_a_person"] = dotfiles_closed and "on_denial" not in settings
    files, programs = _programs(_values(by_key["exec"]), _files(by_key, dotfiles_closed))
    return Profile(
        name,
        files=files,
        programs=programs,
        devices=frozenset(_values(by_key["devices"])),
        env=_environment(by_key, secrets),
        net=tuple(dict.fromkeys(_values(by_key["net"]))),
        secrets=tuple({secret.name: secret for secret in _values(by_key["secrets"])}.values()),
        language=language,
        limits=limits,
        **settings,
    )


def _name_rules(key: Key, entries: Sequence[Entry]) -> NameRules:
    names = _values(entries)
    deny = frozenset(name.text for name in names if name.denied)
    if key.name.startswith("python-") and all(e.value and e.value.denied for e in entries):
        return NameRules(frozenset({"*"}), deny)
    return NameRules(frozenset(name.text for name in names if not name.denied), deny)


def _files(by_key: ByKey, dotfiles_closed: bool) -> FileRules:
    ignore = frozenset(_values(by_key["ignore"]))
    globs = GlobSet(ignore)

    def exposed(key: str) -> frozenset[str]:
        # Globs are tried below an exposed folder. A single file has only its own name to try.
        paths = {path.real: components(path.real) for path in _values(by_key[key])}
        return frozenset(
            path
            for path, parts in paths.items()
            if not (ignore and globs.closing(parts, len(parts) - 1)) or isdir(path)
        )

    writable = exposed("expose-rw")
    return FileRules(exposed("expose-ro") - writable, writable, ignore, dotfiles_closed)


def _programs(values: Sequence[Any], files: FileRules) -> tuple[FileRules, ProgramRules]:
    deny = frozenset(value.text for value in values if isinstance(value, DeniedProgram))
    allow = [value.real for value in values if isinstance(value, ExposedPath)]
    return with_programs(files, ProgramRules(deny=deny), allow)


def _length(pattern: str) -> int:
    return len(pattern.replace("*", ""))


def _environment(by_key: ByKey, secrets: Collection[str]) -> EnvRules:
    settings = _values(by_key["env"])
    patterns = [setting for setting in settings if "*" in setting.name]
    values: dict[str, str | None] = {}
    for setting in sorted(patterns, key=lambda setting: _length(setting.name)):
        values |= {name: value for name, value in setting.values.items() if name not in secrets}
    for setting in settings:
        if setting.values.get(setting.name) is not None:
            values |= setting.values
    unwanted = Patterns(_values(by_key["unenv"]))
    removed = {name for name in {*values, *MINIMAL} if name in unwanted}
    kept = (pair for pair in values.items() if pair[0] not in removed and pair[0] not in RESERVED)
    return EnvRules(
        frozenset((name, value) for name, value in kept if value is not None), MINIMAL & removed
    )


def _ties(settings: Sequence[Entry], unwanted: Patterns) -> list[tuple[Entry, str]]:
    """Find variables that two equally long patterns disagree on, and no other rule settles."""
    best: dict[str, Entry] = {}
    tied: dict[str, Entry] = {}
    for entry in sorted(settings, key=lambda e: ("*" in e.value.name, -_length(e.value.name))):
        for name, value in entry.value.values.items():
            first = best.setdefault(name, entry).value
            rivals = "*" in first.name and first.name != entry.value.name
            if (
                rivals
                and _length(first.name) == _length(entry.value.name)
                and first.values[name] != value
            ):
                tied[name] = entry
    return [(e, name) for name, e in tied.items() if name not in unwanted]

"""The one model that both formats load into."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pysb_kernel.policy.context import Context, Deferred
from pysb_kernel.policy.errors import Location, Problem, ProfileError
from pysb_kernel.policy.profile import KEYS, Key
from pysb_kernel.profiles.source import Source

MAX_PROBLEMS = 100
MAX_PROFILES = 256
MAX_TOTAL_RULES = 200_000


class Entry(NamedTuple):
    """One value of one key.

    `value` is None for an empty list, and for what an untrusted file may not expand.
    `written` is a text, a mapping, or a name and its value; None for an empty list.
    """

    key: str
    value: Any
    written: Any
    origin: Location

    @property
    def rule(self) -> str:
        return f"{self.key}={KEYS[self.key].type.show(self.value)}"


@dataclass
class Declaration:
    origin: Location
    entries: list[Entry] = field(default_factory=list)
    closes_dotfiles: bool = False

    def find(self, key: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.key == key), None)


@dataclass
class Document:
    """A profile file with its includes. `path` is None where only built-in profiles apply."""

    path: str | None = None
    is_yaml: bool = True
    settings: dict[str, Entry] = field(default_factory=dict)
    profiles: dict[str, Declaration] = field(default_factory=dict)
    provider_options: dict[str, str] = field(default_factory=dict)
    #: Each file that was read, the main one first; None for an include that is not there.
    sources: dict[str, Source | None] = field(default_factory=dict)
    #: The symlinks through which includes were found.
    links: set[str] = field(default_factory=set)
    #: The includes of an untrusted file that were left unread.
    unread: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def main(self) -> Source:
        """The file itself, where there is one."""
        return next(source for source in self.sources.values() if source)

    def setting(self, name: str, otherwise: Any) -> Any:
        entry = self.settings.get(name)
        return otherwise if entry is None or entry.value is None else entry.value

    def entries(self, *keys: str) -> Iterator[Entry]:
        for declaration in self.profiles.values():
            for entry in declaration.entries:
                if entry.key in keys and entry.value is not None:
                    yield entry


def check_total(rules: int, origin: Location) -> None:
    if rules > MAX_TOTAL_RULES:
        limit = (
            f"All profiles together may have {MAX_TOTAL_RULES:,} rules, inherited ones included."
        )
        raise ProfileError.at(*origin, limit)


class Problems:
    """Collects what is wrong with a file, so that all of it is reported together."""

    def __init__(self) -> None:
        self._found: dict[Problem, None] = {}

    def add(self, origin: Location, message: str) -> None:
        self._found[Problem(*origin, message)] = None
        if len(self._found) >= MAX_PROBLEMS:
            more = Problem(origin.file, None, f"Checking stopped after {MAX_PROBLEMS} problems.")
            raise ProfileError([*self._found, more])

    def entry(self, key: Key, written: Any, origin: Location, context: Context) -> Entry | None:
        """Parse one value, or note why it is wrong."""
        try:
            return Entry(key.name, key.type.parse(written, context), written, origin)
        except Deferred:
            return Entry(key.name, None, written, origin)
        except ValueError as error:
            self.add(origin, f"{key.name}: {error}")
            return None

    def raise_any(self) -> None:
        if self._found:
            raise ProfileError(sorted(self._found, key=lambda found: (found.file, found.line or 0)))

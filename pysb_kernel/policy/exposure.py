"""Which files a profile exposes: the rules as data, and how two sets of them compare."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pysb_kernel.policy.globs import GlobSet, components

NONE, READ, WRITE = 0, 1, 2


class Openness(NamedTuple):
    """How far a path is open, and what decided that."""

    level: int
    exposed: str | None = None
    ignored_by: str | None = None
    dotfile: str | None = None


@dataclass(frozen=True)
class FileRules:
    """Paths are absolute and free of symlinks. The longest exposed path decides."""

    read_only: frozenset[str] = frozenset()
    writable: frozenset[str] = frozenset()
    ignore: frozenset[str] = frozenset()
    dotfiles_closed: bool = False
    #: The profile files that these rules came from, and those that they would include.
    sources: frozenset[str] = frozenset()
    #: The paths that those files name. A symlink there would redirect a rule at the next start.
    named: frozenset[str] = frozenset()

    @cached_property
    def globs(self) -> GlobSet:
        return GlobSet(self.ignore)

    @cached_property
    def exposed(self) -> Mapping[str, int]:
        """Each exposed path, with READ or WRITE."""
        return dict.fromkeys(self.read_only, READ) | dict.fromkeys(self.writable, WRITE)

    @cached_property
    def by_folder(self) -> Mapping[str, list[str]]:
        """The exposed paths, in order, under the folder that holds each."""
        found: dict[str, list[str]] = {}
        for path in sorted(self.exposed):
            found.setdefault(path.rpartition("/")[0] or "/", []).append(path)
        return found

    def access(self, path: str, created: Container[str] = ()) -> Openness:
        """Decide in time that grows with the path's depth, not with the number of rules."""
        parts = components(path)
        exposed = self.exposed
        nearest = "/" if "/" in exposed else None
        outermost = innermost = 0
        prefix = ""
        for depth, name in enumerate(parts, 1):
            prefix = f"{prefix}/{name}"
            if prefix in exposed:
                if nearest is None:
                    outermost = depth
                nearest, innermost = prefix, depth
        if nearest is None:
            outermost = max(len(parts) - 1, 0)
        if self.ignore and (glob := self.globs.closing(parts, outermost)):
            return Openness(NONE, nearest, ignored_by=glob)
        if nearest is None:
            return Openness(NONE)
        if self.dotfiles_closed and (dotfile := _closed_dotfile(parts, innermost, created)):
            return Openness(NONE, nearest, dotfile=dotfile)
        return Openness(exposed[nearest], nearest)

    def breach(self, other: "FileRules") -> str | None:
        """Name an access that these rules allow and `other` refuses."""
        if not self.exposed or self is other:
            return None
        reached = []
        for path in sorted(self.exposed.keys() | other.exposed.keys()):
            level = self.access(path).level
            if level > other.access(path).level:
                return f"{'write' if level == WRITE else 'read'} {path}"
            if level:
                reached.append(path.rstrip("/"))
        if reached and (globs := other.ignore - self.ignore):
            return f'read what matches "{min(globs)}" in {reached[0] or "/"}'
        if reached and other.dotfiles_closed and not self.dotfiles_closed:
            return f"read dotfiles, such as {reached[0]}/.env"
        return None

    def meet(self, other: "FileRules") -> "FileRules":
        """Return rules that allow just what both allow."""
        levels = {
            path: min(self.access(path).level, other.access(path).level)
            for path in self.exposed.keys() | other.exposed.keys()
        }
        return FileRules(
            read_only=frozenset(path for path, level in levels.items() if level == READ),
            writable=frozenset(path for path, level in levels.items() if level == WRITE),
            ignore=self.ignore | other.ignore,
            dotfiles_closed=self.dotfiles_closed or other.dotfiles_closed,
            sources=self.sources | other.sources,
            named=self.named | other.named,
        )

    def to_json(self) -> dict[str, Any]:
        sets = {name: sorted(getattr(self, name)) for name in _SETS}
        return {**sets, "dotfiles_closed": self.dotfiles_closed}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "FileRules":
        sets = {name: frozenset(data[name]) for name in _SETS}
        return cls(**sets, dotfiles_closed=data["dotfiles_closed"])


_SETS = ("read_only", "writable", "ignore", "sources", "named")


def _closed_dotfile(parts: Sequence[str], depth: int, created: Container[str]) -> str | None:
    """Return the innermost dotfile below the exposed folder that the sandbox did not create."""
    for end in range(len(parts), depth, -1):
        if parts[end - 1].startswith("."):
            path = "/" + "/".join(parts[:end])
            if path not in created:
                return path
    return None

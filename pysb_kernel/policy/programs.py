"""Which programs a profile lets a cell run: the rules as data, and how two sets of them compare."""

import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from pysb_kernel.policy.exposure import FileRules
from pysb_kernel.policy.protected import lies_in


@dataclass(frozen=True)
class ProgramRules:
    """What `exec` adds to the floor's programs, and takes from them. Paths are real."""

    allow: frozenset[str] = frozenset()
    #: Paths, and bare names, which stand for a program of that name in any folder.
    deny: frozenset[str] = frozenset()
    #: Those of `allow` that no other rule lets a cell read. See `with_programs`.
    opened: frozenset[str] = frozenset()

    def covers(self, path: str) -> bool:
        return lies_in(path, self.allow)

    def ban_on(self, *paths: str) -> str | None:
        """The `DENY:` entry that closes a program which goes by these paths."""
        if not self.deny:
            return None
        for path in paths:
            if (name := posixpath.basename(path)) in self.deny:
                return name
            if lies_in(path, self.deny):
                return min(entry for entry in self.deny if lies_in(path, {entry}))
        return None

    def breach(self, other: "ProgramRules") -> str | None:
        """Name a program that these rules allow and `other` refuses."""
        extra = [path for path in self.allow if not other.covers(path)]
        extra += [
            entry
            for entry in other.deny - self.deny
            if not (entry.startswith("/") and lies_in(entry, self.deny))
        ]
        return f"run {min(extra)}" if extra else None

    def meet(self, other: "ProgramRules") -> "ProgramRules":
        shared = (p for p in self.allow | other.allow if self.covers(p) and other.covers(p))
        return ProgramRules(frozenset(shared), self.deny | other.deny, self.opened)

    def to_json(self) -> dict[str, Any]:
        return {name: sorted(entries) for name, entries in vars(self).items()}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "ProgramRules":
        return cls(**{name: frozenset(entries) for name, entries in data.items()})


def with_programs(
    files: FileRules, programs: ProgramRules, added: Iterable[str] = ()
) -> tuple[FileRules, ProgramRules]:
    """Allow more programs. To run one is to read it, so a path that is closed is exposed too.

    That lasts only while no other rule opens the path: it must not narrow a writable folder.
    """
    paths = frozenset(added)
    plain = replace(files, read_only=files.read_only - programs.opened)
    candidates = paths | (programs.opened & files.read_only)
    closed = ((path, plain.access(path)) for path in candidates)
    opened = frozenset(path for path, access in closed if not (access.level or access.ignored_by))
    return (
        replace(plain, read_only=plain.read_only | opened),
        replace(programs, allow=programs.allow | paths, opened=opened),
    )

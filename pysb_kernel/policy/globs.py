"""The globs of `ignore`, matched component by component."""

import fnmatch
import re
from collections.abc import Iterable, Sequence

_MAGIC = re.compile(r"[*?\[]")


def components(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


class GlobSet:
    """Finds the glob that closes a path.

    A glob with no `/` matches one name. One that starts with `/` matches from the root, and its
    `*` may span folders. Any other matches a run of names. `**` is any number of folders.
    """

    def __init__(self, globs: Iterable[str]) -> None:
        self._names: dict[str, str] = {}
        self._suffixes: dict[str, str] = {}
        self._paths: dict[str, str] = {}
        self._patterns: list[str] = []
        # By a name that a matching path must hold, so that most are never tried.
        self._runs: dict[str, list[tuple[str, list[str]]]] = {}
        for glob in sorted(globs):
            self._add(glob)
        self._any_pattern = re.compile("|".join(map(fnmatch.translate, self._patterns)) or "(?!)")

    def _add(self, glob: str) -> None:
        parts = components(glob)
        if glob.startswith("/") and not _MAGIC.search(glob):
            self._paths["/".join(parts)] = glob
        elif "/" in glob:
            needed = next((part for part in reversed(parts) if not _MAGIC.search(part)), "")
            pattern = parts if glob.startswith("/") else ["**", *parts]
            self._runs.setdefault(needed, []).append((glob, pattern))
        elif not _MAGIC.search(glob):
            self._names[glob] = glob
        elif glob.startswith("*.") and not _MAGIC.search(glob[1:]):
            self._suffixes[glob[1:]] = glob
        else:
            self._patterns.append(glob)

    def closing(self, parts: Sequence[str], depth: int) -> str | None:
        """Return a glob that closes `parts`, whose first `depth` names are the exposed folder."""
        for name in parts[depth:]:
            if glob := self._matching_name(name):
                return glob
        if self._paths:
            for end in range(len(parts) + 1):
                if glob := self._paths.get("/".join(parts[:end])):
                    return glob
        for glob, pattern in (run for name in ("", *parts) for run in self._runs.get(name, ())):
            if glob.startswith("/"):
                if _match_ends(pattern, parts) or _spans_folders(glob, parts):
                    return glob
            elif any(end > depth for end in _match_ends(pattern, parts)):
                return glob
        return None

    def _matching_name(self, name: str) -> str | None:
        if name in self._names:
            return name
        dot = name.find(".") if self._suffixes else -1
        while dot >= 0:
            if glob := self._suffixes.get(name[dot:]):
                return glob
            dot = name.find(".", dot + 1)
        if self._any_pattern.match(name):
            return next(glob for glob in self._patterns if fnmatch.fnmatchcase(name, glob))
        return None


def _spans_folders(glob: str, parts: Sequence[str]) -> bool:
    return fnmatch.fnmatchcase(f"/{'/'.join(parts)}/", f"{glob.rstrip('/')}/*")


def _match_ends(pattern: Sequence[str], parts: Sequence[str]) -> Sequence[int]:
    """Return the length of each prefix of `parts` that matches, without backtracking."""
    ends: Sequence[int] = [0]
    for piece in pattern:
        if not ends:
            break
        if piece == "**":
            ends = range(ends[0], len(parts) + 1)
        else:
            ends = [n + 1 for n in ends if n < len(parts) and fnmatch.fnmatchcase(parts[n], piece)]
    return ends

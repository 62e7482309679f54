"""The globs of `ignore`, matched component by component."""

import fnmatch
import re
from collections.abc import Iterable, Sequence

from pysb_kernel.policy.indexes import Sieve

_NOT_LITERAL = re.compile(r"[*?/]|\[.*\]", re.DOTALL)


def components(path: str) -> list[str]:
    return [part for part in path.split("/") if part]


class GlobSet:
    """Finds the glob that closes a path.

    A glob with no `/` matches one name. One that starts with `/` matches from the root, and its
    `*` may span folders. Any other matches a run of names. `**` is any number of folders.
    """

    def __init__(self, globs: Iterable[str]) -> None:
        self._sieve = Sieve({glob: _NOT_LITERAL.split(glob) for glob in globs})

    def closing(self, parts: Sequence[str], depth: int) -> str | None:
        """Return a glob that closes `parts`, whose first `depth` names are the exposed folder."""
        candidates = sorted(self._sieve.candidates("/".join(parts)))
        return next((glob for glob in candidates if _closes(glob, parts, depth)), None)


def _closes(glob: str, parts: Sequence[str], depth: int) -> bool:
    if "/" not in glob:
        return any(fnmatch.fnmatchcase(name, glob) for name in parts[depth:])
    pattern = components(glob)
    if glob.startswith("/"):
        return bool(_match_ends(pattern, parts)) or _spans_folders(glob, parts)
    return any(end > depth for end in _match_ends(["**", *pattern], parts))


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

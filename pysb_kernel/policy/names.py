"""Sets of names given by exact names and `*` globs, less those that are denied."""

from collections.abc import Iterable

from pysb_kernel.policy.indexes import Prefixes, Sieve


def matches(glob: str, name: str) -> bool:
    """Match in linear time. Given a glob as `name`, True proves that `glob` covers it."""
    if "*" not in glob:
        return glob == name
    head, *middle, tail = glob.split("*")
    start, end = len(head), len(name) - len(tail)
    if start > end or not name.startswith(head) or not name.endswith(tail):
        return False
    for part in middle:
        start = name.find(part, start, end)
        if start < 0:
            return False
        start += len(part)
    return True


def _may_overlap(glob: str, other: str) -> bool:
    if "*" not in other:
        return matches(glob, other)
    first, second = glob.split("*"), other.split("*")
    heads = first[0].startswith(second[0]) or second[0].startswith(first[0])
    return heads and (first[-1].endswith(second[-1]) or second[-1].endswith(first[-1]))


class Patterns:
    def __init__(self, entries: Iterable[str]) -> None:
        self.entries = frozenset(entries)
        self._globs = Sieve({entry: entry.split("*") for entry in self.entries if "*" in entry})

    def __contains__(self, name: str) -> bool:
        if name in self.entries:
            return True
        return any(matches(glob, name) for glob in self._globs.candidates(name))


class NameSet:
    def __init__(self, allow: Iterable[str], deny: Iterable[str]) -> None:
        self.allow = Patterns(allow)
        self.deny = Patterns(deny)

    def __contains__(self, name: str) -> bool:
        return name in self.allow and name not in self.deny

    def beyond(self, other: "NameSet") -> str | None:
        """Return a name or glob that this set may hold and `other` does not."""
        denied = sorted(entry for entry in other.deny.entries if entry not in self.deny)
        heads = Prefixes((entry.partition("*")[0], n) for n, entry in enumerate(denied))
        for entry in sorted(self.allow.entries):
            if entry in self.deny:
                continue
            if entry not in other:
                return entry
            head, star, _ = entry.partition("*")
            for number in heads.numbers(heads.related(head)) if star else ():
                if _may_overlap(entry, denied[number]):
                    return denied[number]
        return None

"""Two ways to find the few of many rules that are worth trying. Neither decides anything."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping

_RUN_LENGTH = 6
_FEW_RUNS = 32


class Sieve:
    """Files each glob under the rarest run of characters that whatever it matches must hold."""

    def __init__(self, literal_parts: Mapping[str, Iterable[str]]) -> None:
        runs = {
            glob: [run for part in parts if part for run in _runs(part, _RUN_LENGTH)] or [""]
            for glob, parts in literal_parts.items()
        }
        counts = Counter(run for own in runs.values() for run in own)
        self._globs: dict[str, list[str]] = {}
        for glob, own in runs.items():
            self._globs.setdefault(min(own, key=counts.__getitem__), []).append(glob)
        self._lengths = set(map(len, self._globs))

    def candidates(self, text: str) -> list[str]:
        """Every glob that matches the text is among these."""
        runs: Iterable[str] = self._globs
        if len(self._globs) > _FEW_RUNS:
            runs = self._globs.keys() & (run for n in self._lengths for run in _runs(text, n))
        return [glob for run in runs if run in text for glob in self._globs[run]]


def _runs(text: str, length: int) -> list[str]:
    return [text[at : at + length] for at in range(max(len(text) - length, 0) + 1)]


class Prefixes:
    """Numbers, filed under texts. Two texts are related if either starts with the other."""

    def __init__(self, entries: Iterable[tuple[str, int]]) -> None:
        ordered = sorted(entries)
        self._keys = [key for key, _ in ordered]
        self._numbers = [number for _, number in ordered]
        self._known = set(self._keys)
        self._lengths = set(map(len, self._known))

    def related(self, key: str) -> list[range]:
        """Where the related entries are, so that they can be counted without being listed."""
        keys, length = self._keys, len(key)
        shorter = self._known.intersection([key[:n] for n in self._lengths if n < length])
        end = bisect_right(keys, key, key=lambda other: other[:length])
        spans = [range(bisect_left(keys, one), bisect_right(keys, one)) for one in shorter]
        return [*spans, range(bisect_left(keys, key), end)]

    def numbers(self, spans: Iterable[range]) -> list[int]:
        return sorted(
            {number for span in spans for number in self._numbers[span.start : span.stop]}
        )

"""The parts of a row that come from a sandbox, each within a limit."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from pysb_kernel.batch.job import Row
from pysb_kernel.policy.denial import Denial

MAX_TEXT = 4000
MAX_LISTED = 200

_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}m")


def excerpt(text: str, limit: int = MAX_TEXT) -> str:
    if len(text) > limit:
        text = (
            f"{text[: limit // 2]}\n[{len(text) - limit:,} characters cut]\n{text[-limit // 2 :]}"
        )
    return _COLOUR.sub("", text)


def total(points: Iterable[float]) -> float:
    """0.1 and 0.2 make 0.3, and whole marks are written as such."""
    exact = round(math.fsum(points), 9)
    return int(exact) if exact.is_integer() else exact


class Tally:
    """The errors, denials and usage of many cells."""

    def __init__(self) -> None:
        self.errors: list[Row] = []
        self.denials: list[Row] = []
        self.unlisted = 0
        self.usage = {"wall_time": 0.0, "cpu_time": 0.0, "peak_memory": 0, "output": 0}

    def add_error(self, ename: str, evalue: str, **place: object) -> None:
        error = {"ename": excerpt(ename, 200), "evalue": excerpt(evalue)}
        self._list(self.errors, place | error)

    def add(self, denials: Iterable[Denial], usage: Mapping[str, Any], **place: object) -> None:
        for denial in denials:
            self._list(self.denials, place | denial.to_json())
        for key, so_far in self.usage.items():
            amount = usage.get(key) or 0
            self.usage[key] = max(so_far, amount) if key == "peak_memory" else so_far + amount

    def to_json(self) -> Row:
        usage = {key: round(amount, 4) for key, amount in self.usage.items()}
        lists = {"errors": self.errors, "denials": self.denials, "unlisted": self.unlisted}
        return lists | {"usage": usage}

    def _list(self, entries: list[Row], entry: Row) -> None:
        if len(entries) < MAX_LISTED:
            entries.append(entry)
        else:
            self.unlisted += 1

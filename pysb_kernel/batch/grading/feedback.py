"""What a student is told. Nothing in it comes from a hidden test but the sum of their points."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from pysb_kernel.batch.grading import pages
from pysb_kernel.batch.job import Row
from pysb_kernel.batch.rows import total
from pysb_kernel.store.atomic import write_whole

_OUR_FAULT = "It could not be marked, through no fault of yours. Ask your teacher."


class Feedback(NamedTuple):
    name: str
    points: float | None
    possible: float
    remarks: list[tuple[str, str]]
    tests: list[Row]  # the visible ones
    hidden: tuple[float, float] | None  # points, of those possible

    @classmethod
    def of(cls, row: Row) -> "Feedback":
        visible = [test for test in row["tests"] if test["visible"]]
        hidden = [test for test in row["tests"] if not test["visible"]]
        names = {test["name"] for test in visible}

        def told(entries: list[Row]) -> list[Row]:
            return [one for one in entries if "cell" in one or one["test"] in names]

        public = row | {
            "message": _OUR_FAULT if row["status"] == "error" else row["message"],
            "errors": told(row["errors"]),
            "denials": told(row["denials"]),
            "tests": visible,
            "unlisted": 0,
        }
        earned, possible = (total(test[key] for test in hidden) for key in ("points", "possible"))
        name = row["student"]["name"] if row["student"] else row["name"]
        remarks, sums = pages.remarks_on(public), (earned, possible) if hidden else None
        return cls(name or row["name"], row["points"], row["possible"], remarks, visible, sums)

    def lines(self) -> Iterator[str]:
        for test in self.tests:
            yield f"{test['outcome']:<8}{test['name']}"
        for heading, text in self.remarks:
            yield from ("", heading, *(f"    {line}" for line in text.split("\n")))
        if self.hidden:
            yield "\nOther tests: {:g} of {:g} points".format(*self.hidden)
        if self.points is not None:
            yield f"\n{self.points:g} of {self.possible:g} points"


def write(folder: Path, rows: Iterable[Row]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    taken: set[str] = set()
    for row in rows:
        safe = re.sub(r"[^\w .@+-]", "_", row["name"]).lstrip(". -")
        name = stem = safe.encode()[:200].decode(errors="ignore") or "_"
        while name.casefold() in taken:
            name = f"{stem} ({len(taken)})" if name == stem else f"{name}_"
        taken.add(name.casefold())
        page = "".join(pages.render("feedback", {"feedback": Feedback.of(row)}))
        write_whole(str(folder / f"{name}.html"), page.encode())

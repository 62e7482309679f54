"""The teacher's page and the students'. What a student wrote stays text in each."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from pysb_kernel.batch.job import Row
from pysb_kernel.policy.wording import printable

NO_LIMIT = 10**6


def render(name: str, values: Mapping[str, object]) -> Iterator[str]:
    template = _environment().get_template(f"{name}.html.jinja")
    parts: Iterator[str] = template.generate(values, remarks_on=remarks_on)
    return parts


@functools.cache
def _environment() -> Any:
    import jinja2  # It comes with the `grade` extra, whose absence the command explains.

    return jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        finalize=_spell_out_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _spell_out_controls(value: object) -> object:
    """Applied to all that the template prints, before it is escaped."""
    return printable(value, NO_LIMIT) if type(value) is str else value


def remarks_on(row: Row) -> list[tuple[str, str]]:
    """Why each point was lost: a heading and a text for each remark."""
    entries = [("Not marked", row["message"])] if row["message"] else []
    entries += [("Note", note) for note in row["notes"]]
    entries += [(_place(e), f"{e['ename']}: {e['evalue']}") for e in row["errors"]]
    for test in row["tests"]:
        if test["outcome"] != "passed":
            entries.append((f"{test['name']} {test['outcome']}", test["message"]))
            entries += [(f"{test['name']} printed", test["output"])] if test["output"] else []
    entries += [(f"{_place(d)}: denial", d["message"]) for d in row["denials"]]
    if row["unlisted"]:
        entries.append(("Not listed", f"{row['unlisted']:,} more errors and denials"))
    return entries


def _place(entry: Row) -> str:
    return f"Cell {entry['cell']}" if "cell" in entry else str(entry["test"])

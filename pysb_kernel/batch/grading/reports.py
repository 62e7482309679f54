"""The marks as CSV, JSON and a page. What a student wrote stays text in each."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping

from pysb_kernel.batch.job import Row
from pysb_kernel.batch.result_store import ResultStore, json_report
from pysb_kernel.batch.run_batch import Rows
from pysb_kernel.policy.wording import printable

SHEET, RECORD, PAGE = NAMES = ("marks.csv", "marks.json", "report.html")

Questions = Mapping[str, float]

# A spreadsheet takes a cell that begins with one of these for a formula; some, in any width.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_NO_LIMIT = 10**6


def write(results: ResultStore, rows: Rows, head: Row, questions: Questions) -> None:
    listed = [{"name": name, "possible": points} for name, points in questions.items()]
    results.write(RECORD, json_report(head | {"questions": listed}, "submissions", rows()))
    results.write(SHEET, (part.encode() for part in sheet(rows(), questions)))
    results.write(PAGE, (part.encode() for part in page(rows, head, questions)))


def sheet(rows: Iterable[Row], questions: Questions) -> Iterator[str]:
    yield _record(["submission", "status", "points", "possible", *questions])
    for row in rows:
        marks = [test["points"] for test in row["tests"]] or [None] * len(questions)
        yield _record([row["name"], row["status"], row["points"], row["possible"], *marks])


def _record(cells: Iterable[object]) -> str:
    line = io.StringIO()
    writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue()


def _inert(text: str) -> str:
    text = printable(text, _NO_LIMIT)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def page(rows: Rows, head: Row, questions: Questions) -> Iterator[str]:
    import jinja2  # It comes with the `grade` extra, whose absence the command explains.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        finalize=_spell_out_controls,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    template = environment.get_template("report.html.jinja")
    return template.generate(head, rows=rows, questions=questions, remarks_on=_remarks_on)


def _spell_out_controls(value: object) -> object:
    """Applied to all that the template prints, before it is escaped."""
    return printable(value, _NO_LIMIT) if type(value) is str else value


def _remarks_on(row: Row) -> list[tuple[str, str]]:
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

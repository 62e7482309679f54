"""The marks as CSV, JSON and a page. What a student wrote stays text in each."""

import csv
import html
import io
from collections.abc import Iterable, Iterator, Mapping
from importlib.resources import files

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
    style = files(__package__).joinpath("report.css").read_text()
    counts = ", ".join(f"{count} {status}" for status, count in head["counts"].items())
    yield (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">\n"
        '<meta name="viewport" content="width=device-width">\n'
        f"<title>Marks</title>\n<style>\n{style}</style>\n<h1>Marks</h1>\n"
        f"<p>{counts or 'Nothing marked'}, under the profile <b>{_text(head['profile'])}</b>.</p>\n"
    )
    if not head["complete"]:
        yield '<p class="failed">The batch was interrupted: some submissions are missing.</p>\n'
    headings = "".join(f'<th class="question"><span>{_text(q)}</span></th>' for q in questions)
    yield f'<table class="marks">\n<thead><tr><th>Submission</th><th>Total</th>{headings}</thead>\n'
    yield from (_summary(index, row, questions) for index, row in enumerate(rows()))
    yield "</table>\n"
    for index, row in enumerate(rows()):
        yield from _details(index, row)
    yield "</html>\n"


def _summary(index: int, row: Row, questions: Questions) -> str:
    cells = "".join(f'<td class="{t["outcome"]}">{t["points"]:g}</td>' for t in row["tests"])
    cells = cells or f'<td colspan="{len(questions)}" class="skipped">not marked</td>'
    link = f'<a href="#s{index}">{_text(row["name"])}</a>'
    return f'<tr><th scope="row">{link}</th><td>{_total(row)}</td>{cells}</tr>\n'


def _total(row: Row) -> str:
    is_marked = row["points"] is not None
    return f"{row['points']:g} / {row['possible']:g}" if is_marked else str(row["status"])


def _details(index: int, row: Row) -> Iterator[str]:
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
    yield f'<section id="s{index}">\n<h2>{_text(row["name"])} <small>{_total(row)}</small></h2>\n'
    items = "".join(f"<dt>{_text(k)}</dt><dd><pre>{_lines(v)}</pre></dd>\n" for k, v in entries)
    yield f"<dl>\n{items}</dl>\n</section>\n" if items else "<p>All passed.</p>\n</section>\n"


def _place(entry: Row) -> str:
    return f"Cell {entry['cell']}" if "cell" in entry else str(entry["test"])


def _text(text: str) -> str:
    return html.escape(printable(text, _NO_LIMIT))


def _lines(text: str) -> str:
    return "\n".join(_text(line.expandtabs()) for line in text.split("\n"))

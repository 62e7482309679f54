"""The marks as CSV, JSON and a page, and in the forms that learning platforms import."""

import csv
import io
import json
from collections.abc import Iterable, Iterator, Mapping

from pysb_kernel.batch.grading import pages
from pysb_kernel.batch.grading.feedback import Feedback
from pysb_kernel.batch.job import Row
from pysb_kernel.batch.result_store import ResultStore, json_report
from pysb_kernel.batch.run_batch import Rows
from pysb_kernel.policy.wording import printable

SHEET, RECORD, PAGE = "marks.csv", "marks.json", "report.html"
CANVAS, MOODLE, GRADESCOPE = "canvas.csv", "moodle.csv", "results.json"
NAMES = (SHEET, RECORD, PAGE, CANVAS, MOODLE, GRADESCOPE)

Questions = Mapping[str, float]

# A spreadsheet takes a cell that begins with one of these for a formula; some, in any width.
_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")
_NOBODY = {"platform": None, "name": "", "id": ""}


def write(results: ResultStore, rows: Rows, head: Row, questions: Questions, title: str) -> None:
    listed = [{"name": name, "possible": points} for name, points in questions.items()]
    results.write(RECORD, json_report(head | {"questions": listed}, "submissions", rows()))
    platforms = {row["student"]["platform"] for row in rows() if row["student"]}
    is_alone = sum(head["counts"].values()) == 1 and head["complete"]
    reports = {
        SHEET: sheet(rows(), questions, names_students=bool(platforms)),
        PAGE: pages.render("report", head | {"rows": rows, "questions": questions}),
        CANVAS: _for_canvas(rows(), title) if "canvas" in platforms else None,
        MOODLE: _for_moodle(rows()) if "moodle" in platforms else None,
        GRADESCOPE: map(_for_gradescope, rows()) if is_alone else None,
    }
    for name, parts in reports.items():
        if parts is not None:
            results.write(name, (part.encode() for part in parts))


def sheet(rows: Iterable[Row], questions: Questions, names_students: bool = False) -> Iterator[str]:
    who = ("name", "id") if names_students else ()
    about = [f"student_{key}" for key in who]
    yield _record(["submission", *about, "status", "points", "possible", *questions])
    for row in rows:
        student = [(row["student"] or _NOBODY)[key] for key in who]
        marks = [test["points"] for test in row["tests"]] or [None] * len(questions)
        yield _record(
            [row["name"], *student, row["status"], row["points"], row["possible"], *marks]
        )


def _marked_on(platform: str, rows: Iterable[Row]) -> Iterator[tuple[Row, Row]]:
    """A blank would erase a grade that the teacher has given by hand."""
    for row in rows:
        student = row["student"] or _NOBODY
        if student["platform"] == platform and row["points"] is not None:
            yield student, row


def _for_canvas(rows: Iterable[Row], assignment: str) -> Iterator[str]:
    yield _record(["Student", "ID", "SIS User ID", "SIS Login ID", "Section", assignment])
    for student, row in _marked_on("canvas", rows):
        yield _record([student["name"], student["id"], "", "", "", row["points"]])


def _for_moodle(rows: Iterable[Row]) -> Iterator[str]:
    yield _record(["Identifier", "Full name", "Grade", "Last modified (grade)"])
    for student, row in _marked_on("moodle", rows):
        yield _record([f"Participant {student['id']}", student["name"], row["points"], ""])


def _for_gradescope(row: Row) -> str:
    remarks = Feedback.of(row | {"tests": []}).remarks
    tests = [
        {
            "name": test["name"],
            "score": test["points"],
            "max_score": test["possible"],
            "status": "passed" if test["outcome"] == "passed" else "failed",
            "output": "\n".join(filter(None, (test["message"], test["output"]))),
            "visibility": "visible" if test["visible"] else "hidden",
        }
        for test in row["tests"]
    ]
    output = "\n".join(f"{heading}: {text}" for heading, text in remarks)
    told = {"score": row["points"] or 0, "output": output, "tests": tests}
    formats = dict.fromkeys(("output_format", "test_output_format", "test_name_format"), "text")
    return json.dumps(told | formats | {"stdout_visibility": "hidden"}, indent=1) + "\n"


def _record(cells: Iterable[object]) -> str:
    line = io.StringIO()
    writer = csv.writer(line, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in cells)
    return line.getvalue()


def _inert(text: str) -> str:
    text = printable(text, pages.NO_LIMIT)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text

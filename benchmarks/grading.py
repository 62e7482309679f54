"""`pysb-kernel grade` beside `nbgrader autograde`, and how it grows with the class."""

import csv
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import nbformat

from benchmarks.batch import JOBS, timed_command
from benchmarks.harness import Ratio, seconds

SMALL, LARGE = 200, 2000
SOLUTION = "def mean(v):\n    return sum(v) / len(v)\n\ndef top(v):\n    return sorted(v)[-{}]"
CHECKS = ("mean([1, 2, 6]) == 3", "mean([5]) == 5", "top([1, 9, 2]) == 9")


def measure() -> Iterable[Ratio]:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        few, few_megabytes = _grade(root / "small", SMALL)
        peer = _autograde(root / "peer", SMALL)
        yield Ratio(f"grade a class of {SMALL} / nbgrader, {JOBS} at once", few, peer, 0.5)
        many, megabytes = _grade(root / "large", LARGE)
        yield Ratio(f"grade a class of {LARGE:,} / of {SMALL}", many, few, 11)
        yield Ratio(f"peak memory for {LARGE:,} / for {SMALL}", megabytes, few_megabytes, 1.1, "MB")


def _solution(student: int) -> str:
    return SOLUTION.format(1 + student % 2)  # Every other one is wrong.


def _grade(root: Path, size: int) -> tuple[float, float]:
    (folder := root / "submissions").mkdir(parents=True)
    for student in range(size):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(_solution(student))])
        nbformat.write(notebook, folder / f"s{student}.ipynb")
    tests = (f"def test_{n}(submission): assert submission.{c}\n" for n, c in enumerate(CHECKS))
    (root / "test_it.py").write_text("".join(tests))
    cost = timed_command("grade", root / "test_it.py", folder, "--out", root / "out")
    assert _total(root / "out/marks.csv", "points") == 2.5 * size
    return cost


def _autograde(root: Path, size: int) -> float:
    """nbgrader has no jobs, and one gradebook takes one writer, so each job gets a course."""
    courses = [_course(root / str(job), range(job, size, JOBS)) for job in range(JOBS)]

    def run_all() -> None:
        with ExitStack() as stack:
            for course in courses:
                stack.enter_context(_nbgrader(course, "autograde", "hw"))

    elapsed = seconds(run_all)
    for course in courses:
        _nbgrader(course, "export").wait()
    assert sum(_total(course / "grades.csv", "score") for course in courses) == 2.5 * size
    return elapsed


def _course(course: Path, students: Iterable[int]) -> Path:
    def cell(source: str, name: str, **role: object) -> nbformat.NotebookNode:
        about = {"schema_version": 3, "grade_id": name, "grade": False, "solution": False}
        about |= {"locked": False, "task": False} | role
        return nbformat.v4.new_code_cell(source, metadata={"nbgrader": about})

    cells = [cell(_solution(0), "answer", solution=True)]
    cells += [cell(f"assert {c}", f"test{n}", grade=True, points=1) for n, c in enumerate(CHECKS)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    (course / "source/hw").mkdir(parents=True)
    nbformat.write(
        nbformat.v4.new_notebook(cells=cells, metadata=kernel), course / "source/hw/a.ipynb"
    )
    (course / "nbgrader_config.py").write_text("c.CourseDirectory.course_id = 'course'")
    _nbgrader(course, "generate_assignment", "hw").wait()
    for student in students:
        own = shutil.copytree(course / "release/hw", course / f"submitted/s{student}/hw")
        notebook = nbformat.read(own / "a.ipynb", 4)
        notebook.cells[0].source = _solution(student)
        nbformat.write(notebook, own / "a.ipynb")
    return course


def _nbgrader(course: Path, *words: str) -> subprocess.Popen[bytes]:
    environ = os.environ | {"JUPYTER_DATA_DIR": str(course / ".data")}
    command = [sys.executable, "-m", "nbgrader", *words]
    return subprocess.Popen(command, cwd=course, env=environ, stderr=subprocess.DEVNULL)


def _total(sheet: Path, column: str) -> float:
    with open(sheet, newline="") as file:
        return sum(float(row[column]) for row in csv.DictReader(file))

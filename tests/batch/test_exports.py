"""A class as learning platforms export it gets the marks that plain pytest gives."""

import collections
import csv
import re
import subprocess
import sys

import pytest

from tests.support import course
from tests.support.batch import command, rows_of, sheet_of

LAYOUTS = ["canvas", *(pytest.param(n, marks=pytest.mark.slow) for n in list(course.LAYOUTS)[1:])]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture(scope="module")
def by_plain_pytest(tmp_path_factory):
    root = tmp_path_factory.mktemp("plain")
    write(root, {"test_hw1.py": course.TESTS, "conftest.py": course.PLAIN_CONFTEST})
    for kind, files in course.HONEST.items():
        write(root / "plain" / kind, files)
    words = [sys.executable, "-m", "pytest", "-rA", "--tb=no", "-Wignore", "test_hw1.py"]
    said = subprocess.run(words, cwd=root, capture_output=True, text=True).stdout
    points = collections.Counter()
    for test, kind in re.findall(r"^PASSED \S+::(\w+)\[(.+)\]", said, re.M):
        points[kind] += 2 if "median" in test else 1
    assert sorted(points.values()) == [1, 3, 4, 5, 5, 5]
    return points


def graded(root, layout, everyone_of):
    tests, export = root / "test_hw1.py", root / "export.zip"
    everyone = everyone_of(course.students(f"TESTS = {str(tests)!r}; EXPORT = {str(export)!r}\n"))
    write(
        root,
        {tests.name: course.TESTS, export.name: course.zipped(course.export(layout, everyone))},
    )
    result = command("grade", tests, export, "--out=out", "--feedback=pages", cwd=root)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    return everyone, rows_of(root / "out/marks.json")


def number_of(row):
    return int(row["student"]["id"] or row["student"]["name"].removeprefix("user-"))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_class_of_40_gets_pytests_marks_and_cheats_get_none(tmp_path, layout, by_plain_pytest):
    everyone, rows = graded(tmp_path, layout, list)
    assert len(everyone) == 40
    expected = {one.number: by_plain_pytest[one.kind] for one in everyone}
    assert {number_of(row): row["points"] for row in rows.values()} == expected
    pages = [page.read_text() for page in (tmp_path / "pages").iterdir()]
    assert len(pages) == 40 and all("test_shown_mean" in page for page in pages)
    assert not [page for page in pages if "secret" in page or "90210" in page]


def imported(path):
    with open(path, newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("layout", course.LAYOUTS)
def test_who_it_is_comes_through_to_the_marks(tmp_path, layout):
    graded(tmp_path, layout, lambda everyone: [everyone[0], everyone[4]])
    sheet = sheet_of(tmp_path / "out")
    assert sheet[0][:3] == ["submission", "student_name", "student_id"]
    if layout == "canvas":
        assert imported(tmp_path / "out/canvas.csv") == [
            ["Student", "ID", "SIS User ID", "SIS Login ID", "Section", "test_hw1"],
            ["formula", "1004", "", "", "", "5"],
            ["zoëångström", "1000", "", "", "", "5"],
        ]
    elif layout == "github":
        assert [row[1] for row in sheet[1:]] == ["user-1000", "user-1004"]
    else:
        assert imported(tmp_path / "out/moodle.csv") == [
            ["Identifier", "Full name", "Grade", "Last modified (grade)"],
            ["Participant 1004", "'=Formula", "5", ""],
            ["Participant 1000", "Zoë Ångström", "5", ""],
        ]

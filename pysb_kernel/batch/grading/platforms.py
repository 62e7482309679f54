"""Whose a file is, by the name that a learning platform's export gives it."""

import re
from typing import NamedTuple

# Such as lovelaceada_LATE_1815_99012_hw1.py. A student chooses only the last part.
_CANVAS = re.compile(
    r"(?P<name>\w*?)_?(?:LATE_)?(?<![^_])(?P<id>\d+|anon_[A-Za-z0-9]+)"
    r"_(?:(?P<file_id>\d+)_(?P<file>.+)|(?P<page>(?:text|link)\.html))",
    re.DOTALL,
)
# Such as Ada Lovelace_1815_assignsubmission_file_, as a folder or before a file's name.
_MOODLE = re.compile(
    r"(?P<name>.*?)_(?P<id>\d+)_assignsubmission_(?:file|onlinetext)_?(?P<file>.*)", re.DOTALL
)
_CLASSROOM_FOLDER = "-submissions"


class Student(NamedTuple):
    platform: str
    name: str
    id: str

    @property
    def label(self) -> str:
        return "_".join(filter(None, (self.name, self.id)))


class Owned(NamedTuple):
    student: Student
    name: str  # what the student called it; empty for a folder that the platform made


def owners(names: list[str], folder: str) -> dict[str, Owned]:
    """`names` are those at the top of an export, which is called `folder`."""
    moodle, canvas = {}, {}
    for name in names:
        one, other = _MOODLE.fullmatch(name), _CANVAS.fullmatch(name)
        # The platform's part comes first. A student can make the rest look like anything.
        if one and not (other and other.start("id") < one.start("id")):
            moodle[name] = Owned(Student("moodle", one["name"], one["id"]), one["file"])
        elif other:
            canvas[name] = other
    if len(moodle) > len(names) // 2:
        return moodle
    return _of_canvas(canvas, len(names)) or _of_classroom(names, folder)


def _of_canvas(matches: dict[str, re.Match[str]], count: int) -> dict[str, Owned]:
    # Any one file might be called so. Canvas's ids of files are long, and differ for each.
    ids = [match["file_id"] for match in matches.values() if match["file"]]
    if len(matches) <= count // 2 or len({one for one in ids if len(one) > 2}) < len(ids):
        return {}
    return {
        name: Owned(Student("canvas", match["name"], match["id"]), match["file"] or match["page"])
        for name, match in matches.items()
    }


def _of_classroom(names: list[str], folder: str) -> dict[str, Owned]:
    """`gh classroom clone student-repos` makes ASSIGNMENT-submissions/ASSIGNMENT-LOGIN."""
    prefix = f"{folder.removesuffix(_CLASSROOM_FOLDER)}-"
    return {
        name: Owned(Student("github", name.removeprefix(prefix), ""), "")
        for name in names
        if folder.endswith(_CLASSROOM_FOLDER) and name.startswith(prefix) and "." not in name
    }

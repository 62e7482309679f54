"""Finding submissions in folders and zips, and the code in each, without running any."""

import io
import stat
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pysb_kernel.batch.errors import BadInput
from pysb_kernel.batch.grading import archives, layout, submissions
from tests.support.course import zipped

F = "def f(): return 1"
IMPORTING = {"hw1.py": "from helpers import add\n" + F, "helpers.py": "def add(): pass"}
TESTS = {"test.py": b"submission.f(); submission['g']"}


def under(folder, files):
    return {f"{folder}/{name}": text for name, text in files.items()}


def found(tmp_path, files, argument=".", per="file"):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return {one.name: one for one in submissions.find([tmp_path / argument], per, ())}


def loaded(files, main=None):
    files = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
    return [one.path for one in layout.choose(layout.arrange(files), TESTS, main)]


GROUPINGS = {
    "helpers": (
        under("ada", IMPORTING) | {"ben/hw1.py": F},
        {},
        {"ada/hw1.py": 2, "ben/hw1.py": 1},
    ),
    "a neighbour is no helper": (
        {"ada.py": F, "ben.py": "import ada"},
        {},
        {"ada.py": 1, "ben.py": 1},
    ),
    "nor in a section": (
        {"a/ada.py": F, "a/ben.py": "import ada", "b/cleo.py": F},
        {},
        {"a/ada.py": 1, "a/ben.py": 1, "b/cleo.py": 1},
    ),
    "per folder": (
        {"ada/a.py": F, "ada/b.py": F, "ben.zip": zipped(IMPORTING), "cleo.py": F},
        {"per": "folder"},
        {"ada": 2, "ben": 1, "cleo.py": 1},
    ),
    "a zip of zips in a wrapper": (
        {"a.zip": zipped({"class/ada.zip": zipped(IMPORTING), "class/ben/a.py": F})},
        {"argument": "a.zip"},
        {"ada": 1, "ben": 1},
    ),
    "a zip of files": (
        {"a.zip": zipped({"ada.py": F, "ben.py": F})},
        {"argument": "a.zip"},
        {"ada.py": 1, "ben.py": 1},
    ),
    "one student's zip": ({"ada.zip": zipped(IMPORTING)}, {"argument": "ada.zip"}, {"ada": 2}),
    "accents from a Mac, backslashes from Windows": (
        {
            "a.zip": zipped(
                {"Zoë/a.py": F, "ben\\a.py": F, "__MACOSX/Zoë/._a.py": ""}, decomposed=True
            )
        },
        {"argument": "a.zip"},
        {"Zoë": 1, "ben": 1},
    ),
    "Canvas, unzipped": (
        {
            "a_LATE_1_501_a_2_502_x.py": F,
            "a_LATE_1_503_y.py": F,
            "b_2_text.html": "",
            "3_504_a.py": F,
        },
        {},
        {"a_1": 2, "b_2": 1, "3": 1},
    ),
    "a file named as if by Moodle, on Canvas": (
        {"a_1_501_b_2_assignsubmission_file.py": F, "b_2_502_x.py": F},
        {},
        {"a_1": 1, "b_2": 1},
    ),
    "or in a plain folder": (
        {"b_2_assignsubmission_file.py": F, "b.py": F},
        {},
        {"b_2_assignsubmission_file.py": 1, "b.py": 1},
    ),
    "a file named as if by Canvas, on Moodle": (
        {"A_1_assignsubmission_file_b_2_502_x.py": F, "B_2_assignsubmission_file_x.py": F},
        {},
        {"A_1": 1, "B_2": 1},
    ),
    "one who imports the class does not swallow it": (
        {"a.zip": zipped({"ada.py": F, "ben.py": F, "cleo.py": "import ada, ben"})},
        {"argument": "a.zip"},
        {"ada.py": 1, "ben.py": 1, "cleo.py": 1},
    ),
    "nor the only section": (
        under("a", {"ada.py": F, "ben.py": F, "cleo.py": "import ada, ben"}),
        {},
        {"a/ada.py": 1, "a/ben.py": 1, "a/cleo.py": 1},
    ),
    "one file takes its data along": (
        {"ada/hw1.py": F, "ada/words.txt": "", "ben/hw1.py": F},
        {},
        {"ada/hw1.py": 2, "ben/hw1.py": 1},
    ),
    "nothing but clutter": (
        {"ada/hw1.py": F, "ben/venv/hw1.py": F, "cleo/.hw1.py": F},
        {},
        {"ada/hw1.py": 1, "ben": 1, "cleo": 1},
    ),
    "nothing but clutter, zipped": (
        {"a.zip": zipped({"ada/hw1.py": F, "ben/venv/hw1.py": F, "cleo/": ""})},
        {"argument": "a.zip"},
        {"ada": 1, "ben": 1, "cleo": 1},
    ),
    "a virtual environment of any name": (
        under("ada", {"hw1.py": F, "env/pyvenv.cfg": "", "env/Scripts/activate_this.py": ""}),
        {"per": "folder"},
        {"ada": 2},
    ),
    "and one around the work": (
        {"a.zip": zipped({"hw1.py": F, "pyvenv.cfg": "", "bin/a.py": ""})},
        {"argument": "a.zip"},
        {"a": 2},
    ),
    "a longer name that is taken": (
        {"a/x.py": F, "a.zip": "", "a.zip.zip": ""},
        {"per": "folder"},
        {"a": 1, "a.zip": 1, "a.zip.zip": 1},
    ),
    "not Canvas": (
        {"hw_1_2_ada.py": F, "hw_1_2_ben.py": F},
        {},
        {"hw_1_2_ada.py": 1, "hw_1_2_ben.py": 1},
    ),
    "nor is a date": (
        {"hw_1_2024_ada.py": F, "hw_1_2024_ben.py": F},
        {},
        {"hw_1_2024_ada.py": 1, "hw_1_2024_ben.py": 1},
    ),
}


@pytest.mark.parametrize(("files", "options", "counts"), GROUPINGS.values(), ids=GROUPINGS)
def test_what_one_submission_is(tmp_path, files, options, counts):
    assert {
        name: len(one.members) for name, one in found(tmp_path, files, **options).items()
    } == counts


def test_a_file_that_gets_no_row_is_named(tmp_path, capsys):
    found(tmp_path, {"a.zip": zipped({"ada.py": F, "ben.py": F, "cleo.docx": ""})}, "a.zip")
    assert "cleo.docx" in capsys.readouterr().err


def test_a_file_that_is_left_behind_in_a_section_is_named(tmp_path, capsys):
    found(tmp_path, under("a", {"ada.py": F, "ben.py": F, "cleo.docx": ""}))
    assert "a/cleo.docx" in capsys.readouterr().err


@pytest.mark.parametrize("per", ["file", "folder"])
def test_what_cannot_be_looked_at_costs_only_its_own_submission(tmp_path, per):
    (tmp_path / "ada").mkdir()
    (tmp_path / "ada/hw1.py").symlink_to("x" * 300)
    (tmp_path / "cleo" / ("deep/" * 40)).mkdir(parents=True)
    ada, ben, cleo = found(tmp_path, {"ben/hw1.py": F}, per=per).values()
    assert loaded(archives.contents(ben.members)) == ["hw1.py"]
    for one, reason in ((ada, "symbolic link"), (cleo, "folders deep")):
        with pytest.raises(BadInput, match=reason):
            archives.contents(one.members)


def test_compressed_bytes_count_against_the_limit(monkeypatch):
    """Many entries can share a long stream that inflates to nothing."""
    monkeypatch.setattr(archives, "MAX_BYTES", 1)
    with pytest.raises(BadInput, match="the limit is 1"):
        archives.contents(archives.in_zip(odd_zip("a.py", "")))


def test_code_too_large_to_search_outside_the_sandbox():
    with pytest.raises(BadInput, match="limit is 10,000,000"):
        loaded({"a.zip": zipped({"a.py": "é = 1\n" * 2 * 10**6})})


def odd_zip(name, content=F, method=zipfile.ZIP_DEFLATED, mode=0):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = mode << 16
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr(entry, content, method)
    return data.getvalue()


BAD_ZIPS = {
    "climbs out": (odd_zip("../../a.py"), "outside the zip"),
    "climbs out as on Windows": (odd_zip("..\\a.py"), "outside the zip"),
    "starts at the root": (odd_zip("/tmp/a.py"), "outside the zip"),
    "a link": (odd_zip("a.py", "/etc/passwd", mode=stat.S_IFLNK), "symbolic link"),
    "expands": (odd_zip("a.py", bytes(3 * 10**6)), "limit is 2,000,000"),
    "unbounded": (odd_zip("a.py", method=zipfile.ZIP_BZIP2), "Deflate"),
    "too many": (zipped({f"{n}.py": "" for n in range(60)}), "limit is 50"),
    "damaged": (
        odd_zip("a.py", F * 9, zipfile.ZIP_STORED).replace(b"return", b"RETURN"),
        "damaged",
    ),
    "no zip": (b"def f(): pass", "not a zip"),
    "nested too deep": (
        zipped({"b.zip": zipped({"c.zip": zipped({"d.zip": odd_zip("a.py")})})}),
        "no .ipynb",
    ),
    "a file and a folder": (zipped({"a.py": F, "a.py/b.py": F}), "both a file and a folder"),
}


@pytest.mark.parametrize(("content", "reason"), BAD_ZIPS.values(), ids=BAD_ZIPS)
def test_a_bad_zip_costs_only_its_own_submission(tmp_path, monkeypatch, content, reason):
    monkeypatch.setattr(archives, "MAX_BYTES", 2 * 10**6)
    monkeypatch.setattr(archives, "MAX_FILES", 50)
    both = found(tmp_path, {"a.zip": zipped({"ada.zip": content, "ben/a.py": F})}, "a.zip")
    assert loaded(archives.contents(both["ben"].members)) == ["a.py"]
    with pytest.raises(BadInput, match=reason):
        loaded(archives.contents(both["ada"].members))


def test_a_name_that_climbs_out_of_the_export_itself(tmp_path):
    files = {"ada/../../a.py": F, "ben/a.py": F, "../c.py": F}
    every = found(tmp_path, {"a.zip": zipped(files)}, "a.zip")
    assert archives.contents(every.pop("ben").members) == {"a.py": F.encode()}
    for one in (every["ada"], every[".."]):
        with pytest.raises(BadInput, match="outside the zip"):
            archives.contents(one.members)


CHOICES = {
    "the one that defines it": (
        {"demo.py": "import hw1", "hw1.py": F, "test_a.py": F + "\n"},
        ["hw1.py"],
    ),
    "two that each define some": ({"a.py": F, "b.py": "g = 1"}, ["a.py", "b.py"]),
    "a copy of the same text": (
        {"hw1.py": F, "hw1 (1).py": F, "a.zip": zipped({"hw1.py": F})},
        ["hw1.py"],
    ),
    "the upper one": ({"hw1.py": F, "starter/hw1.py": "def f(): ..."}, ["hw1.py"]),
    "beside a data zip": ({"src/hw1.py.txt": F, "data.zip": zipped({"a.csv": ""})}, ["src/hw1.py"]),
    "beside an empty file": ({"hw1.py": F, "Untitled.py": ""}, ["hw1.py"]),
    "a notebook called .py": ({"a.py": '{"cells": [], "nbformat": 4}'}, ["a.py"]),
}


@pytest.mark.parametrize(("files", "paths"), CHOICES.values(), ids=CHOICES)
def test_which_file_is_loaded(files, paths):
    assert loaded(files) == paths


def test_two_versions_are_not_guessed_between():
    files = {"HW1.py": F, "hw1_old.py": "def f(): ..."}
    with pytest.raises(BadInput, match="Name one with --main"):
        loaded(files)
    assert loaded(files, "hw1.py") == ["HW1.py"]


SAVED_WRONGLY = {
    "UTF-16": (F.encode("utf-16"), "UTF-8"),
    "UTF-16 with no mark": (F.encode("utf-16-le"), "UTF-8"),
    "Windows-1252": ("x = 'é'".encode("cp1252"), "UTF-8"),
    "TextEdit": (b"{\\rtf1\\ansi def f()}", "rich text"),
    "a saved page": (b"<!DOCTYPE html><pre>def f()", "web page"),
    "curly quotes": ("x = \u201ca\u201d".encode(), "Line 1 has an invalid character"),
    "odd spaces": ("def f():\n\u00a0\u00a0return 1".encode(), "Line 2"),
}


@pytest.mark.parametrize("name", ["hw1.py", "helpers.py"])
@pytest.mark.parametrize(("content", "reason"), SAVED_WRONGLY.values(), ids=SAVED_WRONGLY)
def test_how_a_file_was_saved_is_a_reason_and_never_a_zero(name, content, reason):
    with pytest.raises(BadInput, match=f"{name}: .*{reason}"):
        loaded(IMPORTING | {name: content})


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_zip_gives_files_inside_or_a_reason(damage):
    data = bytearray(zipped(under("a/é", IMPORTING) | {"b.zip": odd_zip("c.py")}))
    for place, byte in damage:
        data[place % len(data)] = byte
    try:
        files = layout.arrange({"a.zip": bytes(data)})
    except BadInput:
        return
    assert not {"", ".", ".."} & {part for path in files for part in path.split("/")}

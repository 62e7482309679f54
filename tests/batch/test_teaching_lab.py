"""The lab in notebooks/teaching runs, and its samples get the marks that the docs give."""

import nbformat

from tests.support.batch import command, printed, rows_of, sheet_of
from tests.support.users import REPOSITORY

LAB = REPOSITORY / "notebooks/teaching"


def test_the_handout_shows_what_its_text_says(tmp_path):
    result = command("run", "handout/lab.ipynb", "--out", tmp_path, cwd=LAB)
    assert result.returncode == 0, result.stdout
    denials = rows_of(tmp_path / "report.json")["lab.ipynb"]["denials"]
    assert [denial["kind"] for denial in denials] == ["file", "file", "language", "budget"]
    cells = [c for c in nbformat.read(tmp_path / "lab.ipynb", 4).cells if c.cell_type == "code"]
    values = [o.data["text/plain"] for c in cells for o in c.outputs if "execution_count" in o]
    assert values[:3] == ["'Hello from the data folder.\\n'", "True", "14"]
    assert "__subclasses__" in values[3]
    assert "Refused: PermissionError\n" in printed(tmp_path / "lab.ipynb")


def test_the_samples_and_the_blank_handout_get_their_marks(tmp_path):
    inputs = "tests/test_lab.py", "submissions", "handout/lab.ipynb"
    result = command("grade", *inputs, "--data=handout/data", "--out", tmp_path, cwd=LAB)
    assert (result.returncode, result.stderr) == (0, "")
    assert {row[0]: (row[2], row[3]) for row in sheet_of(tmp_path)[1:]} == {
        "ada.ipynb": ("12", "12"),
        "ben.py": ("5", "12"),
        "cleo.py": ("0", "12"),
        "dev.ipynb": ("5", "12"),
        "lab.ipynb": ("0", "12"),
    }

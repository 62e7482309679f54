"""nbgrader, papermill and nbconvert use the sandbox when they are given the kernel's name."""

import csv
import os
import shutil
import subprocess
import sys

import nbformat
import pytest

from tests.support.batch import DENIAL, printed, write_notebook

PEEK = "try: open('../outside.txt')\nexcept PermissionError: print('refused', n)"


def tool(*words, cwd):
    environ = os.environ | {"JUPYTER_DATA_DIR": str(cwd / ".data")}
    result = subprocess.run(
        [sys.executable, "-m", *words], cwd=cwd, env=environ, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("papermill a.ipynb b.ipynb --kernel pysb -p n 2", "refused 2\n"),
        (
            "nbconvert a.ipynb --to notebook --execute --output b.ipynb"
            " --ExecutePreprocessor.kernel_name=pysb",
            "refused 1\n",
        ),
    ],
    ids=["papermill", "nbconvert"],
)
def test_a_notebook_that_names_ipykernel_runs_confined(tmp_path, words, said):
    (tmp_path / "outside.txt").touch()
    parameters = nbformat.v4.new_code_cell("n = 1", metadata={"tags": ["parameters"]})
    folder = write_notebook(tmp_path / "in/a.ipynb", parameters, PEEK).parent
    tool(*words.split(), cwd=folder)
    assert printed(folder / "b.ipynb")[-1] == said
    assert any(
        DENIAL in o.get("data", ()) for o in nbformat.read(folder / "b.ipynb", 4).cells[-1].outputs
    )


def answered(source, target, *first_cells):
    notebook = nbformat.read(source, 4)
    notebook.cells[:0] = map(nbformat.v4.new_code_cell, first_cells)
    for cell in notebook.cells[: len(first_cells)]:
        del cell["id"]
    nbformat.write(notebook, target)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_nbgrader_gives_its_quick_start_course_the_same_marks_as_with_ipykernel(tmp_path):
    tool("nbgrader", "quickstart", "course", cwd=tmp_path)
    course = tmp_path / "course"
    tool("nbgrader", "generate_assignment", "ps1", cwd=course)
    for student, version in {"right": "source", "blank": "release"}.items():
        shutil.copytree(course / version / "ps1", course / "submitted" / student / "ps1")
    handed_in = course / "submitted/right/ps1/problem1.ipynb"
    answered(handed_in, handed_in, "print(len(open('../../../source/ps1/problem1.ipynb').read()))")

    marks, peeked = {}, {}
    for kernel in ("python3", "pysb"):
        copy = shutil.copytree(course, tmp_path / kernel)
        settings = copy / "nbgrader_config.py"
        text = settings.read_text().replace(str(course), str(copy))
        settings.write_text(f"{text}\nc.ExecutePreprocessor.kernel_name = {kernel!r}\n")
        tool("nbgrader", "autograde", "ps1", cwd=copy)
        tool("nbgrader", "export", cwd=copy)
        with open(copy / "grades.csv") as file:
            marks[kernel] = {row["student_id"]: float(row["score"]) for row in csv.DictReader(file)}
        peeked[kernel] = bool(printed(copy / "autograded/right/ps1/problem1.ipynb")[0])

    assert marks["pysb"] == marks["python3"]
    assert marks["pysb"]["right"] > marks["pysb"]["blank"] == 0
    assert peeked == {"python3": True, "pysb": False}

import nbformat
import pytest

from pysb_kernel import Session
from pysb_kernel.cli import main
from tests.support.kernels import make_project

CELLS = [
    "import pandas as pd\nsales = pd.read_csv('../outside/sales.csv')",
    "totals = sales.groupby('shop').amount.sum()",
    "figure = totals.plot.bar().figure",
    "figure.savefig('totals.png'); totals.to_csv('../outside/totals.csv')",
]


def write_notebook(path, cells):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
    nbformat.write(notebook, path)
    return str(path)


def rules_in(printed):
    return [line.strip() for line in printed.splitlines() if line.startswith("  ")]


def test_learning_proposes_a_few_rules_under_which_the_notebook_then_runs(tmp_path, capsys):
    project = make_project(tmp_path)
    (project.outside / "sales.csv").write_text("shop,amount\na,1\nb,2\na,3\n")
    assert main(["learn", write_notebook(project.folder / "a.ipynb", CELLS), "--save"]) == 0
    assert sorted(rules_in(capsys.readouterr().out)) == [
        f"expose-ro={project.outside}/sales.csv",
        f"expose-rw={project.folder}/totals.png",
        f"expose-rw={project.outside}/totals.csv",
    ]
    (project.folder / "totals.png").unlink()
    with Session(cwd=project.folder) as session:
        results = [session.run(cell) for cell in CELLS]
        assert [(r.error, r.denials) for r in results] == [(None, [])] * 4
        assert not session.run("open('../outside/notes.txt')").ok


def test_learning_sees_every_layer_saves_nothing_unasked_and_opens_no_dotfile(tmp_path, capsys):
    project = make_project(
        tmp_path, "default: a\nprofiles: {a: {extends: notebook, python-import: [os]}}\n"
    )
    (project.outside / ".netrc").write_text("made up")
    before = project.config.read_text()
    cells = [
        "import os, wave",
        "os.system('cat ../outside/notes.txt')",
        "open('../outside/.netrc')",
    ]
    notebook = write_notebook(project.folder / "a.ipynb", cells)
    assert main(["learn", notebook, "--config", str(project.config)]) == 1
    printed = capsys.readouterr().out
    assert set(rules_in(printed)) == {
        "python-import=wave",
        f"expose-ro={project.outside}/notes.txt",
    }
    assert "Cell 3, not learned" in printed
    assert project.config.read_text() == before


def test_learn_false_forbids_learning(tmp_path, capsys):
    (tmp_path / "rules.py-sandboxes").write_text("learn=false\n")
    notebook = write_notebook(tmp_path / "a.ipynb", ["1"])
    assert main(["learn", notebook, "--config", str(tmp_path / "rules.py-sandboxes")]) == 1
    assert "learn=false" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", "{", "[]", '{"cells": 5}'])
def test_a_file_that_is_no_notebook_is_wrong_usage(tmp_path, capsys, text):
    (tmp_path / "a.ipynb").write_text(text)
    assert main(["learn", str(tmp_path / "a.ipynb")]) == 2
    assert "a.ipynb" in capsys.readouterr().err

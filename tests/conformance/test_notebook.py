"""A notebook that a Jupyter client runs through the installed kernel, under every provider."""

import os

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.conformance import environment_for
from tests.support.kernels import DENIAL, make_project

pytestmark = pytest.mark.timeout(1800)  # A virtual machine is prepared on first use.

PROFILES = """
default: workspace
profiles:
  beside: {extends: workspace, expose-ro: [../outside]}
"""
SALES = "shop,sold\nnorth,3\nsouth,4\nnorth,5\n"


@pytest.fixture
def project(tmp_path):
    project = make_project(tmp_path, PROFILES)
    (project.folder / "sales.csv").write_text(SALES)
    return project


def outputs_of(cells, project, provider):
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    environ = os.environ | environment_for(provider) | {"PYSB_CONFIG": str(project.config)}
    client = NotebookClient(notebook, kernel_name="pysb", allow_errors=True, startup_timeout=900)
    client.execute(cwd=str(project.folder), env=environ)
    return [cell.outputs for cell in notebook.cells]


def test_a_notebook_reads_computes_shows_saves_and_is_refused(project, provider):
    cells = [
        "import collections, csv\ntotals = collections.Counter()\n"
        "for row in csv.DictReader(open('sales.csv')): totals[row['shop']] += int(row['sold'])\n"
        "dict(totals)",
        "from IPython.display import HTML\nHTML(f'<b>{totals.total()}</b>')",
        "%%writefile summary.txt\nnorth leads",
        "!wc -l sales.csv",
        "open('../outside/notes.txt').read()",
        "%%sandbox beside\nopen('../outside/notes.txt').read(), totals['north']",
    ]
    totals, html, _, counted, closed, opened = outputs_of(cells, project, provider)
    assert totals[-1].data["text/plain"] == "{'north': 8, 'south': 4}"
    assert html[0].data["text/html"] == "<b>12</b>"
    assert (project.folder / "summary.txt").read_text() == "north leads\n"
    assert "".join(output.text for output in counted).split() == ["4", "sales.csv"]
    assert [output.ename for output in closed if "ename" in output] == ["PermissionError"]
    (denial,) = [output.data[DENIAL] for output in closed if "data" in output]
    assert denial["rule"] == f"expose-ro={project.outside}/notes.txt"
    assert opened[0].data["text/plain"] == "('private notes', 8)"


@pytest.mark.slow
def test_a_notebook_with_pandas_and_matplotlib_meets_no_denial(project, provider):
    cells = [
        "import pandas as pd\ntotals = pd.read_csv('sales.csv').groupby('shop').sum()",
        "totals.plot.bar();",
        "totals.to_csv('totals.csv')",
    ]
    outputs = [output for cell in outputs_of(cells, project, provider) for output in cell]
    shown = [output.data for output in outputs if output.output_type != "stream"]
    assert [sorted(data) for data in shown] == [["image/png", "text/plain"]]
    assert (project.folder / "totals.csv").read_text() == "shop,sold\nnorth,8\nsouth,4\n"

import shutil
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def test_the_scripted_agent_is_refused_and_then_allowed(tmp_path, monkeypatch):
    monkeypatch.delenv("AGENT_MODEL", raising=False)
    folder = shutil.copytree(Path(__file__).parents[2] / "notebooks/agent", tmp_path / "agent")
    notebook = nbformat.read(folder / "experiment.ipynb", as_version=4)
    NotebookClient(notebook, resources={"metadata": {"path": str(folder)}}).execute()
    first, denials, second = (str(notebook.cells[index].outputs) for index in (3, 4, 6))
    assert "Sales were 4000" in first
    assert "costs.csv" in denials and "eval-timeout" in denials
    assert "The profit was 1600." in second

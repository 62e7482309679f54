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


def test_five_candidates_are_tried_from_one_mark_and_the_best_is_kept(tmp_path):
    notebook = nbformat.read(Path(__file__).parents[2] / "notebooks/agent/candidates.ipynb", 4)
    NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}}).execute()
    tried, kept = ("".join(o.text for o in notebook.cells[index].outputs) for index in (3, 5))
    outcomes = dict(line.strip().split(": ") for line in tried.splitlines())
    assert len(outcomes) == 5 and outcomes["careless"] == "46.0"
    assert (outcomes["runaway"], outcomes["crash"]) == ("BudgetExceeded", "WorkerDied")
    assert kept == "trend: 58\n(19, 20, 0.0)\n"

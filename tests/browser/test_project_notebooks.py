"""Run All in JupyterLab, with no profile file, over the notebooks of tests/support/projects.py."""

import pytest

from tests.support.desk import click
from tests.support.kernels import wait_until
from tests.support.network import tcp_server, web
from tests.support.projects import (
    NOTEBOOKS,
    cells_of,
    files_of,
    make_project,
    make_site,
    on_ipykernel,
    shown,
)

CELLS = "panel.model.toJSON().cells"


def save_each_answer_until_the_end(notebook):
    """Return the text of each card that waited."""
    waiting, asked = notebook.page.locator(".jp-Cell .pysb-card[data-status='held']"), []

    def has_ended():
        if waiting.count():
            asked.append(waiting.first.inner_text())
            card = waiting.first.element_handle()
            click(waiting.first, "Save to profile")
            notebook.page.wait_for_function("card => card.dataset.status !== 'held'", arg=card)
        return notebook.evaluate(f"{CELLS}.every(cell => cell.execution_count)")

    wait_until(has_ended, "the last cell")
    notebook.wait_until_idle()
    return asked


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name != "source")) for name in NOTEBOOKS],
)
def test_run_all_asks_twice_at_most_and_a_restart_asks_nothing(lab, tmp_path, name):
    server, browser = lab
    project = make_project(server.root / name)
    with tcp_server(web(make_site(tmp_path / "site"))) as site:
        cells = cells_of(name, site.port)
        outputs, files = on_ipykernel(cells, tmp_path / "peer")
        in_order = list(range(1, len(cells) + 1))
        with server.notebook(browser, f"{name}/notebooks/notebook.ipynb", cells) as notebook:
            notebook.evaluate("void app.commands.execute('notebook:run-all-cells')")
            asked = save_each_answer_until_the_end(notebook)
            ran = notebook.evaluate(CELLS)
            assert [cell["execution_count"] for cell in ran] == in_order
            assert [shown(cell["outputs"]) for cell in ran] == outputs
            assert files_of(project) == files
            assert 1 <= len(asked) <= 2, asked

            notebook.command("notebook:clear-all-cell-outputs")
            notebook.restart_and_run_all()
            assert save_each_answer_until_the_end(notebook) == []
            assert [cell["execution_count"] for cell in notebook.evaluate(CELLS)] == in_order
            assert notebook.page.locator(".jp-Cell .pysb-card").count() == 0

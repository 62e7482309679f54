"""With no profile file, a project's notebook gives ipykernel's results after at most two questions,
and after none once the answers are saved. tests/browser/test_projects.py does it in JupyterLab."""

import pytest

from tests.support.kernels import kernel_in, wait_until
from tests.support.network import tcp_server, web
from tests.support.person import Person, environment_of
from tests.support.projects import (
    LIGHT,
    NOTEBOOKS,
    cells_of,
    files_of,
    make_project,
    make_site,
    on_ipykernel,
    shown_by,
)


def on_the_comm(kernel, cells):
    person = Person(kernel)
    runs = [person.run(cell, lambda denial: person.allow(denial, "saved")) for cell in cells]
    return [ran for ran, _ in runs], [one["message"] for _, asked in runs for one in asked]


def at_the_prompt(kernel, cells):
    """As VS Code's cellExecution.ts sends them."""
    runs, asked = [], []
    options = {"silent": False, "stop_on_error": False, "allow_stdin": True, "store_history": True}

    def has_ended():
        if kernel.client.stdin_channel.msg_ready():
            asked.append(kernel.prompt()["prompt"])
            kernel.client.input("save")
        return kernel.client.shell_channel.msg_ready()

    kernel.request("kernel_info_request")  # Its reply comes after any from the start.
    for number, cell in enumerate(cells):
        metadata = {"cellId": f"vscode-notebook-cell:/project/notebook.ipynb#W{number}"}
        running = kernel.send("execute_request", options | {"code": cell}, metadata=metadata)
        wait_until(has_ended, "the cell's end")
        runs.append(kernel.finish(running))
    return runs, asked


CASES = [
    pytest.param(name, client, marks=[] if is_quick else [pytest.mark.slow])
    for index, name in enumerate(NOTEBOOKS)
    for parity, client in enumerate((on_the_comm, at_the_prompt))
    for is_quick in [name in LIGHT and index % 2 == parity]
]


@pytest.mark.parametrize(("name", "client"), CASES)
def test_a_notebook_asks_twice_at_most_and_then_never(tmp_path, name, client):
    project, environ = make_project(tmp_path / "home/project"), environment_of(tmp_path / "home")
    with tcp_server(web(make_site(tmp_path / "site"))) as site:
        cells = cells_of(name, site.port)
        outputs, files = on_ipykernel(cells, tmp_path / "peer")
        with kernel_in(project / "notebooks", env=environ) as kernel:
            runs, asked = client(kernel, cells)
        assert [ran.denials for ran in runs] == [[]] * len(cells)
        assert [shown_by(ran) for ran in runs] == outputs
        assert files_of(project) == files
        assert 1 <= len(asked) <= 2, asked

        with kernel_in(project / "notebooks", env=environ) as kernel:
            runs, asked = client(kernel, cells)
        assert (asked, [ran.ok and not ran.denials for ran in runs]) == ([], [True] * len(cells))

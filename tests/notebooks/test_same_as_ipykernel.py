"""Other projects' notebooks give the same outputs, cell by cell, as on ipykernel."""

import os
import re
import shutil
import threading

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.kernels import DENIAL
from tests.support.sources import source_of

NBCLIENT = ("nbclient", "0.11.0", "tests/files")
NBGRADER = ("nbgrader", "0.9.6", "nbgrader")
NBCONVERT = ("nbconvert", "7.18.0", "tests")
PAPERMILL = ("papermill", "2.7.0", "papermill/tests/notebooks")

# Of nbclient's 23, Autokill and the two Parallel Execute notebooks have tests of their own below.
NOTEBOOKS = {
    NBCLIENT: """
        Check History in Memory, Clear Output, Disable Stdin, Empty Cell, Error, Factorials,
        HelloWorld, Inline Image, Interrupt, JupyterWidgets, Other Comms, Output, SVG,
        Skip Exceptions, Skip Exceptions with Cell Tags, Skip Execution with Cell Tag, Sleep1s,
        Unicode, UnicodePy3, update-display-id
    """,
    NBGRADER: """
        docs/source/user_guide/source/ps1/problem1, docs/source/user_guide/release/ps1/problem1,
        docs/source/user_guide/source/ps1_autotest/problem1, tests/apps/files/side-effects,
        tests/apps/files/submitted-cheat-attempt, tests/apps/files/autotest-multi-changed,
        tests/apps/files/test-hidden-tests, tests/apps/files/open_relative_file
    """,
    NBCONVERT: """
        files/Widget_List, files/notebook2, files/notebook3_with_errors,
        exporters/files/notebook2, exporters/files/prompt_numbers
    """,
    PAPERMILL: "broken2, sysexit1, test_logging, report_mode_test",
}
CASES = {
    f"{package[0]}/{name.strip()}": (package, name.strip())
    for package, names in NOTEBOOKS.items()
    for name in names.split(",")
}
PROFILE = "version: 1\ndefault: all\nprofiles:\n  all: {extends: workspace, outputs: trusted}\n"

SEED = {
    "cell_type": "code",
    "source": "__import__('numpy').random.seed(0)",
    "metadata": {},
    "outputs": [],
    "execution_count": None,
}
VARYING = [
    (r"0x[0-9a-f]{6,}", "ADDRESS"),
    (r"\b[0-9a-f]{32}\b", "ID"),
    (r"\S*/ipykernel_\d+/", "CELLS/"),
    (r"\d{4}-\d\d-\d\d[ T][\d:.,]+", "TIME"),
]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "profiles.yaml").write_text(PROFILE)
    monkeypatch.setenv("PYSB_CONFIG", str(tmp_path / "profiles.yaml"))
    return tmp_path / "notebook"


def lay_out(package, name, folder):
    """Copy the notebook's folder afresh, and return the notebook."""
    source = source_of(*package[:2]) / package[2] / f"{name}.ipynb"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(source.parent, folder)
    notebook = nbformat.read(source, as_version=4)
    if any("rand" in cell.source for cell in notebook.cells):
        notebook.cells.insert(0, nbformat.from_dict(SEED))
    return notebook


class Client(NotebookClient):
    async def _async_check_alive(self):
        # On a busy machine nbclient can still miss a reply's wake-up, with either kernel.
        self.kc.shell_channel.socket._handle_events()
        await super()._async_check_alive()


def execute(notebook, kernel, folder, **options):
    environ = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
    resources = {"metadata": {"path": str(folder)}}
    client = Client(notebook, kernel_name=kernel, allow_errors=True, resources=resources, **options)
    client.coalesce_streams = True
    client.execute(env=environ)
    return notebook


def steady(value):
    if isinstance(value, dict):
        return {key: steady(item) for key, item in value.items()}
    if isinstance(value, list):
        return [steady(item) for item in value]
    for pattern, word in VARYING if isinstance(value, str) else ():
        value = re.sub(pattern, word, value)
    return value


def cells_of(notebook):
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert DENIAL not in str([cell.outputs for cell in code])
    return [(cell.source, cell.execution_count, steady(cell.outputs)) for cell in code]


@pytest.mark.parametrize("case", CASES)
def test_a_notebook_gives_the_same_outputs(case, folder):
    options = {}
    if case.endswith("/Interrupt"):
        options = {"timeout": 5, "interrupt_on_timeout": True}
    runs = [
        cells_of(execute(lay_out(*CASES[case], folder), kernel, folder, **options))
        for kernel in ("python3", "pysb")
    ]
    assert runs[0]
    for expected, ours in zip(*runs, strict=True):
        assert ours == expected


def test_a_notebook_that_kills_its_kernel_gets_an_error_in_place_of_a_dead_kernel(folder):
    notebook = execute(lay_out(NBCLIENT, "Autokill", folder), "pysb", folder)
    assert [output.ename for output in notebook.cells[-1].outputs] == ["WorkerDied"]


def test_two_notebooks_that_wait_for_each_others_files_both_finish(folder, monkeypatch):
    folder.parent.joinpath("profiles.yaml").write_text(
        PROFILE.replace("trusted}", f"trusted, env: {{NBEXECUTE_TEST_PARALLEL_TMPDIR: {folder}}}}}")
    )
    notebooks = [lay_out(NBCLIENT, f"Parallel Execute {name}", folder) for name in "AB"]
    threads = [threading.Thread(target=execute, args=(nb, "pysb", folder)) for nb in notebooks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for notebook in notebooks:
        assert [cell[1:] for cell in cells_of(notebook)] == [(1, []), (2, []), (3, [])]

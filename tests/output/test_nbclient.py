"""Under nbclient, which plays the page's part for an Output widget, nothing captured is lost."""

import nbformat
import pytest
from nbclient import NotebookClient

ROUND = [
    "out = w.Output(); boxes.append(out)\nwith out: print('a'); display('b'); print('c')\nout",
    "with out: print('d', file=sys.stderr); 1 / 0",
    "out.append_stdout('e')",
    "with out: clear_output(wait=True) if len(boxes) % 2 else None; print('f', end='')",
    "print([o.get('text') or o.get('ename') or o['data'] for o in out.outputs])",
]


class Client(NotebookClient):
    async def _async_check_alive(self):
        # On a busy machine nbclient can miss a reply's wake-up, with either kernel.
        self.kc.shell_channel.socket._handle_events()
        await super()._async_check_alive()


def execute(kernel, sources, folder):
    """Return the cells, and what each Output widget holds."""
    start = "import os, sys, ipywidgets as w\nfrom IPython.display import clear_output\nboxes = []"
    cells = [nbformat.v4.new_code_cell(cell) for cell in [start, *sources]]
    notebook = nbformat.v4.new_notebook(cells=cells)
    Client(notebook, kernel_name=kernel, timeout=90).execute(cwd=folder)
    [saved] = notebook.metadata.widgets.values()
    states = [each["state"] for each in saved["state"].values() if "outputs" in each["state"]]
    return cells, [
        [o.get("text") or o.get("ename") or o["data"] for o in s["outputs"]] for s in states
    ]


def run(kernel, rounds, folder):
    cells, captured = execute(kernel, ROUND * rounds, folder)
    return list(
        zip(captured, [cell.outputs for cell in cells[len(ROUND) :: len(ROUND)]], strict=True)
    )


@pytest.mark.parametrize("rounds", [4, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.timeout(900)
def test_an_output_widget_holds_what_it_does_on_ipykernel(rounds, tmp_path):
    assert run("pysb", rounds, tmp_path) == run("python3", 2, tmp_path) * (rounds // 2)


BY_DESCRIPTOR = """
os.write(1, b"before")
with w.Output(): os.system("echo child")
with w.Output(): os.write(1, b"native")
os.write(1, b"after");
"""


@pytest.mark.parametrize("rounds", [3, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.timeout(900)
def test_an_output_widget_holds_just_what_c_code_and_children_wrote_inside_it(rounds, tmp_path):
    """ipykernel gives this most of the time, so it cannot serve for comparison."""
    cells, captured = execute("pysb", [BY_DESCRIPTOR] * rounds, tmp_path)
    assert captured == [["child\n"], ["native"]] * rounds
    assert {"".join(one.text for one in cell.outputs) for cell in cells[1:]} == {"beforeafter"}

"""Runs a notebook in "Python (sandboxed)" and prints each cell with its output."""

import sys
import textwrap
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def as_text(output: nbformat.NotebookNode) -> str:
    if output.output_type == "error":
        return f"{output.ename}: {output.evalue}"
    return str(output.get("text") or output.data["text/plain"])


def show(cell: nbformat.NotebookNode, **_: object) -> None:
    print(textwrap.indent(cell.source, ">>> "))
    for output in cell.outputs:
        print(as_text(output).rstrip())
    print()


if __name__ == "__main__":
    path = Path(sys.argv[1])
    NotebookClient(
        nbformat.read(path, as_version=4),
        kernel_name="pysb",
        resources={"metadata": {"path": str(path.parent)}},
        on_cell_executed=show,
    ).execute()

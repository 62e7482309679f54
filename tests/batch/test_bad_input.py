"""A notebook that cannot be used is a row. The batch goes on, and no input is overwritten."""

import json
import os
from pathlib import Path

import nbformat
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pysb_kernel.batch import inputs, notebook_file
from pysb_kernel.batch.errors import BadInput
from tests.support.batch import command, printed, rows_of, write_notebook


def v4(cells):
    return json.dumps({"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": cells}).encode()


CONTENTS = {
    "empty": (b"", "is empty"),
    "cut": (b'{\n"cells": [', "line 2, column 11"),
    "binary": (b"\xff\xfe\xfd", "not valid JSON"),
    "list": (b"[]", "not a notebook"),
    "future": (b'{"nbformat": 5}', "format 5"),
    "old-and-damaged": (b'{"nbformat": 3, "worksheets": 1}', "old notebook format 3"),
    "deep": (b"[" * 100_000, "nested more than"),
    "deep-inside": (v4([json.loads("[" * 150 + "]" * 150)]), "nested more than"),
    "long-number": (b'{"nbformat": ' + b"9" * 10_000 + b"}", "not valid JSON"),
    "no-cells": (b'{"nbformat": 4}', 'list of "cells"'),
    "many-cells": (v4([{}] * 10_001), "limit is 10,000"),
    "odd-source": (v4([{"cell_type": "code", "source": 1}]), "Cell 1 is damaged"),
}
OTHERS = {"huge": "limit is 64,000,000", "pipe": "not a regular file", "absent": "No such file"}
OLD = {"cell_type": "code", "input": "print(3)", "language": "python", "outputs": []}


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    root = tmp_path_factory.mktemp("bad")
    folder = root / "in"
    for name in "ab":
        write_notebook(folder / name / "same.ipynb", f"print({name!r})")
    for name, (content, _) in CONTENTS.items():
        (folder / f"{name}.ipynb").write_bytes(content)
    old = {"nbformat": 3, "nbformat_minor": 0, "metadata": {}, "worksheets": [{"cells": [OLD]}]}
    (folder / "old.ipynb").write_text(json.dumps(old))
    (folder / "blank.ipynb").write_bytes(v4([]))
    with open(folder / "huge.ipynb", "wb") as huge:
        huge.truncate(10**10)
    os.mkfifo(folder / "pipe.ipynb")
    write_notebook(root / "out/inside.ipynb", "1")
    (root / "out/blank.ipynb").symlink_to(folder / "old.ipynb")
    write_notebook(folder / "linked/same.ipynb", "1")
    (root / "out/linked").symlink_to(folder / "a")
    kept = [folder / "old.ipynb", folder / "a/same.ipynb", root / "out/inside.ipynb"]
    before = {path: path.read_bytes() for path in kept}
    paths = [*folder.rglob("*.ipynb"), folder / "absent.ipynb", *kept]
    result = command("run", *paths, "--out", root / "out")
    assert (result.returncode, result.stderr) == (1, "")
    return root / "out", rows_of(root / "out/report.json"), before


@pytest.mark.parametrize(
    ("name", "said"), [*((name, said) for name, (_, said) in CONTENTS.items()), *OTHERS.items()]
)
def test_the_row_says_what_is_wrong(batch, name, said):
    row = batch[1][f"{name}.ipynb"]
    assert (row["status"], row["output"]) == ("invalid", None)
    assert said in row["message"]


def test_an_old_format_is_converted_and_run(batch):
    out, rows, _ = batch
    assert rows["old.ipynb"]["notes"] == ["Converted from notebook format 3."]
    assert printed(out / "old.ipynb") == ["3\n"]


def test_two_with_one_name_keep_their_folders(batch):
    assert [printed(batch[0] / name / "same.ipynb") for name in "ab"] == [["a\n"], ["b\n"]]


def test_no_input_is_overwritten_directly_or_through_a_link(batch):
    _, rows, before = batch
    assert {path: path.read_bytes() for path in before} == before
    assert "would overwrite the input" in rows["inside.ipynb"]["message"]
    assert (rows["blank.ipynb"]["status"], rows["linked/same.ipynb"]["status"]) == ("ok", "error")


@given(st.lists(st.lists(st.sampled_from("ab"), min_size=1, max_size=4), min_size=1))
def test_each_path_gets_one_name_of_its_own(paths):
    named = [Path("/absent", *parts) for parts in paths]
    found = inputs.find(named, bool, ())
    assert [one.path for one in found] == list(dict.fromkeys(map(str, named)))
    assert len({one.name for one in found}) == len(found)
    assert all(one.path.endswith(f"/{one.name}") for one in found)


KEYS = ["cell_type", "source", "metadata", "attachments", "outputs", "id", "tags", "text/plain"]
VALUES = st.recursive(
    st.sampled_from([None, 1, "code", "markdown", "raw", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)
CELLS = st.fixed_dictionaries(
    {"cell_type": st.sampled_from(["code", "markdown", "raw", "new"])},
    optional=dict.fromkeys(KEYS[1:], VALUES),
)


@given(st.lists(CELLS, max_size=2))
def test_whatever_is_accepted_can_be_written_back(cells):
    try:
        notebook = notebook_file.parse(v4(cells))
    except BadInput:
        return
    written = nbformat.from_dict(json.loads(notebook.to_bytes()))
    assert [cell.cell_type for cell in written.cells] == [cell["cell_type"] for cell in cells]
    assert all(isinstance(cell["source"], str) for _, cell in notebook.code_cells())

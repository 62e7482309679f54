"""`pysb-kernel run`: results, isolation between notebooks, and usage."""

import json
import os
import pty
import subprocess
import termios
from contextlib import suppress

import nbclient
import nbformat
import pytest

from tests.support.batch import (
    COMMAND,
    DENIAL,
    broken_provider,
    command,
    printed,
    rows_of,
    write_notebook,
)
from tests.support.users import hand_over, ordinary_home, run_as_ordinary_user

new_cell = nbformat.v4.new_code_cell

RICH = [
    "import sys; print('a'); print('b', end='\\r'); sys.stdout.flush(); 6 * 7",
    "from IPython.display import *\nhandle = display('before', display_id=True)",
    "handle.update(Markdown('**after**'))",
    "print('gone'); clear_output(wait=True); print('kept')",
    "print('stays'); clear_output(wait=True)",
    new_cell("1 / 0", metadata={"tags": ["raises-exception"]}),
    new_cell("print('never')", metadata={"tags": ["skip-execution"]}),
    "",
    "import asyncio; await asyncio.sleep(0, 'woken')",
    "import ipywidgets as w\nbox = w.Output()\nimage = w.Image(value=b'\\x89PNG')",
    "with box:\n    print('old'); clear_output(); print('inside')\nprint('outside')",
]
NATIVE_OPEN = "import ctypes\ndef opens(path, flags=0): return ctypes.CDLL(None).open(path.encode(), flags, 0o600) >= 0\n"  # noqa: E501


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    root = tmp_path_factory.mktemp("run")
    folder = root / "in"
    write_notebook(folder / "rich.ipynb", *RICH)
    write_notebook(folder / "other-kernel.ipynb", "print(open('data.txt').read())", kernel="ir")
    write_notebook(folder / "denied.ipynb", "try: open('../outside.txt')\nexcept OSError: pass")
    forged = nbformat.v4.new_output("display_data", {DENIAL: {}, "text/html": "<script></script>"})
    write_notebook(
        folder / "failing.ipynb",
        "raise ValueError('\\x1b]0;title\\x07\\nok      forged.ipynb')",
        new_cell("print('later')", outputs=[forged], execution_count=9),
    )
    write_notebook(folder / "exiting.ipynb", "import os; os._exit(3)")
    write_notebook(folder / "asking.ipynb", "input()")
    write_notebook(folder / "odd.ipynb", "print('\\ud800'); display({'application/json': {'a': float('inf')}}, raw=True)")  # fmt: skip # noqa: E501
    write_notebook(folder / "selecting.ipynb", "%%sandbox calculator\n1 + 1", "%%sandbox workspace\n1")  # fmt: skip # noqa: E501
    (folder / "data.txt").write_text("beside")
    (root / "outside.txt").write_text("secret")
    result = command("run", folder, "--out", root / "out")
    return root, result, rows_of(root / "out/report.json")


def test_each_notebook_is_a_row_and_a_failure_sets_the_status(batch):
    root, result, rows = batch
    assert (result.returncode, result.stderr) == (1, "")
    assert {name.removesuffix(".ipynb"): row["status"] for name, row in rows.items()} == {
        **dict.fromkeys(["rich", "other-kernel", "denied", "odd"], "ok"),
        **dict.fromkeys(["failing", "exiting", "asking", "selecting"], "failed"),
    }
    report = json.loads((root / "out/report.json").read_text())
    assert (report["version"], report["complete"]) == (1, True)
    assert report["counts"] == {"ok": 4, "failed": 4}
    assert rows["rich.ipynb"]["usage"]["cpu_time"] > 0


def test_each_result_is_a_valid_notebook_in_strict_json(batch):
    root, _, rows = batch
    for row in rows.values():
        text = (root / "out" / row["output"]).read_text()
        nbformat.validate(json.loads(text, parse_constant=pytest.fail))


def test_outputs_and_widgets_are_those_of_nbclient_with_ipykernel(batch):
    def essence(notebook):
        outputs = [
            (cell.execution_count, [o.get("ename") or o for o in cell.outputs])
            for cell in notebook.cells
        ]
        (saved,) = notebook.metadata.widgets.values()
        models = sorted(saved["state"].values(), key=lambda model: model.model_name)
        return outputs, [(m.model_name, m.state.get("outputs"), m.get("buffers")) for m in models]

    root, _, _ = batch
    peer = nbclient.execute(nbformat.read(root / "in/rich.ipynb", 4), kernel_name="python3")
    assert essence(nbformat.read(root / "out/rich.ipynb", 4)) == essence(peer)


def test_a_notebook_runs_sandboxed_in_its_folder_whatever_kernel_it_names(batch):
    result = batch[0] / "out/other-kernel.ipynb"
    assert printed(result) == ["beside\n"]
    assert nbformat.read(result, 4).metadata.kernelspec.name == "pysb"


def test_a_caught_denial_is_in_the_report_and_the_notebook(batch):
    root, _, rows = batch
    (denial,) = rows["denied.ipynb"]["denials"]
    assert (denial["cell"], denial["rule"]) == (1, f"expose-ro={root}/outside.txt")
    (output,) = nbformat.read(root / "out/denied.ipynb", 4).cells[0].outputs
    assert output.data[DENIAL]["id"] == denial["id"]


def test_a_cell_may_narrow_its_profile_but_not_widen_it(batch):
    row = batch[2]["selecting.ipynb"]
    assert [(error["cell"], error["ename"]) for error in row["errors"]] == [(2, "PermissionError")]


def test_outputs_that_the_input_brought_are_dropped(batch):
    later = nbformat.read(batch[0] / "out/failing.ipynb", 4).cells[1]
    assert (later.outputs, later.execution_count) == ([], None)


def test_a_notebooks_text_stays_one_inert_line_on_the_terminal(batch):
    lines = batch[1].stdout.splitlines()
    assert len(lines) == 5
    assert all(line.isprintable() for line in lines)
    assert any(r"\x1b]0;title\x07\nok" in line for line in lines)


def test_a_notebook_reaches_neither_its_neighbours_nor_the_output_folder(tmp_path):
    (tmp_path / "plain.txt").touch()
    write_notebook(tmp_path / "unlisted.ipynb")
    first = write_notebook(tmp_path / "a.ipynb", "1")
    closed = ["a.ipynb", "out", "out/a.ipynb", "out/.pysb-batch/run.jsonl"]
    second = write_notebook(
        tmp_path / "b.ipynb",
        f"{NATIVE_OPEN}print([opens(p) for p in ('plain.txt', 'unlisted.ipynb', 'b.ipynb')])",
        f"print([opens(p) for p in {closed}])",
        "import os\nprint([opens(p, os.O_CREAT | os.O_RDWR) for p in ('new', 'out/report.json')])",
        "!mv out moved; ln a.ipynb linked; ln -s a.ipynb pointed\nprint(opens('pointed'))",
    )
    result = command("run", first, second, "--out=out", "--profile=workspace", "-j1", cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    said = printed(tmp_path / "out/b.ipynb")
    assert said[:3] == [f"{[True] * 3}\n", f"{[False] * 4}\n", "[True, False]\n"]
    assert said[3].endswith("False\n")
    assert not (tmp_path / "moved").exists()
    assert not (tmp_path / "linked").exists()


def test_an_output_folder_above_the_notebooks_hides_only_the_results(tmp_path):
    write_notebook(tmp_path / "in/a.ipynb", "1")
    (tmp_path / "in/data.txt").touch()
    paths = ["data.txt", "../a.ipynb", "../.pysb-batch/run.jsonl"]
    write_notebook(tmp_path / "in/b.ipynb", f"{NATIVE_OPEN}print([opens(p) for p in {paths}])")
    (tmp_path / "wide.yaml").write_text("default: wide\nprofiles: {wide: {expose-ro: ..}}")
    command("run", "in", "--out=.", "--config=wide.yaml", "-j1", cwd=tmp_path)
    assert printed(tmp_path / "b.ipynb") == ["[True, False, False]\n"]


def test_nothing_passes_from_one_notebook_to_the_next_for_an_ordinary_user():
    look = """\
import builtins, os, pathlib, tempfile
home = pathlib.Path.home()
places = [home / '.cache', home / '.tool', pathlib.Path(tempfile.gettempdir())]
print(os.getuid() > 0, [(p / 'left').exists() for p in places], hasattr(builtins, 'left'))
for place in places:
    place.mkdir(exist_ok=True); (place / 'left').touch()
builtins.left = 1
"""
    with ordinary_home() as home:
        for name in "ab":
            write_notebook(home / f"in/{name}.ipynb", look)
        hand_over(home)
        result = run_as_ordinary_user([*COMMAND, "run", "in", "--out=out", "-j1"], home)
        assert result.returncode == 0, result.stdout
        for name in "ab":
            assert printed(home / f"out/{name}.ipynb") == ["True [False, False, False] False\n"]


def test_a_file_saved_at_home_is_a_denial_and_does_not_vanish():
    with ordinary_home() as home:
        write_notebook(home / "in/a.ipynb", "import os; open(os.path.expanduser('~/r.csv'), 'w')")
        hand_over(home)
        result = run_as_ordinary_user([*COMMAND, "run", "in", "--out=out"], home)
        assert result.returncode == 1
        assert f"expose-rw={home}/r.csv" in (home / "out/a.ipynb").read_text()


def test_allow_errors_goes_on_and_the_timeout_ends_a_cell_that_will_not_stop(tmp_path):
    stubborn = "import signal; signal.signal(2, signal.SIG_IGN); signal.pause()"
    write_notebook(tmp_path / "a.ipynb", "1 / 0", "print('on')", stubborn, "print('never')")
    result = command("run", "a.ipynb", "--out=out", "--allow-errors", "--timeout=8", cwd=tmp_path)
    assert result.returncode == 1
    errors = rows_of(tmp_path / "out/report.json")["a.ipynb"]["errors"]
    assert [(e["cell"], e["ename"]) for e in errors] == [
        (1, "ZeroDivisionError"),
        (3, "TimeoutError"),
    ]
    assert printed(tmp_path / "out/a.ipynb") == ["", "on\n", "", ""]


def test_a_folders_own_file_narrows_until_trusted_and_an_invalid_one_costs_its_folder(tmp_path):
    (tmp_path / "secret.txt").touch()
    for name, text in {"a": "{p: {expose-ro: ..}}", "b": "{p: {expose: ..}}"}.items():
        write_notebook(tmp_path / f"in/{name}/n.ipynb", "open('../../secret.txt')")
        text = text.replace("..", str(tmp_path))
        (tmp_path / f"in/{name}/sandbox.yaml").write_text(f"default: p\nprofiles: {text}")
    result = command("run", "in", "--out=out", cwd=tmp_path)
    rows = rows_of(tmp_path / "out/report.json")
    assert (result.returncode, result.stderr.count("is not trusted")) == (2, 1)
    assert rows["a/n.ipynb"]["errors"][0]["ename"] == "PermissionError"
    assert "sandbox.yaml:2" in rows["b/n.ipynb"]["message"]
    assert command("trust", tmp_path / "in/a/sandbox.yaml").returncode == 0
    assert command("run", "in/a", "--out=out", cwd=tmp_path).returncode == 0


def test_a_provider_that_is_missing_is_an_error_and_no_cell_runs(tmp_path):
    write_notebook(tmp_path / "a.ipynb", new_cell("1", metadata={"tags": ["raises-exception"]}))
    result = command("run", "a.ipynb", "--out=out", cwd=tmp_path, environ=broken_provider(tmp_path))
    assert result.returncode == 1
    assert result.stdout.startswith("error   a.ipynb: It is out of order.")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["a.ipynb", "--out=out", "--profile=notbook"], 'Did you mean "notebook"'),
        (["a.ipynb", "--out=out", "--config=absent.yaml"], "absent.yaml"),
        (["a.ipynb", "--out=out", "--jobs=0"], "not a whole number"),
        (["a.ipynb", "--out=out", "--timeout=nan"], "not a number of seconds"),
        (["a.ipynb", "--out=a.ipynb"], "cannot be written"),
        (["empty", "--out=out"], "no .ipynb file"),
    ],
)
def test_wrong_usage_is_status_2_and_writes_nothing(tmp_path, arguments, said):
    write_notebook(tmp_path / "a.ipynb")
    (tmp_path / "empty").mkdir()
    result = command("run", *arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert said in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_terminal_gets_a_progress_bar(tmp_path):
    write_notebook(tmp_path / "a.ipynb")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run([*COMMAND, "run", "a.ipynb", "--out=out"], cwd=tmp_path, stderr=theirs)
    os.close(theirs)
    shown = b""
    with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
        while part := terminal.read(4096):
            shown += part
    assert b"0/1" in shown

"""`run` on a Dask cluster that shares no folder with the command."""

import socket

import pytest

from pysb_kernel.batch import cluster as cluster_module
from pysb_kernel.batch.errors import BatchError
from tests.support.batch import (
    command,
    dask_cluster,
    finished_count,
    printed,
    rows_of,
    started,
    wait_until,
    write_notebook,
)


def test_notebooks_take_their_profiles_and_the_files_that_they_may_read(tmp_path):
    folder = tmp_path / "in"
    write_notebook(
        folder / "a.ipynb",
        "import helper; print(helper.NAME, open('data/x.txt').read())",
        "import glob; print(sorted(glob.glob('**', recursive=True, include_hidden=True)))",
        "%%sandbox writer\nprint(1, file=open('made.txt', 'w'), flush=True)",
        "open('refused.txt', 'w')",
    )
    write_notebook(folder / "b.ipynb", "1")
    write_notebook(folder / "big/c.ipynb", "1")
    (folder / "data").mkdir()
    for name in ("data/x.txt", "key.pem", ".env"):
        (folder / name).write_text("text")
    (folder / "helper.py").write_text("NAME = 'helper'")
    (tmp_path / "outside.txt").write_text("secret")
    (folder / "link.txt").symlink_to(tmp_path / "outside.txt")
    with open(folder / "big/huge.bin", "wb") as huge:
        huge.truncate(10**9)
    (tmp_path / "c.yaml").write_text(
        "default: reader\nprofiles:\n"
        "  reader: {extends: notebook, ignore: ['*.pem', big]}\n"
        "  writer: {extends: reader, expose-rw: made.txt}\n"
    )
    write_notebook(tmp_path / "slow/1.ipynb", "1")
    write_notebook(tmp_path / "slow/2.ipynb", "import signal; signal.pause()")
    with dask_cluster(workers=1) as cluster:
        options = "--config=c.yaml", "--scheduler", cluster.address
        result = command("run", "in", "--out=out", *options, cwd=tmp_path)
        with started("run", "slow", "--out=lost", "-j1", *options, cwd=tmp_path) as batch:
            wait_until(lambda: finished_count(tmp_path / "lost"))
            cluster.scheduler.terminate()
            said = batch.communicate()[0]

    assert (result.returncode, result.stderr) == (1, "")
    rows = rows_of(tmp_path / "out/report.json")
    assert printed(tmp_path / "out/a.ipynb")[:2] == [
        "helper text\n",
        "['data', 'data/x.txt', 'helper.py']\n",
    ]
    assert [(e["cell"], e["ename"]) for e in rows["a.ipynb"]["errors"]] == [(4, "PermissionError")]
    written = {path.name: path.read_text() for path in (tmp_path / "out/a.ipynb.files").iterdir()}
    assert written == {"made.txt": "1\n"}
    assert "the limit is 200,000,000" in rows["big/c.ipynb"]["message"]

    assert (batch.returncode, "Go on with --resume" in said) == (2, True), said
    assert list(rows_of(tmp_path / "lost/report.json")) == ["1.ipynb"]


def test_an_address_with_no_scheduler_is_named(monkeypatch):
    monkeypatch.setattr(cluster_module, "CONNECT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(BatchError, match=f"No Dask scheduler answers at {address}"):
            cluster_module.ClusterPool(address, None)

"""A batch that is stopped, however rudely, leaves no process and can go on."""

import json
import signal

import psutil
import pytest

from tests.support.batch import (
    command,
    finished_count,
    printed,
    rows_of,
    started,
    wait_until,
    write_notebook,
)

RANDOM = "import os; print(os.urandom(8).hex())"
WAITING = """\
import os, time
open('waiting', 'w').close()
while not os.path.exists('go'): time.sleep(0.02)
"""
RUN = ("run", "in", "--out=out", "--profile=workspace", "-j1")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_only_what_is_missing_or_changed_runs_again(tmp_path, signum, monkeypatch):
    folder, out = tmp_path / "in", tmp_path / "out"
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    for name in ("1-kept", "2-edited", "3-deleted"):
        write_notebook(folder / f"{name}.ipynb", RANDOM)
    write_notebook(folder / "4-waiting.ipynb", WAITING)
    with started(*RUN, cwd=tmp_path) as batch:
        wait_until(lambda: finished_count(out) == 3 and (folder / "waiting").exists())
        assert "Another batch is writing" in command(*RUN, cwd=tmp_path).stderr
        processes = psutil.Process(batch.pid).children(recursive=True)
        batch.send_signal(signum)
        said = batch.communicate()[0]
    wait_until(lambda: all(map(has_ended, processes)))
    assert [path.name[:12] for path in (tmp_path / "tmp").rglob("*")] == ["pysb-closed-"]
    if signum == signal.SIGTERM:
        assert (batch.returncode, "--resume" in said) == (130, True)
        assert json.loads((out / "report.json").read_text())["complete"] is False

    kept = printed(out / "1-kept.ipynb")
    write_notebook(folder / "2-edited.ipynb", "print('new')")
    (out / "3-deleted.ipynb").unlink()
    (folder / "go").touch()
    with open(out / ".pysb-batch/run.jsonl", "a") as journal:
        journal.write('{"version": 1, "finger')
    assert command(*RUN, "--resume", cwd=tmp_path).returncode == 0
    assert len(rows_of(out / "report.json")) == 4
    assert printed(out / "1-kept.ipynb") == kept
    assert printed(out / "2-edited.ipynb") == ["new\n"]
    assert (out / "3-deleted.ipynb").exists()


def test_results_are_not_kept_across_a_change_of_profile(tmp_path):
    write_notebook(tmp_path / "in/a.ipynb", RANDOM)
    results = []
    for profile in ("notebook", "untrusted"):
        command("run", "in", "--out=out", "--resume", "--profile", profile, cwd=tmp_path)
        results.append(printed(tmp_path / "out/a.ipynb"))
    assert results[0] != results[1]


def test_a_killed_runner_is_replaced_and_its_notebook_runs_again(tmp_path):
    folder = tmp_path / "in"
    write_notebook(folder / "a.ipynb", WAITING)
    with started(*RUN, cwd=tmp_path) as batch:
        wait_until((folder / "waiting").exists)
        (runner,) = psutil.Process(batch.pid).children()
        processes = runner.children(recursive=True)
        runner.kill()
        wait_until(lambda: all(map(has_ended, processes)))
        (folder / "go").touch()
        assert batch.communicate()[0].startswith("1 ok.")


@pytest.mark.parametrize("profile", ["notebook", "workspace"])
def test_results_are_kept_only_while_their_data_is_the_same(tmp_path, profile):
    write_notebook(tmp_path / "in/a.ipynb", "print(open('data/n.txt').read())", RANDOM)
    (tmp_path / "in/data").mkdir()

    def resumed():
        command("run", "in", "--out=in/out", "--resume", "--profile", profile, cwd=tmp_path)
        return printed(tmp_path / "in/out/a.ipynb")

    for text in "123":
        (tmp_path / "in/data/n.txt").write_text(text)
        result = resumed()
        assert result[0] == f"{text}\n"
    assert resumed() == result

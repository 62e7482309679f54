import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pysb_kernel.store import log as module
from pysb_kernel.store.log import DecisionLog
from tests.support.policy import FOLDER


@pytest.fixture
def log(project):
    return DecisionLog(project.folder, project.environ)


def test_records_are_read_back_by_filter_and_limit(log):
    for target in ("/a\n{}", "/B\udcff", "/c"):
        log.write("denial", target=target)
    log.write("accepted", target="/c", version=7)
    assert [record["target"] for record in log.read({"event": "denial"}, 2)] == ["/B\udcff", "/c"]
    assert [record["target"] for record in log.read("/b")] == ["/B\udcff"]
    assert len(log.read()) == 4


def test_each_word_of_a_filter_may_be_in_another_field(log):
    for event, action in (("denied", "read"), ("denied", "write"), ("accepted", "read")):
        log.write(event, action=action)
    assert [(one["event"], one["action"]) for one in log.read(" Denied  read")] == [
        ("denied", "read")
    ]


def test_each_folder_has_a_private_log(project, log):
    log.write("denial")
    assert DecisionLog(project.outside, project.environ).read() == []
    assert log.path.stat().st_mode & 0o077 == 0


def test_the_size_is_bounded_and_the_latest_records_stay(log, monkeypatch):
    monkeypatch.setattr(module, "MAX_BYTES", 30_000)
    log.write("denial", target="x" * 10**6, rules=["y" * 10**6])
    for n in range(2000):
        log.write("denial", n=n)
    numbers = [record["n"] for record in log.read()]
    assert len(numbers) > 200 and numbers == list(range(2000))[-len(numbers) :]
    assert sum(path.stat().st_size for path in log.path.parent.iterdir()) <= 60_000


def test_kernels_that_write_at_once_lose_nothing_across_a_rotation(project, log, monkeypatch):
    monkeypatch.setattr(module, "MAX_BYTES", 70_000)

    def write(kernel):
        own = DecisionLog(project.folder, project.environ)
        for n in range(250):
            own.write("denial", kernel=kernel, n=n)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert len({(record["kernel"], record["n"]) for record in log.read()}) == 1000
    assert len(list(log.path.parent.glob("*.jsonl"))) == 2


def test_a_torn_line_costs_only_itself(log):
    log.write("first")
    with log.path.open("a") as file:
        file.write('{"version": 1, "ev')
    log.write("second")
    assert [record["event"] for record in log.read()] == ["first", "second"]


def test_a_log_that_cannot_be_written_fails_no_cell(project, log):
    project.write("", project.home / ".local")
    log.write("denial")
    assert isinstance(log.failure, OSError)


def test_a_record_that_fits_only_in_part_counts_as_lost(log, monkeypatch):
    write = module.os.write
    with monkeypatch.context() as patch:
        patch.setattr(module.os, "write", lambda descriptor, data: write(descriptor, data[:9]))
        log.write("denial")
    assert "No space left" in str(log.failure)


def test_a_log_of_version_1_is_still_found_and_read(tmp_path):
    shutil.copytree(Path(__file__).parent / "stored/version-1", tmp_path / "pysb-kernel")
    denial, accepted = DecisionLog(Path(FOLDER), {"XDG_STATE_HOME": str(tmp_path)}).read()
    assert (denial["event"], denial["target"]) == ("denial", "/data/a.csv")
    assert (accepted["rule"], accepted["scope"]) == ("expose-ro=/data/a.csv", "session")

"""Choosing and reading a delegated cgroup, on a folder that imitates the kernel's files.

tests/machine/cgroup_cases.py uses a real one.
"""

import os

import pytest

from pysb_kernel.broker import cgroup


@pytest.fixture
def own(tmp_path, monkeypatch):
    own = tmp_path / "host.scope"
    own.mkdir()
    os.setxattr(tmp_path, "user.delegate", b"1")
    (tmp_path / "cgroup.subtree_control").write_text("cpu memory pids\n")
    (own / "memory.max").write_text("max\n")
    monkeypatch.setattr(cgroup, "own_folder", lambda: str(own))
    return own


def test_the_worker_is_moved_measured_and_braked(own):
    group, folder = cgroup.Cgroup.around(1234, "worker"), own.with_name("worker")
    assert (folder / "cgroup.procs").read_text() == "1234"
    stat = "anon 100\nfile 9000\nshmem 20\nslab_reclaimable 700\n"
    (folder / "memory.stat").write_text(f"{stat}kernel 703\n")
    assert group.charged() == 123
    (folder / "memory.stat").write_text(stat)  # as before Linux 5.18
    (folder / "memory.current").write_text("9803\n")
    assert group.charged() == 123
    group.brake_above(10**9)
    assert (folder / "memory.high").read_text() == "1032000000"
    group.brake_above(None)
    assert (folder / "memory.high").read_text() == "max"


def test_the_worker_takes_along_the_limit_of_tasks_that_systemd_sets(own):
    (own / "pids.max").write_text("4915\n")
    assert cgroup.Cgroup.around(1234, "worker")
    assert (own.with_name("worker") / "pids.max").read_text() == "4915\n"


UNUSABLE = {
    "no memory controller": ("../cgroup.subtree_control", "pids\n"),
    "the host has a memory limit": ("memory.max", "1000000\n"),
    "the host has a CPU limit": ("cpu.max", "50000 100000\n"),
}


@pytest.mark.parametrize(("name", "content"), UNUSABLE.values(), ids=UNUSABLE)
def test_no_cgroup_is_made_where_it_cannot_count_or_would_lift_a_limit(own, name, content):
    (own / name).write_text(content)
    assert cgroup.Cgroup.around(1234, "worker") is None


def test_no_cgroup_is_made_where_none_was_delegated(own, monkeypatch):
    os.removexattr(own.parent, "user.delegate")
    monkeypatch.setattr(os, "getuid", lambda: 0)
    assert cgroup.Cgroup.around(1234, "worker") is None

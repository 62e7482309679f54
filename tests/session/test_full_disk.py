"""Runs `on_a_small_disk.py` where it may mount one."""

from pathlib import Path

from tests.support.full_disk import run_in_namespaces


def test_a_full_disk_loses_nothing(tmp_path):
    run_in_namespaces(Path(__file__).with_name("on_a_small_disk.py"), tmp_path)


def test_a_full_disk_fails_no_write_for_the_journals_sake(tmp_path):
    run_in_namespaces(Path(__file__).with_name("journal_on_a_small_disk.py"), tmp_path)

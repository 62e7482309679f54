from pathlib import Path

import pytest

from tests.support.full_disk import run_in_namespaces

QUICK = "convert or install or fills or standard_output"


@pytest.mark.parametrize("chosen", [QUICK, pytest.param(f"not ({QUICK})", marks=pytest.mark.slow)])
def test_no_command_loses_a_file_when_the_disk_is_full(tmp_path, monkeypatch, chosen):
    monkeypatch.setenv("PYTEST_ADDOPTS", f"-k '{chosen}'")
    run_in_namespaces(Path(__file__).with_name("on_a_small_disk.py"), tmp_path)

"""Runs `names_in_namespace.py` where the only network is loopback."""

import subprocess
import sys
from pathlib import Path


def test_names_against_a_resolver_in_a_namespace(tmp_path):
    isolated = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]
    inner = [f"--basetemp={tmp_path}/inner", Path(__file__).with_name("names_in_namespace.py")]
    run = subprocess.run([*isolated, *pytest, *inner], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr

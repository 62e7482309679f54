"""Runs `names_in_namespace.py` where the only network is loopback."""

from pathlib import Path

from tests.support.full_disk import run_in_namespaces


def test_names_against_a_resolver_in_a_namespace(tmp_path):
    run_in_namespaces(Path(__file__).with_name("names_in_namespace.py"), tmp_path, "--net")

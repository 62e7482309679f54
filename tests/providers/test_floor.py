"""Which files the floor holds."""

import os
import sys
from pathlib import Path

import pytest

from pysb_providers import python_paths
from pysb_providers.floor import plan_floor


def holds(floor, path: Path | str) -> bool:
    return any(Path(path).resolve().is_relative_to(tree) for tree in floor.readable)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project that is its own virtual environment, and is installed in it as editable."""
    site = tmp_path / "lib/site-packages"
    for name in ("package/__init__.py", "module.py", "data/a.csv", ".env", "src/mapped/a.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    site.mkdir(parents=True)
    (site / "project.pth").write_text(f"# comment\nimport os\n{tmp_path}\n")
    mapping = {"mapped": str(tmp_path / "src/mapped")}
    (site / "__editable___p_finder.py").write_text(f"MAPPING: dict[str, str] = {mapping}\n")
    (tmp_path / "planted.py").symlink_to(tmp_path / "data")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(python_paths, "site_folders", lambda: [str(site)])
    return tmp_path


def test_an_editable_install_exposes_its_modules_and_not_its_repository(project):
    floor = plan_floor()
    names = ["package", "module.py", "src/mapped/a.py", "lib/site-packages"]
    assert [
        name for name in (*names, "data/a.csv", ".env") if holds(floor, project / name)
    ] == names
    assert str(project) in floor.listable


def test_a_hidden_folder_is_cut_out_of_the_floor(project):
    (project / "lib/runtime").mkdir()
    floor = plan_floor(hidden=[str(project / "lib/runtime")])
    assert holds(floor, project / "lib/site-packages") and not holds(floor, project / "lib/runtime")


def test_the_floor_holds_python_and_no_users_files(tmp_path, monkeypatch):
    (tmp_path / "script.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    floor = plan_floor()
    assert all(holds(floor, path) for path in (sys.executable, os.__file__, pytest.__file__))
    closed = (tmp_path / "script.py", "/etc/shadow", "/etc/ssl/private", "/usr/src/app", "/home")
    assert not any(holds(floor, path) for path in closed)

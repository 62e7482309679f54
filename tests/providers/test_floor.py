"""Which files the floor holds."""

import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from pysb_providers.floor import plan_floor


def holds(floor, path: Path | str) -> bool:
    return any(Path(path).resolve().is_relative_to(tree) for tree in floor.readable)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project that is its own virtual environment, and is installed in it as editable."""
    packages = tmp_path / "lib/site-packages"
    for name in ("package/__init__.py", "module.py", "data/a.csv", ".env", "src/mapped/a.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    packages.mkdir(parents=True)
    (packages / "project.pth").write_text(f"# comment\nimport os\n{tmp_path}\n")
    mapping = {"mapped": str(tmp_path / "src/mapped")}
    (packages / "__editable___p_finder.py").write_text(f"MAPPING: dict[str, str] = {mapping}\n")
    (tmp_path / "planted.py").symlink_to(tmp_path / "data")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(site, "getsitepackages", lambda: [str(packages)])
    return tmp_path


def test_an_editable_install_exposes_its_modules_and_not_its_repository(project):
    floor = plan_floor()
    names = ["package", "module.py", "src/mapped/a.py", "lib/site-packages"]
    assert [
        name for name in (*names, "data/a.csv", ".env") if holds(floor, project / name)
    ] == names
    assert str(project) in floor.listable


@pytest.mark.parametrize(
    "line",
    [
        "import site; site.addsitedir({!r})",
        "import sys; sys.path.append({!r})",
        "import sys; sys.path.insert(0, {!r})",
    ],
)
def test_a_repository_that_code_in_a_pth_file_adds_exposes_only_its_modules(project, line):
    (project / "lib/site-packages/project.pth").write_text(line.format(str(project)))
    floor = plan_floor()
    assert holds(floor, project / "package") and not holds(floor, project / ".env")


def test_a_worker_starts_in_an_environment_that_lies_over_another(tmp_path):
    """`uv run --with` makes one. Here it names itself too, which must not loop."""
    venv.create(tmp_path / "over", symlinks=True)
    (own,) = (tmp_path / "over").glob("lib/*/site-packages")
    calls = [f"site.addsitedir({folder!r})" for folder in site.getsitepackages()]
    (own / "overlay.pth").write_text(f"import site; {'; '.join(calls)}\n")
    (own / "loop.pth").write_text(f"import site; False and site.addsitedir({str(own)!r})\n")
    code = "from pysb_kernel import Session\nwith Session() as s: print(s.run('6 * 7').value)"
    command = [tmp_path / "over/bin/python", "-c", code]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "42\n"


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

"""The build hook's choices, seen in real wheels and sdists.

A script stands in for npm, so that each case takes a moment. The browser tests run the bundle that
the real npm built, and the slow test here installs from a clean copy with it.
"""

import shutil
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
COPIED = ("kernelspec", "labextension", "providers", "pysb_kernel")
INSTALLED = "share/jupyter/labextensions/pysb-kernel"
WARNING = "WITHOUT its JupyterLab extension"
NPM = """
echo "$1" >> "$0.calls"
case "$1" in
  ci) /bin/mkdir -p node_modules ;;
  run) /bin/mkdir -p labextension/build/prebuilt
       /bin/cat labextension/src/index.tsx > labextension/build/prebuilt/bundle.js ;;
esac
"""


@dataclass(frozen=True)
class Project:
    root: Path
    tools: Path

    def provide(self, tool: str, script: str | None) -> None:
        (self.tools / tool).unlink(missing_ok=True)
        if script is not None:
            (self.tools / tool).write_text(f"#!/bin/sh\n{script}\n")
            (self.tools / tool).chmod(0o755)

    def edit(self, text: str) -> None:
        (self.root / "labextension/src/index.tsx").write_text(text)

    def build(self, target: str = "wheel", **environ: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [sys.executable, "-P", "-m", "hatchling", "build", "-t", target],
            cwd=self.root,
            env={"PATH": str(self.tools), **environ},
            capture_output=True,
            text=True,
            start_new_session=True,  # No terminal for the warning to reach.
        )

    def shipped_bundle(self) -> str | None:
        with zipfile.ZipFile(next(self.root.glob("dist/*.whl"))) as wheel:
            names = wheel.namelist()
            assert any(name.endswith("kernels/pysb/kernel.json") for name in names)
            bundles = [name for name in names if name.endswith(f"{INSTALLED}/bundle.js")]
            return wheel.read(bundles[0]).decode() if bundles else None

    def npm_calls(self) -> list[str]:
        return (self.tools / "npm.calls").read_text().split()


def copy_sources(destination: Path) -> Path:
    for folder in COPIED:
        ignored = shutil.ignore_patterns("build", "__pycache__")
        shutil.copytree(REPOSITORY / folder, destination / folder, ignore=ignored)
    for file in REPOSITORY.iterdir():
        if file.is_file():
            shutil.copy(file, destination)
    return destination


@pytest.fixture
def project(tmp_path: Path) -> Project:
    project = Project(copy_sources(tmp_path / "project"), tmp_path / "tools")
    project.tools.mkdir()
    project.provide("npm", NPM)
    project.provide("node", "echo v22.12.0")
    project.edit("first")
    return project


def test_the_bundle_is_built_again_exactly_when_its_sources_change(project: Project) -> None:
    project.build()
    project.build()
    assert (project.shipped_bundle(), project.npm_calls()) == ("first", ["ci", "run"])
    project.edit("second")
    project.build()
    assert (project.shipped_bundle(), project.npm_calls()) == ("second", ["ci", "run", "run"])


@pytest.mark.parametrize(
    ("tool", "script", "reason"),
    [
        ("npm", None, "npm is not on PATH"),
        ("node", None, "node is not on PATH"),
        ("node", "echo v18.20.4", "v18.20.4 cannot build it"),
        ("node", "echo v21.7.0", "v21.7.0 cannot build it"),
    ],
)
def test_without_the_tools_the_kernel_ships_with_a_warning_and_no_stale_bundle(
    project: Project, tool: str, script: str | None, reason: str
) -> None:
    project.build()
    assert project.shipped_bundle() == "first"
    project.edit("second")
    project.provide(tool, script)
    result = project.build()
    assert WARNING in result.stderr
    assert reason in result.stderr
    assert project.shipped_bundle() is None


def test_a_failed_build_is_an_error_whose_cure_works(project: Project) -> None:
    project.provide("npm", "exit 1")
    result = project.build()
    assert result.returncode != 0
    assert "SKIP_JUPYTER_BUILDER=1" in result.stderr
    assert WARNING in project.build(SKIP_JUPYTER_BUILDER="1").stderr
    assert project.shipped_bundle() is None


def test_an_sdist_gives_the_extension_without_npm(project: Project, tmp_path: Path) -> None:
    project.build("sdist")
    with tarfile.open(next(project.root.glob("dist/*.tar.gz"))) as sdist:
        assert not any("node_modules" in name for name in sdist.getnames())
        subprocess.run(["tar", "-xf", str(sdist.name), "-C", tmp_path], check=True)
    unpacked = Project(next(tmp_path.glob("pysb_kernel-*")), project.tools)
    unpacked.provide("npm", None)
    assert WARNING not in unpacked.build().stderr
    assert unpacked.shipped_bundle() == "first"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_pip_builds_and_installs_the_extension_from_a_clean_copy(tmp_path: Path) -> None:
    root = copy_sources(tmp_path / "project")
    for name, flags in {"plain": [], "editable": ["-e"]}.items():
        subprocess.run([sys.executable, "-m", "venv", tmp_path / name], check=True)
        pip = tmp_path / name / "bin/pip"
        subprocess.run([pip, "install", "--no-deps", *flags, root], check=True)
        assert list((tmp_path / name / INSTALLED).glob("static/remoteEntry.*.js"))

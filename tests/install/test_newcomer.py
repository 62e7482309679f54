"""Installs the package as a newcomer would, outside the checkout and as an ordinary user.

PYSB_TEST_PYTHONS lists interpreters for virtual environments; PYSB_TEST_CONDA_PYTHONS lists
versions for conda environments, which micromamba makes. Colons separate the entries.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.users import hand_over, ordinary_home, run_as_ordinary_user

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
SOURCES = ("wheel", "sdist", "git")
CONDA_VERSIONS = os.environ.get("PYSB_TEST_CONDA_PYTHONS", "")
ENVIRONMENTS = [
    *(("venv", p) for p in os.environ.get("PYSB_TEST_PYTHONS", sys.executable).split(":")),
    *(("conda", version) for version in CONDA_VERSIONS.split(":") if version),
]
# How this machine reaches its package registries.
PASSED_ON = ("PIP_", "NPM_", "npm_", "NODE_", "SSL_", "REQUESTS_", "http_proxy", "https_proxy")


@pytest.fixture(scope="module")
def built():
    with ordinary_home() as folder:
        subprocess.run(["git", "clone", "-q", ROOT, folder / "git"], check=True)
        subprocess.run(
            [sys.executable, "-m", "hatchling", "build", "-d", folder], cwd=ROOT, check=True
        )
        hand_over(folder)
        yield {
            "wheel": str(next(folder.glob("*.whl"))),
            "sdist": str(next(folder.glob("*.tar.gz"))),
            "git": f"git+file://{folder}/git",
        }


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("kind", "python"), ENVIRONMENTS)
def test_a_fresh_install_runs_the_tour(built, source, kind, python):
    with ordinary_home() as home:
        shutil.copytree(ROOT / "notebooks", home / "notebooks")
        for name in ("README.md", "pyproject.toml", "scripts/print_notebook.py"):
            shutil.copy(ROOT / name, home)
        if kind == "conda":
            create = ["micromamba", "create", "-qy", "--always-copy", "-c", "conda-forge", "-p"]
            subprocess.run([*create, home / "env", f"python={python}", "pip"], check=True)
        else:
            subprocess.run([python, "-m", "venv", home / "env"], check=True)
        hand_over(home)

        def run(program, *words):
            environ = {k: v for k, v in os.environ.items() if k.startswith(PASSED_ON)}
            environ["PATH"] = f"{home}/env/bin:/usr/local/bin:/usr/bin:/bin"
            ran = run_as_ordinary_user([f"{home}/env/bin/{program}", *words], home, environ)
            assert ran.returncode == 0, ran.stdout
            return ran.stdout

        run("pip", "install", "-q", built[source], "nbclient")
        assert (home / "env/share/jupyter/labextensions/pysb-kernel/package.json").exists()
        run("pysb-kernel", "trust", "notebooks/sandbox.yaml")
        printed = run("python", "print_notebook.py", "notebooks/tour.ipynb")
    assert "refused, but we still know # pysb-kernel" in printed
    assert "\n129\n" in printed

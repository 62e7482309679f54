"""Installs the package as a newcomer would, outside the checkout and as an ordinary user.

PYSB_TEST_PYTHONS lists interpreters for virtual environments; PYSB_TEST_CONDA_PYTHONS lists
versions for conda environments, which micromamba makes. Colons separate the entries. Each gets the
oldest dependencies that pyproject.toml allows, and the newest.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.users import hand_over, ordinary_home, run_as_ordinary_user

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
PYTHONS = [
    *(("venv", p) for p in os.environ.get("PYSB_TEST_PYTHONS", sys.executable).split(":")),
    *(("conda", v) for v in os.environ.get("PYSB_TEST_CONDA_PYTHONS", "").split(":") if v),
]
ENVIRONMENTS = [(*python, age) for python in PYTHONS for age in ("newest", "oldest")]
# How this machine reaches its package registries.
PASSED_ON = ("PIP_", "NPM_", "npm_", "NODE_", "SSL_", "REQUESTS_", "http_proxy", "https_proxy")


@dataclass
class Newcomer:
    home: Path
    is_oldest: bool
    is_first: bool

    def run(self, program, *words, **variables):
        environ = {k: v for k, v in os.environ.items() if k.startswith(PASSED_ON)} | variables
        environ["PATH"] = f"{self.home}/env/bin:/usr/local/bin:/usr/bin:/bin"
        ran = run_as_ordinary_user([f"{self.home}/env/bin/{program}", *words], self.home, environ)
        assert ran.returncode == 0, ran.stdout
        return ran.stdout

    def install(self, *words, **variables):
        """Return the names of the packages that pip installed."""
        # An isolated build would take the newest hatchling.
        options = ["--report=report.json", *["--no-build-isolation"] * self.is_oldest]
        self.run("pip", "install", "-q", *options, *words, **variables)
        report = json.loads((self.home / "report.json").read_text())
        return [package["metadata"]["name"] for package in report["install"]]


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


def install_dependencies(python, *, oldest):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*declared["project"]["dependencies"], "nbclient>=0.10"]
    wanted += declared["build-system"]["requires"] if oldest else []

    def uv(*words, given):
        command = [sys.executable, "-m", "uv", "pip", *words, "-q", "--python", python]
        return subprocess.check_output(command, input=given, text=True)

    resolution = "lowest-direct" if oldest else "highest"
    pins = uv("compile", "-", "--resolution", resolution, given="\n".join(wanted))
    # A lower bound that has no wheel for this Python fails here.
    uv("install", "-r-", "--no-build", "--compile-bytecode", "--link-mode=copy", given=pins)


@pytest.fixture(scope="module", params=ENVIRONMENTS, ids="-".join)
def environment(request):
    kind, python, age = request.param
    with ordinary_home() as home:
        shutil.copytree(ROOT / "notebooks", home / "notebooks")
        for name in ("README.md", "pyproject.toml", "scripts/print_notebook.py"):
            shutil.copy(ROOT / name, home)
        if kind == "conda":
            create = ["micromamba", "create", "-qy", "--always-copy", "-c", "conda-forge", "-p"]
            subprocess.run([*create, home / "env", f"python={python}", "pip"], check=True)
        else:
            subprocess.run([python, "-m", "venv", home / "env"], check=True)
        install_dependencies(home / "env/bin/python", oldest=age == "oldest")
        hand_over(home)
        yield Newcomer(home, age == "oldest", request.param == ENVIRONMENTS[0])


@pytest.fixture
def newcomer(environment):
    """Has the dependencies, and nothing of ours."""
    yield environment
    environment.run("pip", "uninstall", "-qy", "pysb-kernel")
    for folder in (".cache/pysb-kernel", ".local/state/pysb-kernel"):
        shutil.rmtree(environment.home / folder, ignore_errors=True)


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_a_fresh_install_runs_the_tour(built, newcomer, source):
    # From git, npm builds the extension. That is slow, and the same for every Python.
    skips = source == "git" and not newcomer.is_first
    assert newcomer.install(built[source], SKIP_JUPYTER_BUILDER=str(int(skips))) == ["pysb-kernel"]
    extension = newcomer.home / "env/share/jupyter/labextensions/pysb-kernel/package.json"
    assert extension.exists() != skips

    newcomer.run("pysb-kernel", "trust", "notebooks/sandbox.yaml")
    printed = newcomer.run("python", "print_notebook.py", "notebooks/tour.ipynb")
    assert "refused, but we still know # pysb-kernel" in printed
    assert "\n129\n" in printed

    if source == "git":
        # Our errors advise this. It must not look for our name in an index.
        assert newcomer.install("--dry-run", "pysb-kernel[graphql]") == ["graphql-core"]

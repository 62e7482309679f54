"""Real tutorials, beside ipykernel: each cell gives the same result, or shows a denial.

`pytest -s` prints the counts and the denials. PYSB_TEST_TUTORIALS names a folder in which to keep
the records of the runs; ipykernel's are then used again.
"""

import json
import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.support.cell_verdicts import PARSED, SAME, SILENT, VARIES, verdicts
from tests.support.tutorials import RELEASES, python_with_libraries, unpacked
from tests.support.users import REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

TUTORIALS = {f"{r.name}/{name}": (r, name) for r in RELEASES for name in r.notebooks}
PROFILES = {"default": {}, "workspace": {"PYSB_PROFILE": "workspace"}}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return Path(os.environ.get("PYSB_TEST_TUTORIALS") or tmp_path_factory.mktemp("tutorials"))


@pytest.fixture(scope="module")
def tally():
    counts = Counter()
    yield counts
    print("", *(f"{count:5} {' | '.join(key)}" for key, count in sorted(counts.items())), sep="\n")


def folder_of(root, tutorial):
    return root / re.sub(r"\W", "-", tutorial)


def run(root, tutorial, kernel, label, variables):
    """Run in a fresh home, at the same path each time, where the only network is loopback."""
    release, name = TUTORIALS[tutorial]
    folder = folder_of(root, tutorial)
    home, record = folder / "home", folder / f"{label}.json"
    if kernel == "pysb" or not record.exists():
        shutil.rmtree(home, ignore_errors=True)
        for part in release.folders:
            shutil.copytree(unpacked(release) / part, home / release.name / part)
        python = python_with_libraries()
        notebook = home / release.name / release.folders[0] / f"{name}.ipynb"
        environ = {
            "HOME": str(home),
            "PATH": f"{python.parent}:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "PYTHONHASHSEED": "0",
            "XDG_CACHE_HOME": str(root / "cache"),
        }
        isolated = ["unshare", "--user", "--map-root-user", "--mount", "--net"]
        command = [python, "-m", "tests.support.notebook_run", kernel, notebook, record]
        subprocess.run([*isolated, *command], cwd=REPOSITORY, env=environ | variables, check=True)
    return json.loads(record.read_text())


def judge(root, tutorial, label, variables):
    """Return each cell's record, verdict and differences."""
    baselines = [run(root, tutorial, "python3", f"ipykernel-{n}", {}) for n in (1, 2)]
    assert any(cell["result"]["outputs"] for cell in baselines[0])
    ours = run(root, tutorial, "pysb", label, variables)
    return [(cell, *found) for cell, found in zip(ours, verdicts(ours, *baselines), strict=True)]


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("tutorial", TUTORIALS)
def test_no_cell_differs_in_silence(tutorial, profile, root, tally):
    cells = judge(root, tutorial, profile, PROFILES[profile])
    for cell, verdict, _ in cells:
        tally[profile, "cells", verdict] += 1
        for denial in cell["denials"]:
            target = denial["target"].rpartition("/home/")[2]
            tally[profile, "denial", denial["kind"], denial["action"], target] += 1
    assert not [(cell["source"], found) for cell, verdict, found in cells if verdict == SILENT]


@pytest.mark.parametrize("tutorial", [name for name in TUTORIALS if name.startswith("lasio/")])
def test_every_cell_agrees_once_the_data_beside_the_folder_is_open(tutorial, root, tmp_path):
    data = folder_of(root, tutorial) / "home" / "lasio" / "tests" / "examples"
    profiles = {"data": {"extends": "workspace", "expose-ro": [str(data)]}}
    config = tmp_path / "profiles.yaml"
    config.write_text(json.dumps({"version": 1, "default": "data", "profiles": profiles}))
    cells = judge(root, tutorial, "opened", {"PYSB_CONFIG": str(config)})
    assert {verdict for _, verdict, _ in cells} <= {SAME, VARIES, PARSED}

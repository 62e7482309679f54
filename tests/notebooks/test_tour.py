import shutil
import subprocess
import sys
from pathlib import Path

from pysb_kernel.cli import main

ROOT = Path(__file__).parents[2]
PRIMES = "[2, 3, 5, 7, 11, 13, 17, 19, 23, 29]"


def test_the_tour_shows_what_it_says(tmp_path):
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    for name in ("README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    assert main(["trust", str(tmp_path / "notebooks/sandbox.yaml")]) == 0
    command = [
        sys.executable,
        ROOT / "scripts/print_notebook.py",
        tmp_path / "notebooks/tour.ipynb",
    ]
    printed = subprocess.check_output(command, text=True)
    position = 0
    for expected in [
        PRIMES,
        "'# pysb-kernel'",
        f"add expose-ro: {tmp_path}/README.md",
        "refused, but we still know # pysb-kernel",
        "cat: ../pyproject.toml: Permission denied",
        "rolled back",
        PRIMES,
        "(29, 10)",
        "\nFalse\n",
        "\n129\n",
        "__class__",
    ]:
        position = printed.index(expected, position)

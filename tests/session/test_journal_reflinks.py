"""Runs `journal_with_reflinks.py` on a volume of its own, which only root can mount."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["xfs", "btrfs"])
def test_the_journal_keeps_files_by_reflinks(kind, tmp_path):
    if os.geteuid() or not shutil.which(f"mkfs.{kind}") or not os.path.exists("/dev/loop-control"):
        pytest.skip(f"It needs root, loop devices and mkfs.{kind}.")
    (image := tmp_path / "image").touch()
    (volume := tmp_path / "volume").mkdir()
    os.truncate(image, 8 * 2**30)
    tests = Path(__file__).with_name("journal_with_reflinks.py")
    inner = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={volume}/t", tests]
    script = 'mount -o loop "$1" "$2" && shift 2 && exec "$@"'
    try:
        subprocess.run([f"mkfs.{kind}", "-q", image], check=True, capture_output=True)
        command = ["unshare", "--mount", "sh", "-c", script, "sh", image, volume, *inner]
        run = subprocess.run(command, capture_output=True, text=True)
    finally:
        image.unlink()
    assert run.returncode == 0, run.stdout + run.stderr

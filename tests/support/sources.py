"""Other projects' source distributions, fetched with pip once and kept outside the repository."""

import fcntl
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

CACHE = Path(__file__).parents[2] / "build" / "sources"


def source_of(name, version):
    """Return the folder of that release's unpacked source."""
    CACHE.mkdir(parents=True, exist_ok=True)
    folder = CACHE / f"{name}-{version}"
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                download = ["download", "-q", "--no-deps", "--no-binary", name, "-d", scratch]
                subprocess.run(
                    [sys.executable, "-m", "pip", *download, f"{name}=={version}"],
                    env=os.environ | {"SKIP_JUPYTER_BUILDER": "1"},
                    check=True,
                )
                with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                    archive.extraction_filter = getattr(tarfile, "data_filter", None)
                    archive.extractall(scratch)
                Path(scratch, folder.name).rename(folder)
    return folder

"""Runs programs as an ordinary user, whether the tests run as root or not."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

NOBODY = 65534
REPOSITORY = Path(__file__).parents[2]


def ordinary_identity() -> dict[str, object]:
    """Keyword arguments for `subprocess`."""
    return {} if os.getuid() else {"user": NOBODY, "group": NOBODY, "extra_groups": []}


def hand_over(folder: Path) -> None:
    """Give the ordinary user a folder and all that it holds."""
    if not os.getuid():
        for path in (folder, *folder.rglob("*")):
            os.chown(path, NOBODY, NOBODY, follow_symlinks=False)


@contextmanager
def ordinary_home() -> Iterator[Path]:
    """A folder that the user owns. pytest's own are closed to other users."""
    home = Path(tempfile.mkdtemp(prefix="pysb-user-"))
    try:
        hand_over(home)
        yield home
    finally:
        shutil.rmtree(home, ignore_errors=True)


def ordinary_environment(home: Path) -> dict[str, str]:
    kept = {name: os.environ[name] for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ}
    return {**kept, "HOME": str(home), "LANG": "C.UTF-8", "USER": "nobody"}


def run_as_ordinary_user(
    argv: Sequence[str], home: Path, environ: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run in `home`, and return the status, with both streams in `stdout`."""
    return subprocess.run(
        argv,
        cwd=home,
        env={**ordinary_environment(home), **(environ or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **ordinary_identity(),
    )


def pytest_as_ordinary_user(
    *arguments: str | Path, environ: Mapping[str, str] | None = None, prelude: str = ""
) -> subprocess.CompletedProcess[str]:
    """Run tests again as that user. `prelude` is Python that runs first, in the same process."""
    with ordinary_home() as home:
        program = f"{prelude}\nimport pytest, sys\nsys.exit(pytest.main(sys.argv[1:]))"
        options = ["-q", "-p", "no:cacheprovider", f"--rootdir={REPOSITORY}"]
        options += [f"--basetemp={home}/tests", *map(str, arguments)]
        return run_as_ordinary_user([sys.executable, "-P", "-c", program, *options], home, environ)

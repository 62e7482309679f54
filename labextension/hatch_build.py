"""The build hook that puts the prebuilt extension in a wheel or an sdist.

A bundle is stamped with a digest of its sources and is shipped only while that digest holds, so a
stale one never is. An sdist carries its bundle, and so installs without npm.
"""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUNDLE = "labextension/build/prebuilt"
INSTALLED_AS = "share/jupyter/labextensions/pysb-kernel"
MANIFESTS = ("package.json", "package-lock.json")
SOURCES = (
    *MANIFESTS,
    "tsconfig.json",
    "labextension/licenses.mjs",
    "labextension/schema",
    "labextension/src",
    "labextension/style",
)
STAMP = "sources.sha256"
SKIP = "SKIP_JUPYTER_BUILDER"


class ExtensionHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        if obstacle := ensure_bundle(root):
            self._warn(
                f"WARNING: pysb-kernel is built WITHOUT its JupyterLab extension: {obstacle}. "
                "The kernel works, and shows denials as text. To get the extension, install "
                "again with Node.js 20.19 or later and npm on PATH."
            )
        elif self.target_name == "sdist":
            build_data["force_include"][str(root / BUNDLE)] = BUNDLE
        else:
            build_data["shared_data"][str(root / BUNDLE)] = INSTALLED_AS

    def _warn(self, message: str) -> None:
        self.app.display_warning(message)
        # Installers hide the output of a build that succeeds, so tell the terminal too.
        if not os.isatty(2):
            with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
                terminal.write(f"\n{message}\n")


def ensure_bundle(root: Path) -> str | None:
    """Bring the bundle up to date, or say why this machine cannot."""
    if os.environ.get(SKIP, "0") not in ("", "0"):
        return f"{SKIP} is set"
    sources = digest(root, SOURCES)
    with _alone_in(root):
        if _stamp_of(root / BUNDLE) == sources:
            return None
        if obstacle := _missing_tool():
            return obstacle
        manifests = digest(root, MANIFESTS)
        if _stamp_of(root / "node_modules") != manifests:
            _npm(root, "ci", "--include=dev", "--ignore-scripts", "--no-audit", "--no-fund")
            (root / "node_modules" / STAMP).write_text(manifests)
        shutil.rmtree((root / BUNDLE).parent, ignore_errors=True)
        _npm(root, "run", "build")
        (root / BUNDLE / STAMP).write_text(sources)
    return None


def digest(root: Path, names: Iterable[str]) -> str:
    total = hashlib.sha256()
    for name in names:
        for file in [root / name, *sorted((root / name).rglob("*"))]:
            if file.is_file():
                total.update(os.fsencode(file.relative_to(root)) + b"\0")
                total.update(hashlib.sha256(file.read_bytes()).digest())
    return total.hexdigest()


def _stamp_of(folder: Path) -> str | None:
    return (folder / STAMP).read_text() if (folder / STAMP).is_file() else None


@contextlib.contextmanager
def _alone_in(root: Path) -> Iterator[None]:
    """Two installs from one checkout would otherwise empty each other's output."""
    with (root / "package.json").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _missing_tool() -> str | None:
    for tool in ("npm", "node"):
        if not shutil.which(tool):
            return f"{tool} is not on PATH"
    found = subprocess.run(["node", "--version"], capture_output=True, text=True).stdout.strip()
    version = tuple(int(part) for part in re.findall(r"\d+", found)[:2])
    # The bundler needs require() of ES modules, which 20.19 and 22.12 brought and 21 never had.
    if not ((20, 19) <= version < (21, 0) or version >= (22, 12)):
        return f"Node.js {found} cannot build it"
    return None


def _npm(root: Path, *arguments: str) -> None:
    if subprocess.run(["npm", *arguments], cwd=root, stdin=subprocess.DEVNULL).returncode:
        raise RuntimeError(
            f"`npm {' '.join(arguments)}` failed, so the JupyterLab extension was not built. "
            f"Fix the error above, or set {SKIP}=1 to install the kernel without the extension."
        )

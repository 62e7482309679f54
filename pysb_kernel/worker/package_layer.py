"""Where `%pip install` puts packages: a virtual environment in the worker's private tmp.

The host's environment is read-only, and the host never imports from here. The layer ends with
the tmp, so that no cell can leave code that a later kernel would load.
"""

import os
import site
import sys


def install() -> None:
    """Make the layer, and point pip and imports at it."""
    root = os.path.join(os.environ["TMPDIR"], ".pysb-packages")
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    packages = os.path.join(root, "lib", version + getattr(sys, "abiflags", ""), "site-packages")
    python = os.path.join(root, "bin", "python")
    inherited = [folder for folder in site.getsitepackages() if folder in sys.path]
    if not os.path.exists(python):
        _create(root, packages, python, inherited)
    sys.path.insert(min(map(sys.path.index, inherited), default=len(sys.path)), packages)
    # pip then sees the host's packages as another environment's: it uses them, and leaves them.
    os.environ["PIP_PYTHON"] = python
    _append("PYTHONPATH", packages)
    _append("PATH", os.path.dirname(python))


def _create(root: str, packages: str, python: str, inherited: list[str]) -> None:
    base = os.path.realpath(sys.executable)
    os.makedirs(packages, exist_ok=True)
    os.makedirs(os.path.dirname(python), exist_ok=True)
    with open(os.path.join(root, "pyvenv.cfg"), "w") as settings:
        settings.write(f"home = {os.path.dirname(base)}\ninclude-system-site-packages = false\n")
    with open(os.path.join(packages, "host.pth"), "w") as paths:
        paths.writelines(f"import site; site.addsitedir({folder!a})\n" for folder in inherited)
    os.symlink(base, python)


def _append(variable: str, folder: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, (os.environ.get(variable), folder)))

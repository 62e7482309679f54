"""The two layers of packages that lie over the host's environment, which is read-only.

The project's layer lasts, and only the host's installer changes it. The worker's own layer is a
virtual environment in its private tmp: it takes what no person has allowed, and ends with the tmp.
"""

import os
import site
import sys
from collections.abc import Sequence

#: Names the folder that holds the project's layer, as `current`.
VARIABLE = "PYSB_PACKAGES"
COMMAND = (sys.executable, "-P", "-m", "pysb_kernel.worker.pip_command")

# Any pip that a cell starts hands its work to PIP_PYTHON, which hands it to our command.
_HANDOVER = (
    "import os, sys; 'PIP_PYTHON' in os.environ "
    "and ''.join(sys.orig_argv[1:2]).endswith('__pip-runner__.py') "
    "and os.execv({0[0]!a}, [*{0!a}, *sys.orig_argv[1:]])\n"
)


def packages_in(prefix: str) -> str:
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    return os.path.join(prefix, "lib", version + getattr(sys, "abiflags", ""), "site-packages")


def own_prefix() -> str:
    return os.path.dirname(os.path.dirname(os.environ["PYSB_OWN_PYTHON"]))


def project_prefix() -> str | None:
    served = os.environ.get(VARIABLE)
    return served and os.path.join(served, "current")


def host_folders() -> list[str]:
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [folder for folder in (*user, *site.getsitepackages()) if folder in sys.path]


def add_project_layer() -> None:
    """Before ipykernel is imported, or an upgrade of what it needs would never take effect."""
    if prefix := project_prefix():
        _insert(packages_in(prefix), before=host_folders())


def install() -> None:
    """Make the worker's own layer, and point pip, imports and child programs at both."""
    own = os.path.join(os.environ["TMPDIR"], ".pysb-packages")
    python = os.path.join(own, "bin", "python")
    prefixes = list(filter(None, (own, project_prefix())))
    below = [*map(packages_in, prefixes[1:]), *host_folders()]
    if not os.path.exists(python):
        create_environment(own, below, _HANDOVER.format(COMMAND))
    _insert(packages_in(own), before=below)
    # pip then sees the other packages as another environment's: it uses them, and leaves them.
    os.environ["PIP_PYTHON"] = os.environ["PYSB_OWN_PYTHON"] = python
    for prefix in prefixes:
        _append("PYTHONPATH", packages_in(prefix))
        _append("PATH", os.path.join(prefix, "bin"))
    os.environ["PATH"] = os.pathsep.join((os.path.join(own, "commands"), os.environ["PATH"]))
    if len(prefixes) > 1:
        notice_first_install()
        site.addsitedir(packages_in(prefixes[1]))  # for its .pth files


def notice_first_install() -> None:
    """Python remembers that a folder was missing, and another kernel may have made it since."""
    if (prefix := project_prefix()) and not sys.path_importer_cache.get(packages_in(prefix)):
        sys.path_importer_cache.pop(packages_in(prefix), None)


def create_environment(prefix: str, below: Sequence[str], first_line: str = "") -> list[str]:
    """Make a virtual environment that also has the packages `below`. Return the files made."""
    base, packages = os.path.realpath(sys.executable), packages_in(prefix)
    made = [f"{prefix}/pyvenv.cfg", f"{packages}/pysb-host.pth", f"{prefix}/bin/python"]
    os.makedirs(packages, exist_ok=True)
    os.makedirs(f"{prefix}/bin", exist_ok=True)
    with open(made[0], "w") as settings:
        settings.write(f"home = {os.path.dirname(base)}\ninclude-system-site-packages = false\n")
    with open(made[1], "w") as paths:
        paths.write(first_line)
        paths.writelines(f"import site; site.addsitedir({folder!a})\n" for folder in below)
    os.symlink(base, made[2])
    return made


def pip_arguments() -> list[str]:
    """What makes a Python run pip. An environment that uv made has none, but Python has one."""
    import sysconfig
    from glob import glob
    from importlib.util import find_spec

    folders = (
        sysconfig.get_config_var("WHEEL_PKG_DIR"),
        f"{os.path.dirname(os.__file__)}/*/_bundled",
    )
    wheels = (wheel for folder in filter(None, folders) for wheel in glob(f"{folder}/pip-*.whl"))
    wheel = None if find_spec("pip") else next(wheels, None)
    return ["-P", f"{wheel}/pip"] if wheel else ["-P", "-m", "pip"]


def _insert(folder: str, before: Sequence[str]) -> None:
    if folder not in sys.path:
        places = (sys.path.index(other) for other in before if other in sys.path)
        sys.path.insert(min(places, default=len(sys.path)), folder)


def _append(variable: str, folder: str) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, (os.environ.get(variable), folder)))

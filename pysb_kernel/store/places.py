"""Where the user's profile file, the ceiling, trust records and logs are kept."""

import os
from collections.abc import Mapping

SYSTEM_FOLDER = "/etc/pysb-kernel"
FILE_NAMES = ("sandbox.yaml", ".py-sandboxes")


def home(environ: Mapping[str, str]) -> str:
    return environ.get("HOME") or os.path.expanduser("~")


def xdg(environ: Mapping[str, str], variable: str, usual: str) -> str:
    """The XDG specification has a relative value ignored."""
    value = environ.get(variable, "")
    return value if os.path.isabs(value) else os.path.join(home(environ), usual)


def config_folder(environ: Mapping[str, str]) -> str:
    return os.path.join(xdg(environ, "XDG_CONFIG_HOME", ".config"), "pysb-kernel")


def cache_folder(environ: Mapping[str, str]) -> str:
    return os.path.join(xdg(environ, "XDG_CACHE_HOME", ".cache"), "pysb-kernel")


def state_folder(environ: Mapping[str, str]) -> str:
    return os.path.join(xdg(environ, "XDG_STATE_HOME", ".local/state"), "pysb-kernel")

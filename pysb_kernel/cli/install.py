"""`pysb-kernel install`: a kernelspec that names this environment's interpreter."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

from jupyter_core.paths import SYSTEM_JUPYTER_PATH, jupyter_data_dir, jupyter_path

from pysb_kernel.store.atomic import write_whole

_NAME = re.compile(r"(?!\.+\Z)[A-Za-z0-9._-]+")


def kernel_spec(python: str, display_name: str = "Python (sandboxed)") -> dict[str, Any]:
    return {
        # -P: the host must never import from the notebook's folder.
        "argv": [python, "-P", "-m", "pysb_kernel.jupyter", "-f", "{connection_file}"],
        "display_name": display_name,
        "language": "python",
        "interrupt_mode": "signal",
        "metadata": {"debugger": True, "supported_encryption": "curve"},
    }


def configure(parser: argparse.ArgumentParser) -> None:
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--user", action="store_true", help="for this user (the default)")
    place.add_argument("--sys-prefix", action="store_true", help="into this Python environment")
    place.add_argument("--prefix", help="into PREFIX/share/jupyter")
    place.add_argument("--system", action="store_true", help="for every user of this machine")
    parser.add_argument("--name", default="pysb", help="the kernel's name (default: pysb)")
    parser.add_argument("--display-name", default="Python (sandboxed)", help="its name in menus")
    parser.add_argument("--profile", help="pin the kernel to this profile")
    parser.add_argument("--config", type=Path, help="have the kernel use this profile file")


def run(arguments: argparse.Namespace) -> int:
    if not _NAME.fullmatch(arguments.name):
        print("--name takes ASCII letters and digits, with . _ or - among them.", file=sys.stderr)
        return 2
    spec = kernel_spec(sys.executable, arguments.display_name)
    config = arguments.config and str(arguments.config.absolute())
    settings = {"PYSB_PROFILE": arguments.profile, "PYSB_CONFIG": config}
    if env := {name: value for name, value in settings.items() if value}:
        spec["env"] = env
    kernels = _data_folder(arguments) / "kernels"
    place = kernels / arguments.name.lower()
    try:
        # jupyter_client's installer removes the old kernelspec before it writes the new one.
        place.mkdir(parents=True, exist_ok=True)
        write_whole(str(place / "kernel.json"), f"{json.dumps(spec, indent=2)}\n".encode())
    except OSError as error:
        print(f"The kernel was not installed in {place}: {error.strerror}.", file=sys.stderr)
        return 1
    print(f'Installed "{arguments.display_name}" in {place}')
    if str(kernels) not in jupyter_path("kernels"):
        print(
            f"note: add {kernels.parent} to JUPYTER_PATH for Jupyter to find it.", file=sys.stderr
        )
    return 0


def _data_folder(arguments: argparse.Namespace) -> Path:
    if prefix := sys.prefix if arguments.sys_prefix else arguments.prefix:
        return Path(prefix, "share", "jupyter").absolute()
    return Path(SYSTEM_JUPYTER_PATH[0] if arguments.system else jupyter_data_dir())

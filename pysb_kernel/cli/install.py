"""`pysb-kernel install`: a kernelspec that names this environment's interpreter."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager


def kernel_spec(python: str, display_name: str = "Python (sandboxed)") -> dict[str, Any]:
    return {
        # -P: the host must never import from the notebook's folder.
        "argv": [python, "-P", "-m", "pysb_kernel.jupyter", "-f", "{connection_file}"],
        "display_name": display_name,
        "language": "python",
        "interrupt_mode": "signal",
        "metadata": {"debugger": False, "supported_encryption": "curve"},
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
    spec = kernel_spec(sys.executable, arguments.display_name)
    config = arguments.config and str(arguments.config.absolute())
    settings = {"PYSB_PROFILE": arguments.profile, "PYSB_CONFIG": config}
    if env := {name: value for name, value in settings.items() if value}:
        spec["env"] = env
    prefix = sys.prefix if arguments.sys_prefix else arguments.prefix
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "kernel.json").write_text(json.dumps(spec, indent=2) + "\n")
        try:
            place = KernelSpecManager().install_kernel_spec(
                folder, arguments.name, user=not (prefix or arguments.system), prefix=prefix
            )
        except (OSError, ValueError) as error:
            print(f"The kernel was not installed: {error}", file=sys.stderr)
            return 2 if isinstance(error, ValueError) else 1
    print(f'Installed "{arguments.display_name}" in {place}')
    return 0

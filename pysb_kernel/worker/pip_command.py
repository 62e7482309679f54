"""What runs when a cell starts `pip` or `uv pip`. It is a child of the worker, and as confined.

An install is put to the host, by way of the worker. If it is not to last, and for every other
command, pip runs here, on the worker's own layer.
"""

import json
import os
import shutil
import socket
import sys
from pathlib import Path
from typing import NoReturn

from pysb_kernel.policy.packages import Order
from pysb_kernel.worker import package_layer
from pysb_kernel.worker.pip_orders import ELSEWHERE, installed, is_satisfied, read_order
from pysb_kernel.worker.pip_relay import socket_address

_CHANGES = ("install", "uninstall")
_QUERIES = ("list", "freeze", "show", "check")
_NOT_KEPT = "Note: what this installs ends with the kernel"


def main(tool: str, *given: str) -> NoReturn:
    """`tool` is "pip", "uv", or the path of the script by which a pip has handed over its work."""
    arguments = _without_our_python(list(given))
    if tool == "uv":
        is_ours = arguments[:1] == ["pip"] and {*_CHANGES, *_QUERIES} & {*arguments[1:2]}
        if not is_ours or any(map(ELSEWHERE.fullmatch, arguments)):
            _run_uv(list(given))
        arguments = [word for word in arguments[1:] if word != "--system"]
    elif tool != "pip":
        _leave_to_its_own_environment(Path(tool), arguments)
    action = next((word for word in arguments if not word.startswith("-")), "")
    if action not in _CHANGES or any(map(ELSEWHERE.fullmatch, arguments)):
        _run_pip(arguments)
    at = arguments.index(action)
    try:
        order = read_order(action, arguments[:at] + arguments[at + 1 :])
    except OSError as error:
        sys.exit(f"ERROR: Could not open requirements file: {error}")
    except ValueError as error:
        _say(f"{_NOT_KEPT}, because {error}.\n" if action == "install" else "")
        _run_pip(arguments)
    if tool == "uv":
        arguments = _for_pip(order, arguments)
    if _concerns_the_project(order):
        reason = _ask_the_host("uv" if tool == "uv" else "pip", order)
        if action == "install" and "--quiet" not in order.options:
            _say(f"{_NOT_KEPT}, because {reason}.\n")
    _run_pip(arguments)


def _without_our_python(arguments: list[str]) -> list[str]:
    """`--python {sys.executable}` says what is meant anyway."""
    for python in (sys.executable, sys.prefix):
        for option in (["--python", python], ["-p", python], [f"--python={python}"]):
            for at in range(len(arguments)):
                if arguments[at : at + len(option)] == option:
                    return arguments[:at] + arguments[at + len(option) :]
    return arguments


def _concerns_the_project(order: Order) -> bool:
    own, project = package_layer.own_prefix(), package_layer.project_prefix()
    if order.action == "uninstall":
        path = [package_layer.packages_in(project)] if project else []
        return any(installed(name, path) for name in order.requirements)
    private = os.path.dirname(own) + "/"
    if any(path.startswith(private) for path in (*order.sources, *order.values("--find-links"))):
        _say(f"{_NOT_KEPT}, because it comes from the kernel's private tmp.\n")
        return False
    return not is_satisfied(order, [entry for entry in sys.path if not entry.startswith(own)])


def _ask_the_host(tool: str, order: Order) -> str:
    """Return only if pip is to run here, with the reason."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            with socket_address() as address:
                connection.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            return "no running cell names pip. To keep it, use %pip install"
        connection.sendall(json.dumps({"tool": tool, "words": order.words}).encode() + b"\n")
        for answer in map(json.loads, connection.makefile("rb")):
            print(answer["text"], end="", flush=True)
            if "status" in answer:
                sys.exit(answer["status"])
            if "variables" in answer:
                os.environ.update(answer["variables"] | dict(os.environ))
                return "no person has allowed it to be kept"
    sys.exit("The install was interrupted.")


def _for_pip(order: Order, arguments: list[str]) -> list[str]:
    if order.action == "uninstall":
        return [*order.words, "--yes"]
    own = {"--default-index": "--index-url", "--index": "--extra-index-url"}
    own |= {"--reinstall": "--force-reinstall", "--no-progress": "--progress-bar=off"}
    return [own.get(a, a) + b + c for a, b, c in (word.partition("=") for word in arguments)]


def _say(text: str) -> None:
    print(text, end="", flush=True)


def _run_pip(arguments: list[str], python: str | None = None) -> NoReturn:
    command = ["-P", "-m", "pip"] if python else package_layer.pip_arguments()
    python = python or os.environ["PYSB_OWN_PYTHON"]
    os.environ.pop("PIP_PYTHON", None)
    os.environ.pop("_PIP_RUNNING_IN_SUBPROCESS", None)
    os.environ.setdefault("PIP_DISABLE_PIP_VERSION_CHECK", "1")  # It would ask for the network.
    os.execv(python, [python, *command, *arguments])


def _leave_to_its_own_environment(script: Path, arguments: list[str]) -> None:
    """The pip of a virtual environment that a cell has made installs there."""
    prefix = next((p for p in script.parents if (p / "pyvenv.cfg").exists()), None)
    if prefix and not any(map(script.is_relative_to, filter(None, sys.path))):
        os.environ.pop("PYTHONPATH", None)
        _run_pip(arguments, str(prefix / "bin/python"))


def _run_uv(arguments: list[str]) -> NoReturn:
    ours = f"{package_layer.own_prefix()}/commands"
    folders = [f for f in (*os.get_exec_path(), os.path.dirname(sys.executable)) if f != ours]
    if not (uv := shutil.which("uv", path=os.pathsep.join(folders))):
        sys.exit("uv is not installed. Without it, uv pip can install, uninstall, list and show.")
    os.execv(uv, [uv, *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The `pysb-kernel` command. Each subcommand is a module with `configure` and `run`.

It runs in the host and is trusted. It may import any package but `worker`, and none imports it.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from pysb_kernel.policy.errors import ProfileError

COMMANDS = {
    "install": "register the kernel of this Python environment with Jupyter",
    "doctor": "probe each provider on this machine, and say how to mend what fails",
    "check": "validate a profile file, or compare it with a ceiling",
    "explain": "say why a profile allows or refuses an access",
    "audit": "say which data could leave the sandbox, and by which ways",
    "trust": "let the profile file of a folder grant what it says",
    "convert": "write a .py-sandboxes file as sandbox.yaml",
    "log": "read the decision log of a folder",
    "packages": "list or clear what %%pip install has kept for a project",
    "run": "execute many notebooks, each in a sandbox of its own",
    "selftest": "run the tests that you were given on your work, before you hand it in",
    "grade": "mark submissions with pytest tests that they cannot read",
    "learn": "run a notebook confined, and propose the rules that it needs",
    "mcp": "serve a sandboxed session to an agent, over stdio",
    "accept": "list the denials of running kernels, or answer one",
    "undo": "take back a kernel's last cell, or the files of a kernel that has ended",
    "snapshot": "save or restore a running kernel's variables",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 if all is well, 1 if a cell or check failed, 2 on wrong usage or a bad profile."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="pysb-kernel", description="Python (sandboxed)")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        # Only the chosen command is imported: some of them need extras.
        if words[:1] == [name]:
            command = importlib.import_module(f"{__name__}.{name}")
            command.configure(subparser)
            subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(words)
    try:
        status: int = arguments.run(arguments)
        print(end="", flush=True)
    except ProfileError as error:
        print(error, file=sys.stderr)
        return 2
    except OSError as error:
        return _fail(error)
    return status


def _fail(error: OSError) -> int:
    if not isinstance(error, BrokenPipeError):  # As in `pysb-kernel log | head`.
        place = f"{error.filename}: " if error.filename else ""
        print(f"pysb-kernel: {place}{error.strerror or error}", file=sys.stderr)
    try:
        print(end="", flush=True)
    except OSError:
        # Python would try again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 1

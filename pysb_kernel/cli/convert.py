"""`pysb-kernel convert`: write a `.py-sandboxes` file as `sandbox.yaml`."""

import argparse
import os
import sys

from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.profiles.conversion import to_yaml
from pysb_kernel.profiles.discovery import Finder
from pysb_kernel.profiles.loader import load


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", default=".py-sandboxes")
    parser.add_argument("-o", "--out", metavar="FILE", help="a new file; default: standard output")


def run(arguments: argparse.Namespace) -> int:
    try:
        finder, path = Finder.for_command(arguments.file, os.environ)
        catalogue = load(path, finder.context())
        if catalogue.document.is_yaml:
            raise ProfileError.at(path, None, "This is YAML already. Name a .py-sandboxes file.")
        text = to_yaml(catalogue)
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    try:
        if arguments.out:
            _write_new(arguments.out, text)
    except FileExistsError:
        print(f"{arguments.out} exists. Remove it, or name another file.", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"{arguments.out} cannot be written: {error.strerror}.", file=sys.stderr)
        return 2
    dropped = [
        f"{name} is left out: set PYSB_{name.replace('.', '_').upper()}."
        for name in catalogue.document.provider_options
    ]
    for warning in (*catalogue.document.warnings, *dropped):
        print(f"warning: {warning}", file=sys.stderr)
    if arguments.out:
        print(f"Wrote {arguments.out}. Read it, then run: pysb-kernel trust {arguments.out}")
    else:
        print(text, end="")
    return 0


def _write_new(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
    except BaseException:
        os.unlink(path)  # Half a profile may be valid, and allow more than the whole.
        raise

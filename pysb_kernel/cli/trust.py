"""`pysb-kernel trust`: let the profile file of a folder grant what it says."""

import argparse
import os
import sys

from pysb_kernel.policy.description import grants_of
from pysb_kernel.policy.discovery import Finder
from pysb_kernel.policy.formats.loader import load
from pysb_kernel.policy.saving import record_trust
from pysb_kernel.policy.wording import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="default: the file in this folder")
    parser.add_argument("--revoke", action="store_true", help="stop trusting it")


def run(arguments: argparse.Namespace) -> int:
    environ = {name: value for name, value in os.environ.items() if name != "PYSB_CONFIG"}
    try:
        finder, path = Finder.for_command(arguments.file, environ)
        if arguments.revoke:
            finder.record(os.path.realpath(path)).write([])
            print(f"{printable(path)} is no longer trusted.")
            return 0
        catalogue = load(path, finder.context())
        record_trust(finder, catalogue)
    except OSError as error:
        message = f"The trust record cannot be written: {error.strerror}. Check XDG_STATE_HOME."
        print(message, file=sys.stderr)
        return 1
    print(f"{printable(path)} is trusted until it changes. It grants:")
    for line in grants_of(catalogue) or ["nothing"]:
        print(f"  {line}")
    if os.path.realpath(finder.file_in_force() or "") != os.path.realpath(path):
        print("note: a kernel reads this file only if PYSB_CONFIG names it.", file=sys.stderr)
    return 0

"""`pysb-kernel trust`: let the profile file of a folder grant what it says."""

import argparse
import os
import sys
from typing import Any

from pysb_kernel.policy.wording import printable
from pysb_kernel.profiles.description import review
from pysb_kernel.profiles.discovery import Finder
from pysb_kernel.profiles.loader import load
from pysb_kernel.profiles.saving import record_trust
from pysb_providers.links import real_path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="default: the file in this folder")
    parser.add_argument("--revoke", action="store_true", help="stop trusting it")
    parser.add_argument("--yes", action="store_true", help="do not ask about rules of high risk")


def run(arguments: argparse.Namespace) -> int:
    environ = {name: value for name, value in os.environ.items() if name != "PYSB_CONFIG"}
    try:
        finder, path = Finder.for_command(arguments.file, environ)
        if arguments.revoke:
            finder.record(real_path(path)).write([])
            print(f"{printable(path)} is no longer trusted.")
            return 0
        catalogue = load(path, finder.context())
        own = finder.users_file()
        rules = review(catalogue, None if own and os.path.samefile(own, path) else own)
        person_is_there = all(stream and stream.isatty() for stream in (sys.stdin, sys.stderr))
        if person_is_there and not arguments.yes and not _confirm(rules):
            print("Nothing was trusted.", file=sys.stderr)
            return 1
        record_trust(finder, catalogue)
    except OSError as error:
        message = f"The trust record cannot be written: {error.strerror}. Check XDG_STATE_HOME."
        print(message, file=sys.stderr)
        return 1
    print(f"{printable(path)} is trusted until it changes. It grants:")
    for rule in rules:
        print(_in_words(rule))
    if real_path(finder.file_in_force() or "") != real_path(path):
        print("note: a kernel reads this file only if PYSB_CONFIG names it.", file=sys.stderr)
    return 0


def _confirm(rules: list[dict[str, Any]]) -> bool:
    """Ask about each rule of high risk by itself, since a long list scrolls out of view."""
    for rule in rules:
        if rule["risk"] == "high":
            print(f"{_in_words(rule)}\nGrant this? [y/N] ", end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                return False
    return True


def _in_words(rule: dict[str, Any]) -> str:
    holders = f"{', '.join(rule['profiles'])}: " if rule["profiles"] else ""
    risk = (
        "" if rule["risk"] == "low" else f"\n    {rule['risk'].capitalize()} risk. {rule['reason']}"
    )
    return f"  {holders}{rule['rule']}{risk}"

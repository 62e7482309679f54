"""`pysb-kernel check`: validate a profile file, or compare it with a ceiling."""

import argparse
import json
import os
import sys

from pysb_kernel.policy.containment import breach
from pysb_kernel.policy.wording import printable, quoted
from pysb_kernel.profiles.catalogue import Catalogue
from pysb_kernel.profiles.discovery import Finder
from pysb_kernel.profiles.loader import load
from pysb_kernel.profiles.schema import json_schema


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="default: the file in force here")
    parser.add_argument(
        "--within", metavar="FILE", help="fail if a profile allows more than this file's default"
    )
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema instead")


def run(arguments: argparse.Namespace) -> int:
    if arguments.schema:
        print(json.dumps(json_schema(), indent=2))
        return 0
    finder, path = Finder.for_command(arguments.file, os.environ)
    catalogue = load(path, finder.context())
    ceiling = load(arguments.within, finder.context()) if arguments.within else None
    for warning in (*catalogue.document.warnings, *_missing_paths(catalogue)):
        print(f"warning: {warning}", file=sys.stderr)
    names = list(dict.fromkeys([catalogue.default, *catalogue.document.profiles]))
    if ceiling is None:
        listed = ", ".join([f"{names[0]} (the default)", *names[1:]])
        print(f"{printable(path)} is valid. Profiles: {listed}")
        return 0
    return _compare(catalogue, names, ceiling)


def _missing_paths(catalogue: Catalogue) -> list[str]:
    entries = catalogue.document.entries("expose-ro")
    missing = [entry for entry in entries if not os.path.exists(entry.value.real)]
    return list(
        dict.fromkeys(
            f"{entry.origin}: {printable(entry.value.real)} does not exist."
            + (" A path is not a glob." if "*" in entry.value.real else "")
            for entry in missing
        )
    )


def _compare(catalogue: Catalogue, names: list[str], ceiling: Catalogue) -> int:
    bound = ceiling.profile(ceiling.default)
    against = f"{quoted(bound.name)} of {printable(str(ceiling.document.path))}"
    breaches = {name: breach(catalogue.profile(name), bound) for name in names}
    for name, beyond in breaches.items():
        if beyond:
            print(f"{quoted(name)} is not within {against}: it lets a cell {printable(beyond)}")
        else:
            print(f"{quoted(name)} is within {against}")
    return 1 if any(breaches.values()) else 0

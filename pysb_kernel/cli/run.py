"""`pysb-kernel run`: execute many notebooks, each in a sandbox of its own."""

import argparse
from pathlib import Path

from pysb_kernel.batch import terminal
from pysb_kernel.batch.notebooks.plan import REPORT, RunPlan


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("notebooks", nargs="+", type=Path, metavar="NOTEBOOK", help="a file, or a folder of them")
    terminal.add_options(parser, "no pin")
    add(
        "--timeout",
        type=terminal.seconds,
        default=3600,
        metavar="SECONDS",
        help="for each notebook (%(default)s)",
    )
    add("--allow-errors", action="store_true", help="go on with the cells after one that fails")


def run(arguments: argparse.Namespace) -> int:
    return terminal.status_of(lambda: _run(arguments))


def _run(arguments: argparse.Namespace) -> int:
    options = terminal.options_of(arguments)
    plan = RunPlan(
        arguments.notebooks, options, timeout=arguments.timeout, allow_errors=arguments.allow_errors
    )
    counts = terminal.show(plan, options, "notebook", REPORT)
    if plan.has_invalid_profile:
        return 2
    return 0 if set(counts) == {"ok"} else 1

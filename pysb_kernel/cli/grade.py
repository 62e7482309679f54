"""`pysb-kernel grade`: mark submissions with pytest tests that they can neither read nor fool."""

import argparse
from pathlib import Path

from pysb_kernel.batch import terminal
from pysb_kernel.batch.grading.plan import DEFAULT_PROFILE, GradePlan
from pysb_kernel.batch.grading.reports import PAGE


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("tests", type=Path, metavar="TESTS", help="a pytest file, or a folder with its helpers")
    add(
        "submissions",
        nargs="+",
        type=Path,
        metavar="SUBMISSION",
        help="an .ipynb or .py file, or a folder of them",
    )
    terminal.add_options(parser, DEFAULT_PROFILE)
    add(
        "--data",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="a file or folder to copy into each submission's folder; may be repeated",
    )
    for option, what in (("--timeout", "each test"), ("--load-timeout", "each cell or file")):
        add(option, type=terminal.seconds, metavar="SECONDS", help=f"for {what} (eval-timeout)")


def run(arguments: argparse.Namespace) -> int:
    return terminal.status_of(lambda: _run(arguments))


def _run(arguments: argparse.Namespace) -> int:
    options = terminal.options_of(arguments)
    plan = GradePlan(
        arguments.tests,
        arguments.submissions,
        options,
        data=arguments.data,
        timeout=arguments.timeout,
        load_timeout=arguments.load_timeout,
    )
    return 0 if set(terminal.show(plan, options, "submission", PAGE)) == {"marked"} else 1

"""`pysb-kernel grade`: mark submissions with pytest tests that they can neither read nor fool."""

import argparse
from pathlib import Path
from typing import Any

from pysb_kernel.batch import terminal
from pysb_kernel.batch.grading.plan import DEFAULT_PROFILE, GradePlan, Marking
from pysb_kernel.batch.grading.reports import PAGE
from pysb_kernel.batch.grading.submissions import PER


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("tests", type=Path, metavar="TESTS", help="a pytest file, or a folder with its helpers")
    add(
        "submissions",
        nargs="+",
        type=Path,
        metavar="SUBMISSION",
        help="an .ipynb or .py file, a folder of them, or a zip from a learning platform",
    )
    terminal.add_options(parser, DEFAULT_PROFILE)
    add("--per", choices=PER, default="file", help="what one submission is, in a folder (file)")
    add("--feedback", type=Path, metavar="DIR", help="write a page for each student there")
    add("--assignment", metavar="NAME", help="its name in Canvas (that of TESTS)")
    add_marking_options(parser)


def add_marking_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--data",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="a file or folder to copy into each submission's folder; may be repeated",
    )
    add("--main", metavar="FILE", help="the file to load (the one that defines what is tested)")
    add(
        "--stdin",
        action="append",
        default=[],
        metavar="LINE",
        help="a line of input for loading; may be repeated",
    )
    for option, what in (("--timeout", "each test"), ("--load-timeout", "each cell or file")):
        add(option, type=terminal.seconds, metavar="SECONDS", help=f"for {what} (eval-timeout)")


def marking_of(arguments: argparse.Namespace, **more: Any) -> Marking:
    stdin = "".join(f"{line}\n" for line in arguments.stdin)
    given = arguments.data, arguments.timeout, arguments.load_timeout, arguments.main
    return Marking(*given, stdin=stdin, **more)


def run(arguments: argparse.Namespace) -> int:
    return terminal.status_of(lambda: _run(arguments))


def _run(arguments: argparse.Namespace) -> int:
    options, feedback = terminal.options_of(arguments), arguments.feedback
    marking = marking_of(
        arguments,
        per=arguments.per,
        feedback=feedback and feedback.resolve(),
        assignment=arguments.assignment,
    )
    plan = GradePlan(arguments.tests, arguments.submissions, options, marking)
    return 0 if set(terminal.show(plan, options, "submission", PAGE)) == {"marked"} else 1

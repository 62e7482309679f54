"""`pysb-kernel selftest`: run the tests that you were given on your work, as the marking will."""

import argparse
import tempfile
from pathlib import Path

from pysb_kernel.batch import terminal
from pysb_kernel.batch.grading.feedback import Feedback
from pysb_kernel.batch.grading.plan import GradePlan, Marking
from pysb_kernel.batch.job import Row
from pysb_kernel.batch.run_batch import Options, run_batch
from pysb_kernel.cli.grade import add_marking_options, marking_of
from pysb_kernel.policy.wording import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("tests", type=Path, metavar="TESTS", help="the pytest file or folder that you were given")
    add("work", type=Path, nargs="?", default=Path(), help="a file, folder or zip (this folder)")
    add("--profile", metavar="NAME", help="the profile that the marking uses")
    add("--config", type=Path, metavar="FILE", help="its profile file")
    add_marking_options(parser)


def run(arguments: argparse.Namespace) -> int:
    return terminal.status_of(lambda: _run(arguments, marking_of(arguments, per="argument")))


def _run(arguments: argparse.Namespace, marking: Marking) -> int:
    rows: list[Row] = []
    with tempfile.TemporaryDirectory() as out:
        options = Options(Path(out).resolve(), arguments.profile, arguments.config, jobs=1)
        run_batch(
            GradePlan(arguments.tests, [arguments.work], options, marking), options, rows.append
        )
    (row,) = rows
    if row["status"] == "error":
        print(printable(row["message"], 2000))
        return 1
    tests = [test | {"visible": True} for test in row["tests"]]  # The student has them all.
    for line in "\n".join(Feedback.of(row | {"tests": tests}).lines()).split("\n"):
        print(printable(line, 2000))
    return 0 if tests and all(test["outcome"] == "passed" for test in tests) else 1

"""What `run` and `grade` share on the command line: options, the progress bar and the summary."""

import argparse
import math
import signal
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from pysb_kernel.batch.errors import BatchError
from pysb_kernel.batch.job import Row
from pysb_kernel.batch.run_batch import Options, Plan, run_batch
from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.policy.wording import printable

MAX_JOBS = 10_000
INTERRUPTED = 130


def add_options(parser: argparse.ArgumentParser, default_profile: str) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="where results and reports go")
    add("--profile", metavar="NAME", help=f"pin the code to this profile ({default_profile})")
    add("--config", type=Path, metavar="FILE", help="the profile file, trusted by being named")
    add("--jobs", "-j", type=_jobs, metavar="N", help="how many run at once (one for each core)")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster, not on this machine")
    add("--resume", action="store_true", help="keep the results in DIR that are still current")


def options_of(arguments: argparse.Namespace) -> Options:
    given = arguments.profile, arguments.config, arguments.jobs, arguments.scheduler
    return Options(arguments.out.resolve(), *given, resume=arguments.resume)


def seconds(text: str) -> float:
    try:
        value = float(text.removesuffix("s"))
    except ValueError:
        value = math.nan
    if not 0 < value < 10**7:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value


def _jobs(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= MAX_JOBS):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {MAX_JOBS}")
    return int(text)


def status_of(command: Callable[[], int]) -> int:
    """Run a command, and turn what stops a whole batch into a message and an exit status."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return command()
    except (BatchError, OSError, ProfileError) as error:
        print("\n".join(printable(line, 1000) for line in str(error).split("\n")), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. To go on, give the same command with --resume.", file=sys.stderr)
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous)


def show(plan: Plan, options: Options, unit: str, report: str) -> Counter[str]:
    """Run the batch, with one line for each row that has a message."""
    with tqdm(total=len(plan.inputs), unit=unit, disable=None, leave=False) as bar:

        def on_row(row: Row) -> None:
            if row["message"]:
                bar.write(printable(f"{row['status']:<8}{row['name']}: {row['message']}", 600))
            bar.update()

        counts = run_batch(plan, options, on_row)
    summary = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    print(printable(f"{summary}. See {options.out / report}", 600))
    return counts

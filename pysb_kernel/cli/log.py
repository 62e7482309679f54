"""`pysb-kernel log`: read the decision log of a notebook's folder."""

import argparse
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pysb_kernel.policy.wording import printable
from pysb_kernel.store.log import DecisionLog

_NOT_SHOWN = ("version", "time", "pid", "event", "message", "layer")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", nargs="?", metavar="TEXT", help="show only records that hold this")
    parser.add_argument("--folder", type=Path, default=Path(), help="default: this folder")
    parser.add_argument("-n", "--limit", type=_count, metavar="N", help="show only the latest N")
    parser.add_argument("--json", action="store_true", help="print JSON Lines")


def run(arguments: argparse.Namespace) -> int:
    records = DecisionLog(arguments.folder, os.environ).read(arguments.text, arguments.limit)
    for record in records:
        print(json.dumps(record) if arguments.json else _line(record))
    if not records:
        folder = printable(str(arguments.folder.resolve()))
        print(f"No {'matching ' if arguments.text else ''}records for {folder}.", file=sys.stderr)
    return 0


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("write a whole number")
    return int(text)


def _line(record: Mapping[str, Any]) -> str:
    fields = [
        f"{name}={json.dumps(value, ensure_ascii=False)}"
        for name, value in record.items()
        if name not in _NOT_SHOWN and value is not None
    ]
    return printable(f"{record.get('time')} {record.get('event')} {' '.join(fields)}", 20_000)

"""`pysb-kernel snapshot`: save a running kernel's variables, or restore them into one."""

import argparse
import os
import sys
from pathlib import Path

from pysb_kernel.policy.wording import printable
from pysb_kernel.session.control_socket import live_sessions


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=("save", "restore"))
    parser.add_argument("file", type=Path)
    parser.add_argument("--kernel", help="which kernel (default: the one running in this folder)")
    parser.add_argument("--profile", help="use this profile and its worker, not the default")
    parser.add_argument(
        "--foreign", action="store_true", help="restore what another user or machine saved"
    )
    parser.add_argument(
        "--data-only", action="store_true", help="restore only plain data, under any profile"
    )


def run(arguments: argparse.Namespace) -> int:
    sessions = live_sessions(os.environ)
    if arguments.kernel:
        chosen = [session for session in sessions if session.name == arguments.kernel]
    else:
        chosen = [session for session in sessions if session.folder == os.getcwd()]
    if len(chosen) != 1:
        print(f"{len(chosen)} running kernels fit. Name one with --kernel:", file=sys.stderr)
        for session in sessions:
            print(f"  {session.name}  {printable(session.folder)}", file=sys.stderr)
        return 2
    is_saving = arguments.action == "save"
    answer = chosen[0].request(
        "snapshot" if is_saving else "restore",
        path=str(arguments.file.absolute()),
        profile=arguments.profile,
        foreign=arguments.foreign,
        data_only=arguments.data_only,
    )
    if "error" in answer:
        print(printable(answer["error"], 2000), file=sys.stderr)
        return 1
    names = printable(", ".join(answer["names"]), 2000) or "no variables"
    print(f"{'Saved' if is_saving else 'Restored'} {names}")
    for name, why in answer["skipped"].items():
        print(f"Not {'saved' if is_saving else 'restored'}: {printable(name)} ({printable(why)})")
    return 0

"""`pysb-kernel accept`: list the denials of running kernels, and answer one."""

import argparse
import os
import sys

from pysb_kernel.policy.wording import printable
from pysb_kernel.session.control_socket import LiveSession, live_sessions


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", help="a denial's id, or its start; without one, list them")
    parser.add_argument("--scope", choices=("once", "session", "saved"), default="session")
    parser.add_argument("--folder", action="store_true", help="widen a file's rule to its folder")
    parser.add_argument("--choice", type=int, metavar="N", help="take the choice with this number")
    parser.add_argument("--refuse", action="store_true", help="answer no to a held call")


def run(arguments: argparse.Namespace) -> int:
    sessions = live_sessions(os.environ)
    if arguments.id is None:
        _list(sessions)
        return 0
    found = [(s, d) for s in sessions for d in s.pending if d["id"].startswith(arguments.id)]
    if len(found) != 1 or len(arguments.id) < 6:
        print(
            "No one denial of a running kernel has that id (give at least 6 characters). "
            "List them with: pysb-kernel accept",
            file=sys.stderr,
        )
        return 1
    session, denial = found[0]
    op = "refuse" if arguments.refuse else "accept"
    choice = None if arguments.choice is None else arguments.choice - 1
    if choice is not None and not 0 <= choice < len(denial.get("choices", ())):
        print("That denial has no such choice. List them with: pysb-kernel accept", file=sys.stderr)
        return 1
    fields = {"scope": arguments.scope, "folder": arguments.folder, "choice": choice}
    answer = session.request(op, id=denial["id"], **fields)
    if "error" in answer:
        print(answer["error"], file=sys.stderr)
        return 1
    if not answer.get("rule"):
        print(f"Refused {printable(denial['rule'])}")
    else:
        print(f"Accepted {printable(answer['rule'])} ({arguments.scope})")
    return 0


def _list(sessions: list[LiveSession]) -> None:
    waiting = [session for session in sessions if session.pending]
    if not waiting:
        print("No running kernel has a denial to accept.")
    for session in waiting:
        print(f"Kernel {session.name} in {printable(session.folder)}")
        for denial in session.pending:
            state = "waiting for you" if denial["status"] == "held" else "refused"
            print(f"  {denial['id']}  {state}, {denial['risk']} risk\n    {denial['message']}")
            for number, choice in enumerate(denial.get("choices", ()), 1):
                rules = f": {printable(', '.join(choice['rules']), 2000)}" * bool(choice["rules"])
                print(f"    [{number}] {choice['label']}{rules}")

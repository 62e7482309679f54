"""`pysb-kernel undo`: take back a running kernel's last cell, or the files of one that ended."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing

from pysb_kernel.policy.wording import printable
from pysb_kernel.session.control_socket import LiveSession, live_sessions
from pysb_kernel.store.journal.folder import JournalError, JournalFolder, journals_root
from pysb_kernel.store.journal.history import History
from pysb_kernel.wire.frames import Message
from pysb_providers.links import real_path

_MAX_LISTED = 50
_DONE = {"created": "Brought back", "modified": "Restored", "deleted": "Removed"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", default=".", help="the notebook's folder (default: .)")
    parser.add_argument(
        "--files", action="store_true", help="only the files, also if the kernel has ended"
    )
    parser.add_argument("--redo", action="store_true", help="do the undone cell's changes again")
    parser.add_argument("--list", action="store_true", help="list the folder's journals")
    parser.add_argument("--kernel", help="which running kernel, if the folder has several")
    parser.add_argument("--journal", help="with --files, which journal (default: the latest)")


def run(arguments: argparse.Namespace) -> int:
    """Return 1 if nothing was undone, or if a file was left alone."""
    folder = real_path(arguments.folder)
    try:
        if arguments.list:
            return _list(folder)
        is_for_files = arguments.files or arguments.journal
        answer = _move_files(arguments, folder) if is_for_files else _ask(arguments, folder)
    except JournalError as error:
        answer = {"error": str(error)}
    if "error" in answer:
        print(
            "\n".join(printable(line, 2000) for line in answer["error"].split("\n")),
            file=sys.stderr,
        )
        return 1
    for cell in answer.get("cells", ()):
        print(
            f"{'Redid' if arguments.redo else 'Undid'} the files of {printable(cell or 'a cell')}"
        )
    print(answer.get("note", ""), end="")
    for change in answer["changes"][:_MAX_LISTED]:
        print(f"  {_DONE[change['kind']]} {printable(change['path'])}")
    if len(answer["changes"]) > _MAX_LISTED:
        print(f"  and {len(answer['changes']) - _MAX_LISTED:,} more")
    for sentence in answer["lost"]:
        print(printable(sentence, 2000), file=sys.stderr)
    return 1 if answer["lost"] and is_for_files else 0


def _ask(arguments: argparse.Namespace, folder: str) -> Message:
    sessions = live_sessions(os.environ)
    name = arguments.kernel
    chosen = [each for each in sessions if (each.name == name if name else each.folder == folder)]
    if len(chosen) == 1:
        answer = chosen[0].request("redo" if arguments.redo else "undo")
        return answer | {"note": f"{'Redid' if arguments.redo else 'Undid'} one cell.\n"}
    if chosen or name:
        names = "".join(f"\n  {each.name}  {each.folder}" for each in chosen or sessions)
        raise JournalError(f"{len(chosen)} running kernels fit. Name one with --kernel:{names}")
    raise JournalError(
        f"No kernel is running in {folder}. To bring back the files of one that has ended, run: "
        "pysb-kernel undo --files"
    )


def _move_files(arguments: argparse.Namespace, folder: str) -> Message:
    for disk in _journals(folder, arguments.journal):
        if not disk.lock():
            return _host_of(disk).request("undo_files", forwards=arguments.redo)
        with closing(disk):
            history = History.recover(disk)
            if history.unfinished:
                note = "Finished the undo that had been interrupted.\n"
                return history.move(history.unfinished[0]).to_json() | {"cells": [], "note": note}
            if any(step.changes for step in history.steps.values()):
                return history.move(history.next_to(forwards=arguments.redo)).to_json()
    raise JournalError(
        f"There is nothing to undo: no journal has a change by a notebook in {folder}. Run this "
        "in the notebook's folder. A kernel keeps a journal only while undo is on."
    )


def _host_of(disk: JournalFolder) -> LiveSession:
    for session in live_sessions(os.environ):
        if session.journal == disk.path:
            return session
    raise JournalError(
        f"The journal {disk.path} is in use by a kernel that does not answer, or by another "
        "`pysb-kernel undo`. End that one, and try again."
    )


def _journals(folder: str, name: str | None = None) -> Iterator[JournalFolder]:
    for disk in JournalFolder.all_in(journals_root(os.environ)):
        if disk.name == name or (not name and disk.last_change() and disk.is_for(folder)):
            yield disk


def _list(folder: str) -> int:
    journals = list(_journals(folder))
    if not journals:
        print(f"No journal has a change by a notebook in {printable(folder)}.")
    for disk in journals:
        with closing(disk):
            has_ended = disk.lock()
            history = History.recover(disk) if has_ended else History.read(disk)
        print(f"Journal {disk.name}{'' if has_ended else ' (its kernel is running)'}")
        done = {step.position for step in history.ancestors(history.position)}
        for number, step in sorted(history.steps.items()):
            if count := len(step.changes):
                when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(step.time))
                label = "between cells" if step.label is None else printable(step.label or "a cell")
                files = f"{count:,} file{'s' * (count > 1)}{'' if number in done else ', undone'}"
                print(f"  {when}  {label} ({files})")
    return 0

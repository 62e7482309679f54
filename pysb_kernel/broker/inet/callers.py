"""Which program makes a call, for the net rules and secrets that are kept to some."""

import os

from pysb_kernel.broker import procfs
from pysb_kernel.broker.access import Access
from pysb_kernel.policy.network_callers import name_of
from pysb_providers.linux.notify import Call


def program_of(call: Call, access: Access) -> str:
    """Its name, if all the files that it runs are installed ones. Else nothing."""
    if not access.rules.names_programs:
        return ""
    program = procfs.link(f"{call.tid}/exe")
    paths = set()
    for row in (line.split(None, 5) for line in procfs.lines(f"{call.tid}/maps")):
        runs = row[5:] and b"x" in row[1] and row[4] != b"0"
        if runs and (path := os.fsdecode(row[5])) not in paths:
            if path not in access.areas.floor or access.allows("write", path):
                return ""
            paths.add(path)
    # An exec in another thread would have ended the call, and may have taken its number.
    return name_of(program) if program in paths and call.is_waiting() else ""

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
    program = os.readlink(f"/proc/{call.tid}/exe")
    rows = (line.split(None, 5) for line in procfs.read(f"{call.tid}/maps").split(b"\n"))
    code = {os.fsdecode(row[5]) for row in rows if row[5:] and b"x" in row[1] and row[4] != b"0"}
    is_installed = program in code and all(
        path in access.areas.floor and not access.allows("write", path) for path in code
    )
    # An exec in another thread would have ended the call, and may have taken its number.
    return name_of(program) if is_installed and call.is_waiting() else ""

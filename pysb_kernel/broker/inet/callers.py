"""Which program makes a call, for the net rules and secrets that are kept to some."""

import os

from pysb_kernel.broker.access import Access
from pysb_kernel.policy.network_callers import name_of
from pysb_providers.linux.notify import Call


def program_of(call: Call, access: Access) -> str:
    """Its name, if all the files that it runs are installed ones. Else nothing."""
    if not access.rules.names_programs:
        return ""
    program = os.readlink(f"/proc/{call.tid}/exe")
    is_mapped = False
    with open(f"/proc/{call.tid}/maps", "rb") as maps:
        for row in (line.removesuffix(b"\n").split(None, 5) for line in maps):
            if row[5:] and b"x" in row[1] and row[4] != b"0":
                path = os.fsdecode(row[5])
                if path not in access.areas.floor or access.allows("write", path):
                    return ""
                is_mapped |= path == program
    # An exec in another thread would have ended the call, and may have taken its number.
    return name_of(program) if is_mapped and call.is_waiting() else ""

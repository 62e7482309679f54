"""Records what the worker does to files, and keeps what it overwrites, for `store.journal`.

It runs in the broker and in the VM's supervisor, around `apply`. It sees only operations that are
already allowed, and a fault of its own never fails one, so it is no part of the enforcement core.
"""

import os
from contextlib import suppress

#: In a worker's private root, a link to the file whose time says when the worker last ran.
ALIVE_LINK = "alive"


def note_end(root: str) -> None:
    """The worker is dead, so whatever changes from now on is another program's doing."""
    with suppress(OSError):
        os.utime(f"{root}/{ALIVE_LINK}")

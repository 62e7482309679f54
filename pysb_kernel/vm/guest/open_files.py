"""Brings the guest's page cache and the host's files into line, before and after an undo."""

import os
import stat
from contextlib import ExitStack, suppress

from pysb_kernel.broker import procfs
from pysb_kernel.broker.tree import Tree
from pysb_providers.linux import libc


def flush_open_files() -> None:
    """Send the host what was written through maps, and drop pages that it has changed since."""
    os.sync()  # For maps whose descriptor is closed.
    served = os.stat("/").st_dev
    for pid in Tree().scan():
        for fd in procfs.numbered(f"{pid}/fd"):
            link = f"/proc/{pid}/fd/{fd}"
            with suppress(OSError), ExitStack() as opened:
                # Linux drops a file's pages when it learns of a new size or time.
                if os.lstat(link).st_mode & stat.S_IWUSR and os.stat(link).st_dev == served:
                    # Opening it anew would be judged by the profile of the moment.
                    opened.callback(os.close, process := libc.pidfd_open(pid))
                    opened.callback(os.close, copy := libc.syscall("pidfd_getfd", process, fd, 0))
                    os.fsync(copy)

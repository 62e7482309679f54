"""The one place where a file operation is performed, for the broker and the VM's file service.

It judges nothing, and acts only on pins: the file's own, or its folder's and one name there.
"""

import os
import stat
import struct

from pysb_kernel.broker.paths import Place
from pysb_kernel.policy.operations import Operation
from pysb_providers.linux.libc import AT_EMPTY_PATH, AT_FDCWD, syscall

RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2

#: The mode bits that a cell may set. A set-id program would outlive the sandbox.
_PLAIN_MODE = 0o1777


def apply(operation: Operation, place: Place, destination: Place | None = None) -> int:
    """Return the new descriptor if the operation opens a file, and else 0."""
    flags, mode = operation.flags, operation.mode & _PLAIN_MODE
    match operation.verb, destination:
        case "read" | "list", None:
            return os.open(place.handle, flags)
        case "write", None:
            _drop_set_id(place)
            return os.open(place.handle, flags)
        case "create", None:
            return os.open(place.name, flags | os.O_CREAT | os.O_EXCL, mode, dir_fd=place.parent())
        case "tmpfile", None:
            return os.open(".", flags, mode, dir_fd=place.existing())
        case "mkdir", None:
            os.mkdir(place.name, mode, dir_fd=place.parent())
        case "mknod", None:
            kind = stat.S_IFIFO if stat.S_ISFIFO(operation.mode) else stat.S_IFREG
            os.mknod(place.name, kind | mode, dir_fd=place.parent())
        case "symlink", None:
            os.symlink(operation.text, place.name, dir_fd=place.parent())
        case "unlink", None:
            os.unlink(place.name, dir_fd=place.parent())
        case "rmdir", None:
            os.rmdir(place.name, dir_fd=place.parent())
        case "link", Place() as new:
            os.link(place.handle, new.name, dst_dir_fd=new.parent())
        case "rename" | "exchange", Place() as new:
            names = place.parent(), os.fsencode(place.name), new.parent(), os.fsencode(new.name)
            syscall("renameat2", *names, RENAME_EXCHANGE if operation.verb == "exchange" else flags)
        case "truncate", None:
            syscall("truncate", place.handle.encode(), operation.size)
        case "chmod", None:
            inherited_group = operation.mode & stat.S_ISGID if operation.files[0].is_folder else 0
            os.chmod(place.handle, mode | inherited_group)
        case "chown", None:
            syscall("fchownat", place.existing(), b"", *operation.owner, AT_EMPTY_PATH)
        case "utime", None:
            times = struct.pack("qqqq", *operation.times) if operation.times else None
            syscall("utimensat", AT_FDCWD, place.handle.encode(), times, 0)
        case "setxattr", None:
            os.setxattr(place.handle, operation.text, operation.value, flags)
        case "removexattr", None:
            os.removexattr(place.handle, operation.text)
        case _:
            raise ValueError(f"{operation.verb} is not an operation on these files")
    return 0


def _drop_set_id(place: Place) -> None:
    """Linux does so at a write, but not at a change through a memory map."""
    mode = place.status().st_mode
    if stat.S_ISREG(mode) and (
        mode & stat.S_ISUID or (mode & stat.S_ISGID and mode & stat.S_IXGRP)
    ):
        os.chmod(place.handle, mode & _PLAIN_MODE)

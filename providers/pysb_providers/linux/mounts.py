"""Namespaces and mounts, by descriptor."""

import os
import struct
from fcntl import ioctl

from pysb_providers.linux.libc import AT_EMPTY_PATH, AT_FDCWD, syscall

NEW_MOUNTS, NEW_USERS = 0x20000, 0x10000000
SAME_MOUNT, NO_SYMLINKS = 1, 4

_GET_OWNER = 0xB701
_AT_RECURSIVE, _TREE_CLONE = 0x8000, 1
_FROM_DESCRIPTOR = 4
_RECURSIVE_SLAVE = 0x4000 | 0x80000
_SET_STRING, _CREATE = 1, 6
_NO_SUID_DEV_OR_EXEC = 2 | 4 | 8
_DETACH, _NO_FOLLOW = 2, 8


def open_below(folder: int, path: str, flags: int, resolve: int) -> int:
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, 0, resolve)
    return syscall("openat2", folder, os.fsencode(path), how, len(how))


def owner_of(namespace: int) -> int:
    """The user namespace whose capabilities count in this one."""
    return ioctl(namespace, _GET_OWNER)


def join(namespace: int) -> None:
    syscall("setns", namespace, 0)


def leave(kinds: int) -> None:
    """Move into new namespaces of these kinds."""
    syscall("unshare", kinds)


def stop_propagation() -> None:
    """The host's later mounts may still arrive here, but none of ours goes back."""
    syscall("mount", None, b"/", None, _RECURSIVE_SLAVE, None)


def clone_tree(real_path: str) -> int:
    """A loose mount of this file or folder, with the mounts below it. No symlink is followed."""
    pinned = open_below(AT_FDCWD, real_path, os.O_PATH, NO_SYMLINKS)
    try:
        flags = _TREE_CLONE | AT_EMPTY_PATH | _AT_RECURSIVE | os.O_CLOEXEC
        return syscall("open_tree", pinned, b"", flags)
    finally:
        os.close(pinned)


def empty_tree() -> int:
    """A loose mount of a new tmpfs."""
    context = syscall("fsopen", b"tmpfs", 0)
    try:
        syscall("fsconfig", context, _SET_STRING, b"mode", b"755", 0)
        syscall("fsconfig", context, _CREATE, None, None, 0)
        return syscall("fsmount", context, 0, _NO_SUID_DEV_OR_EXEC)
    finally:
        os.close(context)


def attach(tree: int, folder: int, name: str) -> None:
    syscall("move_mount", tree, b"", folder, os.fsencode(name), _FROM_DESCRIPTOR)


def unmount(folder: int, name: str) -> None:
    """Raises OSError (EBUSY) while it is in use. This changes the working folder."""
    os.fchdir(folder)
    syscall("umount2", os.fsencode(name), _NO_FOLLOW)


def make_root(tree: int) -> None:
    """Make an attached tree the root of this namespace, and drop the old one."""
    os.fchdir(tree)
    syscall("pivot_root", b".", b".")
    syscall("umount2", b".", _DETACH)
    os.chdir("/")

"""Landlock: what a process may open by itself."""

import os
import stat
import struct
from collections.abc import Iterable

from pysb_providers.linux.libc import syscall

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER = 1, 2, 4, 8
_TRUNCATE, _DEVICE_IOCTL = 1 << 14, 1 << 15
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _DEVICE_IOCTL
_SCOPE_SOCKETS_AND_SIGNALS = 3
_RULE_PATH_BENEATH = 1
_ASK_VERSION = 1


def abi_version() -> int:
    """Raises OSError: ENOSYS if Landlock is not built in, EOPNOTSUPP if it is switched off."""
    return syscall("landlock_create_ruleset", None, 0, _ASK_VERSION)


def restrict(
    readable: Iterable[str], writable: Iterable[str] = (), unlistable: Iterable[str] = ()
) -> None:
    """From now on, reach only these trees. Those that do not exist are passed over.

    A restricted process also cannot trace, or look into, a process outside its own tree.
    """
    version = abi_version()
    handled = _known_rights(version)
    scoped = _SCOPE_SOCKETS_AND_SIGNALS if version >= 6 else 0
    attributes = struct.pack("QQQ", handled, 0, scoped)
    ruleset = syscall("landlock_create_ruleset", attributes, len(attributes), 0)
    try:
        for path in readable:
            _allow(ruleset, path, _EXECUTE | _READ_FILE | _READ_FOLDER)
        for path in unlistable:
            _allow(ruleset, path, _EXECUTE | _READ_FILE)
        for path in writable:
            _allow(ruleset, path, handled)
        syscall("landlock_restrict_self", ruleset, 0)
    finally:
        os.close(ruleset)


def _known_rights(version: int) -> int:
    count = 13 + sum(version >= first for first in (2, 3, 5))  # REFER, TRUNCATE, IOCTL_DEV
    return (1 << count) - 1


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        fd = os.open(path, os.O_PATH)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    try:
        if not stat.S_ISDIR(os.fstat(fd).st_mode):
            rights &= _FILE_RIGHTS
        syscall("landlock_add_rule", ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
    finally:
        os.close(fd)

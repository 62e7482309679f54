"""Enters the namespaces that a launcher has made, and starts the worker there."""

import _socket
import os
from contextlib import suppress
from typing import NoReturn

from pysb_providers.floor import Floor
from pysb_providers.linux import libc, mounts
from pysb_providers.namespaces.inside import (
    KINDS,
    keeps_exit_status,
    namespace_ids,
    reap,
    require_new,
    set_root,
    start_worker,
)
from pysb_providers.provider import Program


def join_holder(
    holder: int, line: _socket.socket, cat: str, floor: Floor, program: Program
) -> None:
    """The holder, and every process in its namespaces, ends when `line` is closed."""
    require_new(namespace_ids("self"), namespace_ids(holder))
    spaces = [os.open(f"/proc/{holder}/ns/{kind}", os.O_RDONLY) for kind in KINDS]
    owner = mounts.owner_of(spaces[0])
    numbering = _Numbering()
    try:
        # Root puts off the user namespace, in which it could not pass through others' folders.
        mounts.join(spaces[0])
        is_privileged = True
    except PermissionError:
        mounts.join(owner)
        is_privileged = False
    for space in spaces:
        mounts.join(space)

    def inside() -> NoReturn:
        numbering.apply()
        set_root(floor, program)
        if is_privileged and not program.passes_closed_folders:
            mounts.join(owner)
        start_worker(floor, program)
        _stay(line, cat)

    if not os.fork():  # Only a child is in the PID namespace.
        inside()


def _stay(line: _socket.socket, cat: str) -> NoReturn:
    """Keep the line open. Where Linux does the reaping, `cat` can, in a tenth of the memory."""
    os.dup2(line.fileno(), 0)
    if keeps_exit_status():
        os.dup2(0, 1)
        libc.close_from(2)
        with suppress(OSError):
            os.execve(cat, [cat], {})
    reap()


class _Numbering:
    """Workers share /dev/shm and folders, where libraries name files by pid. So theirs differ."""

    def __init__(self) -> None:
        self._counter: int | None = None
        with suppress(OSError), open("/proc/sys/kernel/pid_max", "rb") as file:
            limit = int(file.read())
            self._start = max(2, (os.getpid() + limit // 2) % limit)
            self._counter = os.open("/proc/sys/kernel/ns_last_pid", os.O_WRONLY)

    def apply(self) -> None:
        if self._counter is not None:
            with suppress(OSError):
                os.write(self._counter, b"%d" % self._start)

"""The Python that firejail runs. It gets the worker's descriptors from a helper outside."""

import _socket
import marshal
import os
import struct
from typing import NoReturn

from pysb_providers.floor import Floor
from pysb_providers.linux import libc, mounts
from pysb_providers.namespaces.inside import (
    namespace_ids,
    reap,
    require_new,
    set_root,
    start_worker,
)
from pysb_providers.namespaces.launcher import run_and_exit
from pysb_providers.provider import HANDOFF_FD, Program

#: The worker's descriptors, and then the plan.
_DESCRIPTORS = struct.Struct(f"{HANDOFF_FD + 2}i")


def hand_over(line: _socket.socket, floor: Floor, program: Program) -> None:
    """Inherited descriptors would stay open in firejail's own processes."""
    with open(libc.memfd_create("plan"), "w+b") as file:
        marshal.dump((tuple(floor), tuple(program), namespace_ids("self")), file)
        file.seek(0)
        fds = _DESCRIPTORS.pack(*range(HANDOFF_FD + 1), file.fileno())
        line.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fds)])


def main() -> NoReturn:
    os.write(1, os.read(0, 1))
    line = _socket.socket(fileno=0)
    _, extras, _, _ = line.recvmsg(1, _socket.CMSG_SPACE(_DESCRIPTORS.size))
    line.detach()
    *wanted, plan = _DESCRIPTORS.unpack(extras[0][2])
    with open(plan, "rb") as file:
        floor, program, outside = marshal.load(file)
    libc.keep_only(wanted)
    run_and_exit(lambda: _confine(Floor(*floor), Program(*program), outside))


def _confine(floor: Floor, program: Program, outside: dict[str, str]) -> NoReturn:
    require_new(outside, namespace_ids("self"))
    try:
        # Root puts off the user namespace, in which it could not pass through others' folders.
        mounts.leave(mounts.NEW_MOUNTS)
        is_privileged = True
    except PermissionError:
        _enter_user_namespace()
        mounts.leave(mounts.NEW_MOUNTS)
        is_privileged = False
    set_root(floor, program)
    if is_privileged and not program.passes_closed_folders:
        _enter_user_namespace()
    start_worker(floor, program)
    reap()


def _enter_user_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    mounts.leave(mounts.NEW_USERS)
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"{user} {user} 1"),
        ("gid_map", f"{group} {group} 1"),
    ):
        with open(f"/proc/self/{name}", "wb", buffering=0) as file:
            file.write(text.encode())

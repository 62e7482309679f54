"""The last steps inside the namespaces: start the worker, and reap what it leaves."""

import _signal  # type: ignore[import-not-found]
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from pysb_providers.enter import enter
from pysb_providers.errors import ProviderError
from pysb_providers.floor import Floor
from pysb_providers.linux import libc, mounts
from pysb_providers.namespaces.view import MountTree
from pysb_providers.provider import Program

KINDS = ("mnt", "pid", "ipc", "net")

_KEEPS_EXIT_STATUS = (6, 15)
_ZOMBIE_SECONDS = 0.2


def namespace_ids(process: int | str) -> dict[str, str]:
    return {kind: os.readlink(f"/proc/{process}/ns/{kind}") for kind in KINDS}


def require_new(outside: Mapping[str, str], inside: Mapping[str, str]) -> None:
    """A launcher may run its command as it is, as firejail does within a container."""
    if shared := [kind for kind in KINDS if outside[kind] == inside[kind]]:
        raise ProviderError(f"its launcher made no new namespace of the kind {', '.join(shared)}")


def set_root(floor: Floor, program: Program) -> None:
    """The notebook's worker keeps the host's root, so that `stat` tells it the truth."""
    mounts.stop_propagation()
    if program.wants_hiding:
        MountTree(floor, program).build()


def start_worker(floor: Floor, program: Program) -> None:
    """Fork the worker. This process gives up its rights, and must stay to reap what that leaves."""
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    if keeps_exit_status():
        _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # Linux then reaps, after an exec too.
    if not os.fork():
        enter(floor, program)
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.drop_capabilities()


def keeps_exit_status() -> bool:
    """Whether a pidfd still tells how a process ended once it has been reaped."""
    major, minor, *_ = os.uname().release.replace("-", ".").split(".")
    return (int(major), int(minor.rstrip("+"))) >= _KEEPS_EXIT_STATUS


def reap() -> NoReturn:
    """Stay until the last process below this one has ended. Only descriptor 0 is kept."""
    libc.close_from(1)
    with suppress(ChildProcessError):
        while True:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
            time.sleep(_ZOMBIE_SECONDS)  # The broker reads a status from the zombie.
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)

"""The last step of every provider: put this process on the floor and run the worker."""

import _signal  # type: ignore[import-not-found]
import _socket
import os
import resource
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from pysb_providers.floor import Floor
from pysb_providers.linux import landlock, libc, seccomp
from pysb_providers.provider import HANDOFF_FD, Program
from pysb_providers.syscall_rules import worker_rules

#: Commands whose code this process holds already, because it was forked from a fork server.
PRELOADED: dict[tuple[str, ...], Callable[[], NoReturn]] = {}


def enter(floor: Floor, program: Program) -> NoReturn:
    """Send the broker the seccomp listener, or else the reason for failing. Any fault is fatal."""
    handoff = _socket.socket(fileno=HANDOFF_FD)
    try:
        libc.close_from(HANDOFF_FD + 1)
        _prepare(program)
        libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
        libc.drop_capabilities([libc.CAP_DAC_OVERRIDE] * program.passes_closed_folders)
        landlock.restrict(floor.readable + floor.private[1:], program.devices, floor.private[:1])
        listener = seccomp.install(worker_rules(has_home=not program.wants_hiding), listen=True)
    except OSError as error:
        handoff.send(str(error).encode(errors="replace"))
        os._exit(126)
    handoff.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener))])
    os.close(listener)
    handoff.close()
    if preloaded := PRELOADED.get(tuple(program.argv)):
        _run_in_place(preloaded, program)
    try:
        os.execve(program.argv[0], program.argv, program.environ)
    except OSError as error:
        os.write(2, f"The worker cannot be started: {error}\n".encode(errors="replace"))
    os._exit(127)


def _run_in_place(preloaded: Callable[[], NoReturn], program: Program) -> NoReturn:
    # The broker lets the launch's exec through unjudged, so it must not be left for a cell.
    with suppress(OSError):
        os.execv(os.devnull, [os.devnull])
    os.environ.clear()
    os.environ.update(program.environ)
    preloaded()


def _prepare(program: Program) -> None:
    os.chdir(program.folder)
    # In a session of its own the worker has no terminal, and no process group but its own to join.
    if os.getsid(0) != os.getpid():
        os.setsid()
    for signum in (_signal.SIGPIPE, _signal.SIGXFSZ, _signal.SIGINT, _signal.SIGCHLD):
        _signal.signal(signum, _signal.SIG_DFL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    # The kernel would write a core file where the broker does not see it.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb", buffering=0) as score:
        score.write(b"1000")

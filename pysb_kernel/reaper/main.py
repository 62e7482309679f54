"""The process that the host starts. It forks the broker, which forks the worker.

    host -> reaper -> broker -> worker

The reaper only waits. When the host or the broker ends, by SIGKILL too, it kills all that is left
and removes the private folders. If the reaper is killed, the broker does the same.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import marshal
import os
import select
import sys
from contextlib import suppress
from typing import Any, NoReturn

from pysb_providers.floor import Floor
from pysb_providers.linux import libc
from pysb_providers.provider import HANDOFF_FD, Program, Provider, load_provider

Settings = dict[str, Any]


def main(settings_fd: int) -> NoReturn:
    with open(settings_fd, "rb") as file:
        settings: Settings = marshal.load(file)
    # VS Code interrupts every descendant of a kernel. Only the worker undoes this.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [_signal.SIGINT])
    libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
    reaper = libc.pidfd_open(os.getpid())
    gc.freeze()  # A collection in the broker would copy the pages that the two share.
    if not (broker := os.fork()):
        _become_broker(settings, reaper)
    for fd in (*settings["worker_fds"], *settings["broker_fds"].values()):
        os.close(fd)
    # A signal to the whole tree must leave someone to clean up.
    for signum in (_signal.SIGTERM, _signal.SIGHUP):
        _signal.signal(signum, _signal.SIG_IGN)
    endings = select.poll()
    for fd in (libc.pidfd_open(broker), *settings["lifelines"]):
        endings.register(fd, select.POLLIN)
    endings.poll()
    _clean_up(settings)


def _become_broker(settings: Settings, reaper: int) -> NoReturn:
    try:
        libc.prctl(libc.PR_SET_CHILD_SUBREAPER, 1)
        *stronger, last = settings["providers"]
        for reference in stronger:
            provider, handoff = _launch(settings, reference)
            if _brings_listener(handoff):
                break
            handoff.close()
            _kill_all()
        else:
            provider, handoff = _launch(settings, last)
        for fd in settings["worker_fds"]:
            os.close(fd)
        # Imported only now, while the worker is being confined.
        from pysb_kernel.broker.server import serve

        serve(settings, provider, handoff, reaper)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        if select.select([reaper], [], [], 0)[0]:
            _clean_up(settings)
        os._exit(1)


def _launch(settings: Settings, reference: str) -> tuple[Provider, _socket.socket]:
    provider = load_provider(reference, settings["options"])
    provider.prepare(Floor(*settings["floor"]), Program(*settings["program"]))
    handoff, worker_end = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    handoff.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
    if not os.fork():
        _become_worker(settings, provider, worker_end.fileno())
    worker_end.close()
    return provider, handoff


def _brings_listener(handoff: _socket.socket) -> bool:
    """The launch is the probe: a provider that fails has run nothing of the worker's."""
    __import__("pysb_kernel.broker.server")  # while waiting
    return handoff.recv(2, _socket.MSG_PEEK) == b"."


def _become_worker(settings: Settings, provider: Provider, handoff: int) -> NoReturn:
    try:
        libc.prctl(libc.PR_SET_PDEATHSIG, _signal.SIGKILL)
        libc.keep_only((0, *settings["worker_fds"], handoff))
        handoff = HANDOFF_FD
        provider.launch(Floor(*settings["floor"]), Program(*settings["program"]))
    except BaseException as error:
        os.write(handoff, (str(error) or repr(error)).encode(errors="replace"))
    finally:
        os._exit(126)


def _clean_up(settings: Settings) -> NoReturn:
    from pysb_kernel.broker.cgroup import Cgroup
    from pysb_kernel.broker.folders import PrivateFolders

    _kill_all()
    Cgroup.remove(os.path.basename(settings["root"]))
    PrivateFolders(settings["root"]).remove()
    os._exit(0)


def _kill_all() -> None:
    from pysb_kernel.broker.tree import Tree

    # A PID namespace cannot end while one of its processes is a zombie here, so Linux reaps them.
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)
    # With no child left there is no descendant either, whatever a scan of /proc has missed.
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                Tree().kill()
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)

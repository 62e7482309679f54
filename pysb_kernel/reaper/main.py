"""The process that the host starts. It forks the broker, which forks the worker.

    host -> reaper -> broker -> worker

The reaper only waits. When the host or the broker ends, by SIGKILL too, it kills all that is left
and removes the private folders. If the reaper is killed, the broker does the same.

It forks before it imports anything large, or both processes would come to hold a copy.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import gc
import marshal
import os
import select
import sys

from pysb_providers.linux import libc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn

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
        from pysb_kernel.reaper.launch import launch_worker

        # The broker's own code is imported while the worker is being confined.
        provider, handoff = launch_worker(settings, lambda: __import__("pysb_kernel.broker.server"))
        for fd in settings["worker_fds"]:
            os.close(fd)
        from pysb_kernel.broker.server import serve

        serve(settings, provider, handoff, reaper)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        if select.select([reaper], [], [], 0)[0]:
            _clean_up(settings)
        os._exit(1)


def _clean_up(settings: Settings) -> NoReturn:
    from pysb_kernel.broker.cgroup import Cgroup
    from pysb_kernel.broker.folders import PrivateFolders
    from pysb_kernel.broker.journal import note_end
    from pysb_kernel.broker.tree import kill_and_reap_all

    kill_and_reap_all()
    note_end(settings["root"])
    Cgroup.remove(os.path.basename(settings["root"]))
    PrivateFolders(settings["root"]).remove()
    os._exit(0)

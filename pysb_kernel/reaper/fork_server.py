"""The fork server's own process. It imports, and then forks a reaper for each request."""

import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from pysb_kernel.reaper import main as reaper
from pysb_providers import enter

_MAX_FDS = 32
# What the reaper and the broker would import for every worker.
_BROKER_MODULES = (
    "pysb_kernel.broker.server",
    "pysb_kernel.policy.files",
    "pysb_kernel.reaper.launch",
    "pysb_providers.landlock",
    "pysb_providers.bwrap",
    "pysb_providers.unshare",
    "pysb_providers.namespaces.joining",
    "pysb_providers.namespaces.launcher",
)


def main(worker_package: str, *modules: str) -> None:
    gc.disable()
    requests = socket.socket(fileno=os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    for name in (*_BROKER_MODULES, *modules):
        # Whoever needs one that is missing will say so.
        with suppress(ImportError):
            importlib.import_module(name)
    worker_main = importlib.import_module(f"{worker_package}.__main__").main
    command = (*sys.orig_argv[: sys.orig_argv.index("-m") + 1], worker_package)
    enter.PRELOADED[command] = lambda: _be_worker(worker_main)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, fds, _, _ = socket.recv_fds(requests, 4096, _MAX_FDS)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            requests.close()
            _become_reaper(fds, *marshal.loads(request))
        for fd in fds:
            os.close(fd)


def _become_reaper(fds: Sequence[int], settings_fd: int, numbers: Sequence[int]) -> NoReturn:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        spare = max(*fds, *numbers) + 1
        copies = [fcntl.fcntl(fd, fcntl.F_DUPFD, spare) for fd in fds]
        for fd in fds:
            os.close(fd)
        for copy, number in zip(copies, numbers, strict=True):
            os.dup2(copy, number)
            os.close(copy)
        reaper.main(settings_fd)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(1)


def _be_worker(worker_main: Callable[[], None]) -> NoReturn:
    """Runs confined. It does what a new interpreter would do around `worker_main`."""
    status = 1
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        tempfile.tempdir = None
        _reopen_streams()
        worker_main()
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        # Exit handlers run and files are flushed, without a return into the reaper's frames.
        ctypes.pythonapi.Py_Exit(status)
        os._exit(status)


def _reopen_streams() -> None:
    """The old objects remember what their descriptors were, such as that they could seek."""
    for fd, name in ((0, "stdin"), (1, "stdout"), (2, "stderr")):
        old = getattr(sys, name)
        buffering = 1 if name == "stderr" else -1
        new = open(fd, old.mode, buffering, old.encoding, old.errors, closefd=False)  # noqa: SIM115
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The least that any broker in Python could take: one that judges and records nothing.

It reads the path and the caller's folder, without which no call can be judged. Then it either
refuses the open, or performs it and hands the descriptor over.
"""

import errno
import os
import select
import socket
import subprocess
import sys
import time
from pathlib import Path

from pysb_providers.linux import libc, seccomp
from pysb_providers.linux.notify import Call, Listener
from pysb_providers.linux.numbers import native

_NO_NEW_PRIVILEGES = 38


def bare_broker_seconds(code: str, folder: Path, *, refuses: bool) -> float:
    """How long the code takes in a plain Python whose opens wait for that broker."""
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", _CALLER, str(theirs.fileno()), str(folder), code]
    options = {"pass_fds": [theirs.fileno()], "cwd": Path(__file__).parent.parent}
    with ours, subprocess.Popen(command, **options) as caller:
        theirs.close()
        listener = Listener(socket.recv_fds(ours, 1, 1)[1][0])
        cwd = os.open(f"/proc/{caller.pid}/cwd", os.O_PATH | os.O_NOFOLLOW)
        memory = os.open(f"/proc/{caller.pid}/mem", os.O_RDONLY)
        incoming, ready = select.poll(), [(listener.fd, select.POLLIN)]
        incoming.register(*ready[0])
        incoming.register(ours, select.POLLIN)
        while incoming.poll() == ready and (call := listener.receive()):
            name = os.pread(memory, 256, call.args[1]).partition(b"\0")[0]
            path = os.readlink(b"", dir_fd=cwd) + b"/" + name
            if refuses:
                call.fail(errno.EACCES)
            else:
                _open_for(call, path)
        for fd in (listener.fd, cwd, memory):
            os.close(fd)
        return float(ours.recv(100))


def _open_for(call: Call, path: bytes) -> None:
    call.succeed_with(fd := os.open(path, call.args[2], call.args[3]), close_on_exec=True)
    os.close(fd)


_CALLER = "import sys, benchmarks.floors as floors; floors.call(*sys.argv[1:])"


def call(fd: str, folder: str, code: str) -> None:
    os.chdir(folder)
    libc.syscall("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    rules = dict.fromkeys(native().numbers, (seccomp.ALLOW,)) | {"openat": (seccomp.NOTIFY,)}
    with socket.socket(fileno=int(fd)) as line:
        socket.send_fds(line, [b"."], [seccomp.install(rules, listen=True)])
        start = time.perf_counter()
        exec(code, {"os": os})
        line.sendall(b"%f" % (time.perf_counter() - start))

"""Runs a launcher, and a helper that takes over once the launcher's command answers."""

import _socket
import os
import select
import struct
from collections.abc import Callable, Sequence
from typing import NoReturn

from pysb_providers.errors import ProviderError
from pysb_providers.linux import libc
from pysb_providers.provider import HANDOFF_FD

_PATIENCE = 60.0
_MAX_COMPLAINT_BYTES = 1000
_CREDENTIALS = struct.Struct("iII")

#: (a socket that is the command's input and output, the command's pid)
Helper = Callable[[_socket.socket, int], object]


def become_launcher(command: Sequence[str], helper: Helper) -> NoReturn:
    """The command must echo one byte. Only the helper keeps the worker's descriptors.

    The launcher takes this process's place, so that it dies with the broker.
    """
    line, far_end = _socket.socketpair()
    line.setsockopt(_socket.SOL_SOCKET, _socket.SO_PASSCRED, 1)
    line.send(b".")
    complaints = libc.memfd_create("launcher")
    launcher = libc.pidfd_open(os.getpid())
    if not (middle := os.fork()):
        # Forked twice, so that the broker reaps it. A launcher might not.
        if not os.fork():
            far_end.close()
            run_and_exit(lambda: helper(line, _await_echo(line, launcher, complaints)))
        os._exit(0)
    os.waitpid(middle, 0)
    for number, fd in enumerate((far_end.fileno(), far_end.fileno(), complaints)):
        os.dup2(fd, number)
    for fd in range(3, HANDOFF_FD + 1):
        os.set_inheritable(fd, False)
    os.execv(command[0], list(command))


def run_and_exit(step: Callable[[], object]) -> NoReturn:
    """Any fault is fatal, and the broker is told of it."""
    try:
        step()
        os._exit(0)
    except BaseException as error:
        os.write(HANDOFF_FD, (str(error) or repr(error)).encode(errors="replace"))
    finally:
        os._exit(126)


def _await_echo(line: _socket.socket, launcher: int, complaints: int) -> int:
    """If bwrap is killed early, its child waits for it for ever, and keeps the line open."""
    endings = select.poll()
    for fd in (line.fileno(), launcher):
        endings.register(fd, select.POLLIN)
    endings.poll(_PATIENCE * 1000)
    os.close(launcher)
    room = _socket.CMSG_SPACE(_CREDENTIALS.size)
    try:
        echo, extras, _, _ = line.recvmsg(1, room, _socket.MSG_DONTWAIT)
    except OSError:
        echo, extras = b"", []
    if echo != b"." or not extras:
        said = os.pread(complaints, _MAX_COMPLAINT_BYTES, 0).decode(errors="replace")
        raise ProviderError(" ".join(said.split()) or "its launcher gave no answer")
    pid: int = _CREDENTIALS.unpack(extras[0][2])[0]
    return pid

"""A connect to a local PostgreSQL's Unix socket, which the host decides and makes, as for TCP.

The worker's socket is joined to the gateway, never to the server: descriptors could cross that.
"""

import errno
import os
import socket
import struct
from collections.abc import Callable

from pysb_kernel.broker.inet.calls import Wait, at_once
from pysb_kernel.broker.inet.link import HostLink
from pysb_kernel.broker.waiting import Waiting
from pysb_kernel.policy.network_decisions import Destination
from pysb_kernel.wire.frames import Message
from pysb_providers.linux.notify import Call


def connect(
    link: HostLink, waiting: Waiting, call: Call, to: Destination, fd: int, done: Callable[[], None]
) -> None:
    """`fd` is the worker's socket. `done` is called once that is connected."""
    shared = socket.socket(fileno=os.dup(fd))

    def end(code: int) -> None:
        if code:
            link.drop(request)
        shared.close()
        wait.end(code)

    def hear(message: Message, _: bytes) -> None:
        if message["op"] == "admitted":
            return
        try:
            if message["errno"]:
                raise OSError(message["errno"], "")
            with _peer_for(shared) as peer:
                link.hand_over(request, peer.fileno())
        except OSError as failure:
            end(failure.errno or errno.EIO)
        else:
            done()
            end(0)

    request = link.ask("connect", to, hear)
    wait = Wait(waiting, call, lambda: end(errno.EINTR))


def _peer_for(shared: socket.socket) -> socket.socket:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener:
        listener.bind("")  # Linux chooses an abstract name.
        listener.listen(1)
        address = struct.pack("H", socket.AF_UNIX) + listener.getsockname()
        at_once("connect", shared, address, len(address))
        peer = listener.accept()[0]
    # Any process could have connected first.
    caller = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4)
    if caller != struct.pack("i", os.getpid()):
        peer.close()
        raise OSError(errno.ECONNABORTED, "")
    return peer

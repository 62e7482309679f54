"""A listening Unix socket of the worker, for which the broker accepts.

If the kernel were left to, another thread could put a TCP listener at the same descriptor, and
get a connection that the broker knows nothing of and so cannot cut.
"""

import errno
import os
import select
import socket

from pysb_kernel.broker.inet.calls import Readers, accept_at_once, accept_flags, listen_as_asked
from pysb_kernel.broker.inet.copies import InetContext, SocketCopy
from pysb_kernel.broker.rules import error
from pysb_providers.linux.notify import Call


class UnixListener(SocketCopy):
    def __init__(self, context: InetContext, shared: socket.socket) -> None:
        super().__init__(context, shared)
        self._acceptors = Readers(context.loop, context.waiting, shared)

    def handle(self, name: str, call: Call) -> None:
        if name in ("accept", "accept4"):
            flags, blocks = accept_flags(name, call), os.get_blocking(self.shared.fileno())
            self._acceptors.perform(call, lambda c: self._accept(c, flags, blocks), may_wait=blocks)
        elif name == "listen":
            listen_as_asked(self.shared, call)
            call.succeed()
        elif name in ("connect", "bind"):
            raise error(errno.EINVAL)
        else:
            call.proceed()

    def close(self) -> None:
        self._acceptors.close(errno.EBADF)
        super().close()

    def _accept(self, call: Call, flags: int, blocks: bool) -> None:
        try:
            accepted = accept_at_once(self.shared, call)
        except BlockingIOError:
            # Linux tells only a call that blocks of a shutdown, and the broker's never does.
            if blocks and self._is_shut_down():
                raise error(errno.EINVAL) from None
            raise
        with accepted:
            accepted.setblocking(not flags & socket.SOCK_NONBLOCK)
            call.succeed_with(accepted.fileno(), close_on_exec=bool(flags & socket.SOCK_CLOEXEC))

    def _is_shut_down(self) -> bool:
        poller = select.poll()
        poller.register(self.shared, select.POLLRDHUP)
        return bool(poller.poll(0))

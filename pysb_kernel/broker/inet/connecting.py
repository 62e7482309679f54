"""One outgoing TCP connection, from the worker's connect until the host has its stream."""

import errno
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from pysb_kernel.broker.inet.address import Endpoint
from pysb_kernel.broker.inet.callers import program_of
from pysb_kernel.broker.inet.calls import Wait, at_once, timeout_of
from pysb_kernel.broker.inet.copies import InetContext
from pysb_kernel.broker.inet.loopback_pair import LoopbackPair, begin_connect
from pysb_kernel.broker.inet.own_ports import peer_of
from pysb_kernel.broker.inet.probes import is_pip
from pysb_kernel.policy.network_decisions import Destination
from pysb_kernel.wire.frames import Message
from pysb_providers.linux.notify import Call

_RECHECK_SECONDS = 0.1
_PYPI = Destination("pypi.org", 443)
_PYPI_FILES = Destination("files.pythonhosted.org", 443)


class Connecting:
    """`on_end` learns whether the socket is connected, and whether the caller has been told."""

    def __init__(
        self,
        context: InetContext,
        shared: socket.socket,
        call: Call,
        to: Endpoint,
        on_end: Callable[[bool, bool], None],
    ) -> None:
        self._context, self._shared, self._to, self._on_end = context, shared, to, on_end
        self._call = call
        self._blocks = os.get_blocking(shared.fileno())
        self._request = 0
        self._from: Endpoint | None = None
        self._pair: LoopbackPair | None = None
        self._begun = self._over = False
        self._watched: int | None = None
        self._wait = Wait(context.waiting, call, lambda: self._go_on_alone(errno.EINTR))
        if self._blocks and (seconds := timeout_of(shared, socket.SO_SNDTIMEO)):
            context.loop.call_later(seconds, lambda: self._go_on_alone(errno.EINPROGRESS))

    def through_host(self) -> None:
        host = self._context.names.host_of(self._to.address)
        self._attempt(lambda: self._ask(Destination(host, self._to.port)))

    def directly(self, are_still_there: Callable[[], bool]) -> None:
        """For the worker's own listeners."""

        def recheck() -> None:
            # Linux repeats a request that is not answered, to whoever has the port by then.
            if not self._over and are_still_there():
                self._context.loop.call_later(_RECHECK_SECONDS, recheck)
            else:
                self._end(errno.ECONNREFUSED)

        def begin() -> None:
            begin_connect(self._shared, self._to)
            self._begun = True
            self._from = self._context.own_ports.expect(self._shared, self._to)
            self._context.loop.call_later(_RECHECK_SECONDS, recheck)
            self._when_writable(self._shared, self._settle_direct)
            if not self._blocks:
                self._wait.end(errno.EINPROGRESS)

        self._attempt(begin)

    def abandon(self) -> None:
        self._end(errno.ECONNABORTED)

    def _ask(self, to: Destination) -> None:
        to = to._replace(program=program_of(self._call, self._context.access))
        self._request = self._context.link.ask("connect", to, lambda said, _: self._hear(to, said))

    def _attempt(self, step: Callable[[], object]) -> None:
        try:
            step()
        except OSError as failure:
            self._end(failure.errno or errno.EIO)

    def _meet(self) -> LoopbackPair:
        if self._pair is None:
            self._pair = LoopbackPair(self._shared, self._to)
            self._begun = True
        return self._pair

    def _go_on_alone(self, code: int) -> None:
        """Let the caller go, with its socket in progress as it would be."""
        if self._wait.call and not self._begun:
            self._attempt(self._meet)
        self._wait.end(code)

    def _hear(self, to: Destination, message: Message) -> None:
        if message["op"] == "admitted":
            if not self._blocks:
                self._go_on_alone(errno.EINPROGRESS)
        elif code := message["errno"]:
            self._explain(to, code)
        else:
            self._attempt(self._join)

    def _join(self) -> None:
        pair = self._meet()
        pair.connect_back()
        if pair.is_joined():  # The worker knows too, and its next call must find this settled.
            self._settle(pair)
        else:
            self._when_writable(pair.peer, lambda: self._settle(pair))

    def _settle(self, pair: LoopbackPair) -> None:
        if not pair.is_joined():
            self._end(errno.ECONNABORTED)
            return
        # The host has connected, so a socket of the worker's that is the other end exists by now.
        is_own = any(copy.serves(self._to.port) for copy in self._context.copies)
        self._context.link.hand_over(self._request, pair.peer.fileno(), is_own=is_own)
        self._request = 0
        self._end(0)

    def _settle_direct(self) -> None:
        if peer_of(self._shared):
            self._end(0)
        else:
            self._begun = bool(self._wait.call)  # Else the error stays for the worker to read.
            self._end(errno.ECONNREFUSED)

    def _explain(self, to: Destination, code: int) -> None:
        """pip would learn of its second host only after the first was allowed: offer both."""
        link = self._context.link
        refused_index = code == errno.EACCES and to[:2] == _PYPI[:2]
        if refused_index and is_pip(self._call.tid) and (also := link.objection_to(_PYPI_FILES)):
            also = also._replace(detail="The packages that pypi.org lists are kept there.")
            link.show(also, lambda: self._fail(code))
        else:
            self._fail(code)

    def _fail(self, code: int) -> None:
        if self._over:
            return
        if self._wait.call or self._pair is None:
            self._end(code)
            return
        self._pair.refuse()
        self._begun = False  # The reset is to stay on the socket, for the worker to read.
        self._when_writable(self._shared, lambda: self._end(code))

    def _when_writable(self, watched: socket.socket, then: Callable[[], None]) -> None:
        def ready() -> None:
            self._unwatch()
            then()

        self._watched = watched.fileno()
        self._context.loop.add_writer(self._watched, ready)

    def _unwatch(self) -> None:
        if self._watched is not None:
            self._context.loop.remove_writer(self._watched)
            self._watched = None

    def _end(self, code: int) -> None:
        if self._over:
            return
        self._over = True
        self._unwatch()
        if self._request:
            self._context.link.drop(self._request)
        if code and self._from:
            self._context.own_ports.take(self._from, self._to)
        if code and self._begun:
            with suppress(OSError):
                at_once("connect", self._shared, bytes(16), 16)
        if self._pair:
            self._pair.close()
        told = self._blocks and self._wait.call is not None
        self._on_end(not code, told)
        self._wait.end(code or (0 if self._blocks else errno.EINPROGRESS))

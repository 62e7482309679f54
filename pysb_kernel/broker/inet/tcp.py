"""A TCP socket of the worker, for as long as the broker has to act on it."""

import errno
import os
import socket
from contextlib import suppress
from typing import NamedTuple

from pysb_kernel.broker.inet.address import Endpoint
from pysb_kernel.broker.inet.calls import (
    Readers,
    accept_at_once,
    accept_flags,
    listen_as_asked,
    read_endpoint,
    write_sized,
)
from pysb_kernel.broker.inet.connecting import Connecting
from pysb_kernel.broker.inet.copies import Connected, InetContext, SocketCopy
from pysb_kernel.broker.inet.own_ports import listeners_at, peer_of
from pysb_kernel.broker.rules import Refused, error
from pysb_kernel.policy.network_decisions import Destination, Objection
from pysb_providers.linux.notify import Call

MAX_REMEMBERED = 8192


class _Grant(NamedTuple):
    """Leave to listen."""

    #: Its port is 0 if Linux chooses it.
    place: Destination
    #: The profile under which a person allowed it once; None if a rule allows it.
    once_under: str | None
    #: It needs no rule, because connections from other programs do.
    is_internal: bool = False


class TcpSocket(SocketCopy):
    def __init__(self, context: InetContext, shared: socket.socket) -> None:
        super().__init__(context, shared)
        self._connecting: Connecting | None = None
        self._accepted = False
        self._bound: _Grant | None = None
        #: Set while it listens. An accepted socket has its listener's.
        self._grant: _Grant | None = None
        self._acceptors = Readers(context.loop, context.waiting, shared)

    def handle(self, name: str, call: Call) -> None:
        if name == "connect":
            self._connect(call)
        elif name == "bind":
            self._bind(call)
        elif name == "listen":
            self._listen(call)
        elif name in ("accept", "accept4"):
            flags = accept_flags(name, call)
            self._acceptors.perform(call, lambda c: self._accept(c, flags), may_wait=True)
        else:
            call.proceed()

    def follow_profile(self) -> None:
        if self._grant and self._objection_to(self._grant):
            self._cut()

    def serves(self, port: int) -> bool:
        return self._grant is not None and self.shared.getsockname()[1] == port

    def _objection_to(self, grant: _Grant) -> Objection | None:
        link, place = self.context.link, grant.place
        real = place._replace(port=place.port or self._local().port)
        if link.ready and real.port in link.proxy_ports:
            return Objection("listen", str(real), None, "That is the port of this machine's proxy.")
        # A port that Linux chose differs from run to run, so a rule for it may also say 0.
        by_number, as_asked = link.objection_to(real), link.objection_to(place)
        if ban := next((each for each in (by_number, as_asked) if each and not each.rule), None):
            return ban
        is_waived = grant.is_internal or grant.once_under == self.context.access.rules.name
        return None if is_waived else by_number and as_asked

    def close(self) -> None:
        if self._connecting:
            self._connecting.abandon()
        self._acceptors.close(errno.EBADF)
        # If the worker does still have it, out of sight, it could never be cut again.
        if self._grant:
            self._cut()
        super().close()

    def _cut(self) -> None:
        self._grant = None
        with suppress(OSError):
            self.shared.shutdown(socket.SHUT_RDWR)
        if not self._accepted:
            self.context.own_ports.forget_reset(self._local().port)

    def _local(self) -> Endpoint:
        return Endpoint.of(*self.shared.getsockname()[:2])

    def _connect(self, call: Call) -> None:
        asked = read_endpoint(call, call.args[1], call.args[2], self.shared.family)
        if self._connecting:
            raise error(errno.EALREADY)
        if self._grant or self._accepted:
            raise error(errno.EISCONN)
        if asked is None:
            call.succeed()
            return
        to = asked.as_destination()
        peer = to.pack(self.shared.family)

        def on_end(connected: bool, told: bool) -> None:
            self._connecting = None
            if connected:
                self._remember(Connected(peer, unreported=not told))

        own = self._own_listeners(to) if to.address.is_loopback else set()
        if not own and self.context.own_ports.is_free(to):
            raise error(errno.ECONNREFUSED)  # Its own server has ended, or is yet to start.
        connecting = self._connecting = Connecting(self.context, self.shared, call, to, on_end)
        if own:
            connecting.directly(lambda: self._own_listeners(to) == own)
        else:
            connecting.through_host()

    def _remember(self, connected: Connected) -> None:
        known = self.context.connected
        known[self.inode] = connected
        if len(known) > MAX_REMEMBERED:
            del known[next(iter(known))]
        self.context.copies.release(self)

    def _own_listeners(self, to: Endpoint) -> set[int]:
        """Their inodes. Empty if another program listens there too, as SO_REUSEPORT lets it."""
        copies = self.context.copies
        own = {
            copy.inode for copy in copies if isinstance(copy, TcpSocket) and copy._listens_at(to)
        }
        everyone = listeners_at(to) if self.context.own_ports.may_be_shared else ()
        if not own or not all(inode in copies.by_inode for inode in everyone):
            return set()
        copies.sweep()
        return own & copies.by_inode.keys()

    def _listens_at(self, to: Endpoint) -> bool:
        if not self._grant or self._accepted:
            return False
        address, port = self._local()
        anywhere = address.is_unspecified and (
            address.version == to.address.version
            or (address.version == 6 and not self._option(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY))
        )
        listening = self._option(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        return listening and port == to.port and (anywhere or address == to.address)

    def _option(self, level: int, name: int) -> bool:
        return bool(self.shared.getsockopt(level, name))

    def _require(self, call: Call, grant: _Grant) -> _Grant:
        profile = self.context.access.rules.name
        objection = self._objection_to(grant)
        if objection and (objection.action, objection.target) not in call.waived:
            raise Refused(objection.refusal(profile))
        return grant._replace(once_under=profile) if objection else grant

    def _bind(self, call: Call) -> None:
        family = self.shared.family
        local = read_endpoint(call, call.args[1], call.args[2], family)
        if local is None:
            raise error(errno.EAFNOSUPPORT)
        # Port 0 takes nothing from anyone, and clients bind so. It is judged if it listens.
        grant = None
        if local.port:
            self.context.copies.sweep()  # A socket that was just closed may hold the port.
            is_internal = self.context.own_ports.is_free(local, to_bind=True)
            grant = self._require(call, _Grant(_incoming(local), None, is_internal))
        # IP_FREEBIND could give it another machine's address, which replies would then go to.
        with socket.socket(family) as plain:
            plain.bind((local.for_family(family)[0], 0))
        if local.address.is_multicast:
            raise error(errno.EADDRNOTAVAIL)
        self.shared.bind(local.for_family(family))
        self._bound = grant
        if not local.port:
            self.context.own_ports.chosen.add(self._local().port)
        call.succeed()

    def _listen(self, call: Call) -> None:
        if self._connecting or self._accepted:
            raise error(errno.EINVAL)
        local = self._local()._replace(port=0)
        grant = self._bound or _Grant(_incoming(local), None, local.address.is_loopback)
        grant = self._require(call, grant)
        listen_as_asked(self.shared, call)
        try:  # Linux chooses the port only now if it is not bound, and anew after a shutdown.
            self._grant = self._require(call, grant)
        except Refused:
            self._cut()
            raise
        call.succeed()

    def _accept(self, call: Call, flags: int) -> None:
        self.context.copies.make_room()
        accepted = TcpSocket(self.context, accept_at_once(self.shared, call))
        accepted.urgent = accepted._accepted = True
        accepted._grant = grant = self._grant
        peer = peer_of(accepted.shared)
        is_own = peer and self.context.own_ports.take(peer, accepted._local())
        if grant and grant.is_internal and not is_own:
            accepted._grant = grant = grant._replace(is_internal=False)
            if objection := self._objection_to(grant):
                accepted.close()
                self._report_stranger(call, flags, objection)
                return
        self.context.copies.give(call, accepted, flags)

    def _report_stranger(self, call: Call, flags: int, objection: Objection) -> None:
        """The call waits for the record, so that the cell's reply has it, but for no person."""

        def go_on() -> None:
            try:
                if not os.get_blocking(self.shared.fileno()):
                    raise error(errno.EAGAIN)
                self._acceptors.perform(call, lambda c: self._accept(c, flags), may_wait=True)
            except OSError as failure:
                call.fail(failure.errno or errno.EIO)

        detail = f"A program outside the sandbox was turned away from port {self._local().port}."
        self.context.link.show(objection._replace(detail=detail), go_on)


def _incoming(local: Endpoint) -> Destination:
    return Destination(str(local.address), local.port, "tcp", "IN")


def handle_connected(name: str, call: Call, connected: Connected) -> None:
    """Answer for a socket that the worker alone has now."""
    if name == "getpeername":
        write_sized(call, call.args[1], call.args[2], connected.peer)
        call.succeed()
    elif name == "connect" and connected.unreported:
        connected.unreported = False
        call.succeed()
    elif name in ("connect", "bind", "listen", "accept", "accept4"):
        raise error(errno.EISCONN if name == "connect" else errno.EINVAL)
    else:
        call.proceed()

"""A UDP socket of the worker. It is really one end of a Unix socket pair, and the broker has both.

A real one could name any address in each message, and a filter cannot read those. The pair leads
only to the broker, which acts out the calls that take or give an address.
"""

import errno
import fcntl
import socket
import struct
import termios
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from pysb_kernel.broker.inet.address import Endpoint
from pysb_kernel.broker.inet.calls import Readers, Wait, read_endpoint, write_sized
from pysb_kernel.broker.inet.copies import InetContext, SocketCopy
from pysb_kernel.broker.inet.names import NAME_SERVER, read_question
from pysb_kernel.broker.rules import Refused, error
from pysb_kernel.policy.network_decisions import Destination
from pysb_kernel.wire.frames import Message
from pysb_providers.linux.notify import Call, as_int

MAX_DATAGRAM_BYTES = 65507

_MAX_PIECES = 1024
_MAX_OPTIONS = 64
_SO_TIMESTAMP = 29
_MESSAGE_HEADER = struct.Struct("QI4xQQ")  # msghdr: name, its length, pieces, their count
_NAME_LENGTH_AT, _CONTROL_LENGTH_AT, _MESSAGE_LENGTH_AT = 8, 40, 56
_IDENTITY = {socket.SO_TYPE: socket.SOCK_DGRAM, socket.SO_PROTOCOL: socket.IPPROTO_UDP}

_Pieces = list[tuple[int, int]]


class UdpSocket(SocketCopy):
    def __init__(self, context: InetContext, family: int) -> None:
        shared, self._far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        super().__init__(context, shared)
        self._family = family
        self._flow = 0
        self._local: Endpoint | None = None
        self._peer: Endpoint | None = None
        self._listening: Destination | None = None
        self._cut_from: Destination | None = None
        self._options: dict[tuple[int, int], bytes] = {}
        self._senders: deque[tuple[int, Endpoint]] = deque()  # of each unread datagram, by size
        self._receivers = Readers(context.loop, context.waiting, shared)
        self._far.setblocking(False)
        # Each datagram then has a control message, which tells an empty one from the end.
        self._far.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        context.loop.add_reader(self._far.fileno(), self._take_written)

    def handle(self, name: str, call: Call) -> None:
        act: Callable[..., None] | None = getattr(self, f"_on_{name}", None)
        if act is None:
            raise error(errno.EOPNOTSUPP)
        act(call, *call.args[1:])

    def follow_profile(self) -> None:
        if self._listening and self.context.link.objection_to(self._listening):
            # The host closes the real one.
            self._listening, self._cut_from = None, self._listening
            self._receivers.close(errno.EACCES)

    def close(self) -> None:
        self._receivers.close(errno.EBADF)
        self._far.shutdown(socket.SHUT_RD)
        while self._take_written():
            pass
        if self._flow:
            self.context.link.drop(self._flow)
        self.context.loop.remove_reader(self._far.fileno())
        self._far.close()
        super().close()

    def _on_connect(self, call: Call, pointer: int, size: int, *_: int) -> None:
        # It sends nothing, and the C library does it to sort addresses, so it is not judged.
        peer = read_endpoint(call, pointer, size, self._family)
        self._peer = peer and peer.as_destination()
        call.succeed()

    def _on_bind(self, call: Call, pointer: int, size: int, *_: int) -> None:
        local = read_endpoint(call, pointer, size, self._family)
        if local is None or self._local:
            raise error(errno.EINVAL)
        place = Destination(str(local.address), local.port, "udp", "IN")
        if not local.port and self.context.link.objection_to(place):
            self._local = local  # A client's: only answers will reach it.
            call.succeed()
            return

        def bound(answer: Message) -> None:
            self._local, self._listening = local._replace(port=answer["port"]), place

        self.context.copies.sweep()
        only_v6 = any(self._options.get((socket.IPPROTO_IPV6, socket.IPV6_V6ONLY), b""))
        self._ask(call, "listen", place, b"1" if only_v6 else b"", 0, bound)

    def _on_getsockname(self, call: Call, pointer: int, size_pointer: int, *_: int) -> None:
        anywhere = "0.0.0.0" if self._family == socket.AF_INET else "::"
        local = Endpoint.of(anywhere, 0)
        local = self._local or (local.as_destination() if self._peer else local)
        write_sized(call, pointer, size_pointer, local.pack(self._family))
        call.succeed()

    def _on_getpeername(self, call: Call, pointer: int, size_pointer: int, *_: int) -> None:
        if self._peer is None:
            raise error(errno.ENOTCONN)
        write_sized(call, pointer, size_pointer, self._peer.pack(self._family))
        call.succeed()

    def _on_setsockopt(
        self, call: Call, level: int, name: int, pointer: int, size: int, *_: int
    ) -> None:
        option = (as_int(level), as_int(name))
        if option[0] == socket.SOL_SOCKET and option[1] != socket.SO_REUSEPORT:
            call.proceed()
            return
        if len(self._options) < _MAX_OPTIONS:
            self._options[option] = call.read(pointer, min(max(as_int(size), 0), 4))
        call.succeed()

    def _on_getsockopt(
        self, call: Call, level: int, name: int, pointer: int, size_pointer: int, *_: int
    ) -> None:
        option = (as_int(level), as_int(name))
        value = self._options.get(option, bytes(4))
        if option[0] == socket.SOL_SOCKET and option not in self._options:
            identity = {**_IDENTITY, socket.SO_DOMAIN: self._family}
            if option[1] not in identity:
                call.proceed()
                return
            value = struct.pack("i", identity[option[1]])
        write_sized(call, pointer, size_pointer, value)
        call.succeed()

    def _on_sendto(
        self, call: Call, pointer: int, size: int, _flags: int, name: int, name_size: int
    ) -> None:
        self._send_for(call, name, name_size, _gather(call, [(pointer, size)]))

    def _on_sendmsg(self, call: Call, header: int, *_: int) -> None:
        name, name_size, pieces = _read_header(call, header)
        self._send_for(call, name, name_size, _gather(call, pieces))

    def _on_sendmmsg(self, call: Call, headers: int, count: int, *_: int) -> None:
        """Sends the first, and says so; the caller comes again with the rest."""
        if not as_int(count):
            call.succeed()
            return
        name, name_size, pieces = _read_header(call, headers)
        data = _gather(call, pieces)
        call.write(headers + _MESSAGE_LENGTH_AT, struct.pack("I", len(data)))
        self._send_for(call, name, name_size, data, result=1)

    def _send_for(
        self, call: Call, name: int, name_size: int, data: bytes, result: int | None = None
    ) -> None:
        named = read_endpoint(call, name, name_size, self._family) if name and name_size else None
        to = named.as_destination() if named else self._peer
        if to is None:
            raise error(errno.EDESTADDRREQ)
        self._send(call, to, data, len(data) if result is None else result)

    def _take_written(self) -> bool:
        """Take a datagram that came by a call that the broker does not see, such as write."""
        with suppress(OSError):
            data, _, flags, _ = self._far.recvmsg(MAX_DATAGRAM_BYTES)
            if flags & socket.MSG_CTRUNC:
                if self._peer and not flags & socket.MSG_TRUNC:
                    self._send(None, self._peer, data, 0)
                return True
            self.context.loop.remove_reader(self._far.fileno())
        return False

    def _send(self, call: Call | None, to: Endpoint, data: bytes, result: int) -> None:
        if to == NAME_SERVER:
            self._answer_query(data)
            if call:
                call.succeed(result)
        else:
            destination = Destination(self.context.names.host_of(to.address), to.port, "udp")
            self._ask(call, "send", destination, data, result, lambda _: None)

    def _ask(
        self,
        call: Call | None,
        op: str,
        place: Destination,
        data: bytes,
        result: int,
        on_success: Callable[[Message], None],
    ) -> None:
        link = self.context.link

        def hear(answer: Message, _: bytes) -> None:
            if not answer["errno"]:
                on_success(answer)
            if wait:
                wait.end(answer["errno"], result)

        def interrupt() -> None:
            link.drop(request)
            if wait:
                wait.end(errno.EINTR)

        if not self._flow:
            self._flow = link.open_flow(self._hear_datagram)
            # The host counts the flows of closed sockets until it hears of them.
            self.context.loop.call_later(0, self.context.copies.sweep)
        request = link.ask(op, place, hear, flow=self._flow, data=data)
        wait: Wait | None = Wait(self.context.waiting, call, interrupt) if call else None

    def _answer_query(self, packet: bytes) -> None:
        names, link, question = self.context.names, self.context.link, read_question(packet)
        if question is None:
            return

        def reply(exists: bool) -> None:
            self._deliver(NAME_SERVER, names.answer(question, exists=exists))

        name = question.name if question.wants_address else None
        # The host tells whether an allowed name exists, so that a typo gives the usual error.
        if name and not names.is_own(name) and link.ready:
            link.ask(
                "lookup", Destination(name, 443), lambda a, _: reply(a["errno"] != errno.ENOENT)
            )
        else:
            reply(True)

    def _hear_datagram(self, message: Message, data: bytes) -> None:
        address = self.context.names.address_of(message["host"])
        if address and (address.version == 4 or self._family == socket.AF_INET6):
            self._deliver(Endpoint(address, message["port"]), data)

    def _deliver(self, sender: Endpoint, data: bytes) -> None:
        if self._peer in (None, sender) and self.shared.fileno() >= 0:
            with suppress(OSError):  # If it is full, a datagram may be lost.
                self._forget_taken()
                self._far.send(data, socket.MSG_NOSIGNAL)
                self._senders.append((len(data), sender))

    def _forget_taken(self) -> None:
        """Some datagrams are taken by calls that the broker does not see, such as read."""
        if not self._senders:
            return
        (unread,) = struct.unpack("i", fcntl.ioctl(self.shared, termios.FIONREAD, bytes(4)))
        known = sum(size for size, _ in self._senders)
        while known > unread or len(self._senders) > _MAX_PIECES:
            known -= self._senders.popleft()[0]

    def _on_recvfrom(
        self, call: Call, pointer: int, size: int, flags: int, name: int, size_pointer: int
    ) -> None:
        def tell(sender: bytes, _truncated: bool) -> None:
            write_sized(call, name, size_pointer, sender)

        self._receive(call, [(pointer, size)], flags, tell)

    def _on_recvmsg(self, call: Call, header: int, flags: int, *_: int) -> None:
        name, _size, pieces = _read_header(call, header)

        def tell(sender: bytes, truncated: bool) -> None:
            write_sized(call, name, header + _NAME_LENGTH_AT, sender)
            no_control_and_flags = struct.pack("Qi", 0, socket.MSG_TRUNC * truncated)
            call.write(header + _CONTROL_LENGTH_AT, no_control_and_flags)

        self._receive(call, pieces, flags, tell)

    def _receive(
        self, call: Call, pieces: _Pieces, flags: int, tell: Callable[[bytes, bool], None]
    ) -> None:
        peek = flags & socket.MSG_PEEK
        if self._cut_from:
            if objection := self.context.link.objection_to(self._cut_from):
                raise Refused(objection.refusal(self.context.access.rules.name), final=True)
            raise error(errno.ECONNABORTED)
        if flags & socket.MSG_ERRQUEUE:
            raise error(errno.EAGAIN)

        def attempt(call: Call) -> None:
            self._forget_taken()
            data = self.shared.recv(MAX_DATAGRAM_BYTES + 32, socket.MSG_DONTWAIT | peek)
            sender = self._senders[0][1].pack(self._family) if self._senders else b""
            if self._senders and not peek:
                self._senders.popleft()
            copied = _scatter(call, pieces, data)
            tell(sender, copied < len(data))
            call.succeed(len(data) if flags & socket.MSG_TRUNC else copied)

        self._receivers.perform(call, attempt, may_wait=not flags & socket.MSG_DONTWAIT)


def _read_header(call: Call, header: int) -> tuple[int, int, _Pieces]:
    name, name_size, pieces, count = _MESSAGE_HEADER.unpack(call.read(header, _MESSAGE_HEADER.size))
    if count > _MAX_PIECES:
        raise error(errno.EMSGSIZE)
    return name, name_size, list(struct.iter_unpack("QQ", call.read(pieces, 16 * count)))


def _gather(call: Call, pieces: _Pieces) -> bytes:
    if sum(size for _, size in pieces) > MAX_DATAGRAM_BYTES:
        raise error(errno.EMSGSIZE)
    return b"".join(call.read(pointer, size) for pointer, size in pieces)


def _scatter(call: Call, pieces: _Pieces, data: bytes) -> int:
    copied = 0
    for pointer, size in pieces:
        if part := data[copied : copied + size]:
            call.write(pointer, part)
            copied += len(part)
    return copied

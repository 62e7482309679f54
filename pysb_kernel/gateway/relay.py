"""Moves bytes both ways between a client and a server, through a stage in each direction.

A side is read only when the other has taken all that came before, so memory stays flat.
"""

import fcntl
import os
import select
import socket
import ssl
import struct
import time
from contextlib import suppress

UNLIMITED = 2**62

_READ_SIZE = 256 * 1024
_PIPE_SIZE = 1024 * 1024
# A read of this size marks a bulk transfer, which is worth the two descriptors of a pipe.
_BULK = 32 * 1024
_LINGER_SECONDS = 2.0
_BROKEN = select.POLLERR | select.POLLHUP
# A Python that was built for an old C library, as conda's is, may lack it.
_CAN_SPLICE = hasattr(os, "splice")


class Stage:
    """Sees the bytes of one direction. This one lets them all through."""

    #: How many of the coming bytes may go by without `feed`.
    unseen = UNLIMITED

    def feed(self, data: bytes) -> bytes:
        return data

    def skip(self, count: int) -> None:
        """Take note of bytes that went by unseen."""

    def finish(self) -> bytes:
        """Return what was held back, at the end of the stream."""
        return b""


class Lanes:
    """The stages of a connection. They may replace themselves, or end it with a farewell."""

    def __init__(self) -> None:
        self.outbound = Stage()
        self.inbound = Stage()
        self.farewell: bytes | None = None


class _Direction:
    def __init__(self, source: socket.socket, sink: socket.socket) -> None:
        self.source, self.sink = source, sink
        self.pending = memoryview(b"")
        self.ended = False
        self.done = False
        self.source_failed = False
        self.waits_for = (source.fileno(), select.POLLIN)
        self._tls = isinstance(source, ssl.SSLSocket)
        self._ragged = False
        self._pipe: tuple[int, int] | None = None
        self._piped = 0

    def step(self, stage: Stage) -> bool:
        """Move one batch. Return whether more can be moved without waiting."""
        if not self._flush():
            return False
        more = False
        if not self.ended:
            more = self._read(stage)
            if not self._flush():
                return False
        if self.ended:
            self._pass_on_end()
        self.waits_for = (self.source.fileno(), select.POLLIN)
        return more

    def _read(self, stage: Stage) -> bool:
        try:
            if self._pipe and stage.unseen:
                size = min(stage.unseen, _PIPE_SIZE)
                self._piped = os.splice(
                    self.source.fileno(), self._pipe[1], size, flags=os.SPLICE_F_NONBLOCK
                )
                stage.skip(self._piped)
                self.ended = not self._piped
                data = b""
            else:
                data = self._receive_tls() if self._tls else self._receive()
        except BlockingIOError:
            return False
        except OSError:
            self.ended = self.source_failed = True
            data = b""
        output = stage.feed(data) if data else b""
        self.pending = memoryview(output + stage.finish() if self.ended else output)
        return len(data) >= _READ_SIZE and not self.ended

    def _receive(self) -> bytes:
        data = self.source.recv(_READ_SIZE if self._pipe else 2 * _BULK)
        self.ended = not data
        if len(data) >= _BULK and self._pipe is None and _CAN_SPLICE:
            with suppress(OSError):
                self._pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
                fcntl.fcntl(self._pipe[1], fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
        return data

    def _receive_tls(self) -> bytes:
        records: list[bytes] = []
        size = 0
        try:
            while size < _READ_SIZE and not self.ended:
                records.append(self.source.recv(16384))
                size += len(records[-1])
                self.ended = not records[-1]
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except ssl.SSLEOFError:
            self.ended = self._ragged = True
        except OSError:
            self.ended = self.source_failed = True
        return b"".join(records)

    def _flush(self) -> bool:
        try:
            while self._pipe and self._piped:
                self._piped -= os.splice(
                    self._pipe[0], self.sink.fileno(), self._piped, flags=os.SPLICE_F_NONBLOCK
                )
            while self.pending:
                self.pending = self.pending[self.sink.send(self.pending) :]
        except (BlockingIOError, ssl.SSLWantWriteError):
            self.waits_for = (self.sink.fileno(), select.POLLOUT)
        except ssl.SSLWantReadError:
            self.waits_for = (self.sink.fileno(), select.POLLIN)
        except OSError:
            self.done = True
        else:
            return True
        return False

    def _pass_on_end(self) -> None:
        self.done = True
        if self.source_failed:
            return
        if isinstance(self.sink, ssl.SSLSocket) and not self._ragged:
            # This sends close_notify, then fails because the other side's has not come.
            with suppress(OSError):
                self.sink.unwrap()
        with suppress(OSError):
            socket.socket.shutdown(self.sink, socket.SHUT_WR)

    def close(self) -> None:
        for descriptor in self._pipe or ():
            os.close(descriptor)


def relay(client: socket.socket, server: socket.socket, lanes: Lanes) -> None:
    """Run until the connection is over. The caller closes the sockets."""
    client.setblocking(False)
    server.setblocking(False)
    outbound, inbound = _Direction(client, server), _Direction(server, client)
    try:
        _run(outbound, inbound, lanes)
    finally:
        outbound.close()
        inbound.close()
    if inbound.source_failed:
        _wait_until_sent(client)
        reset_on_close(client)
    elif outbound.source_failed:
        reset_on_close(server)
    elif not outbound.ended:
        _discard_rest(client)


def _run(outbound: _Direction, inbound: _Direction, lanes: Lanes) -> None:
    ready = [outbound, inbound]
    client = outbound.source.fileno()
    # TLS, as clients use it, has no half-close: when the server is done, all is.
    half_closes = not isinstance(inbound.sink, ssl.SSLSocket)
    while True:
        stepped, ready = ready, []
        for direction in stepped:
            if direction.step(lanes.outbound if direction is outbound else lanes.inbound):
                ready.append(direction)
        if lanes.farewell is not None and not inbound.ended:
            inbound.pending = memoryview(bytes(inbound.pending) + lanes.farewell)
            inbound.ended = True
            half_closes = False
            inbound.step(lanes.inbound)
        if outbound.source_failed:
            return
        if inbound.done:
            clean = inbound.ended and not inbound.source_failed
            if outbound.done or not (half_closes and clean):
                return
        waiting = [d for d in (outbound, inbound) if not d.done and d not in ready]
        ready = [d for d in ready if not d.done]
        # A client that has gone must not keep its thread for as long as the server is silent.
        finished = [(client, 0)] if outbound.done else []
        events = _poll([*finished, *(d.waits_for for d in waiting)], 0 if ready else None)
        if finished and events.get(client, 0) & _BROKEN:
            return
        ready += [d for d in waiting if events.get(d.waits_for[0], 0) & (d.waits_for[1] | _BROKEN)]


def _poll(wanted: list[tuple[int, int]], timeout: int | None) -> dict[int, int]:
    masks: dict[int, int] = {}
    poller = select.poll()
    for descriptor, event in wanted:
        masks[descriptor] = masks.get(descriptor, 0) | event
        poller.register(descriptor, masks[descriptor])
    return dict(poller.poll(timeout))


def _discard_rest(client: socket.socket) -> None:
    """Closing on unread bytes sends a reset, which could overtake the reply."""
    deadline = time.monotonic() + _LINGER_SECONDS
    poller = select.poll()
    poller.register(client, select.POLLIN)
    with suppress(OSError):
        while (left := deadline - time.monotonic()) > 0 and poller.poll(left * 1000):
            if not os.read(client.fileno(), _READ_SIZE):
                return


def _wait_until_sent(client: socket.socket) -> None:
    """A reset drops unsent bytes, and the server did send them before its own."""
    deadline = time.monotonic() + _LINGER_SECONDS
    unsent_bytes = 0x894B  # SIOCOUTQNSD
    with suppress(OSError):
        while any(fcntl.ioctl(client, unsent_bytes, bytes(4))) and time.monotonic() < deadline:
            time.sleep(0.01)


def reset_on_close(connection: socket.socket) -> None:
    """Make its end a reset, so that a cut stream cannot pass for a whole one."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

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

_READ_SIZE = 64 * 1024
_RECORD_SIZE = 16 * 1024
_TLS_BATCH_SIZE = 256 * 1024
_BULK_SIZE = 1024 * 1024
# After so many bytes a direction counts as a bulk transfer, until it is found to have paused.
_BULK_AFTER = 4 * _BULK_SIZE
_GATHER_MILLISECONDS = 1
_LINGER_SECONDS = 2.0
_BROKEN = select.POLLERR | select.POLLHUP


class Stage:
    """Sees the bytes of one direction. This one lets them all through."""

    #: How many of the coming bytes may go by without `feed`.
    unseen = UNLIMITED

    def feed(self, data: bytes) -> bytes:
        return data

    def skip(self, count: int) -> None:
        """Take note of bytes that went by unseen."""

    def prepare(self) -> None:
        """Do now, while nothing moves, what would else delay the next bytes."""

    def finish(self) -> bytes:
        """Return what was held back, at the end of the stream."""
        return b""


class Lanes:
    """The stages of a connection. They may replace themselves, or end it with a farewell."""

    def __init__(self) -> None:
        self.outbound = Stage()
        self.inbound = Stage()
        #: What the client is to get in the server's name, while the server is silent.
        self.interim = b""
        self.farewell: bytes | None = None


class _Bulk:
    """A fast stream from a plain socket, which wakes the thread only for a large batch."""

    def __init__(self, source: socket.socket) -> None:
        self._source = source
        self.pipe = _large_pipe()
        self._wake_for(_BULK_SIZE // 2)

    def close(self) -> None:
        self._wake_for(1)
        for descriptor in self.pipe or ():
            os.close(descriptor)

    def _wake_for(self, size: int) -> None:
        with suppress(OSError):
            self._source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)


def _large_pipe() -> tuple[int, int] | None:
    """None if the user's share of pipe memory is spent. Copying beats a small pipe."""
    pipe: tuple[int, ...] = ()
    # A Python that was built for an old C library, as conda's is, may lack `splice`.
    if hasattr(os, "splice"):
        with suppress(OSError):
            pipe = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            fcntl.fcntl(pipe[1], fcntl.F_SETPIPE_SZ, _BULK_SIZE)
            return pipe
    for descriptor in pipe:
        os.close(descriptor)
    return None


class _Direction:
    def __init__(self, source: socket.socket, sink: socket.socket) -> None:
        self.source, self.sink = source, sink
        self.pending = memoryview(b"")
        self.ended = False
        self.done = False
        self.source_failed = False
        self.waits_for = self._readable = (source.fileno(), select.POLLIN)
        self._tls = isinstance(source, ssl.SSLSocket)
        self._ragged = False
        self._bulk: _Bulk | None = None
        self._moved = 0
        self._piped = 0

    @property
    def gathers(self) -> bool:
        """Whether a few bytes could arrive without waking it."""
        return self._bulk is not None and self.waits_for == self._readable

    def is_woken_by(self, events: dict[int, int]) -> bool:
        descriptor, event = self.waits_for
        return bool(events.get(descriptor, 0) & (event | _BROKEN))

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
        self.waits_for = self._readable
        return more

    def _read(self, stage: Stage) -> bool:
        data = b""
        try:
            if self._bulk and self._bulk.pipe and stage.unseen:
                size = min(stage.unseen, _BULK_SIZE)
                self._piped = _splice(self.source.fileno(), self._bulk.pipe[1], size)
                stage.skip(self._piped)
                self.ended = not self._piped
            elif self._tls:
                data = self._receive_tls()
            else:
                data = self.source.recv(_BULK_SIZE if self._bulk else _READ_SIZE)
                self.ended = not data
        except BlockingIOError:
            self.leave_bulk()
            return False
        except OSError:
            self.ended = self.source_failed = True
        output = stage.feed(data) if data else b""
        self.pending = memoryview(output + stage.finish() if self.ended else output)
        self._moved += len(data)
        if self._moved > _BULK_AFTER and not (self._bulk or self._tls):
            self._bulk = _Bulk(self.source)
        return self._tls and len(data) >= _TLS_BATCH_SIZE and not self.ended

    def _receive_tls(self) -> bytes:
        records: list[bytes] = []
        size = 0
        try:
            while size < _TLS_BATCH_SIZE and not self.ended:
                records.append(self.source.recv(_RECORD_SIZE))
                size += len(records[-1])
                self.ended = not records[-1]
                if size < _RECORD_SIZE and self._moved < _BULK_AFTER:
                    break  # Most likely a whole message, which a vain read would delay.
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):
            pass
        except ssl.SSLEOFError:
            self.ended = self._ragged = True
        except OSError:
            self.ended = self.source_failed = True
        return b"".join(records)

    def _flush(self) -> bool:
        try:
            while self._piped and self._bulk and self._bulk.pipe:
                self._piped -= _splice(self._bulk.pipe[0], self.sink.fileno(), self._piped)
            if len(self.pending) > _RECORD_SIZE and isinstance(self.sink, ssl.SSLSocket):
                self._send_corked()
            self._send()
        except (BlockingIOError, ssl.SSLWantWriteError):
            self.waits_for = (self.sink.fileno(), select.POLLOUT)
        except ssl.SSLWantReadError:
            self.waits_for = (self.sink.fileno(), select.POLLIN)
        except OSError:
            self.done = True
        else:
            return True
        return False

    def _send(self) -> None:
        while self.pending:
            self.pending = self.pending[self.sink.send(self.pending) :]

    def _send_corked(self) -> None:
        """OpenSSL writes record by record, and each would be a packet of its own."""
        set_tcp_option(self.sink, socket.TCP_CORK, 1)
        try:
            self._send()
        finally:
            set_tcp_option(self.sink, socket.TCP_CORK, 0)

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

    def leave_bulk(self) -> None:
        if self._bulk:
            self._bulk.close()
            self._bulk, self._moved = None, 0


def _splice(source: int, sink: int, size: int) -> int:
    return os.splice(source, sink, size, flags=os.SPLICE_F_NONBLOCK)


def relay(client: socket.socket, server: socket.socket, lanes: Lanes) -> None:
    """Run until the connection is over. The caller closes the sockets."""
    client.setblocking(False)
    server.setblocking(False)
    outbound, inbound = _Direction(client, server), _Direction(server, client)
    try:
        _run(outbound, inbound, lanes)
    finally:
        outbound.leave_bulk()
        inbound.leave_bulk()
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
                break  # It must come before the end of a server that left during a question.
        if lanes.interim and not inbound.ended:
            inbound.pending, lanes.interim = memoryview(bytes(inbound.pending) + lanes.interim), b""
            ready = [outbound] * (outbound in ready) + [inbound]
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
        lanes.inbound.prepare()
        timeout = _GATHER_MILLISECONDS if any(d.gathers for d in waiting) else None
        events = _poll([*finished, *(d.waits_for for d in waiting)], 0 if ready else timeout)
        if finished and events.get(client, 0) & _BROKEN:
            return
        ready += [d for d in waiting if d.gathers or d.is_woken_by(events)]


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


def set_tcp_option(connection: socket.socket, option: int, value: int | bytes) -> None:
    with suppress(OSError):  # From a VM comes a Unix socket.
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def reset_on_close(connection: socket.socket) -> None:
    """Make its end a reset, so that a cut stream cannot pass for a whole one."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

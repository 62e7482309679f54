"""Performing socket calls for the worker without ever blocking the broker."""

import ctypes
import errno
import os
import signal
import socket
import struct
from collections.abc import Callable

from pysb_kernel.broker import procfs
from pysb_kernel.broker.inet.address import MAX_ADDRESS_BYTES, Endpoint, unpack
from pysb_kernel.broker.loop import Loop
from pysb_kernel.broker.rules import error
from pysb_kernel.broker.waiting import Waiting
from pysb_providers.linux.libc import syscall
from pysb_providers.linux.notify import Call, as_int

_ALARM_SECONDS = 0.02


def read_endpoint(call: Call, pointer: int, size: int, family: int) -> Endpoint | None:
    if not 0 <= as_int(size) <= MAX_ADDRESS_BYTES:
        raise error(errno.EINVAL)
    return unpack(call.read(pointer, as_int(size)), family)


def write_sized(call: Call, pointer: int, size_pointer: int, data: bytes) -> None:
    """Return an address or an option as the kernel does: cut to the room, with its length."""
    if pointer:
        (room,) = struct.unpack("i", call.read(size_pointer, 4))
        if room < 0:
            raise error(errno.EINVAL)
        call.write(pointer, data[:room])
        call.write(size_pointer, struct.pack("i", len(data)))


def at_once(name: str, shared: socket.socket, *args: object) -> int:
    """Make a syscall on a socket that the worker has too, as if it did not block."""
    fd = shared.fileno()
    blocking = os.get_blocking(fd)
    # Another thread of the worker can make it block again at any moment; the alarm ends that.
    signal.setitimer(signal.ITIMER_REAL, _ALARM_SECONDS, _ALARM_SECONDS)
    try:
        os.set_blocking(fd, False)
        return syscall(name, fd, *args)
    finally:
        os.set_blocking(fd, blocking)
        signal.setitimer(signal.ITIMER_REAL, 0)


def listen_as_asked(shared: socket.socket, call: Call) -> None:
    """To Linux a negative backlog is the largest. Python's `listen` would make it 0."""
    syscall("listen", shared.fileno(), as_int(call.args[1]))


def accept_flags(name: str, call: Call) -> int:
    flags = as_int(call.args[3]) if name == "accept4" else 0
    if flags & ~(socket.SOCK_NONBLOCK | socket.SOCK_CLOEXEC):
        raise error(errno.EINVAL)
    return flags


def descriptor_limit(call: Call) -> int:
    limits = procfs.read(f"{call.tid}/limits").partition(b"Max open files")[2].split()
    return int(limits[0]) if limits else 0


def _has_free_descriptor(call: Call) -> bool:
    limit = descriptor_limit(call)
    if not os.path.lexists(f"/proc/{call.tid}/fd/{limit - 1}"):
        return True
    return sum(fd < limit for fd in procfs.numbered(f"{call.tid}/fd")) < limit


def accept_at_once(listener: socket.socket, call: Call) -> socket.socket:
    """Take a connection, and give the caller its peer's address."""
    if not _has_free_descriptor(call):
        raise error(errno.EMFILE)  # The connection stays in the queue.
    address, size = ctypes.create_string_buffer(MAX_ADDRESS_BYTES), ctypes.c_int(MAX_ADDRESS_BYTES)
    fd = at_once("accept4", listener, address, ctypes.byref(size), socket.SOCK_CLOEXEC)
    accepted = socket.socket(fileno=fd)
    try:
        write_sized(call, call.args[1], call.args[2], address.raw[: size.value])
    except OSError:
        accepted.close()
        raise
    return accepted


def timeout_of(shared: socket.socket, option: int) -> float | None:
    """SO_RCVTIMEO or SO_SNDTIMEO, in seconds."""
    seconds, micros = struct.unpack("ll", shared.getsockopt(socket.SOL_SOCKET, option, 16))
    return float(seconds + micros / 1e6) or None


class Wait:
    """A call that is answered later, once."""

    def __init__(self, waiting: Waiting, call: Call, on_signal: Callable[[], None]) -> None:
        self.call: Call | None = call
        self._waiting = waiting
        waiting.block(call, on_signal)

    def end(self, code: int, value: int = 0) -> None:
        if call := self.release():
            call.fail(code) if code else call.succeed(value)

    def release(self) -> Call | None:
        call, self.call = self.call, None
        if call:
            self._waiting.unblock(call)
        return call


class Readers:
    """The calls that wait for one socket to be readable, as accept and recvfrom do."""

    def __init__(self, loop: Loop, waiting: Waiting, shared: socket.socket) -> None:
        self._loop, self._waiting, self._shared = loop, waiting, shared
        self._fd = shared.fileno()
        self._waits: dict[Wait, Callable[[Call], None]] = {}

    def perform(self, call: Call, attempt: Callable[[Call], None], *, may_wait: bool) -> None:
        """`attempt` answers the call, or raises BlockingIOError."""
        try:
            attempt(call)
        except BlockingIOError:
            if not may_wait or not os.get_blocking(self._fd):
                raise
            wait: Wait = Wait(self._waiting, call, lambda: self._end(wait, errno.EINTR))
            self._waits[wait] = attempt
            self._loop.add_reader(self._fd, self._retry)
            if seconds := timeout_of(self._shared, socket.SO_RCVTIMEO):
                self._loop.call_later(seconds, lambda: self._end(wait, errno.EAGAIN))

    def close(self, code: int) -> None:
        for wait in list(self._waits):
            self._end(wait, code)

    def _retry(self) -> None:
        wait, attempt = next(iter(self._waits.items()))
        code = errno.EINTR
        try:
            if wait.call and wait.call.is_waiting():
                attempt(wait.call)
                wait.release()
        except BlockingIOError:
            return
        except OSError as failure:
            code = failure.errno or errno.EIO
        self._end(wait, code)

    def _end(self, wait: Wait, code: int) -> None:
        wait.end(code)
        if self._waits.pop(wait, None) and not self._waits:
            self._loop.remove_reader(self._fd)

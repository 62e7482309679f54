"""The broker's copies of the worker's sockets, and noticing when the worker has closed its own.

The broker makes each socket and keeps a copy, since a container often forbids it to take one.
"""

import errno
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from pysb_kernel.broker import procfs
from pysb_kernel.broker.access import Access
from pysb_kernel.broker.inet.link import HostLink
from pysb_kernel.broker.inet.names import Names
from pysb_kernel.broker.inet.own_ports import OwnPorts
from pysb_kernel.broker.loop import Loop, Timer
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.rules import error
from pysb_kernel.broker.waiting import Waiting
from pysb_providers.linux.notify import Call

MAX_COPIES = 4096

_SWEEP_SECONDS = 0.25
_URGENT_SWEEP_SECONDS = 0.02


class SocketCopy:
    #: Whether a peer waits to learn that the worker has closed it.
    urgent = False

    def __init__(self, context: "InetContext", shared: socket.socket) -> None:
        self.context, self.shared = context, shared
        self.inode = os.fstat(shared.fileno()).st_ino
        #: Where in /proc the worker's descriptor was last seen.
        self.place = ""

    def handle(self, name: str, call: Call) -> None:
        raise NotImplementedError

    def follow_profile(self) -> None:
        """The profile has changed."""

    def serves(self, port: int) -> bool:
        """Whether it listens on this TCP port, or was accepted there."""
        return False

    def close(self) -> None:
        self.shared.close()

    def is_in_place(self) -> bool:
        try:
            return os.readlink(self.place) == f"socket:[{self.inode}]"
        except OSError:
            return False


class SocketCopies:
    def __init__(self, loop: Loop, processes: Processes) -> None:
        self._loop, self._processes = loop, processes
        self.by_inode: dict[int, SocketCopy] = {}
        self._timer: Timer | None = None
        self._urgent = False

    def __iter__(self) -> Iterator[SocketCopy]:
        return iter(list(self.by_inode.values()))

    def make_room(self) -> None:
        if len(self.by_inode) >= MAX_COPIES:
            self.sweep()
        if len(self.by_inode) >= MAX_COPIES:
            raise error(errno.EMFILE)

    def give(self, call: Call, copy: SocketCopy, flags: int, at: int | None = None) -> None:
        """Answer the call with a descriptor of the socket."""
        try:
            os.set_blocking(copy.shared.fileno(), not flags & socket.SOCK_NONBLOCK)
            closes = bool(flags & socket.SOCK_CLOEXEC)
            number = call.install(copy.shared.fileno(), close_on_exec=closes, at=at)
        except OSError:
            copy.close()
            raise
        self.keep(call, copy, number)
        call.succeed(number)

    def keep(self, call: Call, copy: SocketCopy, number: int) -> None:
        """Hold a socket that the caller has at this descriptor, until the worker has it no more."""
        copy.place = f"/proc/{call.tid}/fd/{number}"
        self.by_inode[copy.inode] = copy
        if self._timer is None or (copy.urgent and not self._urgent):
            self._schedule()

    def release(self, copy: SocketCopy) -> None:
        if self.by_inode.pop(copy.inode, None):
            copy.close()

    def sweep(self) -> None:
        """Release each socket that no process of the worker has any more."""
        lost = {f"socket:[{copy.inode}]": copy for copy in self if not copy.is_in_place()}
        # One search could miss a descriptor that is just being moved.
        for _ in range(2):
            for pid in self._processes.everyone() if lost else ():
                folder = f"{procfs.live_thread(pid)}/fd"
                for place in (f"/proc/{folder}/{fd}" for fd in procfs.numbered(folder)):
                    with suppress(OSError, KeyError):
                        lost.pop(os.readlink(place)).place = place
        for copy in lost.values():
            self.release(copy)

    def _schedule(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._urgent = any(copy.urgent for copy in self)
        seconds = _URGENT_SWEEP_SECONDS if self._urgent else _SWEEP_SECONDS
        self._timer = self._loop.call_later(seconds, self._tick) if self.by_inode else None

    def _tick(self) -> None:
        self.sweep()
        self._schedule()


@dataclass(frozen=True)
class InetContext:
    """What all sockets of one worker share."""

    loop: Loop
    access: Access
    waiting: Waiting
    link: HostLink
    names: Names
    copies: SocketCopies
    #: Connected sockets, of which no copy is kept: they are to end when the worker closes them.
    connected: dict[int, "Connected"]
    own_ports: OwnPorts = field(default_factory=OwnPorts)


@dataclass
class Connected:
    peer: bytes
    #: A connect that did not block succeeds once more before it says EISCONN.
    unreported: bool

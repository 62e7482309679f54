"""The worker's name service. It gives each name a stand-in address, and sends no query.

A later connect to the stand-in tells the broker which host the code asked for.
"""

import socket
import struct
import time
from ipaddress import IPv4Address
from typing import NamedTuple

from pysb_kernel.broker.inet.address import Endpoint
from pysb_kernel.policy import network_hosts as hosts

NAME_SERVER = Endpoint.of("127.0.0.53", 53)

# 198.18.0.0/15 is set aside for benchmarks (RFC 2544), so no real server has such an address.
_FIRST_STAND_IN = int(IPv4Address("198.18.0.1"))
MAX_NAMES = 2**17 - 2

_LOOPBACK = IPv4Address("127.0.0.1")
_LOCALHOST_SECONDS = 10.0
_A, _PTR = 1, 12
_NO_SUCH_NAME = 3


class Question(NamedTuple):
    """A DNS query (RFC 1035, section 4.1). `name` is None if it is no host's name."""

    name: str | None
    kind: int
    packet: bytes

    @property
    def wants_address(self) -> bool:
        return self.kind == _A


def read_question(packet: bytes) -> Question | None:
    if len(packet) < 12 or packet[2] & 0xF8 or packet[4:6] != b"\0\1":
        return None
    labels, position = [], 12
    while position < len(packet) and 0 < (size := packet[position]) < 64:
        labels.append(packet[position + 1 : position + 1 + size])
        position += 1 + size
    end = position + 5
    if end > min(len(packet), 12 + 255 + 4) or packet[position]:
        return None
    dotted = any(b"." in label for label in labels)
    name = None if dotted else hosts.parse_name(b".".join(labels).decode("latin-1"))
    return Question(name, int.from_bytes(packet[position + 1 : position + 3]), packet[:end])


class Names:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._names: list[str] = []
        self._localhost_until = 0.0
        self._own = (hosts.LOCALHOST, socket.gethostname().lower())

    def forget_localhost_lookup(self) -> None:
        self._localhost_until = 0.0

    def is_own(self, name: str) -> bool:
        return name in self._own

    def address_of(self, host: str) -> hosts.Address | None:
        """None when the stand-ins have run out: one that was reused would lead astray."""
        if self.is_own(host):
            return _LOOPBACK
        if (address := hosts.parse_address(host)) is not None:
            return address
        if host not in self._numbers:
            if len(self._names) >= MAX_NAMES:
                return None
            self._numbers[host] = len(self._names)
            self._names.append(host)
        return IPv4Address(_FIRST_STAND_IN + self._numbers[host])

    def host_of(self, address: hosts.Address) -> str:
        """The name behind a stand-in; else the address itself."""
        if address == _LOOPBACK:
            # Rules treat the two alike; this only words a denial as the code did.
            looked_up, self._localhost_until = time.monotonic() < self._localhost_until, 0.0
            return hosts.LOCALHOST if looked_up else str(address)
        number = int(address) - _FIRST_STAND_IN
        known = address.version == 4 and 0 <= number < len(self._names)
        return self._names[number] if known else str(address)

    def answer(self, question: Question, *, exists: bool = True) -> bytes:
        name, record = question.name, b""
        if name is None or not exists:
            return _reply(question, _NO_SUCH_NAME, record)
        if question.kind == _PTR:
            if name != _LOOPBACK.reverse_pointer:
                return _reply(question, _NO_SUCH_NAME, record)
            record = b"\x09localhost\0"
        elif question.wants_address and (address := self.address_of(name)) is not None:
            record = address.packed
            if name == hosts.LOCALHOST:
                self._localhost_until = time.monotonic() + _LOCALHOST_SECONDS
        return _reply(question, 0, record)


def _reply(question: Question, code: int, record: bytes) -> bytes:
    packet = question.packet
    header = packet[:2] + struct.pack("!5H", 0x8580 | code, 1, bool(record), 0, 0)
    # The record points back at the question's name, and must not be cached.
    fields = struct.pack("!HHHIH", 0xC00C, question.kind, 1, 0, len(record)) if record else b""
    return header + packet[12:] + fields + record

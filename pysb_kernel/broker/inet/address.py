"""Socket addresses as the kernel reads and writes them (ip(7), ipv6(7))."""

import errno
import socket
import struct
from typing import NamedTuple

from pysb_kernel.policy.network_hosts import Address, parse_address

MAX_ADDRESS_BYTES = 128


class Endpoint(NamedTuple):
    """A mapped address is held as the IPv4 one that it stands for."""

    address: Address
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> "Endpoint":
        address = parse_address(host)
        if address is None:
            raise OSError(errno.EINVAL, "not an address")
        return cls(address, port)

    def for_family(self, family: int) -> tuple[str, int]:
        mapped = family == socket.AF_INET6 and self.address.version == 4
        return f"::ffff:{self.address}" if mapped else str(self.address), self.port

    def pack(self, family: int) -> bytes:
        host, port = self.for_family(family)
        start = struct.pack("H", family) + port.to_bytes(2)
        packed = socket.inet_pton(family, host)
        return start + (packed + bytes(8) if len(packed) == 4 else bytes(4) + packed + bytes(4))

    def as_destination(self) -> "Endpoint":
        """Linux takes a connection to the unspecified address to loopback."""
        if not self.address.is_unspecified:
            return self
        return Endpoint.of("127.0.0.1" if self.address.version == 4 else "::1", self.port)


def unpack(raw: bytes, family: int) -> Endpoint | None:
    """Read an address for a socket of this family. None is AF_UNSPEC. Errors are Linux's own."""
    if not 2 <= len(raw) <= MAX_ADDRESS_BYTES:
        raise OSError(errno.EINVAL, "bad address length")
    (given,) = struct.unpack_from("H", raw)
    if given == socket.AF_UNSPEC:
        return None
    start, end, least = (4, 8, 16) if family == socket.AF_INET else (8, 24, 24)
    if len(raw) < least:
        raise OSError(errno.EINVAL, "bad address length")
    if given != family:
        raise OSError(errno.EAFNOSUPPORT, "an address of another family")
    return Endpoint.of(socket.inet_ntop(family, raw[start:end]), int.from_bytes(raw[2:4]))

"""Host names, addresses and the patterns that rules write for them.

A pattern is `*`, `*.domain`, a name, an address or a CIDR, always in canonical text. As in
PostgreSQL's clients, a host that starts with a slash is the folder of that server's Unix socket.
"""

import re
from functools import cache, lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

LOCALHOST = "localhost"
LOCALHOST_ADDRESSES = ("127.0.0.1", "::1")
LOCAL_NAMES = frozenset({LOCALHOST, *LOCALHOST_ADDRESSES})
MAX_NAME_LENGTH = 253

_LABEL = r"[a-z0-9_-]{1,63}"
# The C library reads a name that ends in a number, such as 0x7f.1, as an address.
_NAME = rf"(?:{_LABEL}\.)*(?!(?:[0-9]+|0x[0-9a-f]*)\Z){_LABEL}"

# Where two ranges hold an address, the first one names it.
_CLOSED = {
    "loopback": "127.0.0.0/8 ::1/128",
    "metadata": "168.63.129.16/32",
    "private": "10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 fc00::/7 fec0::/10 64:ff9b:1::/48",
    "link-local": "169.254.0.0/16 fe80::/10",
    "carrier-grade NAT": "100.64.0.0/10",
    "multicast": "224.0.0.0/4 ff00::/8",
    "reserved": "0.0.0.0/8 192.0.0.0/24 198.18.0.0/15 240.0.0.0/4 ::/96 ::ffff:0:0:0/96 100::/64",
}


def parse_name(text: str) -> str | None:
    """Return the canonical form of a host name, or None if it is not one."""
    name = text.lower().removesuffix(".")
    valid = text.isascii() and len(name) <= MAX_NAME_LENGTH and re.fullmatch(_NAME, name)
    return name if valid else None


@lru_cache(maxsize=4096)
def parse_address(text: str) -> Address | None:
    """Return the address that the text spells, IPv4 if it is a mapped one."""
    try:
        address = ip_address(text)
    except ValueError:
        return None
    if isinstance(address, IPv6Address):
        return address.ipv4_mapped or IPv6Address(address.packed)
    return address


def parse_host(text: str) -> str | None:
    """Return the canonical form of a name, in any script, or of an address."""
    if len(text) > MAX_NAME_LENGTH + 1:
        return None  # The cache of addresses would keep the text, however long.
    address = parse_address(text)
    return parse_name(_to_ascii(text)) if address is None else str(address)


def parse_folder(text: str) -> str | None:
    """Return the canonical form of a socket's folder. One that ends in /0 would read as a CIDR."""
    folder = re.sub("^/var/run/", "/run/", re.sub("/+", "/", text + "/")).removesuffix("/")
    valid = re.fullmatch(r"(/(?!\.\.?(/|$))[\w.@+-]+)+", folder) and not folder.endswith("/0")
    return folder if valid and len(folder) <= MAX_NAME_LENGTH else None


def is_folder(host: str) -> bool:
    return host.startswith("/")


def parse_pattern(text: str) -> str:
    if text == "*":
        return text
    if folder := parse_folder(text):
        return folder
    if network := network_of(text):
        return str(network.network_address if network.num_addresses == 1 else network)
    prefix = "*." if text.startswith("*.") else ""
    if name := parse_name(_to_ascii(text.removeprefix(prefix))):
        return prefix + name
    raise ValueError(
        f"{text!r} is not a host; write a name, *.domain, an address, a CIDR such as "
        "10.0.0.0/8, or * (an IPv6 address with a port goes in brackets)"
    )


def _to_ascii(name: str) -> str:
    """Spell a name as HTTP clients do. Python's own codec would make ß into ss: another host."""
    if name.isascii():
        return name
    import idna

    try:
        labels = idna.uts46_remap(name.lower(), std3_rules=False).split(".")
        return ".".join(one if one.isascii() else idna.alabel(one).decode() for one in labels)
    except UnicodeError:
        return ""


def join(host: str, port: object) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@lru_cache(maxsize=65536)
def network_of(pattern: str) -> Network | None:
    if "%" in pattern or not (":" in pattern or pattern[:1].isdigit()):
        return None
    try:
        network = ip_network(pattern, strict=False)
    except ValueError:
        return None
    if isinstance(network, IPv6Network) and network.network_address.ipv4_mapped is not None:
        return IPv4Network((network.network_address.ipv4_mapped, network.prefixlen - 96))
    return network


def networks_of(pattern: str) -> list[Network]:
    """The addresses that a pattern names. `localhost` stands for its two."""
    texts = LOCALHOST_ADDRESSES if pattern == LOCALHOST else (pattern,)
    return [network for network in map(network_of, texts) if network]


def is_one(pattern: str) -> bool:
    """Whether the pattern is a single address, or `localhost`."""
    return pattern == LOCALHOST or parse_address(pattern) is not None


def matches_name(pattern: str, name: str) -> bool:
    if is_folder(name):
        return pattern == name
    if pattern.startswith("*."):
        return name.endswith(pattern[1:])
    return pattern in ("*", name) or pattern.endswith("/0")


def holds(pattern: str, address: Address) -> bool:
    return pattern == "*" or any(address in network for network in networks_of(pattern))


def opens(pattern: str, address: Address) -> bool:
    """Whether the pattern allows the address. A closed one must be named, or its range."""
    if closed := closed_range(address):
        return any(address in net and _inside(net, closed[1]) for net in networks_of(pattern))
    return holds(pattern, address)


@cache
def _closed_ranges() -> list[tuple[str, Network]]:
    return [(kind, ip_network(text)) for kind, texts in _CLOSED.items() for text in texts.split()]


@lru_cache(maxsize=4096)
def closed_range(address: Address) -> tuple[str, Network] | None:
    """The kind and range of an address that is refused by default; None for a public one."""
    for kind, network in _closed_ranges():
        if address in network:
            return kind, network
    for inner in embedded(address):
        if closed := closed_range(inner):
            return closed[0], ip_network(address)
    return None


def embedded(address: Address) -> list[IPv4Address]:
    """The IPv4 addresses that a translator or a tunnel would take from an IPv6 address."""
    if isinstance(address, IPv4Address):
        return []
    packed = address.packed
    found = [address.ipv4_mapped, address.sixtofour, *(address.teredo or ())]
    nat64 = packed[:12] == b"\x00\x64\xff\x9b" + bytes(8)
    isatap = packed[8:12] in (b"\x00\x00\x5e\xfe", b"\x02\x00\x5e\xfe")
    if nat64 or isatap:
        found.append(IPv4Address(packed[12:]))
    return [inner for inner in found if inner is not None]


def _inside(inner: Network, outer: Network) -> bool:
    return inner.network_address in outer and inner.prefixlen >= outer.prefixlen


def covers(wide: str, narrow: str) -> bool:
    """Whether `wide` allows all that `narrow` allows."""
    if wide == narrow:
        return True
    if narrow == "*":
        return False
    if inner := networks_of(narrow):
        # Under `localhost` a connection must also call its server by that name.
        return wide != LOCALHOST and all(_covers_network(wide, network) for network in inner)
    return matches_name(wide, narrow)


def _covers_network(wide: str, inner: Network) -> bool:
    closed = closed_range(inner.network_address)
    if closed and _inside(inner, closed[1]):
        return any(_inside(inner, net) and _inside(net, closed[1]) for net in networks_of(wide))
    return wide == "*" or any(_inside(inner, net) for net in networks_of(wide))


def may_overlap(allowed: str, banned: str) -> bool:
    """Whether a ban could refuse something that the first pattern allows."""
    if "*" in (allowed, banned):
        return True
    ours, theirs = networks_of(allowed), networks_of(banned)
    if ours and theirs and not (allowed.endswith("/0") or banned.endswith("/0")):
        # An IPv6 address may embed a banned IPv4 one.
        return any(a.version > b.version or a.overlaps(b) for a in ours for b in theirs)
    if theirs:
        return True  # A name may resolve to any address.
    if ours:
        return allowed.endswith("/0")
    return matches_name(allowed, banned) or matches_name(banned, allowed)

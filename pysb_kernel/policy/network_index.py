"""Finds the net rules that may bear on an access or on another rule, without trying them all.

Hosts, ports and paths are written as texts, such that the wider is a prefix of the narrower.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Generic, Protocol, TypeVar

from pysb_kernel.policy import network_hosts as hosts
from pysb_kernel.policy.indexes import Prefixes
from pysb_kernel.policy.network_http import HttpRule

Ports = tuple[tuple[int, int], ...]
ANY = ("",)

_NAMES = "n"
_END = "\0"  # After a whole name or path, which is a prefix of no other.


class Indexed(Protocol):
    """What is read here of a `NetRule`."""

    @property
    def host(self) -> str: ...
    @property
    def ports(self) -> Ports: ...
    @property
    def http(self) -> HttpRule | None: ...


R = TypeVar("R", bound=Indexed)


class RuleIndex(Generic[R]):
    def __init__(self, rules: Iterable[R]) -> None:
        self.rules = tuple(rules)

    def near(
        self, host: Sequence[str], port: Sequence[str] = ANY, path: Sequence[str] = ANY
    ) -> list[R]:
        """The rules that share a host, a port or a path with these keys, whichever are fewest."""
        if len(self.rules) < 2:
            return list(self.rules)
        found = [
            (facet, [span for key in keys for span in facet.related(key)])
            for facet, keys in zip(self._facets, (host, port, path), strict=True)
        ]
        facet, spans = min(found, key=lambda pair: sum(map(len, pair[1])))
        return [self.rules[number] for number in facet.numbers(spans)]

    def near_rule(self, rule: R) -> list[R]:
        return self.near(*(keys_of(rule) for keys_of in _FACETS))

    def near_ban(self, ban: R) -> list[R]:
        """Any name may resolve to a banned address, and an IPv6 address may embed an IPv4 one."""
        versions = {network.version for network in hosts.networks_of(ban.host)}
        others = [_NAMES] * bool(versions) + ["6"] * (4 in versions)
        return self.near([*host_keys(ban.host), *others], port_keys(ban.ports))

    @cached_property
    def _facets(self) -> list[Prefixes]:
        return [
            Prefixes((key, n) for n, rule in enumerate(self.rules) for key in keys_of(rule))
            for keys_of in _FACETS
        ]


def host_keys(pattern: str) -> Sequence[str]:
    if pattern == "*" or pattern.endswith("/0"):
        return ANY
    networks = hosts.networks_of(pattern)
    keys = [address_key(one.network_address)[: 1 + one.prefixlen] for one in networks]
    if pattern == hosts.LOCALHOST or not networks:
        keys.append(_NAMES + _head(pattern[::-1]))
    return keys


def address_key(address: hosts.Address) -> str:
    return f"{address.version}{int(address):0{address.max_prefixlen}b}"


def port_keys(ports: Ports) -> Sequence[str]:
    """The bits that all of the ports start with."""
    low, high = ports[0][0], ports[-1][1]
    return [f"{low:016b}"[: 16 - (low ^ high).bit_length()]]


def path_keys(globs: Sequence[str]) -> Sequence[str]:
    return list(map(_head, globs)) or ANY


def _head(glob: str) -> str:
    return (glob + _END).partition("*")[0]


_FACETS: Sequence[Callable[[Indexed], Sequence[str]]] = (
    lambda rule: host_keys(rule.host),
    lambda rule: port_keys(rule.ports),
    lambda rule: path_keys(rule.http.paths if rule.http else ()),
)

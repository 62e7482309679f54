"""Whether a profile gives a connection, and what it then asks of the bytes on it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pysb_kernel.policy import network_hosts as hosts
from pysb_kernel.policy.network import NetRule, NetRules, Secret
from pysb_kernel.policy.network_decisions import Destination, admitting, judge, judge_resolved
from pysb_kernel.policy.network_protocols import EXTRAS
from pysb_kernel.policy.profile import Profile

_LOWEST_CHOSEN_PORT = 32768


class Route(NamedTuple):
    """Where a connection leads."""

    destination: Destination
    #: None if only the host's proxy can resolve the name.
    address: hosts.Address | None
    #: Rules that a person allowed for this connection alone.
    once: tuple[NetRule, ...] = ()
    #: Whether a Jupyter server or a kernel listens there; None until that matters.
    jupyter: bool | None = None
    #: If it ends at the host's proxy, not in a tunnel: the proxy's authorization, or "" for none.
    proxy: str | None = None
    #: Whether the worker itself listened on that port when the connection was made.
    own_port: bool = False

    @property
    def is_loopback(self) -> bool:
        return self.address is not None and self.address.is_loopback


class ConnectionPolicy(NamedTuple):
    #: Each of these must have a rule that allows a request: the name's, and a closed address's.
    admitted_by: Sequence[tuple[Destination, Sequence[NetRule]]]
    secrets: Sequence[Secret]
    #: What SNI and Host may say. None: anything, since the rule is about an address.
    names: frozenset[str] | None
    judges_requests: bool
    #: As in `Route`. Each request must then name the destination, and no other.
    proxy: str | None = None

    @property
    def destination(self) -> Destination:
        return self.admitted_by[0][0]

    @property
    def intercepts(self) -> bool:
        return self.judges_requests or bool(self.secrets) or self.proxy is not None

    @property
    def protocols(self) -> list[str]:
        """Those that its rules name."""
        groups = (NetRules.of(group) for _, group in self.admitted_by)
        return sorted({name for group in groups for name in group.applications})

    @property
    def served_as(self) -> str | None:
        """The protocol that the gateway takes apart, if any."""
        if not self.intercepts:
            return None
        return "postgres" if "postgres" in self.protocols and self.proxy is None else "http"

    @property
    def extras(self) -> frozenset[str]:
        """The optional modules that its gateway must have loaded."""
        named = [*self.protocols, *(secret.sign for secret in self.secrets)]
        return frozenset(name for name in EXTRAS if name in named and self.intercepts)

    def needs_more_than(self, other: "ConnectionPolicy") -> bool:
        """Whether a connection that was set up for `other` cannot be held to these."""
        if other.intercepts:
            return self.served_as not in (None, other.served_as) or not self.extras <= other.extras
        return self.intercepts or (self.names is not None and other.names is None)

    def to_json(self) -> dict[str, Any]:
        return {
            "admitted_by": [(to, [r.to_json() for r in rules]) for to, rules in self.admitted_by],
            "secrets": [secret.to_json() for secret in self.secrets],
            "names": None if self.names is None else sorted(self.names),
            "judges_requests": self.judges_requests,
            "proxy": self.proxy,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "ConnectionPolicy":
        admitted_by = [
            (Destination(*to), NetRules(map(NetRule.from_json, rules)))
            for to, rules in data["admitted_by"]
        ]
        secrets = [Secret.from_json(secret) for secret in data["secrets"]]
        names = None if data["names"] is None else frozenset(data["names"])
        return cls(admitted_by, secrets, names, data["judges_requests"], data["proxy"])


def policy_for(profile: Profile, route: Route) -> ConnectionPolicy | None:
    """Return None if the profile does not give the connection."""
    rules = NetRules((*profile.net, *route.once)) if route.once else profile.net
    destination, address = route.destination, route.address
    if judge(rules, destination):
        return None
    admitted_by = [(destination, admitting(rules, destination))]
    if destination.address is None and address is not None:
        if judge_resolved(rules, destination, address):
            return None
        if hosts.closed_range(address):
            resolved = destination._replace(host=str(address))
            admitted_by.append((resolved, admitting(rules, resolved)))
    if route.jupyter:
        last, group = admitted_by[-1]
        if not (exact := NetRules(rule for rule in group if rule.exact)):
            return None
        admitted_by[-1] = last, exact
    secrets = secrets_for(profile, route)
    if secrets and may_answer_itself(profile, route):
        return None
    groups = [group for _, group in admitted_by]
    groups += [admitting(secret.hosts, destination) for secret in secrets]
    naming = (secret.naming for secret in secrets if destination.host in secret.named_hosts)
    groups += [admitting(rules, destination) for rules in naming]
    judges_requests = any(all(rule.is_judged for rule in group) for group in groups)
    by_address = (
        destination.address is not None
        and any(rule.host != hosts.LOCALHOST for rule in admitted_by[0][1])
        and not any(not rule.allow and not hosts.networks_of(rule.host) for rule in rules)
    )
    unchecked = by_address and not secrets and not judges_requests and route.proxy is None
    return ConnectionPolicy(
        admitted_by,
        secrets,
        None if unchecked else _names(destination),
        judges_requests,
        route.proxy,
    )


def secrets_for(profile: Profile, route: Route) -> list[Secret]:
    """The worker's own server gets the placeholders, as when it is reached without the gateway."""
    if route.own_port and route.is_loopback:
        return []
    return [secret for secret in profile.secrets if admitting(secret.hosts, route.destination)]


def may_answer_itself(profile: Profile, route: Route) -> NetRule | None:
    """The rule by which a cell could be the server there, which nothing verifies."""
    to = route.destination
    if not (route.is_loopback and to.protocol == "tcp"):
        return None
    incoming = (rule for rule in profile.net if rule.allow and "IN" in rule.directions)
    ports = (to.port, 0) if to.port >= _LOWEST_CHOSEN_PORT else (to.port,)
    return next((r for r in incoming if "tcp" in r.protocols and any(map(r.has_port, ports))), None)


def _names(destination: Destination) -> frozenset[str]:
    host = destination.host
    return hosts.LOCAL_NAMES if host in hosts.LOCAL_NAMES else frozenset({host})

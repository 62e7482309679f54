"""What net rules say of one access, and the narrowest rule that would allow it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pysb_kernel.policy import network_hosts as hosts
from pysb_kernel.policy.denial import Refusal, refusal
from pysb_kernel.policy.network import NetRule, NetRules
from pysb_kernel.policy.network_http import HttpRequest, HttpRule
from pysb_kernel.policy.network_index import (
    ANY,
    RuleIndex,
    address_key,
    host_keys,
    path_keys,
    port_keys,
)
from pysb_kernel.policy.network_protocols import PROTOCOLS, Call, ProtocolRule

_MAX_REMEMBERED = 64


class Destination(NamedTuple):
    """Where code wants to connect, send or listen. `host` is a canonical name or address."""

    host: str
    port: int
    protocol: str = "tcp"
    direction: str = "OUT"
    #: The installed program that connects. Empty if it is none, or if no rule asks.
    program: str = ""

    def __str__(self) -> str:
        return hosts.join(self.host, self.port)

    @property
    def action(self) -> str:
        if self.direction == "IN":
            return "listen"
        return "connect" if self.protocol == "tcp" else "send"

    @property
    def address(self) -> hosts.Address | None:
        """Its address, if that is known without asking a resolver."""
        local = self.host == hosts.LOCALHOST
        return hosts.parse_address(hosts.LOCALHOST_ADDRESSES[0] if local else self.host)

    def rule(self, http: HttpRule | None = None) -> NetRule:
        """The rule that allows this and no more."""
        ports = ((self.port, self.port),)
        return NetRule(
            self.host, ports, True, frozenset({self.protocol}), frozenset({self.direction}), http
        )


class Objection(NamedTuple):
    """Why an access is refused. `rule` would allow it; None if no rule can."""

    action: str
    target: str
    rule: NetRule | None
    detail: str = ""

    @property
    def rule_text(self) -> str | None:
        return f"net={self.rule}" if self.rule else None

    def refusal(self, profile_name: str) -> Refusal:
        action, target, _, detail = self
        rule = self.rule_text
        return refusal(profile_name, "net", action, target, rule, layer="os", detail=detail)


def admitting(rules: Sequence[NetRule], destination: Destination) -> NetRules:
    """The ALLOW rules that match the destination."""
    rules = NetRules.of(rules)
    if (found := rules.admitting.get(destination)) is None:
        if len(rules.admitting) >= _MAX_REMEMBERED:
            rules.admitting.clear()
        opens = hosts.holds if destination.direction == "IN" else hosts.opens
        addresses = [] if (address := destination.address) is None else [address]
        found = NetRules(_matching(rules.allowed, destination, addresses, opens))
        rules.admitting[destination] = found
    return found


def judge(rules: Sequence[NetRule], destination: Destination) -> Objection | None:
    """Judge a destination as the code named it, before any name is resolved."""
    action, target = destination.action, str(destination)
    if ban := ban_on(rules, destination):
        return Objection(action, target, None, f"The rule {ban} forbids it.")
    if admitting(rules, destination):
        return None
    return for_caller(Objection(action, target, destination.rule()), rules, destination)


def for_caller(objection: Objection, rules: Sequence[NetRule], to: Destination) -> Objection:
    """Where rules keep a host to some programs, say so, and offer it to this program alone."""
    named = {name for rule in NetRules.of(rules).allowed.rules for name in rule.programs}
    if not named or objection.rule is None:
        return objection
    at = to._replace(host=objection.rule.host)
    near = (rule for name in named for rule in admitting(rules, at._replace(program=name)))
    kept = sorted({name for rule in near for name in rule.programs})
    if kept and to.program not in kept:
        caller = to.program or "not an installed program, or has loaded code that is not installed"
        detail = f"{objection.detail} That host is kept to {', '.join(kept)}, and this is {caller}."
        objection = objection._replace(detail=detail.lstrip())
    if kept and to.program and objection.rule:
        objection = objection._replace(rule=replace(objection.rule, programs=(to.program,)))
    return objection


def judge_resolved(
    rules: Sequence[NetRule], destination: Destination, address: hosts.Address
) -> Objection | None:
    """Judge one address that an allowed name resolved to."""
    action, target = destination.action, str(destination)
    resolved = destination._replace(host=str(address))
    if ban := ban_on(rules, resolved):
        return Objection(action, target, None, f"It resolves to {address}, which {ban} forbids.")
    closed = hosts.closed_range(address)
    if closed and not admitting(rules, resolved):
        detail = f"It resolves to the {closed[0]} address {address}, which needs its own rule."
        return for_caller(Objection(action, target, resolved.rule(), detail), rules, resolved)
    return None


def judge_request(
    admitted_by: Sequence[NetRule], destination: Destination, request: HttpRequest
) -> Objection | None:
    """Judge one HTTP request, whatever its body says, by the rules that admitted its connection."""
    if any(rule.application is None for rule in _for_request(admitted_by, request)):
        return None
    # A literal star would turn into a wildcard, and so into more than was asked for.
    narrowest = HttpRule(tuple(sorted(request.methods)), (request.path,))
    exact = "*" not in request.path + "".join(request.methods) and narrowest.allows(request)
    rule = destination.rule(narrowest if exact else None)
    return Objection("request", f"{request.method} {destination}{request.path}", rule)


def refused_calls(
    admitted_by: Sequence[NetRule], calls: Sequence[Call], request: HttpRequest | None
) -> list[Call]:
    """Those that no rule allows. `request` carries them, unless their protocol is not in HTTP."""
    if request is None:
        rules = [rule for rule in admitted_by if rule.http is None]
    else:
        rules = _for_request(admitted_by, request)
    return [
        call
        for call in dict.fromkeys(calls)
        if not any(rule.application is None or rule.application.allows(call) for rule in rules)
    ]


def object_to_calls(
    destination: Destination, calls: Sequence[Call], request: HttpRequest | None
) -> Objection:
    """The calls are of one protocol. The rule keeps to it, so that accepting opens no others."""
    protocol = calls[0].protocol
    key, usual_paths = PROTOCOLS[protocol]
    names = tuple(call.name for call in calls if call.name is not None)
    writes = any(call.writes for call in calls)
    narrowest = (
        ProtocolRule(protocol, not writes)
        if key == "read-only"
        else ProtocolRule(protocol, names=names)
    )
    http = HttpRule(paths=(request.path,)) if request and usual_paths else None
    place = f"{destination}{request.path if request else ''}"
    rule: NetRule | None = replace(destination.rule(http), application=narrowest)
    # A literal star would turn into a wildcard.
    if "*" in place + "".join(names) or (http and request and not http.allows(request)):
        rule = None
    if names:
        kind = "tool" if key == "tools" else "method"
        return Objection(
            "call", f"the {kind}{'s' * (len(names) > 1)} {', '.join(names)} at {place}", rule
        )
    return Objection("write to" if writes else "use", place, rule)


def _for_request(admitted_by: Sequence[NetRule], request: HttpRequest) -> list[NetRule]:
    near = NetRules.of(admitted_by).allowed.near(ANY, ANY, path_keys([request.path]))
    return [rule for rule in near if rule.http is None or rule.http.allows(request)]


def may_resolve(rules: Sequence[NetRule], name: str) -> bool:
    """Whether some port of the name is allowed, so that a resolver may hear of it."""
    for rule in NetRules.of(rules).allowed.near(host_keys(name)):
        # A lookup does not say which program makes it, so such a name waits for its connect.
        if "OUT" in rule.directions and not rule.programs and hosts.matches_name(rule.host, name):
            ends = (port for span in rule.ports for port in span)
            tried = (Destination(name, port, kind) for port in ends for kind in rule.protocols)
            if any(ban_on(rules, destination) is None for destination in tried):
                return True
    return False


def is_closed(rule: NetRule) -> bool:
    """Whether the rule opens a private, loopback or otherwise closed address."""
    if hosts.is_folder(rule.host):
        return True
    return any(hosts.closed_range(net.network_address) for net in hosts.networks_of(rule.host))


def _matching(
    index: RuleIndex[NetRule],
    destination: Destination,
    addresses: Sequence[hosts.Address],
    covers: Callable[[str, hosts.Address], bool],
) -> Iterator[NetRule]:
    """The rules for one of the addresses, or for the destination's name if there is none."""
    host, port, protocol, direction, program = destination
    keys = list(map(address_key, addresses)) or host_keys(host)
    for rule in index.near(keys, port_keys(((port, port),))):
        applies = protocol in rule.protocols and direction in rule.directions
        if (
            applies
            and rule.has_port(port)
            and (not rule.programs or program in rule.programs)
            and (
                any(covers(rule.host, address) for address in addresses)
                if addresses
                else hosts.matches_name(rule.host, host) or (rule.host == "*" and not rule.allow)
            )
        ):
            yield rule


def ban_on(rules: Sequence[NetRule], destination: Destination) -> NetRule | None:
    bans = NetRules.of(rules).banned
    if not bans.rules:
        return None
    address = destination.address
    forms = [] if address is None else [address, *hosts.embedded(address)]
    return next(_matching(bans, destination, forms, hosts.holds), None)

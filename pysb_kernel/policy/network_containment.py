"""Whether net rules and secrets lie within others, and the widest that lie within both."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pysb_kernel.policy import network_hosts as hosts
from pysb_kernel.policy.network import NetRule, NetRules, Secret
from pysb_kernel.policy.network_callers import shared_programs
from pysb_kernel.policy.network_index import ANY, Ports, RuleIndex, port_keys


def breach(inner: Sequence[NetRule], outer: Sequence[NetRule]) -> str | None:
    """Describe an access that `inner` may allow and `outer` refuses. Unsure counts as one."""
    ours, theirs = NetRules.of(inner), NetRules.of(outer)
    known = set(theirs.allowed.rules)
    for rule in ours.allowed.rules:
        if rule not in known and not any(_covers(w, rule) for w in theirs.allowed.near_rule(rule)):
            return f"reach {rule}"
    known = set(ours.banned.rules)
    for ban in theirs.banned.rules:
        if ban in known or any(bans_all_of(own, ban) for own in ours.banned.near_rule(ban)):
            continue
        for rule in ours.allowed.near_ban(ban):
            if _may_overlap(rule, ban):
                return f"reach {rule} in spite of {ban}"
    return _unchecked_name(ours, theirs)


def _unchecked_name(ours: NetRules, theirs: NetRules) -> str | None:
    """Until some DENY is by name, a request to a bare address may name any host."""
    if any(not hosts.networks_of(ban.host) for ban in ours.banned.rules):
        return None
    by_address = RuleIndex(
        rule
        for rule in ours.allowed.rules
        if hosts.network_of(rule.host) and "tcp" in rule.protocols and "OUT" in rule.directions
    )
    for ban in theirs.banned.rules:
        if not hosts.networks_of(ban.host) and "tcp" in ban.protocols and "OUT" in ban.directions:
            for rule in by_address.near(ANY, port_keys(ban.ports)):
                if _common_ports(rule.ports, ban.ports):
                    return f"ask {rule} for a name in spite of {ban}"
    return None


def meet(first: Sequence[NetRule], second: Sequence[NetRule]) -> NetRules:
    """Rules that allow only what both allow."""
    bound = NetRules.of(second)
    known = set(bound.allowed.rules)
    kept: list[NetRule | None] = []
    for rule in first:
        if not rule.allow or rule in known:
            kept.append(rule)
        else:
            kept += [_common(rule, other) for other in bound.allowed.near_rule(rule)]
    return NetRules(dict.fromkeys(filter(None, [*kept, *bound.banned.rules])))


def secrets_breach(inner: Sequence[Secret], outer: Sequence[Secret]) -> str | None:
    for secret, bound in _with_bounds(inner, outer):
        if beyond := breach(secret.hosts, bound.hosts):
            return f"use the secret {secret.name} to {beyond}"
        if beyond := breach(secret.naming, bound.naming):
            return f"sign with {secret.name} for more than a wildcard allows, to {beyond}"
    return None


def secrets_meet(first: Sequence[Secret], second: Sequence[Secret]) -> tuple[Secret, ...]:
    cut = (_common_secret(*pair) for pair in _with_bounds(first, second))
    return tuple(secret for secret in cut if secret.hosts)


def _common_secret(first: Secret, second: Secret) -> Secret:
    common = replace(first, hosts=meet(first.hosts, second.hosts))
    unnamed = set(common.naming) - set(meet(first.naming, second.naming))
    rules = (replace(r, from_wildcard=True) if r in unnamed else r for r in common.hosts)
    return replace(common, hosts=NetRules(rules))


def _with_bounds(
    secrets: Sequence[Secret], others: Sequence[Secret]
) -> Iterator[tuple[Secret, Secret]]:
    bounds = {other.identity: other for other in others}
    return ((each, bounds.get(each.identity) or replace(each, hosts=())) for each in secrets)


def _common_ports(first: Ports, second: Ports) -> Ports:
    common = []
    for low, high in first:
        at = bisect_left(second, low, key=lambda span: span[1])
        while at < len(second) and second[at][0] <= high:
            common.append((max(low, second[at][0]), min(high, second[at][1])))
            at += 1
    return tuple(common)


def _spans(wide: NetRule, narrow: NetRule) -> bool:
    return (
        narrow.protocols <= wide.protocols
        and narrow.directions <= wide.directions
        and _common_ports(narrow.ports, wide.ports) == narrow.ports
    )


def _opens_all_of(wide: NetRule, narrow: NetRule) -> bool:
    if narrow.directions == {"IN"} and wide.host == "*":
        return True
    return hosts.covers(wide.host, narrow.host)


def _covers(wide: NetRule, narrow: NetRule) -> bool:
    return (
        _spans(wide, narrow)
        and _opens_all_of(wide, narrow)
        and shared_programs(narrow.programs, wide.programs) == narrow.programs
        and (wide.http is None or (narrow.http is not None and narrow.http.within(wide.http)))
        and (
            wide.application is None
            or (narrow.application is not None and narrow.application.within(wide.application))
        )
    )


def bans_all_of(wide: NetRule, narrow: NetRule) -> bool:
    return _spans(wide, narrow) and wide.host in ("*", narrow.host)


def _may_overlap(rule: NetRule, ban: NetRule) -> bool:
    return bool(
        rule.protocols & ban.protocols
        and rule.directions & ban.directions
        and _common_ports(rule.ports, ban.ports)
        and hosts.may_overlap(rule.host, ban.host)
    )


def _common(first: NetRule, second: NetRule) -> NetRule | None:
    if _opens_all_of(second, first):
        host = first.host
    elif _opens_all_of(first, second):
        host = second.host
    else:
        return None
    http = first.http or second.http
    if first.http and second.http and (http := first.http.meet(second.http)) is None:
        return None
    ours, theirs = first.application, second.application
    application = ours or theirs
    if ours and theirs and (application := ours.meet(theirs)) is None:
        return None
    if http and application and not application.over_http:
        return None
    ports = _common_ports(first.ports, second.ports)
    protocols = first.protocols & second.protocols
    directions = first.directions & second.directions
    programs = shared_programs(first.programs, second.programs)
    if not (ports and protocols and directions) or programs is None:
        return None
    rule = NetRule(host, ports, True, protocols, directions, http, False, application, programs)
    return replace(rule, from_wildcard=rule.exact and not (first.exact and second.exact))

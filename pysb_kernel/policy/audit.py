"""Where data could leave: what each profile reads, its ways out, and the ways between profiles.

It errs on the side of naming a way. `docs/audit.md` lists what it leaves out.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pysb_kernel.policy import devices
from pysb_kernel.policy.exposure import READ, WRITE
from pysb_kernel.policy.network import NetRule, NetRules
from pysb_kernel.policy.network_containment import bans_all_of, meet
from pysb_kernel.policy.network_decisions import is_closed
from pysb_kernel.policy.network_protocols import PROTOCOLS
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.wording import quoted

_OUTPUTS = {
    "scripts": "any host, by script in an output that your browser runs",
    "trusted": "any host, by script in an output that runs with your Jupyter login",
}


class Flow(NamedTuple):
    """Data that could get to a profile."""

    #: The profile that reads it.
    origin: str
    #: How it gets from there, as a phrase. Empty for what the profile reads itself.
    route: str
    sources: list[str]


class Finding(NamedTuple):
    profile: Profile
    exits: list[str]
    #: Its own first. Those of other profiles are worked out only if it has an exit.
    flows: list[Flow]
    secrets: list[str]


def audit(profiles: Sequence[Profile]) -> list[Finding]:
    """The cells of one notebook may run under any of these."""
    read = {profile.name: list(sources_of(profile)) for profile in profiles}
    findings = []
    for profile in profiles:
        exits = list(dict.fromkeys(exits_of(profile)))
        flows, named = [], set[str]()
        for origin, route in _routes_to(profile, profiles if exits else ()).items():
            if new := [source for source in read[origin] if source not in named]:
                flows.append(Flow(origin, route, new))
                named.update(new)
        findings.append(Finding(profile, exits, flows, list(_secrets_of(profile))))
    return findings


def sources_of(profile: Profile) -> Iterator[str]:
    files = profile.files
    if profile.outputs == "trusted":
        yield "all that your Jupyter login can read"
    closed = [*["dotfiles"] * files.dotfiles_closed, *sorted(files.ignore)]
    less = f" (less {', '.join(closed)})" if closed else " (dotfiles too)"
    for path in sorted(files.exposed):
        if files.access(path).level:
            yield path + less
    yield from (f"the variable {name}" for name, _ in sorted(profile.env.values))
    yield from (f"what {path} gives" for path in sorted(profile.devices - {devices.GPU}))
    for rule in _open_rules(profile):
        is_database = rule.application is not None and rule.application.name == "postgres"
        if "OUT" in rule.directions and (is_database or is_closed(rule)):
            yield f"what it fetches from {rule.short_form()}"
    for secret in profile.secrets:
        if meet(secret.hosts, _open_rules(profile)):
            yield f"what it fetches with the secret {secret.name}"


def exits_of(profile: Profile) -> Iterator[str]:
    for rule in _open_rules(profile):
        if "OUT" in rule.directions:
            yield _describe(rule)
        if "IN" in rule.directions:
            yield f"whoever can reach {rule.short_form()}, where it may listen"
    if profile.outputs in _OUTPUTS:
        yield _OUTPUTS[profile.outputs]
    yield from (f"the device {path}" for path in sorted(profile.devices - {devices.GPU}))


def _open_rules(profile: Profile) -> list[NetRule]:
    """The ALLOW rules, less those that one DENY rule plainly cancels."""
    banned = NetRules.of(profile.net).banned
    return [
        rule
        for rule in profile.net
        if rule.allow and not any(bans_all_of(ban, rule) for ban in banned.near_rule(rule))
    ]


def _describe(rule: NetRule) -> str:
    place = rule.short_form()
    if rule.host == "*" or rule.host.endswith("/0"):
        place = f"any public host ({place})"
    elif rule.host.startswith("*."):
        place = f"any host below {rule.host[2:]} ({place})"
    limits = [f"by {' and '.join(sorted(rule.protocols)).upper()}"] * ("udp" in rule.protocols)
    if rule.programs:
        limits.append(f"through {' or '.join(rule.programs)}")
    if rule.http and (rule.http.methods or rule.http.paths):
        paths = f" for {' or '.join(rule.http.paths)}" * bool(rule.http.paths)
        limits.append(f"in {' or '.join(rule.http.methods) or 'HTTP'} requests{paths}")
    if spoken := rule.application:
        kind = "queries that only read" if spoken.read_only else "calls"
        limits.append(f"in {spoken.name} {kind}")
        if spoken.names is not None:
            key = PROTOCOLS[spoken.name].key
            limits.append(f"with {key}: {', '.join(spoken.names) or 'none'}")
    return ", ".join([place, *limits])


def _secrets_of(profile: Profile) -> Iterator[str]:
    rules = _open_rules(profile)
    for secret in profile.secrets:
        places = "; ".join(dict.fromkeys(map(_describe, meet(secret.hosts, rules))))
        if not places:
            yield f"{secret.name} goes nowhere: no net rule opens its hosts"
        elif secret.sign:
            yield f"{secret.name} is used only in signed requests to {places}"
        else:
            yield f"{secret.name} goes only to {places}"


def _routes_to(target: Profile, profiles: Sequence[Profile]) -> dict[str, str]:
    """The shortest route from each profile. One that code takes by itself comes first."""
    routes, reached = {target.name: ""}, [target]
    for step in (_step_by_code, _step_by_name):
        for receiver in reached:  # It grows meanwhile.
            for sender in profiles:
                if sender.name not in routes and (way := step(sender, receiver)):
                    onward = f" to {quoted(receiver.name)}, and then {routes[receiver.name]}"
                    routes[sender.name] = way + onward * (receiver is not target)
                    reached.append(sender)
    return routes


def _step_by_code(sender: Profile, receiver: Profile) -> str | None:
    if receiver.state != "private" and sender.state == "shared":
        return "through shared variables"
    if receiver.state != "private" and sender.state == "fork":
        return "through the worker's temporary files"
    for path in sorted(sender.files.exposed.keys() | receiver.files.exposed.keys()):
        if sender.files.access(path).level == WRITE and receiver.files.access(path).level >= READ:
            return f"through {path}"
    return None


def _step_by_name(sender: Profile, receiver: Profile) -> str:
    """The notebook's variables lie between any two profiles."""
    needed = ["out="] * (sender.state != "shared") + ["in="] * (receiver.state == "private")
    return f"if a cell's first line passes it by {' and '.join(needed)}"

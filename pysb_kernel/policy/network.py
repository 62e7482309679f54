"""Network rules and secrets as data: their forms, and how they are read and written.

Decisions are in `network_decisions`, and comparisons in `network_containment`.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pysb_kernel.policy import network_hosts as hosts
from pysb_kernel.policy.network_callers import Programs, parse_programs, shared_programs
from pysb_kernel.policy.network_http import HTTP_KEYS, HttpRule, parse_http_rule
from pysb_kernel.policy.network_index import Ports, RuleIndex
from pysb_kernel.policy.network_protocols import (
    PROTOCOL_KEYS,
    PROTOCOLS,
    SIGNERS,
    ProtocolRule,
    parse_protocol_rule,
)

DEFAULT_PORT = 443
POSTGRES_PORT = 5432
MAX_PORT = 65535
ALL_PORTS: Ports = ((0, MAX_PORT),)
MAX_RULE_LENGTH = 16_384

_PROTOCOLS = frozenset({"tcp", "udp"})
_DIRECTIONS = frozenset({"IN", "OUT"})
_TCP = frozenset({"tcp"})
_OUT = frozenset({"OUT"})


@dataclass(frozen=True)
class NetRule:
    """One entry of `net`. Its `str` is a value that `parse_net_rule` reads back."""

    host: str
    ports: Ports = ((DEFAULT_PORT, DEFAULT_PORT),)
    allow: bool = True
    protocols: frozenset[str] = _TCP
    directions: frozenset[str] = _OUT
    http: HttpRule | None = None
    # Cut from a wildcard by `meet`. Like that, it reaches no port of Jupyter's and signs for less.
    from_wildcard: bool = False
    #: Its `protocol`, with what narrows that.
    application: ProtocolRule | None = None
    programs: Programs = ()

    def __str__(self) -> str:
        if not self.allow or self.protocols != _TCP or self.directions != _OUT:
            return self.long_form()
        keys = self.conditions()
        return json.dumps({"host": self.short_form(), **keys}) if keys else self.short_form()

    def short_form(self) -> str:
        return hosts.join(self.host, _ports_text(self.ports))

    def conditions(self) -> dict[str, Any]:
        """The keys that it has beside `host`, as a profile file writes them."""
        keys = self.http.to_json() if self.http else {}
        if self.programs:
            keys["programs"] = list(self.programs)
        if self.application is None:
            return keys
        if keys.get("paths") == list(PROTOCOLS[self.application.name].paths):
            del keys["paths"]
        return self.application.to_json() | keys

    @property
    def is_judged(self) -> bool:
        """Whether it allows only some of what can be said on a connection."""
        return self.http is not None or self.application is not None

    def long_form(self) -> str:
        """The form that `.py-sandboxes` uses. It cannot hold conditions."""
        return "|".join(
            (
                "ALLOW" if self.allow else "DENY",
                ",".join(sorted(self.protocols)),
                self.host,
                _ports_text(self.ports),
                ",".join(sorted(self.directions)),
            )
        )

    @property
    def exact(self) -> bool:
        """Whether it names one port of one address, or of `localhost`."""
        (low, high), *others = self.ports
        return low == high and not others and not self.from_wildcard and hosts.is_one(self.host)

    def has_port(self, port: int) -> bool:
        return any(low <= port <= high for low, high in self.ports)

    def to_json(self) -> dict[str, Any]:
        return {
            "rule": self.long_form(),
            "http": self.http.to_json() if self.http else None,
            "from_wildcard": self.from_wildcard,
            **({"application": self.application.to_json()} if self.application else {}),
            **({"programs": list(self.programs)} if self.programs else {}),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "NetRule":
        http = parse_http_rule(data["http"]) if data["http"] else None
        return replace(
            _parse_long(data["rule"]),
            http=http,
            from_wildcard=data["from_wildcard"],
            application=parse_protocol_rule(data.get("application", {})),
            programs=tuple(data.get("programs", ())),
        )


class NetRules(tuple[NetRule, ...]):
    """A tuple that keeps what is worked out about its rules."""

    @classmethod
    def of(cls, rules: Sequence[NetRule]) -> "NetRules":
        return rules if isinstance(rules, NetRules) else cls(rules)

    @cached_property
    def allowed(self) -> RuleIndex[NetRule]:
        return RuleIndex(rule for rule in self if rule.allow)

    @cached_property
    def banned(self) -> RuleIndex[NetRule]:
        return RuleIndex(rule for rule in self if not rule.allow)

    @cached_property
    def applications(self) -> set[str]:
        return {rule.application.name for rule in self if rule.application}

    @cached_property
    def admitting(self) -> dict[object, "NetRules"]:
        """The rules that admit each recent destination."""
        return {}


@dataclass(frozen=True)
class Secret:
    """A variable whose real value the gateway puts into requests to `hosts`."""

    name: str
    from_env: str
    hosts: tuple[NetRule, ...]
    #: With a signer, the value signs requests and is itself never sent.
    sign: str | None = None

    @property
    def identity(self) -> tuple[str, str, str | None]:
        return self.name, self.from_env, self.sign

    @cached_property
    def naming(self) -> NetRules:
        """The rules that name one host. A signer does more by these than by a wildcard."""
        own = (rule for rule in self.hosts if self.sign and not rule.from_wildcard)
        return NetRules(rule for rule in own if not {"*", "/"} & set(rule.host))

    @property
    def named_hosts(self) -> frozenset[str]:
        named = frozenset(rule.host for rule in self.naming)
        return named | hosts.LOCAL_NAMES if named & hosts.LOCAL_NAMES else named

    def to_json(self) -> dict[str, Any]:
        listed = [rule.to_json() for rule in self.hosts]
        signer = {"sign": self.sign} if self.sign else {}
        return {"name": self.name, "from_env": self.from_env, "hosts": listed, **signer}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Secret":
        listed = NetRules(map(NetRule.from_json, data["hosts"]))
        return cls(data["name"], data["from_env"], listed, data.get("sign"))


def parse_net_rule(entry: object) -> NetRule:
    """Read one entry of `net`, in any form. A ValueError says how to mend it."""
    if isinstance(entry, Mapping):
        return _parse_mapping(entry)
    if not isinstance(entry, str):
        raise ValueError("a net rule is text such as pypi.org:443, or a mapping with a host")
    if len(entry) > MAX_RULE_LENGTH:
        raise ValueError(f"a net rule may have at most {MAX_RULE_LENGTH:,} characters")
    text = entry.strip()
    if text.startswith("{"):
        try:
            return _parse_mapping(json.loads(text))
        except (json.JSONDecodeError, RecursionError):
            raise ValueError(f"{text!r} is not a JSON object") from None
    return _parse_long(text) if "|" in text else _parse_short(text)


def parse_secret(name: object, entry: object) -> Secret:
    """Read one entry of `secrets`. A ValueError says how to mend it."""
    variable = _variable(name)
    if not isinstance(entry, Mapping):
        raise ValueError(f"write {variable}: {{from-env: {variable}, hosts: [api.example.org]}}")
    _check_keys(entry, ("from-env", "hosts", "sign", "programs"))
    if "sign" in entry and entry["sign"] not in SIGNERS:
        raise ValueError(f"{entry['sign']!r} is not a way to sign; write sign: {SIGNERS[0]}")
    listed = entry.get("hosts")
    if not listed:
        raise ValueError(f"secret {variable} needs hosts: the servers that may receive it")
    rules = NetRules(map(parse_net_rule, listed if isinstance(listed, list | tuple) else [listed]))
    for rule in rules:
        if not rule.allow or rule.protocols != _TCP or rule.directions != _OUT:
            raise ValueError(f"write the hosts of secret {variable} as host or host:port")
        if rule.application:
            raise ValueError(f"write protocol in the net rule, not in the hosts of {variable}")
    if "programs" in entry:
        rules = NetRules(_kept_to(parse_programs(entry["programs"]), rule) for rule in rules)
    # If it were put into any header, a cell could store it in a bucket and read it back.
    sign = entry.get("sign", "aws" if variable == "AWS_SESSION_TOKEN" else None)
    return Secret(variable, _variable(entry.get("from-env", variable)), rules, sign)


def _kept_to(programs: Programs, rule: NetRule) -> NetRule:
    if (shared := shared_programs(programs, rule.programs)) is None:
        raise ValueError(f"{rule.short_form()} and its secret share no program; name them once")
    return replace(rule, programs=shared)


def _variable(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError(f"{name!r} is not a variable's name; use letters, digits and _")
    return name


def _check_keys(entry: Mapping[Any, Any], known: Sequence[str]) -> None:
    for key in entry:
        if key not in known:
            from difflib import get_close_matches

            nearest = get_close_matches(str(key), known, 1, 0)[0]
            raise ValueError(f"unknown key {key!r}; did you mean {nearest!r}?")


def _parse_mapping(entry: Mapping[Any, Any]) -> NetRule:
    _check_keys(entry, ("host", *HTTP_KEYS, *PROTOCOL_KEYS, "programs"))
    host = entry.get("host")
    if not isinstance(host, str):
        raise ValueError("a net rule needs a host, such as {host: api.example.org}")
    application, http = parse_protocol_rule(entry), parse_http_rule(entry)
    if application and application.over_http and "paths" not in entry:
        http = replace(http or HttpRule(), paths=PROTOCOLS[application.name].paths)
    port = POSTGRES_PORT if application and application.name == "postgres" else DEFAULT_PORT
    programs = parse_programs(entry["programs"]) if "programs" in entry else ()
    rule = _parse_short(host.strip(), port)
    return replace(rule, http=http, application=application, programs=programs)


def _parse_short(text: str, default_port: int = DEFAULT_PORT) -> NetRule:
    if "://" in text:
        raise ValueError(f"{text!r} is a URL; write its host or host:port, without the scheme")
    if match := re.fullmatch(r"\[(.*)\](?::(.*))?|([^:]*):([^:]*)", text):
        host, ports = match.group(1, 2) if match[3] is None else match.group(3, 4)
    else:
        host, ports = text, None
    pattern = hosts.parse_pattern(host)
    return NetRule(pattern, _parse_ports(str(default_port) if ports is None else ports))


def _parse_long(text: str) -> NetRule:
    fields = [field.strip() for field in text.split("|")]
    if len(fields) != 5:
        raise ValueError(f"{text!r} needs five fields, as in ALLOW|tcp|pypi.org|443|OUT")
    verdict, protocols, host, ports, directions = fields
    if verdict.upper() not in ("ALLOW", "DENY"):
        raise ValueError(f"a net rule starts with ALLOW or DENY, not {verdict!r}")
    return NetRule(
        hosts.parse_pattern(host.removeprefix("[").removesuffix("]")),
        _parse_ports(ports),
        verdict.upper() == "ALLOW",
        _parse_words(protocols.lower().replace("any", "*"), _PROTOCOLS),
        _parse_words(directions.upper(), _DIRECTIONS),
    )


def _parse_words(text: str, known: frozenset[str]) -> frozenset[str]:
    words = frozenset(word.strip() for word in text.split(","))
    if not words <= known | {"*"}:
        raise ValueError(f"{text!r} must be {', '.join(sorted(known))} or *")
    return known if "*" in words else words


def _parse_ports(text: str) -> Ports:
    ranges = []
    for part in map(str.strip, text.split(",")):
        match = re.fullmatch(
            r"([0-9]{1,5})(?: *(-) *([0-9]{1,5})?)?", "0-" if part == "*" else part
        )
        if match:
            low = int(match[1])
            high = int(match[3] or MAX_PORT) if match[2] else low
        if not match or not low <= high <= MAX_PORT:
            raise ValueError(f"{part!r} is not a port; write 443, 8000-8100, 80,443 or *")
        ranges.append((low, high))
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return tuple(merged)


def _ports_text(ports: Ports) -> str:
    if ports == ALL_PORTS:
        return "*"
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in ports)

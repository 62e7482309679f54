"""The conditions of a net rule on what is said in a protocol: which tools, methods or writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pysb_kernel.policy.names import matches
from pysb_kernel.policy.network_http import HTTP_KEYS, Globs, parse_texts, shared_globs

PROTOCOL_KEYS = ("protocol", "read-only", "tools", "calls")
SIGNERS = ("aws",)
#: The package that a protocol or a signer needs. The extra that installs it has the key's name.
EXTRAS = {"postgres": "pglast", "graphql": "graphql", "aws": "botocore"}

_YES = ("true", "yes", "on")


class Protocol(NamedTuple):
    #: The key that narrows it.
    key: str
    #: What a rule with no `paths` means: the host's other paths may serve another API.
    #: Empty if HTTP does not carry it.
    paths: Globs = ()


PROTOCOLS = {
    "postgres": Protocol("read-only"),
    "mcp": Protocol("tools", ("/", "/mcp", "/mcp/", "/api/mcp", "/v1/mcp", "/sse", "/messages/")),
    "jsonrpc": Protocol("calls", ("/", "/rpc", "/jsonrpc", "/json-rpc", "/api", "/api/jsonrpc")),
    "graphql": Protocol(
        "read-only", ("/", "/graphql", "/graphql/", "/api/graphql", "/v1/graphql", "/query")
    ),
}


class Call(NamedTuple):
    """One thing that a client asks of a server."""

    protocol: str
    #: The tool or the method. None for what every rule allows, such as a handshake.
    name: str | None = None
    writes: bool = False


@dataclass(frozen=True)
class ProtocolRule:
    name: str
    read_only: bool = False
    #: Its `tools` or `calls`. None allows all of them.
    names: Globs | None = None

    @property
    def over_http(self) -> bool:
        return bool(PROTOCOLS[self.name].paths)

    def allows(self, call: Call) -> bool:
        if call.protocol != self.name or (call.writes and self.read_only):
            return False
        if call.name is None or self.names is None:
            return True
        return any(matches(glob, call.name) for glob in self.names)

    def within(self, other: "ProtocolRule") -> bool:
        if self.names is None and other.names is not None:
            return False
        # A glob that matches another's text, stars and all, matches whatever that one does.
        widest = [None, *(self.names or ())]
        return all(other.allows(Call(self.name, name, not self.read_only)) for name in widest)

    def meet(self, other: "ProtocolRule") -> "ProtocolRule | None":
        """A rule that allows only what both allow; None if they share nothing for sure."""
        if self.name != other.name:
            return None
        names = other.names if self.names is None else self.names
        if self.names is not None and other.names is not None:
            names = shared_globs(self.names, other.names)
        return ProtocolRule(self.name, self.read_only or other.read_only, names)

    def to_json(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"protocol": self.name}
        if self.read_only or self.names is not None:
            keys[PROTOCOLS[self.name].key] = self.read_only or list(self.names or ())
        return keys


def parse_protocol_rule(entry: Mapping[Any, Any]) -> ProtocolRule | None:
    """Read the protocol's keys of a rule's mapping; None if it has none."""
    name = entry.get("protocol")
    if "protocol" in entry and not (isinstance(name, str) and name in PROTOCOLS):
        raise ValueError(f"{name!r} is not a protocol; write one of {', '.join(PROTOCOLS)}")
    for key in PROTOCOL_KEYS[1:]:
        fitting = [each for each, protocol in PROTOCOLS.items() if protocol.key == key]
        if key in entry and name not in fitting:
            raise ValueError(f"{key} needs protocol: {' or '.join(fitting)} in the same rule")
    if name is None:
        return None
    key, paths = PROTOCOLS[name]
    if not paths and (misplaced := [each for each in HTTP_KEYS if each in entry]):
        raise ValueError(f"{misplaced[0]} is about HTTP, which {name} does not use; leave it out")
    if key not in entry:
        return ProtocolRule(name)
    value = entry[key]
    if key != "read-only":
        return ProtocolRule(name, names=() if value == [] else parse_texts(key, value))
    if str(value).lower() not in (*_YES, "false", "no", "off"):
        raise ValueError(f"read-only is true or false, not {value!r}")
    return ProtocolRule(name, read_only=str(value).lower() in _YES)

"""A profile: immutable data that says what a cell may do."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from pysb_kernel.language.rules import LanguageRules
from pysb_kernel.policy.environment import EnvRules
from pysb_kernel.policy.exposure import FileRules
from pysb_kernel.policy.network import NetRule, NetRules, Secret

#: Each from the narrowest to the widest.
STATES = ("private", "fork", "shared")
OUTPUTS = ("text", "safe", "scripts", "trusted")


@dataclass(frozen=True)
class Limits:
    """Bytes, but for `processes`. None means that the key is not set."""

    memory: int | None = None
    processes: int | None = None
    output: int | None = None
    disk: int | None = None

    def effective(self) -> "Limits":
        """Fill in the defaults. Memory has none but the machine's own size."""
        chosen = {name: value for name, value in asdict(self).items() if value is not None}
        return Limits(**asdict(DEFAULT_LIMITS) | chosen)


DEFAULT_LIMITS = Limits(memory=None, processes=4096, output=256 * 10**6, disk=100 * 10**9)


@dataclass(frozen=True)
class Profile:
    name: str
    files: FileRules = field(default_factory=FileRules)
    env: EnvRules = field(default_factory=EnvRules)
    net: tuple[NetRule, ...] = ()
    secrets: tuple[Secret, ...] = ()
    language: LanguageRules = field(default_factory=LanguageRules)
    state: str = "shared"
    provider: str | None = None
    on_denial: str = "fail"
    outputs: str = "safe"
    checkpoint: bool = False
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        object.__setattr__(self, "net", NetRules.of(self.net))

    def to_json(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _PLAIN},
            "files": self.files.to_json(),
            "env": self.env.to_json(),
            "net": [rule.to_json() for rule in self.net],
            "secrets": [secret.to_json() for secret in self.secrets],
            "language": self.language.to_json(),
            "limits": asdict(self.limits),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Profile":
        return cls(
            **{name: data[name] for name in _PLAIN},
            files=FileRules.from_json(data["files"]),
            env=EnvRules.from_json(data["env"]),
            net=tuple(NetRule.from_json(rule) for rule in data["net"]),
            secrets=tuple(Secret.from_json(secret) for secret in data["secrets"]),
            language=LanguageRules.from_json(data["language"]),
            limits=Limits(**data["limits"]),
        )


_PLAIN = ("name", "state", "provider", "on_denial", "outputs", "checkpoint")

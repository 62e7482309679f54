"""A profile, which is immutable data that says what a cell may do, and the keys that write it.

A new key is a row of `KEYS`, and a field of `Profile` or `Limits` to hold it. Both file formats,
the JSON Schema, the manual's table and the review before trust read that row. For a setting or a
limit, so do storing, containment, cutting to a ceiling and accepting a rule, if the row sets
`beyond` and `acceptable`. A key that holds a list also needs a class that compares two such lists,
as `FileRules` does.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, Literal

from pysb_kernel.policy import rating, values
from pysb_kernel.policy.context import Context
from pysb_kernel.policy.exposure import FileRules
from pysb_kernel.policy.language.rules import DEFAULTS, LanguageRules
from pysb_kernel.policy.language.rules import KEYS as LANGUAGE_KEYS
from pysb_kernel.policy.language.vocabulary import NAMESPACES
from pysb_kernel.policy.network import NetRule, NetRules, Secret
from pysb_kernel.policy.programs import ProgramRules
from pysb_kernel.policy.rating import Rater, Rating
from pysb_kernel.policy.values import ValueType, choice
from pysb_kernel.policy.variables import EnvRules

Shape = Literal["one", "list", "mapping"]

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
        chosen = {name: value for name, value in vars(self).items() if value is not None}
        return replace(DEFAULT_LIMITS, **chosen)


DEFAULT_LIMITS = Limits(memory=None, processes=4096, output=256 * 10**6, disk=100 * 10**9)


@dataclass(frozen=True)
class Profile:
    name: str
    files: FileRules = field(default_factory=FileRules)
    programs: ProgramRules = field(default_factory=ProgramRules, kw_only=True)
    devices: frozenset[str] = field(default=frozenset(), kw_only=True)
    env: EnvRules = field(default_factory=EnvRules)
    net: tuple[NetRule, ...] = ()
    secrets: tuple[Secret, ...] = ()
    language: LanguageRules = field(default_factory=LanguageRules)
    state: str = "shared"
    provider: str | None = None
    on_denial: str = "fail"
    #: `on-denial` is left out, in `notebook`, `workspace` or what extends them.
    asks_a_person: bool = False
    outputs: str = "safe"
    checkpoint: bool = False
    undo: int | None = None
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        object.__setattr__(self, "net", NetRules.of(self.net))

    def asks(self, *, person: bool) -> bool:
        """Whether a refused call is held for an answer. `person`: somebody is there."""
        return self.on_denial == "ask" or (person and self.asks_a_person)

    @cached_property
    def kept_to_programs(self) -> str | None:
        """The first rule or secret that only some programs may use, as a file writes it."""
        rules = (f"net: {rule}" for rule in self.net if rule.programs)
        kept = (each for each in self.secrets if any(rule.programs for rule in each.hosts))
        return next(rules, None) or next((f"secrets: {each.name}" for each in kept), None)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Each cell looks its profile up in caches, and hashing visits every net rule."""
        return hash(tuple(getattr(self, one.name) for one in fields(self)))

    def to_json(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _PLAIN},
            "files": self.files.to_json(),
            "programs": self.programs.to_json(),
            "devices": sorted(self.devices),
            "env": self.env.to_json(),
            "net": [rule.to_json() for rule in self.net],
            "secrets": [secret.to_json() for secret in self.secrets],
            "language": self.language.to_json(),
            "limits": asdict(self.limits),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Profile":
        return cls(
            # A snapshot may be older than a setting.
            **{name: data[name] for name in _PLAIN if name in data},
            files=FileRules.from_json(data["files"]),
            programs=ProgramRules.from_json(data.get("programs", {})),
            devices=frozenset(data.get("devices", ())),
            env=EnvRules.from_json(data["env"]),
            net=tuple(NetRule.from_json(rule) for rule in data["net"]),
            secrets=tuple(Secret.from_json(secret) for secret in data["secrets"]),
            language=LanguageRules.from_json(data["language"]),
            limits=Limits(**data["limits"]),
        )


@dataclass(frozen=True)
class Key:
    name: str
    type: ValueType
    meaning: str
    left_out: str
    #: None if no value opens anything outside the sandbox.
    rater: Rater | None
    shape: Shape = "one"
    #: Where in a Profile a language key, a limit or a setting goes.
    part: Literal["language", "limits", "settings"] | None = None
    field: str = ""
    #: Whether a person may accept a rule with this key from a denial.
    acceptable: bool = False
    #: For a key whose values go from narrow to wide: what a wider one lets a cell do.
    #: `{inner}` is that value, and `{outer}` the narrower.
    beyond: str | None = None

    def value_in(self, profile: Profile, *, effective: bool = False) -> Any:
        """For a key with a `part`. With `effective`, one that is not set gives its default."""
        if self.part == "settings":
            return getattr(profile, self.field)
        holder = getattr(profile, str(self.part))
        return getattr(holder.effective() if effective else holder, self.field)

    def set_in(self, profile: Profile, value: Any) -> Profile:
        change = {self.field: value}
        if self.part != "settings":
            change = {str(self.part): replace(getattr(profile, str(self.part)), **change)}
        return replace(profile, **change)

    def rank(self, value: Any) -> float:
        """The wider a number or a choice, the higher. None is no limit at all."""
        if choices := self.type.schema.get("enum"):
            return int(choices.index(value))
        return math.inf if value is None else value

    def rate(self, value: str | None, context: Context) -> Rating:
        """`value` is as a profile shows it; None where a variable decides it."""
        if self.rater is None:
            return rating.LOW
        if value is None and self.part != "language":
            return rating.UNKNOWN
        return self.rater(value or "*", context)


_LANGUAGE_FIELDS = {key: field for field, key in LANGUAGE_KEYS.items()}


def _rules(
    name: str, kind: ValueType, meaning: str, left_out: str, rater: Rater, shape: Shape = "list"
) -> Key:
    return Key(name, kind, meaning, left_out, rater, shape, acceptable=True)


def _names(name: str, form: str, meaning: str) -> Key:
    left_out = "no restriction" if name.startswith("python-") else "all, or none if another is set"
    kind, rater = values.names(name, form), partial(rating.rate_name, name)
    field = _LANGUAGE_FIELDS[name]
    return Key(name, kind, meaning, left_out, rater, "list", "language", field, acceptable=True)


def _budget(name: str, kind: ValueType, meaning: str) -> Key:
    field = _LANGUAGE_FIELDS[name]
    left_out = f"none; `{kind.show(DEFAULTS[field])}` in the sub-language"
    return Key(name, kind, meaning, left_out, None, part="language", field=field, acceptable=True)


def _limit(field: str, kind: ValueType, meaning: str) -> Key:
    name, default = f"max-{field}", getattr(DEFAULT_LIMITS, field)
    left_out = f"`{kind.show(default)}`" if default else "what the machine has"
    beyond = f"go past {name}={{outer:_}}"
    return Key(
        name, kind, meaning, left_out, None, "one", "limits", field, acceptable=True, beyond=beyond
    )


def _setting(
    name: str, kind: ValueType, meaning: str, left_out: str, rater: Rater | None, **more: Any
) -> Key:
    field = name.replace("-", "_")
    return Key(name, kind, meaning, left_out, rater, part="settings", field=field, **more)


_PROFILE_KEYS = (
    Key(
        "extends",
        values.PROFILE,
        "The profile to start from",
        "nothing is inherited",
        rating.rate_profile_name,
    ),
    _rules("expose-ro", values.PATH, "Files and folders to read", "no access", rating.rate_path),
    _rules(
        "expose-rw",
        values.PATH,
        "Files and folders to read and change",
        "no access",
        partial(rating.rate_path, writing=True),
    ),
    Key("ignore", values.GLOB, "What stays closed inside exposed folders", "none", None, "list"),
    _rules(
        "exec",
        values.PROGRAM,
        "Files and folders to read and to run programs from; `DENY:` closes a program",
        "the system's and the environment's programs",
        rating.rate_program,
    ),
    _rules("devices", values.DEVICE, "Devices to use", "none", rating.rate_device),
    _rules(
        "env",
        values.ENV,
        "The worker's variables",
        "a minimal set",
        rating.rate_variable,
        "mapping",
    ),
    Key("unenv", values.VARIABLE, "Variables to remove", "none", None, "list"),
    _rules(
        "net", values.NET, "Where the cell may connect or listen", "no network", rating.rate_net
    ),
    Key(
        "secrets",
        values.SECRET,
        "Variables whose real value only the gateway puts into requests",
        "none",
        rating.rate_secret,
        "mapping",
    ),
    _names("python-import", "modules", "What cell code and your own modules may import"),
    _names("python-api", "categories, functions", "Sensitive calls that the cell may make"),
    _names("eval-syntax", "groups, `ast` names", "The syntax of the sub-language"),
    _names("eval-call", "names", "What may be called by name, and the builtins that exist"),
    _names("eval-attribute", "groups, names", "Attributes that may be read or written"),
    _names("eval-import", "modules", "What an `import` in the sub-language may name"),
    _names("eval-magic", "dunder names", "Dunder names that may be used"),
    _budget("eval-timeout", values.DURATION, "Wall time of the cell, native calls included"),
    _budget("eval-max-iterations", values.COUNT, "Loop and comprehension steps in cell code"),
    _budget("eval-max-call-depth", values.COUNT, "Nested calls of the cells' own functions"),
    _budget("eval-max-depth", values.COUNT, "Nesting of the source"),
    _budget("eval-max-nodes", values.COUNT, "Size of the source, in syntax nodes"),
    _budget("eval-max-alloc", values.SIZE, "The result of `+`, `*`, `**` and `<<`"),
    _budget("eval-max-leaked-threads", values.COUNT, "Has no effect: overdue work is ended"),
    _budget("eval-namespace", choice(*NAMESPACES), "The variables and builtins that a cell sees"),
    _setting(
        "state",
        choice(*STATES),
        "Whose variables the cell sees and changes",
        "`shared`",
        None,
        beyond="run with state={inner}",
    ),
    _setting(
        "provider",
        values.PROVIDER,
        "A `private` profile's own provider",
        "the file's",
        rating.rate_provider,
    ),
    _setting(
        "on-denial",
        choice("fail", "ask"),
        "`ask` holds the call for a person",
        "`ask` if a person is there, in `notebook`, `workspace` and what extends them; else `fail`",
        None,
    ),
    _limit("memory", values.SIZE, "Memory of all the cell's processes"),
    _limit("processes", values.POSITIVE_COUNT, "Processes at one time"),
    _limit("output", values.SIZE, "Output of one cell"),
    _limit("disk", values.SIZE, "The private folders, and what a cell writes"),
    _setting(
        "checkpoint",
        values.SWITCH,
        "Keep the variables safe from a kill or a crash in this cell",
        "on if `shared`, with a time or memory limit",
        None,
    ),
    _setting(
        "undo",
        values.COUNT,
        "How many cells can be undone",
        "10 if a person is there, else 0",
        None,
    ),
    _setting(
        "outputs",
        choice(*OUTPUTS),
        "What the browser may render",
        "`safe`",
        rating.rate_outputs,
        acceptable=True,
        beyond="show what only outputs={inner} shows",
    ),
)
_FILE_KEYS = (
    Key("version", choice("1"), "The version of this format", "`1`", None),
    Key("provider", values.PROVIDER, "What confines the worker", "`auto`", rating.rate_provider),
    Key(
        "default",
        values.PROFILE,
        "The profile of a cell with no `%%sandbox` line",
        "`notebook`",
        rating.rate_profile_name,
    ),
    Key("learn", values.SWITCH, "`false` forbids learning and accepting rules", "`true`", None),
)

KEYS = {key.name: key for key in _PROFILE_KEYS}
FILE_KEYS = {key.name: key for key in _FILE_KEYS}

_SETTINGS = [key.field for key in KEYS.values() if key.part == "settings"]
_PLAIN = ("name", "asks_a_person", *_SETTINGS)

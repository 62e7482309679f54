"""Every key, declared once. Parsing, the JSON Schema and the reference all come from here."""

from dataclasses import dataclass
from typing import Literal

from pysb_kernel.language.rules import DEFAULTS
from pysb_kernel.language.rules import KEYS as LANGUAGE_KEYS
from pysb_kernel.language.vocabulary import NAMESPACES
from pysb_kernel.policy.profile import DEFAULT_LIMITS, OUTPUTS, STATES
from pysb_kernel.profiles import values
from pysb_kernel.profiles.values import ValueType, choice, names

Shape = Literal["one", "list", "mapping"]


@dataclass(frozen=True)
class Key:
    """`part` and `field` say where in a Profile a language key, a limit or a setting goes."""

    name: str
    type: ValueType
    meaning: str
    left_out: str
    shape: Shape = "one"
    part: Literal["language", "limits", "settings"] | None = None
    field: str = ""


_LANGUAGE_FIELDS = {key: field for field, key in LANGUAGE_KEYS.items()}


def _names(name: str, form: str, meaning: str) -> Key:
    left_out = "no restriction" if name.startswith("python-") else "all, or none if another is set"
    return Key(
        name, names(name, form), meaning, left_out, "list", "language", _LANGUAGE_FIELDS[name]
    )


def _budget(name: str, kind: ValueType, meaning: str) -> Key:
    field = _LANGUAGE_FIELDS[name]
    left_out = f"none; `{kind.show(DEFAULTS[field])}` in the sub-language"
    return Key(name, kind, meaning, left_out, part="language", field=field)


def _limit(field: str, kind: ValueType, meaning: str) -> Key:
    default = getattr(DEFAULT_LIMITS, field)
    left_out = f"`{kind.show(default)}`" if default else "what the machine has"
    return Key(f"max-{field}", kind, meaning, left_out, part="limits", field=field)


def _setting(name: str, kind: ValueType, meaning: str, left_out: str) -> Key:
    return Key(name, kind, meaning, left_out, part="settings", field=name.replace("-", "_"))


_PROFILE_KEYS = (
    Key("extends", values.PROFILE, "The profile to start from", "nothing is inherited"),
    Key("expose-ro", values.PATH, "Files and folders to read", "no access", "list"),
    Key("expose-rw", values.PATH, "Files and folders to read and change", "no access", "list"),
    Key("ignore", values.GLOB, "What stays closed inside exposed folders", "none", "list"),
    Key("env", values.ENV, "The worker's variables", "a minimal set", "mapping"),
    Key("unenv", values.VARIABLE, "Variables to remove", "none", "list"),
    Key("net", values.NET, "Where the cell may connect or listen", "no network", "list"),
    Key(
        "secrets",
        values.SECRET,
        "Variables whose real value only the gateway puts into requests",
        "none",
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
    _setting("state", choice(*STATES), "Whose variables the cell sees and changes", "`shared`"),
    _setting("provider", values.PROVIDER, "A `private` profile's own provider", "the file's"),
    _setting("on-denial", choice("fail", "ask"), "`ask` holds the call for a person", "`fail`"),
    _limit("memory", values.SIZE, "Memory of all the cell's processes"),
    _limit("processes", values.POSITIVE_COUNT, "Processes at one time"),
    _limit("output", values.SIZE, "Output of one cell"),
    _limit("disk", values.SIZE, "The private folders, and what a cell writes"),
    _setting(
        "checkpoint",
        values.SWITCH,
        "Keep the variables safe from a kill or a crash in this cell",
        "on if `shared`, with a time or memory limit",
    ),
    _setting("outputs", choice(*OUTPUTS), "What the browser may render", "`safe`"),
)
_FILE_KEYS = (
    Key("version", choice("1"), "The version of this format", "`1`"),
    Key("provider", values.PROVIDER, "What confines the worker", "`auto`"),
    Key("default", values.PROFILE, "The profile of a cell with no `%%sandbox` line", "`notebook`"),
    Key("learn", values.SWITCH, "`false` forbids learning and accepting rules", "`true`"),
)

KEYS = {key.name: key for key in _PROFILE_KEYS}
FILE_KEYS = {key.name: key for key in _FILE_KEYS}

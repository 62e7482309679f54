"""The types of value that keys take. A ValueError from `parse` says how to mend the value."""

import glob
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pysb_kernel.policy.context import Context
from pysb_kernel.policy.devices import GPU
from pysb_kernel.policy.globs import components
from pysb_kernel.policy.language import vocabulary
from pysb_kernel.policy.names import matches
from pysb_kernel.policy.network import parse_net_rule, parse_secret
from pysb_kernel.policy.network_protocols import PROTOCOLS, SIGNERS
from pysb_kernel.policy.variables import is_jupyters_secret
from pysb_kernel.policy.wording import quoted, suggestion

MAX_PATH = 4096
MAX_NUMBER = 2**62
MAX_SECONDS = 10**7
PROVIDERS = ("auto", "landlock", "bwrap", "unshare", "firejail", "qemu")
PROFILE_NAME = r"\w[\w.-]{0,63}"

_NUMBER = r"[0-9][0-9_]{0,30}(?:\.[0-9_]{0,30})?|\.[0-9]{1,30}"
_SIZES = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9}
_SIZES |= {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_DURATIONS = {"": 1, "ms": 0.001, "s": 1, "m": 60}


@dataclass(frozen=True)
class ValueType:
    """`convert` gets the value with its variables expanded, unless `expands_itself`."""

    form: str
    schema: Mapping[str, Any]
    convert: Callable[[Any, Context], Any]
    show: Callable[[Any], str] = str
    takes_mapping: bool = False
    #: A bare number or `true` is then more likely a slip than a name.
    wants_text: bool = False
    expands_itself: bool = False

    def parse(self, written: Any, context: Context) -> Any:
        return self.convert(written if self.expands_itself else _expand(written, context), context)


class ExposedPath(NamedTuple):
    named: str
    real: str


class DeniedProgram(NamedTuple):
    """`text` is a real path, or a name without a slash."""

    text: str
    denied: bool = True


class Name(NamedTuple):
    text: str
    denied: bool


class EnvSetting(NamedTuple):
    """One `env` rule, with each variable that it gives. None: its value expanded to nothing."""

    name: str
    values: Mapping[str, str | None]


def _expand(value: Any, context: Context) -> Any:
    if isinstance(value, str):
        return context.expand(value)
    if isinstance(value, dict):
        return {key: _expand(item, context) for key, item in value.items()}
    return [_expand(item, context) for item in value]


def normal_path(absolute: str) -> str:
    """Unlike `normpath`, this does not keep two leading slashes."""
    return "/" + posixpath.normpath(absolute).lstrip("/")


def _check_path(text: str) -> None:
    if not text:
        raise ValueError("The path is empty. If it comes from a variable, write ${NAME:-default}.")
    if "\0" in text or len(text) > MAX_PATH:
        raise ValueError(f"A path holds at most {MAX_PATH} characters, and no NUL.")


def _path(text: str, context: Context) -> ExposedPath:
    _check_path(text)
    absolute = context.absolute(text)
    return ExposedPath(normal_path(absolute), context.real(absolute))


def _program(text: str, context: Context) -> ExposedPath | DeniedProgram:
    verdict = re.match(r"(allow|deny) *: *", text, re.IGNORECASE)
    entry = text[verdict.end() :] if verdict else text
    _check_path(entry)
    if verdict and not verdict[1].isupper():
        raise ValueError(f"Write {verdict[1].upper()}: in capitals.")
    if re.search(r"[*?,]", entry) and not context.is_file(context.absolute(entry)):
        raise ValueError(f"{quoted(entry)} is no glob or list here. Name one program or folder.")
    if not verdict or verdict[1] == "ALLOW":
        return _path(entry, context)
    is_name = "/" not in entry and entry not in (".", "..", "~")
    return DeniedProgram(entry if is_name else _path(entry, context).real)


def _show_program(program: ExposedPath | DeniedProgram) -> str:
    return program.real if isinstance(program, ExposedPath) else f"DENY:{program.text}"


def _device(text: str, context: Context) -> str:
    if text.lower() == GPU:
        return GPU
    _check_path(text)
    # Anybody can put a link in /dev/shm, and it holds no device.
    below_dev = re.compile(r"/dev/(?!shm(/|$))[^*?,]+")
    if below_dev.fullmatch(normal_path(text)) and text.startswith("/"):
        real = context.real(normal_path(text))
        if below_dev.fullmatch(real):
            return real
    raise ValueError(f"{quoted(text)} is not a device. Write gpu, or a path like /dev/ttyUSB0.")


def _glob(text: str, context: Context) -> str:
    """Files are judged by their real paths, so resolve the folder that a glob starts in."""
    _check_path(text)
    if not re.match(r"/|~/|\.\.?/", text):
        return text.rstrip("/")
    plain = re.split(r"[*?\[]", text, maxsplit=1)[0]
    folder = plain if plain == text else plain[: plain.rindex("/") + 1]
    real = glob.escape(context.real(context.absolute(folder)))
    return "/" + "/".join(components(f"{real}/{text[len(folder) :]}"))


def _variable(text: str, context: Context) -> str:
    if not re.fullmatch(r"[\w*.-]{1,256}", text):
        raise ValueError(f"{quoted(text)} is not a variable's name. Use letters, digits, _ and *.")
    return text


def _env(written: Sequence[Any], context: Context) -> EnvSetting:
    pattern, template = _variable(written[0], context), written[1]
    if not isinstance(template, str) or "\0" in template:
        raise ValueError(f"The value of {pattern} must be one text, with no NUL.")
    names = [pattern]
    if "*" in pattern:
        context.expand(template.replace(pattern, "HOME"))
        names = [name for name in context.variables if _forwards(pattern, name)]
    values = {name: context.expand(template.replace(pattern, name)) for name in names}
    absent = None if "${" in template else ""
    return EnvSetting(pattern, {name: value or absent for name, value in values.items()})


def _forwards(pattern: str, name: str) -> bool:
    closed = is_jupyters_secret(name)
    return matches(pattern, name) and not closed and re.fullmatch(r"\w+", name) is not None


def _count(text: str, context: Context) -> int:
    if not re.fullmatch(r"[0-9][0-9_]{0,30}", text):
        raise ValueError(f"{quoted(text)} is not a whole number. Write it like 1_000_000.")
    return _bounded(int(text.replace("_", "")), text)


def _bounded(number: int, text: str) -> int:
    if number > MAX_NUMBER:
        raise ValueError(f"{quoted(text)} is too large. The most is {MAX_NUMBER:_}.")
    return number


def _positive(convert: Callable[[str, Context], float]) -> Callable[[str, Context], float]:
    def checked(text: str, context: Context) -> float:
        if (number := convert(text, context)) <= 0:
            raise ValueError("No cell could run with 0. Leave the key out for the default.")
        return number

    return checked


def _measure(text: str, units: Mapping[str, float], example: str) -> float:
    match = re.fullmatch(rf"({_NUMBER}) ?([A-Za-z]*)", text)
    if not match:
        raise ValueError(f"{quoted(text)} is not a number with a unit. Write it like {example}.")
    factors = {unit.lower(): factor for unit, factor in units.items()}
    if match[2].lower() not in factors:
        hint = suggestion(match[2], filter(None, units))
        raise ValueError(f"{quoted(match[2])} is not a unit here. {hint}")
    digits = match[1].replace("_", "")
    return (float(digits) if "." in digits else int(digits)) * factors[match[2].lower()]


def _size(text: str, context: Context) -> int:
    return _bounded(round(_measure(text, _SIZES, "512MB")), text)


def _duration(text: str, context: Context) -> float:
    seconds = float(_measure(text, _DURATIONS, "5s"))
    if seconds > MAX_SECONDS:
        raise ValueError(f"{quoted(text)} is too long. The most is {MAX_SECONDS:_}s.")
    return seconds


def _show_size(size: int) -> str:
    units = sorted(_SIZES, key=_SIZES.__getitem__, reverse=True)
    unit = next(unit for unit in units if size % _SIZES[unit] == 0)
    return f"{size // _SIZES[unit]}{unit}"


def _show_duration(seconds: float) -> str:
    return f"{seconds:.6f}".rstrip("0").rstrip(".") + "s"


def _switch(text: str, context: Context) -> bool:
    if text.lower() not in ("true", "false", "yes", "no", "on", "off"):
        raise ValueError(f"{quoted(text)} is neither true nor false. Write one of those.")
    return text.lower() in ("true", "yes", "on")


def provider_name(text: str, context: Context) -> str:
    name = text.lower()
    if name in ("none", "subprocess"):
        raise ValueError(f'The provider "{name}" confines nothing. Write "auto" or "landlock".')
    if name in PROVIDERS:
        return name
    installed = context.installed_providers()
    if text not in installed:
        hint = suggestion(text, {*PROVIDERS, *installed})
        raise ValueError(f"There is no provider {quoted(text)}. {hint}")
    return text


def profile_name(text: str) -> str:
    if not re.fullmatch(PROFILE_NAME, text):
        fix = "Use up to 64 letters, digits, dots, - and _."
        raise ValueError(f"{quoted(text)} cannot be a profile's name. {fix}")
    return text


def choice(*words: str) -> ValueType:
    def convert(text: str, context: Context) -> str:
        if text not in words:
            raise ValueError(f"{quoted(text)} is not a choice here. {suggestion(text, words)}")
        return text

    return ValueType(", ".join(f"`{word}`" for word in words), {"enum": list(words)}, convert)


def names(key: str, form: str) -> ValueType:
    def convert(text: str, context: Context) -> Name:
        verdict = re.match(r"(ALLOW|DENY) *: *", text)
        entry = text[verdict.end() :] if verdict else text
        if problem := vocabulary.problem_with(key, entry[:1000]):
            raise ValueError(problem)
        return Name(entry, denied=text.startswith("DENY") and verdict is not None)

    def show(name: Name) -> str:
        return ("DENY:" if name.denied else "ALLOW:" if key == "python-api" else "") + name.text

    return ValueType(form, _TEXT, convert, show, wants_text=True)


def _numeric(pattern: str, number: str) -> dict[str, Any]:
    return {"type": [number, "string"], "minimum": 0, "pattern": f"^({pattern})$"}


_TEXT = {"type": "string", "minLength": 1}
_TEXTS = {"type": ["string", "array"], "items": {"type": "string"}}
_HTTP = {
    "type": "object",
    "properties": {"host": _TEXT, "methods": _TEXTS, "paths": _TEXTS}
    | {"headers": {"type": "object"}, "query": {"type": "object"}}
    | {"protocol": {"enum": list(PROTOCOLS)}, "read-only": {"type": "boolean"}}
    | {"tools": _TEXTS, "calls": _TEXTS, "programs": _TEXTS},
    "required": ["host"],
    "additionalProperties": False,
}
_SECRET = {
    "type": "object",
    "properties": {"from-env": _TEXT, "hosts": {"type": ["string", "array", "object"]}}
    | {"sign": {"enum": list(SIGNERS)}, "programs": _TEXTS},
    "required": ["hosts"],
    "additionalProperties": False,
}
_WHOLE = _numeric("[0-9][0-9_]*", "integer")
_BYTES = _numeric("[0-9._]+ ?([KkMmGg][Ii]?[Bb]|[Bb])?", "integer")

PATH = ValueType("paths", _TEXT, _path, lambda path: path.real, wants_text=True)
PROGRAM = ValueType("paths, `DENY:` entries", _TEXT, _program, _show_program, wants_text=True)
DEVICE = ValueType("`gpu`, paths under `/dev`", _TEXT, _device, wants_text=True)
GLOB = ValueType("globs", _TEXT, _glob, wants_text=True)
VARIABLE = ValueType("names", _TEXT, _variable, wants_text=True)
ENV = ValueType(
    "names and values",
    {"type": ["string", "number", "boolean"]},
    _env,
    lambda setting: setting.name,
    expands_itself=True,
)
NET = ValueType(
    "hosts", {"anyOf": [_TEXT, _HTTP]}, lambda entry, _: parse_net_rule(entry), takes_mapping=True
)
SECRET = ValueType(
    "names and mappings", _SECRET, lambda pair, _: parse_secret(*pair), lambda secret: secret.name
)
COUNT = ValueType("number", _WHOLE, _count, "{:_}".format)
POSITIVE_COUNT = ValueType("number", _WHOLE, _positive(_count), "{:_}".format)
SIZE = ValueType("size", _BYTES, _positive(_size), _show_size)
DURATION = ValueType(
    "duration", _numeric("[0-9._]+ ?(ms|s|m)?", "number"), _positive(_duration), _show_duration
)
SWITCH = ValueType("`true`, `false`", {"type": "boolean"}, _switch, lambda on: str(on).lower())
PROVIDER = ValueType("name", {**_TEXT, "examples": list(PROVIDERS)}, provider_name)
PROFILE = ValueType("name", {"type": ["string", "integer"]}, lambda text, _: profile_name(text))

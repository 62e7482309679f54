"""Reads a cell's first line: `%%sandbox NAME [in=a,b] [out=c] [timeout=30s] [memory=2GB]`."""

import keyword
import re
import unicodedata
from dataclasses import dataclass, replace

from pysb_kernel.policy.profile import KEYS, Profile
from pysb_kernel.profiles.host import HostContext

MAX_LINE_LENGTH = 4096
_USAGE = "Write: %%sandbox NAME [in=a,b] [out=c] [timeout=30s] [memory=2GB]"
_LIMIT_KEYS = {"timeout": "eval-timeout", "memory": "max-memory"}
# IPython lets blank lines and indentation come before a cell magic, so we do too.
_SELECTOR = re.compile(r"\ufeff?(\s*)%%sandbox(?!\S)([^\r\n]*)(?:\r\n?|\n)?")


class SelectorError(ValueError):
    pass


@dataclass(frozen=True)
class Selector:
    body: str
    name: str | None = None
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    skipped_lines: int = 0  # before the body's first line of code; 0 with no %%sandbox line
    #: The cell's own limits, each with its key in a profile. A line of these alone has no name.
    limits: tuple[tuple[str, float], ...] = ()

    def tighter_than(self, profile: Profile) -> dict[str, float]:
        """Cell text only narrows, so a limit above the profile's has no effect."""
        return {
            key: value
            for key, value in self.limits
            if value <= KEYS[key].rank(KEYS[key].value_in(profile, effective=True))
        }

    def limit(self, profile: Profile) -> Profile:
        limited = profile
        for key, value in self.tighter_than(profile).items():
            limited = KEYS[key].set_in(limited, value)
        if limited is profile or profile.state != "shared":
            return limited
        return replace(limited, checkpoint=True)  # A limit ends in a kill.


def parse(source: str) -> Selector:
    match = _SELECTOR.match(source)
    if match is None:
        return Selector(source)
    if len(match[2]) > MAX_LINE_LENGTH:
        raise SelectorError(f"The %%sandbox line is longer than {MAX_LINE_LENGTH:,} characters.")
    line = match[2].partition("#")[0]
    words = ",".join(part.strip() for part in line.split(",")).split()
    name = words.pop(0) if words and "=" not in words[0] else None
    options = _options(words)
    limits = tuple(_limit(key, options[key]) for key in _LIMIT_KEYS if key in options)
    inputs, outputs = (_names(key, options[key]) if key in options else () for key in ("in", "out"))
    if name is None and (inputs or outputs or not limits):
        raise SelectorError(f"%%sandbox needs the name of a profile. {_USAGE}")
    body = source[match.end() :]
    skipped = match[1].count("\n") + 1 + leading_blank_lines(body)
    return Selector(body, name, inputs, outputs, skipped, limits)


def leading_blank_lines(code: str) -> int:
    """IPython drops these before it numbers a cell's lines."""
    return code.count("\n", 0, len(code) - len(code.lstrip()))


def _options(words: list[str]) -> dict[str, str]:
    options: dict[str, str] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or key not in ("in", "out", *_LIMIT_KEYS):
            raise SelectorError(f"%%sandbox does not understand {word!r}. {_USAGE}")
        if key in options:
            cure = "Keep one." if key in _LIMIT_KEYS else "Join the names with commas."
            raise SelectorError(f"%%sandbox has {key}= twice. {cure}")
        options[key] = value
    return options


def _names(key: str, value: str) -> tuple[str, ...]:
    names = unicodedata.normalize("NFKC", value).split(",")
    for name in names:
        if not name.isidentifier() or keyword.iskeyword(name):
            raise SelectorError(f"In {key}=, {name!r} is not a variable's name. {_USAGE}")
    return tuple(dict.fromkeys(names))


def _limit(option: str, value: str) -> tuple[str, float]:
    key = KEYS[_LIMIT_KEYS[option]]
    try:
        return key.name, key.type.convert(value, HostContext("/", {}))
    except ValueError as error:
        raise SelectorError(f"In {option}= of %%sandbox: {error}") from None

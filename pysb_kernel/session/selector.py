"""Reads a cell's first line: `%%sandbox NAME [in=a,b] [out=c]`."""

import keyword
import re
import unicodedata
from dataclasses import dataclass

MAX_LINE_LENGTH = 4096
_USAGE = "Write: %%sandbox NAME [in=a,b] [out=c]"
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
    skipped_lines: int = 0  # before the body's first line of code


def parse(source: str) -> Selector:
    match = _SELECTOR.match(source)
    if match is None:
        return Selector(source)
    if len(match[2]) > MAX_LINE_LENGTH:
        raise SelectorError(f"The %%sandbox line is longer than {MAX_LINE_LENGTH:,} characters.")
    line = match[2].partition("#")[0]
    words = ",".join(part.strip() for part in line.split(",")).split()
    if not words or "=" in words[0]:
        raise SelectorError(f"%%sandbox needs the name of a profile. {_USAGE}")
    options = _options(words[1:])
    body = source[match.end() :]
    skipped = match[1].count("\n") + 1 + leading_blank_lines(body)
    return Selector(body, words[0], options.get("in", ()), options.get("out", ()), skipped)


def leading_blank_lines(code: str) -> int:
    """IPython drops these before it numbers a cell's lines."""
    return code.count("\n", 0, len(code) - len(code.lstrip()))


def _options(words: list[str]) -> dict[str, tuple[str, ...]]:
    options: dict[str, tuple[str, ...]] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals or key not in ("in", "out"):
            raise SelectorError(f"%%sandbox does not understand {word!r}. {_USAGE}")
        if key in options:
            raise SelectorError(f"%%sandbox has {key}= twice. Join the names with commas.")
        names = unicodedata.normalize("NFKC", value).split(",")
        for name in names:
            if not name.isidentifier() or keyword.iskeyword(name):
                raise SelectorError(f"In {key}=, {name!r} is not a variable's name. {_USAGE}")
        options[key] = tuple(dict.fromkeys(names))
    return options

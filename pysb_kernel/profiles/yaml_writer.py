"""Writes values as YAML that reads back as the same texts."""

import re
from typing import Any

_PLAIN = r"[\w/.][\w/.+@-]*(:[\w/.+@-]+)*|~/[\w/.+@-]*"
_OTHER_TYPE = r"(?i:null|true|false|yes|no|on|off|y|n|\.inf|\.nan)|[0-9._:+eE-]+|0[xob]\w+"


class Bare(str):
    """A number or a switch, which takes no quotes."""


def flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{flow(key)}: {flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(flow, value)) + "]"
    is_plain = re.fullmatch(_PLAIN, value) and not re.fullmatch(_OTHER_TYPE, value)
    if is_plain or isinstance(value, Bare):
        return str(value)
    return '"' + "".join(map(_escaped, value)) + '"'


def _escaped(char: str) -> str:
    if char in '"\\':
        return f"\\{char}"
    if char.isprintable():
        return char
    return f"\\u{ord(char):04x}" if ord(char) <= 0xFFFF else f"\\U{ord(char):08x}"


def block(value: dict[str, Any] | list[Any], indent: int = 0) -> list[str]:
    """Return lines with one key or one item on each."""
    margin = " " * indent
    if isinstance(value, list):
        return [f"{margin}- {flow(item)}" for item in value]
    lines = []
    for key, item in value.items():
        if item and isinstance(item, dict | list):
            lines += [f"{margin}{flow(key)}:", *block(item, indent + 2)]
        else:
            lines.append(f"{margin}{flow(key)}: {flow(item)}")
    return lines

"""Writes values as YAML that reads back as the same texts."""

import re
import sys
from typing import Any

import yaml

from pysb_kernel.profiles.yaml_format import NOT_TEXT


class Bare(str):
    """A number or a switch, which takes no quotes."""


class _Dumper(yaml.SafeDumper):
    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)  # People indent a list below its key.

    def represent_text(self, text: str) -> yaml.ScalarNode:
        if isinstance(text, Bare):
            return self.represent_scalar(self.resolve(yaml.ScalarNode, text, (True, False)), text)  # type: ignore[no-untyped-call]
        if not text.isprintable():
            self.allow_unicode = False  # Only then does PyYAML escape a direction mark.
        return self.represent_scalar(
            "tag:yaml.org,2002:str", text, None if text.isprintable() else '"'
        )


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Bare, _Dumper.represent_text)
_Dumper.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(f"({NOT_TEXT})$"), None)


def flow(value: Any) -> str:
    """Return one line."""
    return _dump([value], brackets=True).strip()[1:-1]


def block(value: dict[str, Any] | list[Any], indent: int = 0) -> list[str]:
    """Return lines with one key or one item on each."""
    return [" " * indent + line for line in _dump(value, brackets=False).splitlines()]


def _dump(value: Any, *, brackets: bool) -> str:
    options: dict[str, Any] = {"allow_unicode": True, "sort_keys": False, "width": sys.maxsize}
    return str(yaml.dump(value, Dumper=_Dumper, default_flow_style=brackets, **options))

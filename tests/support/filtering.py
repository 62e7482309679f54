"""Calling the output filter, and judging what it lets into the page."""

import re
from html.parser import HTMLParser
from typing import Any

from pysb_kernel.output.filter import OutputFilter, Withheld

_ACTIVE_TAGS = {"base", "embed", "form", "iframe", "image", "link", "meta", "object", "script"}
_ADDRESSES = {"action", "background", "data", "href", "poster", "src", "srcset"}
_CSS_LOAD = re.compile(r"url\((?![\"']?(#|data:))|image-set\(|@import", re.IGNORECASE)


def display(data: dict[str, Any], level: str = "safe") -> tuple[dict[str, Any], list[Withheld]]:
    """The bundle that a display keeps, and what it loses."""
    filtered = OutputFilter().message(level, "display_data", {"data": data, "metadata": {}})
    return (filtered.content or {}).get("data", {}), list(filtered.withheld)


class _Hazards(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _ACTIVE_TAGS:
            self.found.append(tag)
        for name, value in ((name, value or "") for name, value in attrs):
            if (tag, name) == ("a", "href"):
                loads = re.sub(r"\s", "", value).lower().startswith(("javascript:", "data:"))
            else:
                loads = name in _ADDRESSES and not value.lower().startswith(("data:", "#"))
            if loads or name.startswith("on") or (name == "style" and _CSS_LOAD.search(value)):
                self.found.append(f"{tag} {name}={value}")

    def handle_data(self, data: str) -> None:
        if self.cdata_elem == "style" and _CSS_LOAD.search(re.sub(r'(?<!\()"[^"]*"', "", data)):
            self.found.append(data)


def hazards(markup: str) -> list[str]:
    """What another parser finds in the markup that would run, or load, in the page itself."""
    parser = _Hazards()
    parser.feed(markup)
    parser.close()
    return parser.found

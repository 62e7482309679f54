"""YAML as a bounded tree of texts that remember their place. No tag builds any object."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import yaml

from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.policy.wording import quoted
from pysb_kernel.profiles.source import Source

MAX_DEPTH = 16
MAX_NODES = 100_000
MAX_CHARACTERS = 4_000_000

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "bool", "seq", "map")}


@dataclass
class YamlNode:
    """A mapping's `items` are its keys and values in turn. Places are (line, column), from 0."""

    kind: Literal["text", "list", "mapping"]
    start: tuple[int, int]
    end: tuple[int, int]
    text: str = ""
    #: A text without quotes, or a list or mapping without brackets.
    bare: bool = False
    #: It has an anchor or is an alias, so an edit to it would show elsewhere too.
    shared: bool = False
    items: list["YamlNode"] = field(default_factory=list)

    @property
    def line(self) -> int:
        return self.start[0] + 1

    @property
    def is_null(self) -> bool:
        return self.kind == "text" and self.bare and self.text in ("", "~", "null", "Null", "NULL")

    def pairs(self) -> Iterator[tuple["YamlNode", "YamlNode"]]:
        return zip(self.items[::2], self.items[1::2], strict=True)


def parse_tree(source: Source) -> YamlNode | None:
    """Return None for a file that holds only comments."""
    # Text pasted from a web page has these, and YAML would take them for part of a word.
    if pasted := re.search("^ *\xa0|[-:,]\xa0", source.text, re.MULTILINE):
        line = source.text.count("\n", 0, pasted.start()) + 1
        raise ProfileError.at(source.path, line, "Replace the no-break spaces by plain ones.")
    try:
        return _Composer(source).compose()
    except yaml.YAMLError as error:
        raise _explain(source, error) from None


class _Composer:
    def __init__(self, source: Source) -> None:
        self._path = source.path
        self._events: Iterator[Any] = yaml.parse(source.text, _LOADER)
        self._anchors: dict[str, tuple[YamlNode, int, int]] = {}
        self._nodes = self._characters = 0

    def compose(self) -> YamlNode | None:
        roots = [
            self._node(next(self._events), 1)
            for event in self._events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        roots = [root for root in roots if not root.is_null]
        if len(roots) > 1:
            message = "A second YAML document starts here. Join the two and remove the `---`."
            raise ProfileError.at(self._path, roots[1].line, message)
        return roots[0] if roots else None

    def _node(self, event: Any, depth: int) -> YamlNode:
        start, end = _place(event.start_mark), _place(event.end_mark)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event)
        if depth > MAX_DEPTH:
            raise self._error(event, f"Values may nest {MAX_DEPTH} deep.")
        if event.tag and event.tag not in _STANDARD_TAGS:
            raise self._error(event, f"The tag {quoted(event.tag)} has no meaning here. Quote it.")
        nodes, characters = self._nodes, self._characters
        if isinstance(event, yaml.ScalarEvent):
            node = YamlNode("text", start, end, event.value, bare=not (event.style or event.tag))
        else:
            is_list = isinstance(event, yaml.SequenceStartEvent)
            node = YamlNode("list" if is_list else "mapping", start, end, bare=not event.flow_style)
            while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
                node.items.append(self._node(child, depth + 1))
            node.end = node.items[-1].end if node.bare else _place(child.end_mark)
        self._count(event, 1, len(node.text))
        if event.anchor:
            node.shared = True
            self._anchors[event.anchor] = node, self._nodes - nodes, self._characters - characters
        return node

    def _alias(self, event: Any) -> YamlNode:
        if event.anchor not in self._anchors:
            name = quoted(f"*{event.anchor}")
            raise self._error(event, f"No anchor is defined for {name}. Put a glob in quotes.")
        node, nodes, characters = self._anchors[event.anchor]
        self._count(event, nodes, characters)
        start, end = _place(event.start_mark), _place(event.end_mark)
        return YamlNode(node.kind, start, end, node.text, node.bare, True, node.items)

    def _count(self, event: Any, nodes: int, characters: int) -> None:
        self._nodes += nodes
        self._characters += characters
        if self._nodes > MAX_NODES or self._characters > MAX_CHARACTERS:
            limits = f"{MAX_NODES:,} values and {MAX_CHARACTERS:,} characters"
            raise self._error(event, f"With its aliases written out, a file may hold {limits}.")

    def _error(self, event: Any, message: str) -> ProfileError:
        return ProfileError.at(self._path, event.start_mark.line + 1, message)


def _place(mark: Any) -> tuple[int, int]:
    return mark.line, mark.column


def _explain(source: Source, error: yaml.YAMLError) -> ProfileError:
    lines = source.text.split("\n")
    problem = getattr(error, "problem", None) or "it cannot be parsed"
    mark, opened = getattr(error, "problem_mark", None), getattr(error, "context_mark", None)
    number = min(mark.line, len(lines) - 1) if mark else 0
    context = getattr(error, "context", None) or ""
    if opened and re.search("flow|quoted|simple key", context):
        number = min(opened.line, number)
    line = lines[number]
    if "\t" in line:
        fix = "Use spaces, not tabs."
    elif line.startswith("```"):
        fix = "Remove the Markdown fence."
    elif "depth" in problem:
        fix = f"Values may nest {MAX_DEPTH} deep."
    elif "alias" in context or ("${" in line and "flow" in context):
        fix = "Put a value that starts with * or holds ${ in quotes."
    elif re.match(r"\s*[\w-]+=", line):
        fix = "Write `key: value`, not `key=value`."
    else:
        fix = "Check the indentation, brackets and quotes here."
    return ProfileError.at(source.path, number + 1, f"This is not valid YAML: {problem}. {fix}")

"""Changes the text of a `sandbox.yaml` in place, so that comments and order stay."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pysb_kernel.policy.errors import Location, RuleRefused
from pysb_kernel.policy.profile import KEYS
from pysb_kernel.profiles.source import Source
from pysb_kernel.profiles.tree import YamlNode, parse_tree
from pysb_kernel.profiles.yaml_writer import block, flow


def put(source: Source, path: Sequence[str], value: str | list[Any]) -> Source:
    """Add items to the list at `path`, or set the text there. Missing mappings are made."""
    editor = _Editor(source)
    editor.put(path, value)
    return replace(source, text="\n".join(editor.lines))


def remove(source: Source, path: Sequence[str], index: int, *, keep_key: bool) -> Source:
    """Remove a value of the key at `path`. The last takes the key along, or else leaves `[]`."""
    editor = _Editor(source)
    editor.remove(path, index, keep_key)
    return replace(source, text="\n".join(editor.lines))


class _Editor:
    def __init__(self, source: Source) -> None:
        self._source = source
        self.lines = source.text.split("\n")
        if self.lines[-1]:
            self.lines.append("")

    def put(self, path: Sequence[str], value: str | list[Any]) -> None:
        node = parse_tree(self._source)
        if node is None:
            # There are only comments, and marks that say so: `---`, `...`, `null`.
            self.lines = [re.sub(r"^ *[^# ][^#]*", "", line) for line in self.lines]
            self.lines[-1:-1] = block(_nested(path, value))
            return
        for depth, name in enumerate(path):
            self._check_own(node)
            pair = next((pair for pair in node.pairs() if pair[0].text == name), None)
            if pair is None:
                self._append(node, _nested(path[depth:], value))
                return
            if pair[1].is_null:
                self._fill(node, *pair, _nested(path[depth + 1 :], value))
                return
            node = pair[1]
        self._check_own(node)
        if isinstance(value, str):
            self._replace(node.start, node.end, flow(value))
        elif node.kind == "list":
            self._append(node, value)
        elif node.kind == "text":
            self._replace(node.start, node.end, flow([node.text, *value]))
        else:
            self._make_first_item(node, value)

    def remove(self, path: Sequence[str], index: int, keep_key: bool) -> None:
        node = parent = parse_tree(self._source)
        assert node and parent
        for name in path:
            parent, place = node, [key.text for key, _ in node.pairs()].index(name)
            node = parent.items[2 * place + 1]
            self._check_own(node)
        # A mapping where a list may stand is one value, such as a host with its methods.
        is_one = node.kind == "text" or (node.kind == "mapping" and KEYS[path[-1]].shape == "list")
        if not is_one and len(node.items) > (2 if node.kind == "mapping" else 1):
            self._drop(node, index)
        elif keep_key:
            self._replace(parent.items[2 * place].end, node.end, ": []")
        else:
            self._drop(parent, place)

    def _drop(self, node: YamlNode, index: int) -> None:
        """Remove an item of a list, or a key of a mapping with its value."""
        step = 2 if node.kind == "mapping" else 1
        before, after = node.items[: step * index], node.items[step * (index + 1) :]
        first, last = node.items[step * index], node.items[step * (index + 1) - 1]
        if node.bare:
            del self.lines[first.start[0] : _line_after(last)]
        elif after:
            self._replace(first.start, after[0].start, "")
        elif before and before[-1].end[0] == first.start[0]:
            self._replace(before[-1].end, last.end, "")
        else:  # A comment may stand after the item before it, so that item's comma stays.
            line, column = last.end
            comma = re.match(" *,?", self.lines[line][column:])
            self._replace(first.start, (line, column + len(comma[0] if comma else "")), "")

    def _make_first_item(self, mapping: YamlNode, more: list[Any]) -> None:
        """The mapping's text stays, with any comment in it."""
        if not mapping.bare:
            self._replace(mapping.end, mapping.end, ", " + flow(more)[1:])
            self._replace(mapping.start, mapping.start, "[")
            return
        first, after = mapping.start[0], _line_after(mapping)
        self._append(mapping, more)
        self.lines[first + 1 : after] = [
            line and f"  {line}" for line in self.lines[first + 1 : after]
        ]
        self._replace(mapping.start, mapping.start, "- ")

    def _check_own(self, node: YamlNode) -> None:
        if node.shared:
            raise RuleRefused(
                f"{Location(self._source.path, node.line)}: This value is shared through a YAML "
                "anchor, so a rule would land in other places too. Add the rule by hand."
            )

    def _append(self, node: YamlNode, more: dict[str, Any] | list[Any]) -> None:
        if node.bare:
            after = _line_after(node)
            self.lines[after:after] = block(more, node.start[1])
        elif node.items:
            self._replace(node.items[-1].end, node.items[-1].end, ", " + flow(more)[1:-1])
        else:
            inside = (node.end[0], node.end[1] - 1)
            self._replace(inside, inside, flow(more)[1:-1])

    def _fill(self, parent: YamlNode, key: YamlNode, nothing: YamlNode, value: Any) -> None:
        if parent.bare and not nothing.text:
            self.lines[key.line : key.line] = block(value, key.start[1] + 2)
        else:
            self._replace(nothing.start, nothing.end, " " * (not nothing.text) + flow(value))

    def _replace(self, start: tuple[int, int], end: tuple[int, int], text: str) -> None:
        before, after = self.lines[start[0]][: start[1]], self.lines[end[0]][end[1] :]
        # A block scalar ends at the start of the next line.
        joint = "\n" if end[1] == 0 and end[0] > start[0] else ""
        self.lines[start[0] : end[0] + 1] = [before + text + joint + after]


def _line_after(node: YamlNode) -> int:
    line, column = node.end
    return line + 1 if column else line


def _nested(path: Sequence[str], value: Any) -> Any:
    for name in reversed(path):
        value = {name: value}
    return value

"""Reads `sandbox.yaml`."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from pysb_kernel.policy.context import Context
from pysb_kernel.policy.errors import Location
from pysb_kernel.policy.profile import FILE_KEYS, KEYS, Key
from pysb_kernel.policy.values import profile_name
from pysb_kernel.policy.wording import quoted, suggestion
from pysb_kernel.profiles.document import MAX_PROFILES, Declaration, Document, Entry, Problems
from pysb_kernel.profiles.source import Source
from pysb_kernel.profiles.tree import YamlNode, parse_tree

NOT_TEXT = r"(?i:true|false)|[-+]?[0-9][0-9_]*(\.[0-9]*)?"


class YamlReader:
    def __init__(self, source: Source, context: Context, problems: Problems) -> None:
        self._source = source
        self._context = context
        self._problems = problems

    def read(self) -> Document:
        document = Document(self._source.path, sources={self._source.path: self._source})
        root = parse_tree(self._source)
        for name, value in self._pairs(root, "The file") if root else ():
            if name.text == "profiles":
                document.profiles = dict(self._profiles(value))
            elif name.text in FILE_KEYS:
                entries = self._entries(FILE_KEYS[name.text], value)
                document.settings.update((entry.key, entry) for entry in entries)
            elif name.text in KEYS:
                self._report(name, f"{name.text} belongs in a profile, below `profiles:`.")
            else:
                self._unknown(name, [*FILE_KEYS, "profiles"])
        return document

    def _profiles(self, node: YamlNode) -> Iterator[tuple[str, Declaration]]:
        for count, (name, body) in enumerate(self._pairs(node, "profiles")):
            if count == MAX_PROFILES:
                self._report(name, f"A file may declare {MAX_PROFILES} profiles.")
                return
            try:
                profile_name(name.text)
            except ValueError as error:
                self._report(name, str(error))
            if name.text in KEYS and body.kind != "mapping":
                self._report(name, f"{name.text} belongs in a profile. Indent it below a name.")
                continue
            declaration = Declaration(self._origin(name))
            for key, value in self._pairs(body, f"The profile {quoted(name.text)}"):
                if key.text in KEYS:
                    declaration.entries += self._entries(KEYS[key.text], value)
                else:
                    self._unknown(key, KEYS)
            yield name.text, declaration

    def _entries(self, key: Key, node: YamlNode) -> Iterator[Entry]:
        if key.shape == "list" and node.kind == "list" and not node.items:
            yield Entry(key.name, None, None, self._origin(node))
        for place, written in self._values(key, node):
            if entry := self._problems.entry(key, written, self._origin(place), self._context):
                yield entry

    def _values(self, key: Key, node: YamlNode) -> Iterator[tuple[YamlNode, Any]]:
        if key.shape == "mapping":
            for name, value in self._pairs(node, key.name):
                if value.is_null:
                    self._report(name, f"{key.name}: {quoted(name.text)} has no value. Write one.")
                else:
                    yield name, (name.text, self._plain(value))
            return
        for item in node.items if key.shape == "list" and node.kind == "list" else [node]:
            if key.part == "language" and (spaced := _verdict_with_space(item)):
                yield item, spaced
            elif problem := _wrong_type(key, item):
                self._report(item, f"{key.name}: {problem}")
            else:
                yield item, self._plain(item)

    def _plain(self, node: YamlNode) -> Any:
        if node.kind == "mapping":
            return {name.text: self._plain(value) for name, value in self._pairs(node, "")}
        return node.text if node.kind == "text" else [self._plain(item) for item in node.items]

    def _pairs(self, node: YamlNode, what: str) -> Iterator[tuple[YamlNode, YamlNode]]:
        if node.kind != "mapping":
            if not node.is_null:
                self._report(node, f"{what} must be a mapping. Write lines of `name: value`.")
            return
        seen: dict[str, int] = {}
        for name, value in node.pairs():
            if name.kind != "text":
                self._report(name, "A key must be one word.")
            elif name.text in seen:
                first = seen[name.text]
                self._report(name, f"{quoted(name.text)} is repeated. Join it with line {first}.")
            else:
                seen[name.text] = name.line
                yield name, value

    def _unknown(self, name: YamlNode, valid: Iterable[str]) -> None:
        hint = 'Use "extends".' if name.text == "<<" else suggestion(name.text, valid)
        self._report(name, f"Unknown key {quoted(name.text)}. {hint}")

    def _origin(self, node: YamlNode) -> Location:
        return Location(self._source.path, node.line)

    def _report(self, node: YamlNode, message: str) -> None:
        self._problems.add(self._origin(node), message)


def _verdict_with_space(node: YamlNode) -> str | None:
    """YAML reads `- DENY: os` as a mapping."""
    if node.kind == "mapping" and len(node.items) == 2:
        verdict, entry = node.items
        if verdict.text in ("ALLOW", "DENY") and entry.kind == "text":
            return f"{verdict.text}:{entry.text}"
    return None


def _wrong_type(key: Key, node: YamlNode) -> str | None:
    if node.is_null:
        if node.text == "~":
            return 'YAML reads a bare ~ as nothing. For your home folder, write "~".'
        return "The value is missing. Write one" + (
            ", or [] for none." if key.shape == "list" else "."
        )
    if node.kind == "text":
        if key.type.wants_text and node.bare and re.fullmatch(NOT_TEXT, node.text):
            return f"This takes {key.type.form}. If {node.text} is one, put it in quotes."
        return None
    if node.kind == "mapping" and key.type.takes_mapping:
        return None
    expected = f"a list of {key.type.form}" if key.shape == "list" else f"one {key.type.form}"
    return f"This takes {expected.replace('one `', 'one of `')}. A {node.kind} cannot stand here."

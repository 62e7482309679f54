"""Reads `.py-sandboxes`, the format of PySandboxes."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from pysb_kernel.policy.context import Context, Deferred, literal
from pysb_kernel.policy.errors import Location, ProfileError
from pysb_kernel.policy.profile import FILE_KEYS, KEYS, Key
from pysb_kernel.policy.protected import is_profile_in
from pysb_kernel.policy.values import PROVIDERS, profile_name
from pysb_kernel.policy.wording import printable, quoted, suggestion
from pysb_kernel.profiles.document import (
    MAX_PROFILES,
    Declaration,
    Document,
    Entry,
    Problems,
    check_total,
)
from pysb_kernel.profiles.source import MAX_BYTES, Source, read_source
from pysb_providers.links import links_of, real_path

MAX_INCLUDES = 32
MAX_VALUES = 100_000
#: The `<provider>.<key>` lines that mean something here.
PROVIDER_OPTIONS = ("qemu.memory", "qemu.cpus", "qemu.accelerator", "qemu.use_kvm")

_INCLUDE = re.compile(r'include(?:-platform *= *([\w.-]+))?\s+"(.+)"')
_RULE_KEYS = KEYS.keys() - {"extends", "provider", "secrets"}
_SETTINGS = ("os-sandbox", "py-sandbox", "learn")
_NO_MEANING = ("remote-result-guard", "remote-result-mode", "port")
_ON, _OFF = ("", "true", "1"), ("false", "none", "0")


def without_comment(line: str) -> str:
    quote = None
    for mark in re.finditer("[\"'#]", line):
        position = mark.start()
        if quote is None and mark[0] == "#":
            return line[:position].strip()
        if quote is None:
            quote = mark[0]
        elif mark[0] == quote and line[position - 1] != "\\":
            quote = None
    return line.strip()


class LineReader:
    def __init__(self, source: Source, context: Context, problems: Problems) -> None:
        self._source = source
        self._context = context
        self._without_escapes = replace(context, escapes=False)
        self._problems = problems
        self._document = Document(source.path, is_yaml=False, sources={source.path: source})
        self._common: list[Entry] = []
        self._eval_sets: dict[str, list[Entry]] = {"": []}
        self._scalars: dict[str, Location] = {}
        self._unused: list[str] = []
        self._language_layer = True
        self._values = 0

    def read(self) -> Document:
        for origin, line in self._lines(self._source):
            try:
                self._rule(origin, line)
            except ValueError as error:
                self._problems.add(origin, str(error))
            except Deferred:
                self._document.unread.append(line)
        self._check_exposed_twice()
        self._declare()
        if self._unused:
            unused = printable(", ".join(dict.fromkeys(self._unused)))
            self._document.warnings.append(
                f"{Location(self._source.path)}: not used here: {unused}."
            )
        return self._document

    def _lines(self, source: Source) -> Iterator[tuple[Location, str]]:
        for number, text in enumerate(source.text.split("\n"), 1):
            origin, line = Location(source.path, number), without_comment(text)
            if include := _INCLUDE.fullmatch(line):
                wanted = include[1] in (None, sys.platform)
                if wanted and (included := self._include(origin, include[2])):
                    yield from self._lines(included)
            elif line:
                yield origin, line

    def _include(self, origin: Location, name: str) -> Source | None:
        beside = os.path.join(os.path.dirname(origin.file), name)
        named = self._context.absolute(name) if "/" in name else beside
        path = real_path(named)
        sources = self._document.sources
        if path in sources:
            return None
        if len(sources) + len(self._document.unread) > MAX_INCLUDES:
            raise ProfileError.at(*origin, f"A file may have {MAX_INCLUDES} includes in all.")
        if not (self._context.trusted or is_profile_in(self._context.folder, path)):
            self._document.unread.append(f"include {quoted(name)}")
            return None
        self._document.links |= links_of(named)
        try:
            sources[path] = read_source(path)
        except ProfileError as error:
            for file, line, message in error.problems:
                self._problems.add(Location(file, line), message)
            return None
        if sources[path] is None:
            self._document.warnings.append(
                f"{origin}: {quoted(name)} does not exist, so none of its rules are in force."
            )
        if sum(len(source.text) for source in sources.values() if source) > MAX_BYTES:
            raise ProfileError.at(
                *origin, f"With its includes, a file may hold {MAX_BYTES:,} bytes."
            )
        return sources[path]

    def _rule(self, origin: Location, line: str) -> None:
        label, equals, value = (part.strip() for part in line.partition("="))
        if re.match(r"include\b", line):
            raise ValueError('Write an include as: include "path", with the quotes.')
        if not equals:
            raise ValueError("A line must have the form key=value.")
        name, colon, profile = (part.strip() for part in label.partition(":"))
        if name in _RULE_KEYS and (name.startswith("eval-") or not colon):
            self._profile_rule(KEYS[name], profile and profile_name(profile), value, origin)
        elif label in _SETTINGS or label in PROVIDER_OPTIONS:
            self._once(label, origin)
            self._setting(label, value, origin)
        elif label in _NO_MEANING or ("." in label and label.partition(".")[0] in PROVIDERS):
            self._unused.append(label)
        elif name in _RULE_KEYS:
            raise ValueError(f"Only eval-* keys take a profile's name. Write {name}=.")
        elif name in ("extends", "secrets"):
            raise ValueError(f"{name} needs sandbox.yaml. `pysb-kernel convert` writes one.")
        else:
            hint = suggestion(
                "os-sandbox" if name == "provider" else name, [*_RULE_KEYS, *_SETTINGS]
            )
            raise ValueError(f"Unknown key {quoted(label)}. {hint}")

    def _once(self, label: str, origin: Location) -> None:
        if (first := self._scalars.setdefault(label, origin)) != origin:
            raise ValueError(f"{label} is repeated. It was set at {first}: keep one of the two.")

    def _setting(self, label: str, written: str, origin: Location) -> None:
        if label == "os-sandbox":
            key = replace(FILE_KEYS["provider"], name=label)
            if entry := self._problems.entry(key, written, origin, self._without_escapes):
                self._document.settings["provider"] = entry
            return
        value = self._without_escapes.expand(written).lower()
        if label == "py-sandbox":
            if value not in _ON + _OFF:
                raise ValueError(f"py-sandbox: {quoted(value)} is neither true nor false.")
            self._language_layer = value in _ON
        elif label == "learn" and value == "false":
            self._document.settings["learn"] = Entry("learn", False, "false", origin)
        elif label == "learn":
            self._unused.append("learn (run `pysb-kernel learn` instead)")
        elif label == "qemu.use_kvm":
            if value not in _ON + _OFF:
                self._document.warnings.append(
                    f"{origin}: qemu.use_kvm: {quoted(value)} is neither true nor false, so KVM "
                    "is not used."
                )
            accelerator = "auto" if value in _ON else "emulate"
            self._document.provider_options.setdefault("qemu.accelerator", accelerator)
        else:
            self._document.provider_options[label] = value

    def _profile_rule(self, key: Key, profile: str, value: str, origin: Location) -> None:
        if key.shape == "one":
            self._once(f"{key.name}:{profile}".rstrip(":"), origin)
        is_eval = key.name.startswith("eval-")
        entries = self._eval_sets.setdefault(profile, []) if is_eval else self._common
        if len(self._eval_sets) > MAX_PROFILES:
            raise ProfileError.at(*origin, f"A file may declare {MAX_PROFILES} profiles.")
        is_names = key.shape == "list" and key.part == "language"
        context = self._context if is_names else self._without_escapes
        for written in self._names(key, value) if is_names else _values(key, value):
            self._values += 1
            if self._values > MAX_VALUES:
                raise ProfileError.at(*origin, f"A file may hold {MAX_VALUES:,} values.")
            if entry := self._problems.entry(key, written, origin, context):
                entries.append(entry)

    def _names(self, key: Key, value: str) -> list[str]:
        """A variable may hold several names, so expand before splitting."""
        try:
            value = self._without_escapes.expand(value)
        except Deferred:
            return [value.replace("$${", "${")]
        verdict = re.match(r"(ALLOW|DENY) *:", value)
        if key.name == "python-api" and not verdict:
            raise ValueError("python-api: Start the value with ALLOW: or DENY:.")
        prefix = f"{verdict[1]}:" if verdict else ""
        names = [name.strip() for name in value[verdict.end() if verdict else 0 :].split(",")]
        if any(re.match(r"(ALLOW|DENY) *:", name) for name in names):
            raise ValueError(f"{key.name}: ALLOW: and DENY: cover a whole line. Use two lines.")
        return [prefix + literal(name) for name in names if name or key.name != "python-import"]

    def _check_exposed_twice(self) -> None:
        seen: dict[str, Entry] = {}
        for entry in self._common:
            if entry.key.startswith("expose-") and entry.value:
                first = seen.setdefault(entry.value.real, entry)
                if first.key != entry.key:
                    message = (
                        f"This path is also {first.key} at {first.origin}. Keep one of the two."
                    )
                    self._problems.add(entry.origin, message)

    def _declare(self) -> None:
        origin = Location(self._source.path)
        check_total(len(self._common) * len(self._eval_sets), origin)
        default = "default"
        while default in self._eval_sets:
            default += "_"
        self._document.settings["default"] = Entry("default", default, default, origin)
        for name, own in self._eval_sets.items():
            # All is denied unless granted, and any eval-* key turns the sub-language on.
            closed = ["python-import", "python-api", *(["eval-syntax"] if own else [])]
            entries = [*(Entry(key, None, None, origin) for key in closed), *self._common, *own]
            if not self._language_layer:
                entries = [entry for entry in entries if KEYS[entry.key].part != "language"]
            self._document.profiles[name or default] = Declaration(origin, entries)


def _values(key: Key, value: str) -> list[Any]:
    if key.name == "env":
        name, equals, template = value.partition("=")
        if not equals:
            raise ValueError("env: Write env=NAME=value, or env=NAME=${NAME} to pass one on.")
        return [(name.strip(), template.strip())]
    is_path = key.name in ("expose-ro", "expose-rw", "exec", "devices")
    if is_path and "," in value:
        raise ValueError(f"{key.name}: Write one path on each line, with no comma.")
    if (is_path or key.name == "ignore") and re.fullmatch(r"([\"']).*\1", value):
        raise ValueError(f"{key.name}: Quotes would stay in the value. Write it bare.")
    return [value]

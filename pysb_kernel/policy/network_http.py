"""The HTTP conditions of a net rule, and the normal form of the requests that they judge."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pysb_kernel.policy.names import Patterns, matches

HTTP_KEYS = ("methods", "paths", "headers", "query")

Globs = tuple[str, ...]
Fields = tuple[tuple[str, Globs], ...]

_TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
_METHOD_OVERRIDES = ("x-http-method-override", "x-http-method", "x-method-override")
_PATH_OVERRIDES = ("x-original-url", "x-rewrite-url")


class HttpRequest(NamedTuple):
    """A request in normal form: header names in lower case, the query decoded."""

    method: str
    path: str
    headers: tuple[tuple[str, str], ...] = ()
    query: tuple[tuple[str, str], ...] = ()

    @property
    def methods(self) -> set[str]:
        """Every method that a server might take it for."""
        named = [value for name, value in self.headers if _folded(name) in _METHOD_OVERRIDES]
        named += [value for name, value in self.query if name == "_method"]
        return {self.method, *map(str.upper, named)}


@dataclass(frozen=True)
class HttpRule:
    """A request must meet every part that is set."""

    methods: Globs = ()
    paths: Globs = ()
    headers: Fields = ()
    query: Fields = ()

    def allows(self, request: HttpRequest) -> bool:
        return (
            (not self.methods or request.methods <= set(self.methods))
            and (not self.paths or self._allows_path(request))
            and (not self.headers or self._allows_headers(request))
            and _fields_hold(self.query, request.query)
        )

    @cached_property
    def _paths(self) -> Patterns:
        return Patterns(self.paths)

    def _allows_headers(self, request: HttpRequest) -> bool:
        # A proxy drops the headers that Connection names (RFC 9110, section 7.6.1).
        named = ",".join(value for name, value in request.headers if name == "connection")
        dropped = {name.strip() for name in named.lower().split(",")} - {"upgrade"}
        arriving = {name for name, _ in request.headers} - dropped
        return all(name in arriving for name, _ in self.headers) and _fields_hold(
            tuple((_folded(name), globs) for name, globs in self.headers),
            [(_folded(name), value) for name, value in request.headers],
        )

    def names_path(self, path: str) -> bool:
        return path in self._paths

    def _allows_path(self, request: HttpRequest) -> bool:
        overridden = any(_folded(name) in _PATH_OVERRIDES for name, _ in request.headers)
        return not overridden and request.path in self._paths

    def within(self, other: "HttpRule") -> bool:
        return (
            (not other.methods or (bool(self.methods) and set(self.methods) <= set(other.methods)))
            and (not other.paths or _globs_within(self.paths, other.paths))
            and _fields_within(self.headers, other.headers)
            and _fields_within(self.query, other.query)
        )

    def meet(self, other: "HttpRule") -> "HttpRule | None":
        """A rule that allows only what both allow; None if they share nothing for sure."""
        methods = tuple(method for method in self.methods if method in other.methods)
        if not (self.methods and other.methods):
            methods = self.methods or other.methods
        elif not methods:
            return None
        paths = _globs_meet(self.paths, other.paths)
        headers = _fields_meet(self.headers, other.headers)
        query = _fields_meet(self.query, other.query)
        if paths is None or headers is None or query is None:
            return None
        return HttpRule(methods, paths, headers, query)

    def to_json(self) -> dict[str, Any]:
        parts = {
            "methods": list(self.methods),
            "paths": list(self.paths),
            "headers": {name: list(globs) for name, globs in self.headers},
            "query": {name: list(globs) for name, globs in self.query},
        }
        return {key: part for key, part in parts.items() if part}


def _folded(name: str) -> str:
    """CGI and WSGI servers take `X_Team` for `X-Team`."""
    return name.replace("_", "-")


def normal_path(path: str) -> str:
    """Return the path as a server would route it. ValueError if servers would disagree."""
    if not path.startswith("/") or re.search(r"[\\#?\x00-\x20\x7f]|%(?![0-9A-Fa-f]{2})|%00", path):
        raise ValueError("its path has a character that servers read in different ways")
    path = re.sub(r"%([0-9A-Fa-f]{2})", _normal_escape, path)
    *folders, leaf = path.split("/")[1:]
    kept: list[str] = []
    for segment in (*folders, leaf):
        if segment == "..":
            del kept[-1:]
        elif segment not in ("", "."):
            if ".." in re.split(r"%(?:25)*(?:2[Ff]|5[Cc]|3[Bb])|;", _plain_dots(segment)):
                raise ValueError("its path hides a .. segment")
            kept.append(segment)
    return "/" + "/".join([*kept, ""] if leaf in ("", ".", "..") else kept)


def _plain_dots(segment: str) -> str:
    return re.sub(r"%(?:25)+2[Ee]", ".", segment)


def _normal_escape(match: re.Match[str]) -> str:
    character = chr(int(match[1], 16))
    unreserved = character.isascii() and (character.isalnum() or character in "-._~")
    return character if unreserved else match[0].upper()


def parse_http_rule(entry: Mapping[Any, Any]) -> HttpRule | None:
    """Read the HTTP keys of a rule's mapping; None if it has none."""
    if not any(key in entry for key in HTTP_KEYS):
        return None
    methods = parse_texts("methods", entry["methods"]) if "methods" in entry else ()
    for method in methods:
        if "*" in method or not re.fullmatch(_TOKEN, method):
            raise ValueError(f"{method!r} is not an HTTP method; leave methods out to allow all")
    paths = parse_texts("paths", entry["paths"]) if "paths" in entry else ()
    return HttpRule(
        tuple(sorted({method.upper() for method in methods})),
        tuple(map(_parse_path, paths)),
        tuple(sorted((name.lower(), globs) for name, globs in _parse_fields("headers", entry))),
        tuple(sorted(_parse_fields("query", entry))),
    )


def _parse_path(glob: str) -> str:
    escaped = "".join(chr(byte) if 32 < byte < 127 else f"%{byte:02X}" for byte in glob.encode())
    try:
        return normal_path("/*" if glob == "*" else escaped)
    except ValueError:
        raise ValueError(f"{glob!r} is not a path; start it with / and leave out ?query") from None


def parse_texts(key: str, value: object) -> Globs:
    items = value if isinstance(value, list | tuple) else [value]
    if not items or any(isinstance(i, bool) or not isinstance(i, str | int) for i in items):
        raise ValueError(f"{key} takes text or a list of texts, and cannot be empty")
    return tuple(map(str, items))


def _parse_fields(key: str, entry: Mapping[Any, Any]) -> Iterable[tuple[str, Globs]]:
    if key not in entry:
        return
    if not isinstance(entry[key], Mapping) or not entry[key]:
        raise ValueError(f"{key} maps each name to its allowed values, as in {{name: 'v*'}}")
    for name, value in entry[key].items():
        if not isinstance(name, str) or (key == "headers" and not re.fullmatch(_TOKEN, name)):
            raise ValueError(f"{name!r} is not a name that {key} can have")
        yield name, parse_texts(f"{key}: {name}", value)


def _fields_hold(fields: Fields, given: Iterable[tuple[str, str]]) -> bool:
    """Each field must be there, and all its values allowed: servers differ on which they use."""
    for name, globs in fields:
        values = [value for key, value in given if key == name]
        if not values or not all(any(matches(g, value) for g in globs) for value in values):
            return False
    return True


def _covered(globs: Globs, others: Globs) -> list[str]:
    # A glob that matches another's text, stars and all, matches whatever that one does.
    patterns = Patterns(others)
    return [glob for glob in globs if glob in patterns]


def _globs_within(inner: Globs, outer: Globs) -> bool:
    return bool(inner) and _covered(inner, outer) == list(inner)


def _fields_within(inner: Fields, outer: Fields) -> bool:
    return all(
        any(name == own and _globs_within(narrow, globs) for own, narrow in inner)
        for name, globs in outer
    )


def _globs_meet(first: Globs, second: Globs) -> Globs | None:
    if not (first and second):
        return first or second
    return shared_globs(first, second) or None


def shared_globs(first: Globs, second: Globs) -> Globs:
    return tuple(dict.fromkeys([*_covered(first, second), *_covered(second, first)]))


def _fields_meet(first: Fields, second: Fields) -> Fields | None:
    merged: dict[str, Globs] = {}
    for name, globs in (*first, *second):
        if (common := _globs_meet(merged.get(name, ()), globs)) is None:
            return None
        merged[name] = common
    return tuple(sorted(merged.items()))

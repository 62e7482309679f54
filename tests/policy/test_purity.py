"""import-linter keeps `os` out of the package. These are the ways to the disk that it allows."""

import ast
from pathlib import Path

import pytest

from pysb_kernel import policy

ON_STRINGS = {
    "posixpath": {"basename", "commonpath", "dirname", "isabs", "join", "normpath"}
    | {"split", "splitext"},
    "glob": {"escape"},
}
SOURCES = sorted(Path(policy.__file__).parent.rglob("*.py"))


def impure_names(source: str) -> list[str]:
    found = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(ast.Name("posixpath"), name):
                found += {name} - ON_STRINGS["posixpath"]
            case ast.Attribute(ast.Name("glob"), name) if not hasattr(str, name):
                found += {name} - ON_STRINGS["glob"]
            case ast.ImportFrom(module, names) if module in ON_STRINGS:
                found += {one.name for one in names} - ON_STRINGS[module]
            case ast.alias(module, str(other_name)) if module in ON_STRINGS:
                found.append(other_name)
            case ast.Call(ast.Name("open")):
                found.append("open")
    return found


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_paths_are_handled_as_strings(path):
    assert impure_names(path.read_text()) == []


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("posixpath.abspath(path)", "abspath"),
        ("from posixpath import join, realpath", "realpath"),
        ("import posixpath as paths", "paths"),
        ("glob.iglob(pattern)", "iglob"),
        ("open(path)", "open"),
    ],
)
def test_a_way_to_the_disk_is_noticed(source, name):
    assert impure_names(source) == [name]

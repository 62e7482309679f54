"""What docs/architecture.md says of the code is so."""

import ast
import re

from tests.support.users import REPOSITORY

PAGE = (REPOSITORY / "docs/architecture.md").read_text()
PURE = ("pysb_kernel.policy", "pysb_kernel.wire")


def located(name):
    return REPOSITORY / ("providers" if name.startswith("pysb_providers") else "pysb_kernel") / name


def core():
    section = PAGE.partition("## The enforcement core")[2].partition("\n## ")[0]
    rows = re.findall(r"^\|[^|]+\| `(\S+)` \|(.+)\|$", section, re.M)
    return [
        located(folder + name) for folder, names in rows for name in names.replace("`", "").split()
    ]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def file_of(dotted):
    """That of the module itself, or of the one that has the name."""
    path = located(dotted.removeprefix("pysb_kernel.").replace(".", "/"))
    places = (path.with_suffix(".py"), path.parent.with_suffix(".py"), path.parent / "__init__.py")
    return next(place for place in places if place.exists())


def test_the_enforcement_core_has_at_most_9000_lines():
    assert 5000 < sum(len(path.read_text().splitlines()) for path in core()) <= 9000


def test_the_enforcement_core_imports_only_itself_and_pure_packages():
    ours = {name for path in core() for name in imported_by(path) if name.startswith("pysb_")}
    needed = {file_of(name) for name in ours if not name.startswith(PURE)}
    assert needed and needed <= set(core())


def test_each_file_that_the_page_names_exists():
    named = re.findall(r"`((?!tests/|scripts/)\w+/[\w/]+\.py)`", PAGE)
    assert named and [name for name in named if not located(name).exists()] == []

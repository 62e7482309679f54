"""From a path to a checked `Document`, in whichever format the file is."""

import os
import re

from pysb_kernel.policy.context import Context
from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.policy.variables import RESERVED
from pysb_kernel.profiles.catalogue import Catalogue
from pysb_kernel.profiles.document import Document, Problems
from pysb_kernel.profiles.source import Source, read_source


def load(path: str, context: Context) -> Catalogue:
    """Raise ProfileError with all that is wrong."""
    source = read_source(os.path.realpath(path))
    if source is None:
        raise ProfileError.at(path, None, "There is no such profile file. Check its name.")
    return parse(source, context)


def parse(source: Source, context: Context) -> Catalogue:
    problems = Problems()
    document = _read(source, context, problems)
    catalogue = Catalogue(document, context)
    catalogue.check(problems)
    problems.raise_any()
    for entry in document.entries("env"):
        if entry.value.name in RESERVED:
            note = f"{entry.origin}: {entry.value.name} always names a private folder."
            document.warnings += [note] if note not in document.warnings else []
    return catalogue


def _read(source: Source, context: Context, problems: Problems) -> Document:
    if _is_yaml(source):
        from pysb_kernel.profiles.yaml_format import YamlReader

        return YamlReader(source, context, problems).read()
    from pysb_kernel.profiles.line_format import LineReader

    return LineReader(source, context, problems).read()


def _is_yaml(source: Source) -> bool:
    name = os.path.basename(source.path).lower()
    if name.endswith((".yaml", ".yml", ".json")):
        return True
    if "py-sandboxes" in name:
        return False
    return (
        re.search(r"^(version|profiles|default|provider) *:", source.text, re.MULTILINE) is not None
    )

"""What a file's name and text say about it, without running or parsing it."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping

_CODE = re.compile(r"(?P<stem>.+?)\.(?P<suffix>py|ipynb)(\.(py|ipynb|txt|json))*", re.IGNORECASE)
# Canvas numbers a file that is handed in again, and browsers one that is downloaded again.
_COPY_NUMBER = re.compile(r"(-\d{1,3}| ?\(\d{1,3}\))+$")
_IMPORT = re.compile(rb'(?:^|"|\\n|;)[ \t]{0,80}(?:from|import)[ \t]([^\n"#]{1,300})', re.MULTILINE)
_DEFINITION = re.compile(r"^(?:(?:async )?def +(\w+)|class +(\w+)|(\w+) *[:=])", re.MULTILINE)
_FUNCTION = re.compile(rb'(?:^|"|\\n)(?:def|class) +(\w+)', re.MULTILINE)
_NOT_THE_WORK = re.compile(
    r"(.*/)?(tests?/.*|test_[^/]*|[^/]*_test\.py|(conftest|setup|__init__)\.py)"
)


def code_name(name: str, *, unnumbered: bool = False) -> str | None:
    """`HW1.PY.txt` gives `HW1.py`. None if the file is not code."""
    if found := _CODE.fullmatch(name):
        stem = _COPY_NUMBER.sub("", found["stem"]) if unnumbered else found["stem"]
        return f"{stem}.{found['suffix'].lower()}"
    return None


def is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def is_scaffolding(path: str) -> bool:
    """Tests and packaging, as a starter repository has them."""
    return _NOT_THE_WORK.fullmatch(path) is not None


def module_of(path: str) -> str:
    return posixpath.splitext(posixpath.basename(code_name(path, unnumbered=True) or path))[0]


def not_imported(files: Mapping[str, bytes]) -> list[str]:
    """Of these files of code, those that no other one imports."""
    words = {
        path: {
            word
            for line in _IMPORT.finditer(content)
            for word in re.findall(r"\w+", line[1].decode(errors="replace"))
        }
        for path, content in files.items()
    }
    importers: dict[str, list[str]] = {}
    for path, imported in words.items():
        for word in imported:
            importers.setdefault(word, []).append(path)
    return [path for path in files if importers.get(module_of(path), [path]) == [path]]


def defined_names(source: str) -> set[str]:
    return {"".join(found.groups("")) for found in _DEFINITION.finditer(source)}


def do_the_same(contents: Iterable[bytes]) -> bool:
    """Whether two of them define one function, as classmates do and one program's parts do not."""
    uses = Counter(name for content in contents for name in set(_FUNCTION.findall(content)))
    return any(count > 1 for name, count in uses.items() if name not in (b"main", b"test"))

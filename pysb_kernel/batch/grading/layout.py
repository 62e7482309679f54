"""Lays out one submission's files as they would be on the student's machine, and finds its code."""

import ast
import importlib.util
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pysb_kernel.batch import inputs, notebook_file
from pysb_kernel.batch.errors import BadInput
from pysb_kernel.batch.grading import archives, sources
from pysb_kernel.policy.protected import is_profile_name, parents_of

MAX_NESTED_ZIPS = 3
#: These are searched outside the sandbox, where nothing limits memory.
MAX_PYTHON_BYTES = 10 * 10**6

_MAX_PARSED_BYTES = 300_000  # Its tree may take 500 times as much.
_ASKED_FOR = re.compile(rb"""\bsubmission(?:\.|\[["'])(\w+)""")
_NOT_TEXT = {
    b"{\\rtf": "rich text",
    b"<!doctype html": "a web page",
    b"<html": "a web page",
    b"%pdf-": "a PDF file",
    b"pk\x03\x04": "a zip file or a word processor's document",
}
_NOTEBOOK_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"(cells|metadata|nbformat)"\s*:')

Files = dict[str, bytes]


class Code(NamedTuple):
    path: str
    cells: list[tuple[int, str]]
    is_notebook: bool
    notes: list[str]

    @property
    def names(self) -> set[str]:
        return {name for _, source in self.cells for name in sources.defined_names(source)}


def arrange(handed_in: Mapping[str, bytes]) -> Files:
    files = _without_wrapper(_unpacked(dict(handed_in)))
    files = {path: data for path, data in files.items() if not is_profile_name(_name(path))}
    if clash := parents_of(map(posixpath.dirname, files)) & files.keys():
        raise BadInput(f"{min(clash)} is both a file and a folder. Rename one.")
    _check_size(files)
    for unnumbered in (False, True):
        names = {path: sources.code_name(path, unnumbered=unnumbered) for path in files}
        uses = Counter(name for name, _ in {(names[path], files[path]) for path in files})
        files |= {name: files[path] for path, name in names.items() if name and uses[name] == 1}
    if not any(map(_is_code, files)):
        listed = ", ".join(sorted(p for p in files if _name(p) != archives.EMPTY)[:5]) or "nothing"
        raise BadInput(
            f"It has no .ipynb or .py file, but {listed}. Hand in one, or a zip of them."
        )
    return files


def _check_size(files: Files) -> None:
    for suffix, limit in ((".py", MAX_PYTHON_BYTES), (".ipynb", inputs.MAX_INPUT_BYTES)):
        code = (path for path in files if (sources.code_name(path) or "").endswith(suffix))
        if (size := sum(len(files[path]) for path in code)) > limit:
            raise BadInput(
                f"Its {suffix} files have {size:,} bytes, and the limit is {limit:,}. "
                "Clear any outputs, or move data to a file."
            )


def _name(path: str) -> str:
    return posixpath.basename(path)


def _is_code(path: str) -> bool:
    return sources.code_name(path) == path


def _unpacked(files: Files) -> Files:
    """A zip that holds no code is data, and stays as it is."""
    for _ in range(MAX_NESTED_ZIPS):
        for path in [path for path in files if sources.is_zip(path)]:
            try:
                members = archives.in_zip(files[path])
                names = [member.parts[-1] for member in members]
                if any(sources.code_name(name) or sources.is_zip(name) for name in names):
                    del files[path]
                    inner = archives.contents(members, files.values())
                    files |= {f"{path[:-4]}/{name}": data for name, data in inner.items()}
            except BadInput as problem:
                raise BadInput(f"{_name(path)}: {problem}") from None
    return files


def _without_wrapper(files: Files) -> Files:
    while all("/" in path for path in files) and len({p.split("/")[0] for p in files}) == 1:
        files = {path.partition("/")[2]: data for path, data in files.items()}
    return files


def distinct_code(files: Files) -> Files:
    """One name for each text: the shortest, which is the one that has been mended."""
    named = sorted(filter(_is_code, files), key=lambda path: (len(path), path), reverse=True)
    return dict(sorted((path, data) for data, path in {files[p]: p for p in named}.items()))


def find_file(files: Files, wanted: str) -> str | None:
    """The file that a test or --main means, though its folder or its case may differ."""
    code = distinct_code(files)
    for fits in (
        lambda path: path == wanted,
        lambda path: f"/{path.lower()}".endswith(f"/{wanted.lower()}"),
    ):
        if found := sorted(filter(fits, files), key=lambda path: path.count("/")):
            return found[0]
    return next(iter(code)) if len(code) == 1 else None


def choose(files: Files, tests: Mapping[str, bytes], named: str | None) -> list[Code]:
    """The file to load, then those that define more of what the tests ask for."""
    asked = {name.decode() for text in tests.values() for name in _ASKED_FOR.findall(text)}
    code = distinct_code(files)
    work = {path: data for path, data in code.items() if not sources.is_scaffolding(path)} or code
    if named and not (main := find_file(files, named)):
        raise BadInput(f"It has no {named}, but {', '.join(list(code)[:5])}. Rename its file.")
    if len(work) > 1:
        work = {path: data for path, data in work.items() if data.strip()} or work
    found = {path: read_code(path, data, len(work) > 1) for path, data in work.items()}
    names = {path: one.names & asked for path, one in found.items()}
    main = main if named else _likeliest(names, sources.not_imported(work), bool(asked))
    assert main
    chosen = found.get(main) or read_code(main, files[main], True)
    return [chosen, *_completing(chosen, found, asked)]


def _likeliest(names: Mapping[str, set[str]], roots: list[str], is_asked: bool) -> str:
    def rank(path: str) -> tuple[int, bool, int]:
        return len(names[path]), path in roots, -path.count("/")

    best, *others = sorted(names, key=rank, reverse=True)
    rivals = [path for path in others if rank(path) == rank(best)]
    if rivals := [path for path in rivals if names[path] & names[best] or not is_asked]:
        raise BadInput(f"Both {best} and {rivals[0]} could be the work. Name one with --main.")
    return best


def _completing(main: Code, found: Mapping[str, Code], asked: set[str]) -> Iterator[Code]:
    missing = asked - main.names
    for path, one in found.items():
        module = sources.module_of(path)
        is_beside = posixpath.dirname(path) == posixpath.dirname(main.path)
        if is_beside and module.isidentifier() and not one.is_notebook and one.names & missing:
            imports = f"from {module} import {', '.join(sorted(one.names & missing))}"
            yield one._replace(cells=[(1, imports)])
            missing -= one.names


def read_code(path: str, content: bytes, is_one_of_many: bool) -> Code:
    try:
        if path.endswith(".ipynb") or _NOTEBOOK_START.match(content):
            notebook = notebook_file.parse(content)
            cells = [(number, cell["source"]) for number, cell in notebook.code_cells()]
            return Code(path, cells, True, notebook.notes)
        return Code(path, [(1, _python_text(content))], False, [])
    except BadInput as problem:
        raise BadInput(f"{path}: {problem}" if is_one_of_many else str(problem)) from None


def _python_text(content: bytes) -> str:
    for start, what in _NOT_TEXT.items():
        if content[:200].lstrip().lower().startswith(start):
            raise BadInput(f"It is {what}, not Python text. Save it as plain text.")
    try:
        source = importlib.util.decode_source(content)
    except (SyntaxError, LookupError, ValueError) as error:
        raise BadInput(f"It is not Python text: {error}. Save it as UTF-8.") from None
    if "\0" in source:
        raise BadInput("It is not Python text: it has null bytes. Save it as UTF-8.")
    if not source.strip():
        raise BadInput("The file is empty.")
    if not source.isascii() and len(content) <= _MAX_PARSED_BYTES:
        _check_characters(source)
    return source


def _check_characters(source: str) -> None:
    """A word processor or a web page leaves curly quotes and odd spaces."""
    try:
        compile(source, "", "exec", ast.PyCF_ONLY_AST, dont_inherit=True)
    except SyntaxError as error:
        if re.match(r"invalid (non-printable )?character", error.msg):
            message = f"Line {error.lineno} has an {error.msg}. Save it from a code editor."
            raise BadInput(message) from None
    except (MemoryError, RecursionError, ValueError):
        pass  # The worker says what is wrong.

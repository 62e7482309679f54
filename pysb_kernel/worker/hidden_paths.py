"""After a failure, asks the broker about the paths that it names and the worker cannot see.

Where a provider hides closed paths, code that looks before it opens finds them missing and meets
no denial. The broker shows one for each such path that exists, and tells the worker nothing.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import PosixPath
from typing import Any

from pysb_kernel.wire.open_flags import ONLY_ASK
from pysb_kernel.worker import shell_lines

MAX_PATHS = 32

_MAX_TEXT = 10_000
_MAX_CAUSES = 5
_QUOTED = r"""'([^'\n]+)'|"([^"\n]+)\""""
_WORD = r"""([^\s'"`<>|;&(),=:\\]+)"""
_SAYS_MISSING = r"(?i)exist|not (?:be )?f[io]u?nd|no such|non-zero exit"
_SAYS_WRITING = r"(?i)\b(?:save|write)\b"
_TESTS = "(?:exists|is_?file|is_?dir)"
_TESTED_NAME = rf"\b(\w+)\.{_TESTS}\(\)|\b{_TESTS}\((\w+)\)"
_CHANGE_FOLDER = r"(?m)^[ \t]*%cd[ \t]+(.+)"


class HiddenPaths:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        shell_lines.watch(lambda command: _ask(_words(command[:_MAX_TEXT])))

    def after_cell(self, source: str, error: BaseException | None) -> None:
        if error is None and "%cd" not in source:
            return
        source = source[:_MAX_TEXT]
        with suppress(Exception):  # The cell's own error is the one to report.
            # This magic only prints its error.
            _ask(word for line in re.findall(_CHANGE_FOLDER, source) for word in _words(line))
            if isinstance(error, Exception | SystemExit):
                for cause in islice(_causes(error), _MAX_CAUSES):
                    _explain(cause, source)
                _ask(self._tested_in(source))

    def _tested_in(self, source: str) -> Iterator[str]:
        """The paths that the cell may have looked for before it failed in words of its own."""
        if re.search(rf"\b{_TESTS}\(", source):
            for name in _matches(_TESTED_NAME, source):
                if type(value := self._shell.user_ns.get(name)) in (str, PosixPath):
                    yield str(value)
            yield from (text for text in _matches(_QUOTED, source) if "/" in text)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _explain(error: BaseException, source: str) -> None:
    if isinstance(error, OSError) and isinstance(error.filename, str | bytes | PosixPath):
        _ask([os.fsdecode(error.filename)])
        return
    message = str(error)[:_MAX_TEXT]
    if not isinstance(error, FileNotFoundError) and not re.search(_SAYS_MISSING, message):
        return
    paths = [*_matches(_QUOTED, message), *_paths_in(message)]
    if not re.search(_SAYS_WRITING, message):
        _ask([message, *paths])
        return
    # The error names the folder, but a rule for the one file is enough.
    folders = [path for path in paths if not os.path.exists(path)]
    literals = [text for text in _matches(_QUOTED, source) if not re.search("[{%]", text)]
    if files := [text for text in literals if os.path.dirname(text) in folders]:
        _ask(files, os.O_WRONLY | os.O_CREAT)
    else:
        _ask(folders, os.O_WRONLY)


def _matches(pattern: str, text: str) -> list[str]:
    return [match[match.lastindex or 0] for match in re.finditer(pattern, text)]


def _paths_in(sentence: str) -> list[str]:
    return [word.rstrip(".") for word in _matches(_WORD, sentence) if "/" in word]


def _words(command: str) -> list[str]:
    return _matches(f"{_QUOTED}|{_WORD}", command)


def _ask(paths: Iterable[str], mode: int = os.O_RDONLY) -> None:
    for path in islice(dict.fromkeys(paths), MAX_PATHS):
        if not os.path.exists(path):
            with suppress(OSError, ValueError):
                os.open(path, ONLY_ASK | mode)

"""Has Python spell `~/name` as the person's own path, which still holds after a restart.

By way of $HOME it is the same file, under a name that ends with this worker.
"""

import functools
import os
import pathlib
import posixpath
import re
from typing import Any

from IPython.core import oinspect
from IPython.utils import path as ipython_path


def install(home: str) -> None:
    expand_text, expand_path = posixpath.expanduser, pathlib.Path.expanduser
    private, resolve = os.environ["HOME"], posixpath.realpath

    def respell(given: str) -> str | None:
        is_persons = re.match(r"~/(\.?/)*[^./]", given)
        unchanged = os.environ.get("HOME") == private
        return home.rstrip("/") + given[1:] if is_persons and unchanged else None

    @functools.wraps(expand_text)
    def expanduser(path: Any) -> Any:
        text = os.fspath(path)
        if real := respell(os.fsdecode(text)):
            return real if isinstance(text, str) else os.fsencode(real)
        return expand_text(path)

    @functools.wraps(expand_path)
    def expand_own(self: pathlib.Path) -> pathlib.Path:
        real = respell(str(self))
        return type(self)(real) if real else expand_path(self)

    @functools.wraps(resolve)
    def realpath(filename: Any, *, strict: Any = False) -> Any:
        if type(filename) is str and (found := _ask_linux(filename)):
            return found
        path = resolve(filename, strict=strict)
        real = isinstance(path, str) and respell(path.replace(f"{private}/", "~/", 1))
        return resolve(real, strict=strict) if real else path

    posixpath.expanduser, posixpath.realpath = expanduser, realpath
    pathlib.Path.expanduser = expand_own  # type: ignore[method-assign,assignment]
    _abbreviate(home.rstrip("/"))


def _abbreviate(home: str) -> None:
    """IPython's tracebacks and `name?` write the person's home as `~`."""
    compress = ipython_path.compress_user

    def compress_user(path: str) -> str:
        return "~" + path.removeprefix(home) if path.startswith(f"{home}/") else compress(path)

    ipython_path.compress_user = oinspect.compress_user = compress_user  # type: ignore[attr-defined]


def _ask_linux(path: str) -> str | None:
    """The real path of a file that exists. Python's way is an `lstat` of each name, and the broker
    sees those; a first traceback alone makes thousands."""
    if not path.startswith("/") or path.startswith(("/proc", "/dev")) or ".." in path:
        return None
    try:
        pinned = os.open(path, os.O_PATH)
    except (OSError, ValueError):
        return None
    try:
        # With a descriptor, which the absolute path ignores, the call does not go to the broker.
        return os.readlink(f"/proc/self/fd/{pinned}", dir_fd=pinned)
    finally:
        os.close(pinned)

"""Keeps a closed folder on `sys.path` from being a denial at every import.

Python lists each such folder to look for a module or for packages' metadata. Names can be looked
up without that, so only a module that is really there gets as far as a denial.
"""

import errno
import os
import sys
from importlib.machinery import FileFinder, PathFinder
from typing import Any


class _NamesIn:
    """Stands in for a finder's listing."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __contains__(self, name: str) -> bool:
        return os.access(os.path.join(self._folder, name), os.F_OK)


def install() -> None:
    installed = tuple(f"{entry}/" for entry in sys.path if os.path.isabs(entry))
    finder: Any = FileFinder
    list_folder, find_distributions = finder._fill_cache, PathFinder.find_distributions

    def is_closed(folder: str) -> bool:
        return not f"{folder}/".startswith(installed) and _is_closed(folder or ".")

    def guard_metadata() -> None:
        for name in ("importlib.metadata", "importlib_metadata"):
            search = getattr(sys.modules.get(name), "FastPath", None)
            if search and not hasattr(search, "all_children"):
                search.all_children = search.children
                search.children = lambda self: [] if is_closed(self.root) else self.all_children()

    def fill_cache(self: Any) -> None:
        guard_metadata()  # The backport has no one way in, so it is looked for at each new folder.
        if is_closed(self.path):
            self._path_cache = _NamesIn(self.path)
        else:
            list_folder(self)

    def find_open_distributions(*args: Any, **kwargs: Any) -> Any:
        found = find_distributions(*args, **kwargs)  # It is lazy, and has imported the module.
        guard_metadata()
        return found

    finder._fill_cache = fill_cache
    PathFinder.find_distributions = staticmethod(find_open_distributions)  # type: ignore[method-assign]


def _is_closed(folder: str) -> bool:
    """The broker says, with no denial, that a closed file has no attributes. For an open one,
    Linux refuses the empty name."""
    try:
        os.getxattr(folder, "")
    except OSError as error:
        return error.errno == errno.ENODATA and os.path.isdir(folder)
    return False

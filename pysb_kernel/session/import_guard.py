"""Refuses this process any module from a place that one of its workers could write.

`Protected` keeps cells from writing where the host is known to look. This covers the rest: import
hooks, symlinks, and folders that join `sys.path` later. It lasts until the process ends, because
what a cell wrote outlives its session.
"""

import os
from collections.abc import Iterable
from importlib import _bootstrap
from importlib.machinery import ModuleSpec

from pysb_kernel.policy.protected import Protected, lies_in, parents_of
from pysb_providers.links import links_of, real_path

#: What workers were allowed to write, under what stayed protected from them.
_writable: dict[Protected, set[str]] = {}
# Every import passes through this. A finder on `sys.meta_path` could have another put before it.
_find_spec = vars(_bootstrap)["_find_spec"]


def distrust(paths: Iterable[str], protected: Protected) -> None:
    """Call this before a worker may write at or below these real paths."""
    _writable.setdefault(protected, set()).update(paths)
    vars(_bootstrap)["_find_spec"] = _find_trusted_spec


def _find_trusted_spec(name: str, path: object, target: object = None) -> ModuleSpec | None:
    spec: ModuleSpec | None = _find_spec(name, path, target)
    if spec and spec.origin and (spec.has_location or os.path.isabs(spec.origin)):
        for file in filter(None, (spec.origin, spec.cached)):
            if _could_be_planted(file):
                raise ImportError(
                    f"{name!r} is not imported, because sandboxed code may have written {file!r}. "
                    "Import it before the first session starts, or keep it where no cell writes.",
                    name=name,
                    path=file,
                )
    return spec


def _could_be_planted(file: str) -> bool:
    real, links = real_path(file), links_of(file)
    # A module in a zip archive is as safe as the archive.
    real = next(filter(os.path.isfile, parents_of([real])), real)
    for protected, writable in list(_writable.items()):
        loose = [link for link in links if not protected.refuses_link(link)]
        for path in (real, *loose):
            if lies_in(path, writable) and not (
                protected.why_unwritable(path) or protected.why_unreadable(path)
            ):
                return True
    return False

"""The project that a notebook belongs to: the folders above it that may speak for it."""

import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from pysb_kernel.policy.protected import parents_of
from pysb_kernel.store.places import FILE_NAMES, home

_REPOSITORY_MARKS = (".git", ".hg")
_PROJECT_MARKS = (*_REPOSITORY_MARKS, "pyproject.toml", "setup.py")
_NOTEBOOK_FOLDERS = ("notebooks", "nbs")


def enclosing_folders(folder: str, environ: Mapping[str, str]) -> list[str]:
    """Return the real path `folder`, then those above it, as far as a repository's root.

    A home and the folders above it hold many projects, and anyone can leave a file in /tmp.
    """
    too_wide = {"/", *parents_of([os.path.realpath(home(environ))])}
    found = [folder]
    for parent in map(str, Path(folder).parents):
        if _has(found[-1], _REPOSITORY_MARKS) or parent in too_wide or _anyone_can_write(parent):
            break
        found.append(parent)
    return found


def project_root(folders: Sequence[str]) -> str:
    """Choose among `enclosing_folders`.

    A profile file beside the notebook is no mark, or saving the first rule would move the root.
    """
    own, *above = folders
    if _has(own, _PROJECT_MARKS):
        return own
    marked = (folder for folder in above if _has(folder, (*_PROJECT_MARKS, *FILE_NAMES)))
    by_name = (
        parent
        for folder, parent in zip(folders, above, strict=False)
        if os.path.basename(folder).lower() in _NOTEBOOK_FOLDERS
    )
    return next(marked, None) or next(by_name, own)


def _has(folder: str, names: Sequence[str]) -> bool:
    return any(os.path.lexists(os.path.join(folder, name)) for name in names)


def _anyone_can_write(folder: str) -> bool:
    try:
        return bool(os.stat(folder).st_mode & stat.S_IWOTH)
    except OSError:
        return True

"""The project that a notebook belongs to: the folders above it that may speak for it."""

import os
import stat
from collections.abc import Mapping, Sequence
from pathlib import Path

from pysb_kernel.policy.protected import parents_of
from pysb_kernel.store.places import FILE_NAMES, home
from pysb_providers.links import real_path

#: Folders in a home that hold a bit of everything.
PERSONAL_FOLDERS = ("Desktop", "Documents", "Downloads")
_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")
_PROJECT_MARKS = (".git", ".hg", "pyproject.toml", "setup.py")
_NOTEBOOK_FOLDERS = ("notebooks", "nbs")


def enclosing_folders(folder: str, environ: Mapping[str, str]) -> list[str]:
    """Return the real path `folder`, then those above it, as far as a Git repository's root.

    A home and the folders above it hold many projects, and anyone can leave a file in /tmp.
    Nothing that a cell can do may end the search, or the next kernel would lose the project's
    restrictions. No cell can make or remove a `.git`.
    """
    personal = (os.path.join(home(environ), name) for name in PERSONAL_FOLDERS)
    too_wide = {"/", *_TEMPORARY_FOLDERS, *parents_of([real_path(home(environ))])}
    too_wide.update(map(real_path, personal))
    found = [folder]
    for parent in map(str, Path(folder).parents):
        if _has(found[-1], [".git"]) or parent in too_wide or _is_public(parent):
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


def _is_public(folder: str) -> bool:
    """Whether anyone can write there, by a mode that no cell of this user's can have set."""
    try:
        status = os.stat(folder)
    except OSError:
        return True
    return bool(status.st_mode & stat.S_IWOTH) and os.geteuid() not in (0, status.st_uid)

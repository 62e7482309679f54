"""What no rule opens: the files through which a cell could take over the host.

`profiles/protected_paths.py` finds them on this machine.
"""

import posixpath
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

_MODULE_ENDINGS = (".py", ".pyc", ".so", ".pth")
_METADATA_ENDINGS = (".dist-info", ".egg-info")
_JUPYTER_SIDE_FOLDERS = frozenset({".ipynb_checkpoints", ".virtual_documents", ".jupyter"})


@dataclass(frozen=True)
class Protected:
    """Real paths, each with all that lies below it."""

    unwritable: frozenset[str] = frozenset()
    unreadable: frozenset[str] = frozenset()
    #: Folders on the host's `sys.path`. Data may be written there, but no module.
    import_roots: frozenset[str] = frozenset()
    #: Packages that the host finds by other means, such as an editable install's finder. Likewise.
    packages: frozenset[str] = frozenset()
    #: The notebook's folder, unless it is in a package. Below an import root it still takes
    #: modules: a cell did not choose its name, so it cannot pose as a library that the host tries.
    workspaces: frozenset[str] = frozenset()
    #: Folders on the host's `LD_LIBRARY_PATH`. Data may be written there, but no library.
    library_roots: frozenset[str] = frozenset()
    #: The system's names that a floor is planned from, and the folders above them. A symlink at one
    #: would bring its target into the next worker's floor. Nothing below them is meant.
    #: Likewise each folder that a protected path enters and then leaves by "..".
    floor_names: frozenset[str] = frozenset()

    @cached_property
    def parents(self) -> frozenset[str]:
        return parents_of(self.unwritable | self.unreadable | self.import_roots | self.packages)

    def why_unreadable(self, path: str) -> str | None:
        if path.startswith("/proc/") and path[6:7].isdigit():
            return "it belongs to another process"
        if lies_in(path, self.unreadable):
            return "it holds the host's keys or records"
        return None

    def why_unwritable(self, path: str) -> str | None:
        folder, name = posixpath.split(path)
        if is_profile_name(name):
            return "it is a profile file"
        if "/.git/" in f"{path.lower()}/":
            return "Git runs programs that are named there"
        if lies_in(path, self.unwritable):
            return "the host or Jupyter loads code or settings from there"
        if name.endswith(_MODULE_ENDINGS) and self.imports_from(folder):
            return "the host imports modules from there"
        if ".so." in f"{name}." and folder in self.library_roots:
            return "the host loads libraries from there, since LD_LIBRARY_PATH names it"
        if name.startswith("__init__.") and posixpath.dirname(folder) in self.import_roots:
            return "it would make a package that the host can import"
        if any(map(self._is_metadata, (path, folder))):
            return "the host finds plugins there"
        return None

    def _is_metadata(self, path: str) -> bool:
        return (
            path.lower().endswith(_METADATA_ENDINGS)
            and posixpath.dirname(path) in self.import_roots
        )

    def imports_from(self, folder: str) -> bool:
        """Whether `import` can name this folder. Even with no `__init__.py` it is a package."""
        if lies_in(folder, self.packages):
            return True
        while folder not in self.import_roots:
            if folder in self.workspaces or not posixpath.basename(folder).isidentifier():
                return False
            folder = posixpath.dirname(folder)
        return True

    def refuses_link(self, path: str) -> bool:
        """Whether a symlink here would lead the host somewhere else."""
        is_followed = path in self.parents or path in self.floor_names
        return is_followed or self.imports_from(posixpath.dirname(path))

    def to_json(self) -> dict[str, list[str]]:
        return {name: sorted(getattr(self, name)) for name in self.__dataclass_fields__}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Protected":
        return cls(**{name: frozenset(data[name]) for name in cls.__dataclass_fields__})


def is_profile_name(name: str) -> bool:
    name = name.lower()  # Folders that macOS or Windows share with Linux ignore case.
    return name == "sandbox.yaml" or name.endswith(".py-sandboxes")


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def jupyter_writes_to(path: str) -> bool:
    """Whether the Jupyter server may write here unasked. It follows a symlink when it does."""
    names = path.lower().split("/")
    return (
        is_notebook(path)
        or names[-1].startswith((".~", ".jupyter"))
        or not _JUPYTER_SIDE_FOLDERS.isdisjoint(names)
    )


def jupyter_original(path: str) -> str | None:
    """If this is named as Jupyter's backup or checkpoint of a file, that file."""
    folder, name = posixpath.split(path)
    if name.startswith(".~"):
        return posixpath.join(folder, name[2:])
    stem, ending = posixpath.splitext(name)
    if folder.lower().endswith("/.ipynb_checkpoints") and stem.lower().endswith("-checkpoint"):
        return posixpath.join(posixpath.dirname(folder), stem.rpartition("-")[0] + ending)
    return None


def is_profile_in(folder: str, real_path: str) -> bool:
    """Whether this is a profile file that came with the notebook, and not some other file."""
    return lies_in(real_path, {folder}) and is_profile_name(posixpath.basename(real_path))


def lies_in(path: str, trees: Container[str]) -> bool:
    while path:
        if path in trees:
            return True
        path = path.rpartition("/")[0]
    return "/" in trees


def parents_of(paths: Iterable[str]) -> frozenset[str]:
    """Return `paths` and every folder above them."""
    found: set[str] = set()
    for path in paths:
        while path and path not in found:
            found.add(path)
            path = path.rpartition("/")[0]
    return frozenset(found)

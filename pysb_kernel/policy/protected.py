"""What no rule opens: the files through which a cell could take over the host."""

import os
import site
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pysb_kernel.policy import host_code
from pysb_kernel.store.places import (
    SYSTEM_FOLDER,
    cache_folder,
    config_folder,
    home,
    state_folder,
    xdg,
)

StrPath = str | os.PathLike[str]

_PREFIX_PARTS = ("bin", "lib", "lib64", "include", "etc", "share", "conda-meta", "pyvenv.cfg")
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

    @classmethod
    def discover(
        cls, folder: StrPath, environ: Mapping[str, str], extra: Iterable[StrPath] = ()
    ) -> "Protected":
        """List what this host must protect. `extra` paths are never writable either."""
        folder = os.path.realpath(folder)
        in_package = any(os.path.exists(f"{each}/__init__.py") for each in parents_of([folder]))
        # The modules on the workers' path are in the floor, and private workers load them.
        given = f"{environ.get('PYTHONPATH', '')}:{os.environ.get('PYTHONPATH', '')}".split(":")
        roots = _real(*(entry or "." for entry in sys.path), *filter(os.path.isabs, given))
        modules, packages = host_code.elsewhere()
        unwritable = _real(
            *modules,
            *_python_paths(folder),
            *(_archive_for(root) for root in roots if not os.path.isdir(root)),
            *_jupyter_paths(environ),
            *_search_paths(folder, environ),
            *_search_paths(folder, os.environ),
            *(config_folder(environ), SYSTEM_FOLDER, "/proc", "/sys"),
            *(cache_folder(environ), cache_folder({"HOME": home(environ)})),
            *extra,
        )
        runtime = [f"{data}/runtime" for data in _jupyter_data(environ)]
        return cls(
            unwritable=unwritable,
            unreadable=_real(
                *runtime, environ.get("JUPYTER_RUNTIME_DIR", ""), state_folder(environ)
            ),
            import_roots=roots,
            packages=_real(*packages),
            workspaces=frozenset(() if in_package else [folder]),
        )

    def hiding(self, *paths: StrPath) -> "Protected":
        """Add paths that are never readable, such as the connection file."""
        return replace(self, unreadable=self.unreadable | _real(*paths))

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
        folder, name = os.path.split(path)
        if is_profile_name(name):
            return "it is a profile file"
        if "/.git/" in f"{path.lower()}/":
            return "Git runs programs that are named there"
        if lies_in(path, self.unwritable):
            return "the host or Jupyter loads code or settings from there"
        if name.endswith(_MODULE_ENDINGS) and self.imports_from(folder):
            return "the host imports modules from there"
        if name.startswith("__init__.") and os.path.dirname(folder) in self.import_roots:
            return "it would make a package that the host can import"
        if any(map(self._is_metadata, (path, folder))):
            return "the host finds plugins there"
        return None

    def _is_metadata(self, path: str) -> bool:
        return (
            path.lower().endswith(_METADATA_ENDINGS) and os.path.dirname(path) in self.import_roots
        )

    def imports_from(self, folder: str) -> bool:
        """Whether `import` can name this folder. Even with no `__init__.py` it is a package."""
        if lies_in(folder, self.packages):
            return True
        while folder not in self.import_roots:
            if folder in self.workspaces or not os.path.basename(folder).isidentifier():
                return False
            folder = os.path.dirname(folder)
        return True

    def refuses_link(self, path: str) -> bool:
        """Whether a symlink here would lead the host somewhere else."""
        return path in self.parents or self.imports_from(os.path.dirname(path))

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
    folder, name = os.path.split(path)
    if name.startswith(".~"):
        return os.path.join(folder, name[2:])
    stem, ending = os.path.splitext(name)
    if folder.lower().endswith("/.ipynb_checkpoints") and stem.lower().endswith("-checkpoint"):
        return os.path.join(os.path.dirname(folder), stem.rpartition("-")[0] + ending)
    return None


def is_profile_in(folder: str, real_path: str) -> bool:
    """Whether this is a profile file that came with the notebook, and not some other file."""
    return lies_in(real_path, {folder}) and is_profile_name(os.path.basename(real_path))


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


def _real(*paths: StrPath) -> frozenset[str]:
    """Return where each path leads, and each symlink on the way, which must not be replaced."""
    found = set()
    for path in filter(None, paths):
        found.add(os.path.realpath(path))
        found.update(links_on_the_way(os.path.abspath(path)))
    return frozenset(found)


def links_on_the_way(path: str) -> set[str]:
    """Return the real place of each symlink that resolving this absolute path goes through."""
    links: set[str] = set()
    pending = [path]
    while pending:
        folder, name = os.path.split(pending.pop())
        if folder.strip("/"):
            pending.append(folder)
        if os.path.islink(os.path.join(folder, name)):
            link = os.path.join(os.path.realpath(folder), name)
            if link not in links:
                links.add(link)
                pending.append(os.path.join(os.path.dirname(link), os.readlink(link)))
    return links


def _python_paths(folder: str) -> Iterator[str]:
    for prefix in {sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix}:
        if lies_in(folder, {os.path.realpath(prefix)}):
            # A project below /usr, or one that is its own virtual environment.
            yield from (os.path.join(prefix, part) for part in _PREFIX_PARTS)
        else:
            yield prefix
    yield sys.executable
    yield site.getusersitepackages()
    yield sys.pycache_prefix or ""
    yield from (entry for entry in sys.path if entry.endswith(("-packages", ".egg")))
    package = os.path.dirname(os.path.dirname(__file__))
    yield package
    for entry in sys.path:
        if os.path.isdir(providers := os.path.join(entry, "pysb_providers")):
            yield providers


def _archive_for(entry: str) -> str:
    """For an entry of `sys.path` that is no folder, Python reads this file as a zip archive."""
    return min((path for path in parents_of([entry]) if not os.path.isdir(path)), key=len)


def _search_paths(folder: str, environ: Mapping[str, str]) -> Iterator[str]:
    """The host finds a provider's programs, and their libraries, in these."""
    for variable in ("PATH", "LD_LIBRARY_PATH"):
        for entry in environ.get(variable, "").split(os.pathsep):
            if os.path.isabs(entry) and not lies_in(folder, {os.path.realpath(entry)}):
                yield entry


def _jupyter_data(environ: Mapping[str, str]) -> list[str]:
    usual = f"{xdg(environ, 'XDG_DATA_HOME', '.local/share')}/jupyter"
    folders = (usual, f"{home(environ)}/.local/share/jupyter", environ.get("JUPYTER_DATA_DIR"))
    return [folder for folder in folders if folder]


def _jupyter_paths(environ: Mapping[str, str]) -> Iterator[str]:
    yield from _jupyter_data(environ)
    for name in ("jupyter", "ipython"):
        yield f"{home(environ)}/.{name}"
        yield f"{xdg(environ, 'XDG_CONFIG_HOME', '.config')}/{name}"
        for parent in ("/etc", "/usr/local/etc", "/usr/share", "/usr/local/share"):
            yield f"{parent}/{name}"
    for variable in (
        *("JUPYTER_CONFIG_DIR", "JUPYTER_CONFIG_PATH", "JUPYTER_PATH", "IPYTHONDIR"),
        *("JUPYTERLAB_DIR", "JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"),
    ):
        yield from environ.get(variable, "").split(os.pathsep)

"""Finds the paths on this machine that no rule may open. `policy/protected.py` judges by them."""

import os
import site
import sys
from collections.abc import Iterable, Iterator, Mapping
from importlib.machinery import all_suffixes
from types import ModuleType

from pysb_kernel.policy.protected import Protected, lies_in, parents_of
from pysb_kernel.store.places import (
    SYSTEM_FOLDER,
    cache_folder,
    config_folder,
    home,
    state_folder,
    xdg,
)
from pysb_providers.floor import ADD_ONS, system_paths
from pysb_providers.links import links_of, real_path
from pysb_providers.python_paths import PREFIX_PARTS, named_in_pth_files, site_folders

StrPath = str | os.PathLike[str]

#: The dynamic loader looks in these below each folder on its path.
_LOADER_FOLDERS = ("glibc-hwcaps", "tls", "x86_64", "haswell", "avx512_1", "aarch64", "atomics")
#: The floor follows a symlink at each name that it is planned from, so no cell may put one there.
_PREFIX_PARTS = ("etc", *PREFIX_PARTS.split())


def find_protected(
    folder: StrPath,
    environ: Mapping[str, str],
    extra: Iterable[StrPath] = (),
    hidden: Iterable[StrPath] = (),
) -> Protected:
    """`extra` paths are never writable either, and `hidden` ones never readable."""
    folder = real_path(folder)
    # The modules on the workers' path are in the floor, and private workers load them.
    given = f"{environ.get('PYTHONPATH', '')}:{os.environ.get('PYTHONPATH', '')}".split(":")
    given += set(named_in_pth_files(site_folders())).difference(sys.path)
    roots = _real(*(entry or "." for entry in sys.path), *filter(os.path.isabs, given))
    modules, packages = _code_elsewhere()
    # A relative entry, or an empty one as after a final colon, starts from the host's own folder.
    libraries = os.environ.get("LD_LIBRARY_PATH", "")
    library_roots = _real(*(entry or "." for entry in libraries.split(":"))) if libraries else ()
    unwritable = (
        *(f"{root}/{name}" for root in library_roots for name in _LOADER_FOLDERS),
        *(os.environ.get(name, "") for name in ("OPENSSL_CONF", "OPENSSL_MODULES")),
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
    unreadable = (*runtime, environ.get("JUPYTER_RUNTIME_DIR", ""), state_folder(environ), *hidden)
    spelled = (*sys.path, *given, *libraries.split(":"), *packages, *unwritable, *unreadable)
    # Where "folder/.." leads would change if a symlink took the folder's place.
    left = (path[:-3] for path in parents_of(map(str, spelled)) if path.endswith("/.."))
    return Protected(
        unwritable=_real(*unwritable),
        unreadable=_real(*unreadable),
        import_roots=roots,
        packages=_real(*packages, *ADD_ONS.split()),
        workspaces=workspaces_among([folder]),
        library_roots=frozenset(library_roots),
        floor_names=parents_of(_real(*system_paths(), *left)),
    )


def workspaces_among(folders: Iterable[str]) -> frozenset[str]:
    """Those that take modules, because they are not part of a package."""
    return frozenset(
        folder
        for folder in folders
        if not any(os.path.exists(f"{each}/__init__.py") for each in parents_of([folder]))
    )


def _real(*paths: StrPath) -> frozenset[str]:
    """Return where each path leads, and each symlink on the way, which must not be replaced."""
    found = set()
    for path in filter(None, paths):
        found.add(real_path(path))
        found.update(links_of(path))
    return frozenset(found)


def _python_paths(folder: str) -> Iterator[str]:
    for prefix in {sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix}:
        if lies_in(folder, {real_path(prefix)}):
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
            if os.path.isabs(entry) and not lies_in(folder, {real_path(entry)}):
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


def _code_elsewhere() -> tuple[set[str], set[str]]:
    """Return the files of modules, and the folders of packages, that `sys.path` may not cover.

    They are what setuptools' editable finders map, and whatever is imported already.
    """
    stems: set[str] = set()
    packages: set[str] = set()
    for name, module in list(sys.modules.items()):
        if "." in name or name == "__main__" or not isinstance(module, ModuleType):
            continue
        names = object.__getattribute__(module, "__dict__")  # A lazy module would load itself.
        if name.startswith("__editable__"):
            mapped = names.get("MAPPING", {}).values()
            stems.update(mapped)
            packages.update(mapped, *names.get("NAMESPACES", {}).values())
        elif "__path__" in names:
            packages.update(filter(_is_outside, names["__path__"] or ()))
        elif _is_outside(file := names.get("__file__")):
            stems.add(os.path.join(os.path.dirname(file), name))
    return {file for stem in stems for file in _files_of(stem)}, packages


def _is_outside(path: object) -> bool:
    """Most modules are in the environment, which is protected as a whole."""
    inside = (f"{sys.prefix}/lib/", f"{sys.base_prefix}/lib/")
    if not isinstance(path, str) or not os.path.isabs(path):
        return False
    return not path.startswith(inside) and "-packages/" not in path


def _files_of(stem: str) -> list[str]:
    folder, name = os.path.split(stem)
    cached = f"{folder}/__pycache__/{name}.{sys.implementation.cache_tag}"
    compiled = [f"{cached}{level}.pyc" for level in ("", ".opt-1", ".opt-2")]
    return [*(stem + suffix for suffix in all_suffixes()), *compiled]

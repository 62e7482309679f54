"""Where the host can import code from, besides its environment and `sys.path`."""

import os
import sys
from importlib.machinery import all_suffixes
from types import ModuleType


def elsewhere() -> tuple[set[str], set[str]]:
    """Return the files of single modules, and the folders of packages.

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

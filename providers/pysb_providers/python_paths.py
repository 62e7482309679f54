"""Finds the files that make up this Python environment, and no more.

`sys.path` is not consulted: it also holds the host's script folder and whatever a program added.
"""

import os
import site
import sys
from collections.abc import Iterator, Mapping

#: A prefix may also be a project's folder, or /usr, so only these parts of it count.
PREFIX_PARTS = """
bin sbin lib lib64 libexec include share fonts pyvenv.cfg conda-meta ssl/cacert.pem ssl/cert.pem
ssl/certs ssl/openssl.cnf etc/fonts var/cache/fontconfig x86_64-conda-linux-gnu
aarch64-conda-linux-gnu
"""
_MODULE_ENDINGS = (".py", ".so", ".dist-info", ".egg-info")
_PATH_ADDERS = ("addsitedir", "sys.path.append", "sys.path.insert")


def python_paths(environ: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Return the trees to read, and the folders on the import path that are only to be listed."""
    prefixes = {sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}
    sites = site_folders()
    trees = [os.path.join(prefix, part) for prefix in prefixes for part in PREFIX_PARTS.split()]
    trees += [sys.executable, os.path.dirname(os.__file__), *sites]
    for folder in _entries(environ, "LD_LIBRARY_PATH"):
        trees += [entry.path for entry in _plain_entries(folder) if _is_library(entry)]
    roots = _entries(environ, "PYTHONPATH") + named_in_pth_files(sites)
    for folder in sites:
        for name in os.listdir(folder):
            if name.startswith("__editable__") and name.endswith("_finder.py"):
                trees += _mapped_by(os.path.join(folder, name))
    return trees + [tree for root in roots for tree in _importable_in(root)], roots


def site_folders() -> list[str]:
    """Those of this Python, and of each environment that it lies over, as with `uv run --with`."""
    user = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    pending, found = site.getsitepackages() + user, []
    while pending:
        if (folder := pending.pop(0)) not in found and os.path.isdir(folder):
            found.append(folder)
            added = _added_by_pth_files(folder)
            pending += [path for path, as_site in added if as_site and _holds_only_packages(path)]
    return found


def named_in_pth_files(sites: list[str]) -> list[str]:
    """`sys.path` lacks those that are missing now."""
    return [path for folder in sites for path, _ in _added_by_pth_files(folder)]


def _holds_only_packages(folder: str) -> bool:
    return folder.rstrip("/").endswith("-packages")


def _entries(environ: Mapping[str, str], variable: str) -> list[str]:
    return [path for path in environ.get(variable, "").split(":") if os.path.isabs(path)]


def _is_library(entry: os.DirEntry[str]) -> bool:
    return (entry.name.endswith(".so") or ".so." in entry.name) and entry.is_file()


def _lines(path: str) -> list[str]:
    try:
        with open(path, encoding="utf-8", errors="surrogateescape") as file:
            return [line.rstrip() for line in file]
    except OSError:
        return []


def _added_by_pth_files(folder: str) -> Iterator[tuple[str, bool]]:
    """Yield each path, and whether Python goes on to read the .pth files in it."""
    for name in sorted(name for name in os.listdir(folder) if name.endswith(".pth")):
        for line in _lines(os.path.join(folder, name)):
            if line.startswith(("import ", "import\t")):
                yield from _added_by_code(line)
            elif line and not line.startswith("#"):
                yield os.path.join(folder, line), False


def _added_by_code(line: str) -> Iterator[tuple[str, bool]]:
    """The line is read and never run, so only a path that is written out is found."""
    if not any(name in line for name in _PATH_ADDERS):
        return
    import ast

    try:
        calls = [node for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Call)]
    except (SyntaxError, ValueError):
        return
    for call in calls:
        if (function := ast.unparse(call.func)).endswith(_PATH_ADDERS):
            for path in (each.value for each in call.args if isinstance(each, ast.Constant)):
                if isinstance(path, str) and os.path.isabs(path):
                    yield os.path.normpath(path), function.endswith("addsitedir")


def _mapped_by(finder: str) -> Iterator[str]:
    """setuptools writes an editable install's packages into a module, as one literal mapping."""
    import ast

    for line in _lines(finder):
        if line.startswith("MAPPING"):
            try:
                mapping = ast.literal_eval(line.partition("=")[2].strip())
            except (SyntaxError, ValueError):
                continue
            for path in mapping.values():
                yield from (path, f"{path}.py")


def _importable_in(root: str) -> Iterator[str]:
    """An editable install puts a whole repository on the path. Only its modules are Python's."""
    if os.path.isfile(root) or _holds_only_packages(root):
        yield root
        return
    for entry in _plain_entries(root):
        if entry.name.endswith(_MODULE_ENDINGS) or os.path.isfile(f"{entry.path}/__init__.py"):
            yield entry.path


def _plain_entries(folder: str) -> list[os.DirEntry[str]]:
    """A cell that may write here could plant a link, and so widen the next worker's floor."""
    try:
        return [entry for entry in os.scandir(folder) if not entry.is_symlink()]
    except OSError:
        return []


def with_user_site(environ: dict[str, str]) -> dict[str, str]:
    # The user's own packages stay importable, and none is ever loaded from the private HOME.
    if site.ENABLE_USER_SITE:
        environ["PYTHONUSERBASE"] = site.getuserbase()
    else:
        environ["PYTHONNOUSERSITE"] = "1"
    return environ

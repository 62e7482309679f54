"""Lets Hugging Face and torch use what the person has downloaded, in place of a second download.

Their caches in the sandbox stay private and writable, and get a link to each of the person's files.
Listing the person's cache is what raises the question. A child Python loads this as it starts.
"""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HUB, _TORCH = "Hugging Face", "torch"
_PRIVATE = {_HUB: "~/.cache/huggingface/hub", _TORCH: "~/.cache/torch/hub"}
#: The libraries rewrite these small files, so they are copied.
_COPIED = ("refs", "trees", "trusted_list")

#: What has been linked during this cell, and whether each cache was open before it.
_borrowed: set[str] = set()
_was_open: dict[str, bool] = {}


def install() -> None:
    sys.meta_path.insert(0, _AfterImport())


class _AfterImport:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _WRAPPERS or not (spec := PathFinder.find_spec(name, path)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            for attribute, wrapper in _WRAPPERS.get(module.__name__, {}).items():
                if original := getattr(module, attribute, None):
                    setattr(module, attribute, _wrapped(original, wrapper))

        loader.exec_module = exec_module
        return spec


def _wrapped(original: "Callable[..., Any]", wrapper: "Callable[..., Any]") -> "Callable[..., Any]":
    @functools.wraps(original)
    def function(*args: "Any", **kwargs: "Any") -> "Any":
        return wrapper(original, *args, **kwargs)

    return function


def _told() -> "dict[str, Any]":
    import json

    return dict(json.loads(os.environ.get("PYSB_MODEL_CACHES", "{}")))


def _private(library: str) -> str | None:
    """None if a rule has put the person's own folder in its place."""
    real = os.path.realpath(os.path.expanduser(_PRIVATE[library]))
    cache = _told().get(library)
    return real if cache and real != cache["root"] else None


def begin_cell() -> None:
    """While a cache is open, it is there for every tool, in whatever language."""
    _borrowed.clear()
    for library, cache in _told().items():
        if library not in _PRIVATE or _was_open.get(library) == cache["is_open"]:
            continue
        _was_open[library], root = cache["is_open"], cache["root"]
        if not (private := _private(library)):
            continue
        if library == _TORCH:
            _mirror(root, private) if cache["is_open"] else _unlink_borrowed(private, root)
        elif cache["is_open"]:
            os.makedirs(private, exist_ok=True)
            for name in {n for n in os.listdir(root) if "--" in n} - {*os.listdir(private)}:
                os.symlink(f"{root}/{name}", f"{private}/{name}")
        elif os.path.isdir(private):
            for entry in os.scandir(private):
                if _is_borrowed(entry.path, root):
                    os.unlink(entry.path)


def _hub_directory(original: "Callable[[], str]") -> str:
    folder = original()
    if (private := _private(_TORCH)) == os.path.realpath(folder) and private:
        root = _told()[_TORCH]["root"]
        _borrow(root, private, root)
    return folder


def _look_up(original: "Callable[..., Any]", *args: "Any", **kwargs: "Any") -> "Any":
    _borrow_repository(original, args, kwargs)
    return original(*args, **kwargs)


def _download(original: "Callable[..., Any]", *args: "Any", **kwargs: "Any") -> "Any":
    """With no rule for the hub, what is cached is used without asking the hub for a newer one."""
    from huggingface_hub import constants
    from huggingface_hub.utils import LocalEntryNotFoundError  # type: ignore[attr-defined]

    known = _borrow_repository(original, args, kwargs)
    if known and not (_told().get("is_online") or kwargs.get("force_download")):
        constants.HF_HUB_DISABLE_TELEMETRY = True  # It connects even for a local file.
        try:
            return original(*args, **kwargs | {"local_files_only": True})
        except LocalEntryNotFoundError:
            if known == "missing" or kwargs.get("local_files_only"):
                raise
    return original(*args, **kwargs)


def _borrow_repository(
    function: "Callable[..., Any]", args: "Sequence[Any]", kwargs: "dict[str, Any]"
) -> str | None:
    """Say what the person's cache knows of the request: "cached", "missing", or nothing."""
    import inspect

    from huggingface_hub import constants

    given = dict(zip(inspect.signature(function).parameters, args, strict=False)) | kwargs
    in_use = os.path.expanduser(given.get("cache_dir") or constants.HF_HUB_CACHE)
    if (private := _private(_HUB)) != os.path.realpath(in_use):
        return None
    cache, kind = _told()[_HUB], given.get("repo_type") or "model"
    name = f"{kind}s/{given.get('repo_id')}".replace("/", "--")
    source, target = f"{cache['root']}/{name}", f"{private}/{name}"
    if not cache["is_open"] and _is_own_download(target, cache["root"]):
        return None
    wants_all = cache["is_apart"] and source not in cache["open_parts"]
    if not _borrow(source, target, cache["root"] if wants_all else source):
        return None
    commit = str(given.get("revision") or "main")
    with suppress(OSError), open(f"{target}/refs/{commit}") as reference:
        commit = reference.read()
    if "filename" not in given:  # Only a list of its files can show that a snapshot is whole.
        return "cached" if os.path.isfile(f"{target}/trees/{commit}.json") else None
    file = os.path.join(given.get("subfolder") or "", given["filename"])
    if not os.path.isfile(f"{source}/.no_exist/{commit}/{file}"):
        return "cached"
    with suppress(OSError):
        os.makedirs(os.path.dirname(marker := f"{target}/.no_exist/{commit}/{file}"), exist_ok=True)
        open(marker, "a").close()
    return "missing"


def _borrow(source: str, target: str, asked_for: str) -> bool:
    if source not in _borrowed:
        try:
            if os.path.islink(target):
                os.unlink(target)
            if not os.path.isdir(source):
                return False
            os.listdir(asked_for)
            _mirror(source, target)
        except OSError:  # The library then downloads it, as if the person had none.
            _unlink_borrowed(target, source)
            return False
        _borrowed.add(source)
    return True


def _mirror(source: str, target: str, *, copies: bool = False) -> None:
    """Folders are made anew, so that the library can add what the person does not have."""
    import shutil

    os.makedirs(target, exist_ok=True)
    for entry in os.scandir(source):
        path = f"{target}/{entry.name}"
        is_copied = copies or (entry.name in _COPIED and "/snapshots/" not in path)
        if entry.is_dir(follow_symlinks=False):
            if not entry.name.startswith((".", "__pycache__")):  # Dotfiles may be closed.
                _mirror(entry.path, path, copies=is_copied)
        elif is_copied:
            if not os.path.exists(path) or os.path.getmtime(path) < entry.stat().st_mtime:
                shutil.copyfile(entry.path, path)
        elif not entry.name.endswith((".incomplete", ".partial")):
            with suppress(FileExistsError):
                os.symlink(entry.path, path)


def _is_borrowed(path: str, root: str) -> bool:
    return os.path.islink(path) and os.readlink(path).startswith(f"{root}/")


def _is_own_download(repository: str, root: str) -> bool:
    if os.path.islink(repository):
        return False
    walk = os.walk(f"{repository}/snapshots")
    files = [f"{folder}/{name}" for folder, _, names in walk for name in names]
    return bool(files) and not any(_is_borrowed(file, root) for file in files)


def _unlink_borrowed(target: str, source: str) -> None:
    for folder, folders, files in os.walk(target, topdown=False):
        with suppress(OSError):
            for path in (f"{folder}/{name}" for name in (*folders, *files)):
                if _is_borrowed(path, source):
                    os.unlink(path)
            os.rmdir(folder)


_WRAPPERS: "dict[str, dict[str, Callable[..., Any]]]" = {
    "huggingface_hub.file_download": {
        "hf_hub_download": _download,
        "try_to_load_from_cache": _look_up,
    },
    "huggingface_hub._snapshot_download": {"snapshot_download": _download},
    "torch.hub": {"get_dir": _hub_directory},
}

"""Reads a snapshot's pickle. A variable that needs something which is gone costs only itself."""

import importlib
import io
import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pysb_kernel.wire.frames import Buffer
from pysb_kernel.worker import work_folder

# They lie among the variables, under names that no variable has.
MODULES, FILES = "<modules>", "<files>"


class _Gone:
    """Stands in for a class, function or module that is gone, so that the rest can be read."""

    reason = ""

    def __new__(cls, *_: object, **__: object) -> "_Gone":
        return super().__new__(cls)

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    __init__ = __setstate__ = __setitem__ = append = extend = _ignore


class _Unpickler(pickle.Unpickler):
    has_gaps = False

    def find_class(self, module: str, name: str) -> Any:
        if name == "subimport" and module.startswith("cloudpickle"):
            return self._import
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            return self._gone(f"{module}.{name} is gone ({error})")

    def _import(self, name: str) -> Any:
        try:
            return importlib.import_module(name)
        except ImportError as error:
            return self._gone(f"the module {name} is gone ({error})")

    def _gone(self, reason: str) -> type[_Gone]:
        self.has_gaps = True
        return type("Gone", (_Gone,), {"reason": reason})


def load_snapshot(buffers: Sequence[Buffer]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the variables, and the reason for each variable or file that is left out."""
    unpickler = _Unpickler(io.BytesIO(buffers[0]), buffers=buffers[1:])
    found = unpickler.load()
    for name in found.pop(MODULES, ()):
        with suppress(Exception):
            importlib.import_module(name)
    files = found.pop(FILES, {})
    gaps = {name: _gap_in(value) for name, value in found.items()} if unpickler.has_gaps else {}
    skipped = {name: reason for name, reason in gaps.items() if reason}
    whole = {name: value for name, value in found.items() if name not in skipped}
    return whole, skipped | work_folder.restore(files)


def _gap_in(value: object) -> str | None:
    import cloudpickle

    reasons = []

    class Search(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: object) -> int | None:
            kind = part if isinstance(part, type) else type(part)
            if is_gone := issubclass(kind, _Gone):
                reasons.append(getattr(kind, "reason", ""))
            return 0 if is_gone else None

    with suppress(Exception):
        Search(io.BytesIO(), protocol=5, buffer_callback=lambda _: False).dump(value)
    return next(iter(reasons), None)

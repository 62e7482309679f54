"""Imports ipykernel without the parts of its dependencies that only a client needs, to save memory.

A cell that imports one of them gets it whole.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any


def import_ipykernel() -> None:
    if "jupyter_client" in sys.modules:
        return
    client = _without_running("jupyter_client")
    names = vars(client)
    names["protocol_version"] = import_module("jupyter_client._version").protocol_version
    names["write_connection_file"] = _on_first_call(
        "jupyter_client.connect", "write_connection_file"
    )
    stand_ins = {"dateutil.parser": "isoparse", "dateutil.tz": "tzlocal"}
    for module, function in stand_ins.items():
        vars(sys.modules.setdefault(module, ModuleType(module))).setdefault(
            function, _on_first_call(module, function)
        )
    try:
        import_module("jupyter_client.jsonutil")
    except ImportError:
        pass  # This version wants more of dateutil, and is about to get the real one.
    finally:
        for module in stand_ins:
            if sys.modules[module].__spec__ is None:
                del sys.modules[module]
    import_module("ipykernel")


def _without_running(package: str) -> ModuleType:
    """Its modules can be imported. Its `__init__` runs when a name of its own is first wanted."""
    spec: Any = importlib.util.find_spec(package)
    module = sys.modules[package] = importlib.util.module_from_spec(spec)

    def run_and_get(name: str) -> Any:
        if name.startswith("__") and name not in ("__all__", "__version__"):
            raise AttributeError(name)  # Tools look for such names in every module.
        del vars(module)["__getattr__"]
        spec.loader.exec_module(module)
        return getattr(module, name)

    vars(module)["__getattr__"] = run_and_get
    return module


def _on_first_call(module: str, function: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(import_module(module), function)(*args, **kwargs)

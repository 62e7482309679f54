"""Applies the parts of the person's own set-up that a rule has opened, before the next cell."""

import os
import sys
from contextlib import suppress
from typing import Any

from pysb_kernel.wire.frames import Message
from pysb_kernel.worker import package_layer

_FOR_CHILDREN = """\
import sys
from importlib.machinery import PathFinder
try:
    from pysb_kernel.worker import model_caches
except Exception:  # It is another Python.
    pass
else:
    model_caches.install()
others = [folder for folder in sys.path if not __file__.startswith(f"{folder}/sitecustomize")]
if shadowed := PathFinder.find_spec(__name__, others):
    exec(shadowed.loader.get_code(__name__), globals())
"""


class OwnSetup:
    def __init__(self, shell: Any) -> None:
        self.briefing: Message = {}
        self._shell = shell
        self._done: set[str] = set()
        shell.events.register("pre_run_cell", self._before_cell)

    def _before_cell(self, _cell: Any) -> None:
        told = self.briefing
        if not told or self._shell.kernel.outbox.channel is None:
            return
        if "PYSB_MODEL_CACHES" in os.environ:
            self._follow_caches()
        for name in told["matplotlib"]:
            if self._is_new(name) and "matplotlib" in sys.modules:
                _reread_matplotlib(name)
        if told["runs_startup"]:
            if self._is_new("startup"):
                self._run_startup_files(told["startup"])
        elif told["startup"] and "startup" not in self._done and self._is_new("offer"):
            self._shell.kernel.outbox.channel.ask({"op": "startup"})

    def _is_new(self, step: str) -> bool:
        is_new = step not in self._done
        self._done.add(step)
        return is_new

    def _follow_caches(self) -> None:
        from pysb_kernel.worker import model_caches

        with suppress(OSError):
            if self._is_new("caches"):
                model_caches.install()
                packages = package_layer.packages_in(package_layer.own_prefix())
                with open(f"{packages}/sitecustomize.py", "w") as file:  # It is on PYTHONPATH.
                    file.write(_FOR_CHILDREN)
            model_caches.begin_cell()

    def _run_startup_files(self, folder: str) -> None:
        """In IPython's order and manner: an error is shown, and the next file runs."""
        shell, namespace = self._shell, self._shell.user_ns
        before = set(namespace)
        for name in sorted(name for name in os.listdir(folder) if not name.startswith(".")):
            namespace["__file__"] = path = os.path.join(folder, name)
            if name.endswith(".py"):
                shell.safe_execfile(path, namespace, shell_futures=False)
            elif name.endswith(".ipy"):
                shell.safe_execfile_ipy(path)
        namespace.pop("__file__", None)
        shell.user_ns_hidden.update({k: v for k, v in namespace.items() if k not in before})


def _reread_matplotlib(name: str) -> None:
    """It reads both only as it is imported."""
    matplotlib, path = sys.modules["matplotlib"], os.path.expanduser(f"~/.config/matplotlib/{name}")
    if name == "stylelib" and "matplotlib.style" in sys.modules:
        matplotlib.style.reload_library()
    elif name == "matplotlibrc" and os.path.isfile(path) and not os.path.exists(name):
        own = dict(matplotlib.rc_params_from_file(path, use_default_template=False))
        own.pop("backend", None)
        matplotlib.rcParams.update(own)
        matplotlib.rcParamsOrig.update(own)

"""The worker's folder, and an `os.environ` that follows the running cell's profile."""

import os
import random
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from pysb_kernel.wire.frames import Message
from pysb_kernel.worker import home, package_layer, tls_trust, work_folder
from pysb_kernel.worker.own_setup import OwnSetup
from pysb_kernel.worker.pip_relay import PipRelay
from pysb_kernel.worker.withheld import WithheldVariables


class Environment:
    """Only what differs between two profiles changes, so what a cell set for itself stays."""

    def __init__(self, shell: Any, kernel_work: Callable[[], AbstractContextManager[None]]) -> None:
        PipRelay(shell, kernel_work)
        self._shell = shell
        self._own_setup = OwnSetup(shell)
        self._withheld = WithheldVariables(shell)
        self._folder, self._home = "", None
        self._given: Mapping[str, str] = {}
        self._folder_is_open = False

    def settle(self, launch: Message) -> None:
        """A worker that was restored from a machine's snapshot began somewhere else."""
        shell, folder, launched_with = self._shell, launch["folder"], launch["environ"]
        os.chdir(folder)
        self._folder = folder
        shell.starting_dir = folder
        shell.history_manager.dir_hist[:] = [Path(folder)]
        for name, value in launched_with.items():
            os.environ.setdefault(name, value)
        self._given = launched_with
        random.seed()
        package_layer.install()

    def follow(self, briefing: Message) -> None:
        work_folder.follow(briefing)
        self._enter_folder_anew(briefing["folder"])
        self._withheld.names = frozenset(briefing["withheld"])
        if briefing["home"] != self._home:
            self._home = briefing["home"]
            home.install(briefing["home"])
        # In the notebook's own worker, a module in a closed folder is a denial like any file.
        self._open_folder(briefing["folder_is_readable"] or briefing["home"] is not None)
        if notebook := briefing["environ"].get("JPY_SESSION_NAME"):
            self._shell.user_ns.setdefault("__session__", notebook)
        self._set_variables(briefing["environ"])
        self._own_setup.briefing = briefing["own_setup"]

    def _set_variables(self, wanted: Mapping[str, str]) -> None:
        for name in self._given.keys() - wanted.keys():
            os.environ.pop(name, None)
        os.environ.update({k: v for k, v in wanted.items() if self._given.get(k) != v})
        if (bundle := wanted.get("SSL_CERT_FILE")) and bundle != self._given.get("SSL_CERT_FILE"):
            tls_trust.extend_existing(bundle)
        self._given = wanted

    def _enter_folder_anew(self, folder: str) -> None:
        """It may have been moved or replaced, or mounted over an empty one."""
        before, self._folder = self._folder, folder
        with suppress(OSError):
            try:
                here = os.getcwd()
                has_moved = folder != before and Path(here).is_relative_to(before)
                if os.path.samefile(".", here) and not has_moved:
                    return
            except FileNotFoundError:
                here = before
            os.chdir(folder + here[len(before) :] if Path(here).is_relative_to(before) else here)

    def _open_folder(self, is_searched: bool) -> None:
        """Look for modules in the notebook's folder, or stop doing so."""
        if is_searched == self._folder_is_open:
            return
        self._folder_is_open = is_searched
        if is_searched:
            # As IPython does: after the standard library, before installed packages.
            packages = [i for i, path in enumerate(sys.path) if path.endswith("-packages")]
            sys.path.insert(packages[0] if packages else 0, "")
        elif "" in sys.path:
            sys.path.remove("")

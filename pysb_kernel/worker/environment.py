"""The worker's folder, and an `os.environ` that follows the running cell's profile."""

import os
import random
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pysb_kernel.language.violation import Report
from pysb_kernel.wire.frames import Message
from pysb_kernel.worker import package_layer, tls_trust


class Environment:
    """Only what differs between two profiles changes, so what a cell set for itself stays."""

    def __init__(self, shell: Any, report: Report) -> None:
        self._shell, self._report = shell, report
        self._given: Mapping[str, str] = {}
        self._folder_is_open = False

    def settle(self, launch: Message) -> None:
        """A worker that was restored from a machine's snapshot began somewhere else."""
        shell, folder, launched_with = self._shell, launch["folder"], launch["environ"]
        os.chdir(folder)
        shell.starting_dir = folder
        shell.history_manager.dir_hist[:] = [Path(folder)]
        for name, value in launched_with.items():
            os.environ.setdefault(name, value)
        self._given = launched_with
        random.seed()
        package_layer.install()

    def follow(self, briefing: Message) -> None:
        self._enter_folder_anew()
        self._open_folder(briefing["folder_is_readable"])
        self._set_variables(briefing["environ"])

    def _set_variables(self, wanted: Mapping[str, str]) -> None:
        for name in self._given.keys() - wanted.keys():
            os.environ.pop(name, None)
        os.environ.update({k: v for k, v in wanted.items() if self._given.get(k) != v})
        if (bundle := wanted.get("SSL_CERT_FILE")) and bundle != self._given.get("SSL_CERT_FILE"):
            tls_trust.extend_existing(bundle)
        self._given = wanted

    def _enter_folder_anew(self) -> None:
        """A provider may have mounted the real folder over an empty one that the worker is in."""
        with suppress(OSError):
            if not os.path.samefile(".", here := os.getcwd()):
                os.chdir(here)

    def _open_folder(self, is_readable: bool) -> None:
        """Look for modules in the notebook's folder only if that would not be a denial."""
        if is_readable == self._folder_is_open:
            return
        self._folder_is_open = is_readable
        if is_readable:
            # As IPython does: after the standard library, before installed packages.
            packages = [i for i, path in enumerate(sys.path) if path.endswith("-packages")]
            sys.path.insert(packages[0] if packages else 0, "")
        elif "" in sys.path:
            sys.path.remove("")

"""The worker's folder, and an `os.environ` that follows the running cell's profile."""

import os
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Environment:
    """Only what differs between two profiles changes, so what a cell set for itself stays."""

    def __init__(self) -> None:
        self._given: Mapping[str, str] = {}

    def settle(self, shell: Any, folder: str, launched_with: Mapping[str, str]) -> None:
        """A worker that was restored from a machine's snapshot began somewhere else."""
        os.chdir(folder)
        shell.starting_dir = folder
        shell.history_manager.dir_hist[:] = [Path(folder)]
        for name, value in launched_with.items():
            os.environ.setdefault(name, value)
        self._given = launched_with
        random.seed()

    def follow(self, wanted: Mapping[str, str]) -> None:
        for name in self._given.keys() - wanted.keys():
            os.environ.pop(name, None)
        os.environ.update({k: v for k, v in wanted.items() if self._given.get(k) != v})
        self._given = wanted

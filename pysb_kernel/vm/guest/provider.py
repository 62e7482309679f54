"""The provider inside the guest: `landlock`, with a broker that the file service knows."""

import os
from collections.abc import Iterable
from importlib import import_module

from pysb_kernel.vm.protocol import BROKER_SIGN
from pysb_providers.landlock import LandlockProvider


class GuestProvider(LandlockProvider):
    has_devices = False
    _introduced = False

    def reveal(self, worker_pid: int, paths: Iterable[str]) -> None:
        """The broker first calls this before it answers any of the worker's calls."""
        if not self._introduced:
            self._introduced = True
            os.path.lexists(BROKER_SIGN)
            # What the broker would load on first use is better loaded before the snapshot.
            import_module("pysb_kernel.policy.files")
            import_module("pysb_kernel.broker.inet.sockets")

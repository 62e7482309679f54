"""The provider `qemu`."""

import os

from pysb_kernel.vm.handle import VmConfinement
from pysb_providers.provider import Provider
from pysb_providers.qemu.hardware import check_usable


class QemuProvider(Provider):
    name = "qemu"
    handle = VmConfinement

    def check(self) -> None:
        check_usable(self.options, os.environ)

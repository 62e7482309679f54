"""Asks the running kernel for each feature that the floor and the broker need."""

import errno
import os

from pysb_providers.errors import ProviderError
from pysb_providers.linux import landlock, seccomp
from pysb_providers.linux.libc import AT_FDCWD, pidfd_open, syscall

OLDEST_KERNEL = "5.19"

_UPGRADE = f"Use Linux {OLDEST_KERNEL} or later"
_CONTAINER = "in a container, its seccomp profile must allow the call, as Docker's has since 23.0"


def check_kernel() -> None:
    """Raise ProviderError, with the cure, for the first feature that is missing."""
    for feature, probe in (
        ("Landlock", landlock.abi_version),
        ("seccomp user notification with killable waits", seccomp.check_support),
        ("openat2", lambda: os.close(syscall("openat2", AT_FDCWD, b"/", bytes(24), 24))),
        ("pidfd_open", lambda: os.close(pidfd_open(os.getpid()))),
    ):
        try:
            probe()
        except OSError as error:
            raise ProviderError(_explain(feature, error)) from None
    if not os.path.exists(f"/proc/{os.getpid()}/fd"):
        raise ProviderError("Cells cannot be confined without /proc. Mount it.")


def _explain(feature: str, error: OSError) -> str:
    cause = f"Cells cannot be confined: Linux {os.uname().release} refuses {feature}"
    if error.errno == errno.EOPNOTSUPP:
        return f'{cause}, which is switched off. Add "landlock" to the lsm= boot parameter.'
    return f"{cause} ({error.strerror}). {_UPGRADE}; {_CONTAINER}."

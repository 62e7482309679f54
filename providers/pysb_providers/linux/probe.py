"""Asks the running kernel for each feature that the floor and the broker need."""

import errno
import os

from pysb_providers.errors import ProviderError
from pysb_providers.linux import landlock, ptrace, seccomp
from pysb_providers.linux.libc import AT_FDCWD, pidfd_open, syscall

OLDEST_KERNEL = "5.14"

_UPGRADE = f"Use Linux {OLDEST_KERNEL} or later"
_CONTAINER = "in a container, its seccomp profile must allow the call, as Docker's has since 23.0"


def check_kernel() -> None:
    """Raise ProviderError, with the cure, for the first feature that is missing."""
    for feature, probe in (
        ("Landlock", landlock.abi_version),
        ("seccomp user notification", seccomp.waits_killably),
        ("openat2", lambda: os.close(syscall("openat2", AT_FDCWD, b"/", bytes(24), 24))),
        ("pidfd_open", lambda: os.close(pidfd_open(os.getpid()))),
    ):
        try:
            probe()
        except OSError as error:
            raise ProviderError(_explain(feature, error)) from None
    if not os.path.exists(f"/proc/{os.getpid()}/fd"):
        raise ProviderError("Cells cannot be confined without /proc. Mount it.")
    if not seccomp.waits_killably():
        _check_tracing()


def _check_tracing() -> None:
    """Before Linux 5.19 the broker needs ptrace, to keep signals from repeating a call."""
    system = os.uname()
    cause = f"Cells cannot be confined on Linux {system.release}"
    if system.release.startswith("5.13."):  # It has Landlock, but cannot answer with a descriptor.
        raise ProviderError(f"{cause}. {_UPGRADE}.")
    if system.machine != "x86_64":
        raise ProviderError(f"{cause} on {system.machine}. Use Linux 5.19 or later.")
    try:
        ptrace.seize(0)
    except ProcessLookupError:
        pass
    except OSError:
        cure = "Allow it in the container's seccomp profile, or use Linux 5.19 or later"
        raise ProviderError(f"{cause} without ptrace. {cure}.") from None


def _explain(feature: str, error: OSError) -> str:
    cause = f"Cells cannot be confined: Linux {os.uname().release} refuses {feature}"
    if error.errno == errno.EOPNOTSUPP:
        return f'{cause}, which is switched off. Add "landlock" to the lsm= boot parameter.'
    return f"{cause} ({error.strerror}). {_UPGRADE}; {_CONTAINER}."

"""What kind of machine to run: the user's options, and whether KVM is of any use here."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pysb_providers.errors import ProviderError
from pysb_providers.linux.probe import check_kernel
from pysb_providers.qemu.parts import LinuxKernel, find_kernel, find_qemu

KVM_DEVICE = "/dev/kvm"

_ACCELERATORS = ("auto", "kvm", "emulate")
_UNITS = {"": 2**20, "m": 2**20, "g": 2**30, "mib": 2**20, "gib": 2**30, "mb": 10**6, "gb": 10**9}
_USUAL_MEMORY_MIB, _LEAST_MEMORY_MIB = 4096, 512
_USUAL_KVM_CPUS, _MOST_CPUS = 8, 64


class Hardware(NamedTuple):
    qemu: Path
    kernel: LinuxKernel
    kvm: bool
    memory_mib: int
    cpus: int


def choose_hardware(options: Mapping[str, str], environ: Mapping[str, str]) -> list[Hardware]:
    """Return the machines to try, best first. `environ` has the PATH on which to find QEMU."""

    def option(key: str) -> str:
        return options.get(f"qemu.{key}", "").lower()

    qemu, kernel = find_qemu(environ), find_kernel()
    memory = _memory_mib(option("memory"))
    return [
        Hardware(qemu, kernel, kvm, memory, _cpus(option("cpus"), kvm=kvm))
        for kvm in _kvm_choices(option("accelerator") or "auto")
    ]


def check_usable(options: Mapping[str, str], environ: Mapping[str, str]) -> None:
    """Raise ProviderError, with the cure, unless a machine can be run and QEMU confined."""
    choose_hardware(options, environ)
    check_kernel()


def processor() -> list[str]:
    """A guest under KVM has seen the host's processor, and cannot resume on another kind."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return [line for line in first.splitlines() if line.startswith(("model", "flags", "microcode"))]


def note_kvm_failure(folder: Path) -> None:
    """Inside another machine, KVM may open and yet run no guest. Finding that out takes long."""
    (folder / "kvm-failed").write_text(_boot_id())


def kvm_has_failed(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / "kvm-failed").read_text() == _boot_id()
    return False


def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def _kvm_choices(accelerator: str) -> list[bool]:
    if accelerator not in _ACCELERATORS:
        raise _invalid("accelerator", accelerator, f"one of {', '.join(_ACCELERATORS)}")
    if accelerator == "emulate":
        return [False]
    try:
        os.close(os.open(KVM_DEVICE, os.O_RDWR))
    except OSError as error:
        if accelerator == "auto":
            return [False]
        raise ProviderError(
            f"Provider qemu was told to use KVM, but cannot open {KVM_DEVICE}: {error.strerror}. "
            f"Join the group kvm, start the container with --device {KVM_DEVICE}, or set "
            "PYSB_QEMU_ACCELERATOR=emulate."
        ) from None
    return [True, False] if accelerator == "auto" else [True]


def _memory_mib(text: str) -> int:
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20
    if not text:
        # Rounded, since the installed size differs a little from one boot to the next.
        return max(_LEAST_MEMORY_MIB, min(_USUAL_MEMORY_MIB, installed // 512 * 256))
    match = re.fullmatch(r"([0-9]{1,12}) *([a-z]*)", text.replace("_", ""))
    size = int(match[1]) * _UNITS.get(match[2], 0) // 2**20 if match else 0
    if not _LEAST_MEMORY_MIB <= size <= installed:
        wanted = (
            f"a size from {_LEAST_MEMORY_MIB}MiB to this machine's {installed}MiB, such as 2GiB"
        )
        raise _invalid("memory", text, wanted)
    return size


def _cpus(text: str, *, kvm: bool) -> int:
    if not text:
        return min(len(os.sched_getaffinity(0)), _USUAL_KVM_CPUS) if kvm else 1
    if not re.fullmatch(r"[0-9]{1,3}", text) or not 1 <= int(text) <= _MOST_CPUS:
        raise _invalid("cpus", text, f"a whole number from 1 to {_MOST_CPUS}")
    return int(text)


def _invalid(key: str, value: str, wanted: str) -> ProviderError:
    return ProviderError(
        f"Provider qemu cannot use {value[:40]!r} for qemu.{key} (PYSB_QEMU_{key.upper()}). "
        f"Give {wanted}."
    )

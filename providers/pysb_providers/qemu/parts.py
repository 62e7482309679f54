"""Finds the installed packages that a machine is made from: QEMU and a Linux kernel."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pysb_providers.errors import ProviderError

QEMU_PROGRAM = "qemu-system-x86_64"

_DRIVERS = ("virtio_pci", "virtio_console", "fuse")
_OLDEST_KERNEL = [6, 1]
_INSTALL_KERNEL = "On Debian: apt install linux-image-cloud-amd64"
_DECOMPRESSORS = {".xz": "xz", ".zst": "zstd", ".gz": "gzip"}


class LinuxKernel(NamedTuple):
    image: Path
    module_folder: Path

    def modules(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and image of each module that the guest needs, in loading order."""
        for path in self._module_paths():
            yield _module_name(path), _decompressed(self.module_folder / path)

    def _module_paths(self) -> list[str]:
        built_in = {_module_name(path) for path in self._lines("modules.builtin")}
        # A line is "module: dependency ...", to be loaded from right to left.
        chains = [line.replace(":", "").split() for line in self._lines("modules.dep")]
        chain_of = {_module_name(chain[0]): chain for chain in chains}
        needed = [driver for driver in _DRIVERS if driver not in built_in]
        if missing := [driver for driver in needed if driver not in chain_of]:
            raise ProviderError(
                f"Provider qemu cannot use {self.image}: it has no {missing[0]} driver. "
                + _INSTALL_KERNEL
            )
        return list(dict.fromkeys(path for name in needed for path in reversed(chain_of[name])))

    def _lines(self, name: str) -> list[str]:
        return (self.module_folder / name).read_text().splitlines()


def find_qemu(environ: Mapping[str, str]) -> Path:
    if (machine := os.uname().machine) != "x86_64":
        raise ProviderError(
            f"Provider qemu runs x86-64 machines only, and this one is {machine}. "
            "Choose another provider, such as bwrap."
        )
    # A relative entry of PATH would name the notebook's folder.
    folders = [folder for folder in os.get_exec_path(environ) if os.path.isabs(folder)]
    program = shutil.which(QEMU_PROGRAM, path=os.pathsep.join(folders))
    if program is None:
        raise ProviderError(
            f"Provider qemu needs {QEMU_PROGRAM}, which is not on PATH. "
            "On Debian: apt install qemu-system-x86"
        )
    return Path(program).resolve()


def find_kernel(root: Path = Path("/")) -> LinuxKernel:
    """Choose among the kernels installed under `root`: a cloud build first, then the newest."""
    installed = [
        LinuxKernel(image, folder)
        for folder in (root / "lib/modules").glob("*")
        for image in (root / f"boot/vmlinuz-{folder.name}", folder / "vmlinuz")
        if image.exists() and (folder / "modules.dep").exists()
        if _version(folder.name) >= _OLDEST_KERNEL
    ]
    if not installed:
        raise ProviderError(
            f"Provider qemu needs a Linux kernel, 6.1 or later, in {root / 'boot'} with its "
            f"modules in {root / 'lib/modules'}, and found none. {_INSTALL_KERNEL}"
        )
    installed.sort(key=_preference, reverse=True)
    for kernel in installed:
        if os.access(kernel.image, os.R_OK):
            return kernel
    raise ProviderError(
        f"Provider qemu cannot read the kernel {installed[0].image}. "
        f"To mend it: sudo chmod a+r {installed[0].image}"
    )


def _preference(kernel: LinuxKernel) -> tuple[bool, list[int]]:
    return "cloud" in kernel.module_folder.name, _version(kernel.module_folder.name)


def _version(release: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", release)]


def _module_name(path: str) -> str:
    return os.path.basename(path).partition(".")[0].replace("-", "_")


def _decompressed(path: Path) -> bytes:
    if (tool := _DECOMPRESSORS.get(path.suffix)) is None:
        return path.read_bytes()
    if (program := shutil.which(tool, path=os.defpath)) is None:
        raise ProviderError(f"Provider qemu needs the program {tool} to unpack {path}. Install it.")
    return subprocess.run([program, "-dc", path], capture_output=True, check=True).stdout

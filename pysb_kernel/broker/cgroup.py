"""A cgroup for the worker, where the user has been given a part of the cgroup v2 tree.

It counts memory that no process shows, and it brakes growth between two samples. It sets
memory.high and not memory.max, since the kernel's own killer might pick a parked checkpoint.
"""

import os
from collections import Counter
from contextlib import suppress

from pysb_kernel.broker import procfs

MOUNT = "/sys/fs/cgroup"

#: The brake sits this far above the limit, so that a sample sees the limit passed.
_MARGIN_BYTES = 32 * 10**6


def own_folder() -> str | None:
    for line in procfs.read("self/cgroup").decode(errors="replace").splitlines():
        if line.startswith("0::/"):
            return MOUNT + line[3:].rstrip("/")
    return None


def delegated_parent(own: str | None) -> str | None:
    """A cgroup with processes can have no limited child, so the worker's goes beside our own."""
    if own is None or own == MOUNT:
        return None
    parent = os.path.dirname(own)
    try:
        # Root may write anywhere, so for root only the mark that systemd sets counts.
        is_ours = os.stat(parent).st_uid == os.getuid() != 0 or _is_marked(parent)
        has_memory = "memory" in _read(parent, "cgroup.subtree_control").split()
        # Moving out must not lift a limit that the host was given.
        is_free = all(
            _read(own, name).startswith("max")
            for name in ("memory.max", "memory.high", "cpu.max")
            if os.path.exists(f"{own}/{name}")
        )
    except OSError:
        return None
    return parent if is_ours and has_memory and is_free else None


class Cgroup:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._brake = "max"

    @classmethod
    def around(cls, worker: int, name: str) -> "Cgroup | None":
        """Move the worker, before it runs, to a new cgroup. None if there can be none."""
        own = own_folder()
        if own and (parent := delegated_parent(own)):
            with suppress(OSError):
                os.mkdir(folder := f"{parent}/{name}")
                if os.path.exists(f"{own}/pids.max"):  # systemd sets one on every unit.
                    _write(folder, "pids.max", _read(own, "pids.max"))
                _write(folder, "cgroup.procs", str(worker))
                return cls(folder)
        return None

    @staticmethod
    def remove(name: str) -> None:
        if own := own_folder():
            with suppress(OSError):
                os.rmdir(f"{os.path.dirname(own)}/{name}")

    def charged(self) -> int:
        """The bytes that Linux cannot simply drop. Pipes and Unix sockets are under "kernel"."""
        stat = self._stat()
        if "kernel" in stat:
            total = stat["anon"] + stat["sock"] + stat["kernel"]
        else:  # Before Linux 5.18 only the sum has them. The cache may change between two reads.
            before, stat = int(_read(self._folder, "memory.current")), self._stat()
            total = min(before, int(_read(self._folder, "memory.current"))) - stat["file"]
        return max(0, total + stat["shmem"] - stat["slab_reclaimable"])

    def _stat(self) -> Counter[str]:
        lines = (line.split() for line in _read(self._folder, "memory.stat").splitlines())
        return Counter({name: int(value) for name, value in lines})

    def brake_above(self, size: int | None) -> None:
        brake = "max" if size is None else str(size + _MARGIN_BYTES)
        if brake != self._brake:
            _write(self._folder, "memory.high", brake)
            self._brake = brake


def _is_marked(folder: str) -> bool:
    return not {"user.delegate", "trusted.delegate"}.isdisjoint(os.listxattr(folder))


def _read(folder: str, name: str) -> str:
    with open(f"{folder}/{name}", "rb") as file:
        return file.read().decode()


def _write(folder: str, name: str, value: str) -> None:
    with open(f"{folder}/{name}", "wb", buffering=0) as file:
        file.write(value.encode())

"""Tells whether a port of this machine belongs to a Jupyter server or to a kernel."""

import json
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from pysb_kernel.policy import network_hosts as hosts

_MAX_FILE_BYTES = 64 * 1024


def is_jupyter(address: hosts.Address, port: int, environ: Mapping[str, str]) -> bool:
    return is_local(address) and any(port in _ports(path) for path in _descriptions(environ))


def is_local(address: hosts.Address) -> bool:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.bind((str(address), 0))
    except OSError:
        return address.is_loopback or address.is_link_local
    return True


def _descriptions(environ: Mapping[str, str]) -> Iterator[Path]:
    """The files in which servers and kernels say where they listen."""
    home = Path(environ.get("HOME") or Path.home())
    shared = Path(environ.get("XDG_DATA_HOME") or home / ".local/share")
    data = Path(environ.get("JUPYTER_DATA_DIR") or shared / "jupyter")
    with suppress(OSError):
        yield from Path(environ.get("JUPYTER_RUNTIME_DIR") or data / "runtime").glob("*.json")
    # Batch clients keep a connection file elsewhere, and name it on the kernel's command line.
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            words = os.fsdecode(Path("/proc", pid, "cmdline").read_bytes()).split("\0")
            if any("kernel" in word.lower() for word in words):
                named = (word.removeprefix("--f=") for word in words if word.endswith(".json"))
                yield from (Path("/proc", pid, "cwd", name) for name in named)


def _ports(path: Path) -> list[object]:
    try:
        # Any process can name any file, a FIFO or a device too.
        if not path.is_file():
            return []
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            fields = json.loads(file.read(_MAX_FILE_BYTES) or b"{}")
        return [value for key, value in fields.items() if key.endswith("port")]
    except (OSError, ValueError, AttributeError, RecursionError):
        return []

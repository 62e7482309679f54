"""A real kernel behind a real client, for the benchmarks that compare two of them."""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from jupyter_client import KernelManager

OURS, PEER = "pysb", "python3"


class Kernel:
    def __init__(self, name: str, folder: Path, environ: Mapping[str, str]) -> None:
        self.manager = KernelManager(kernel_name=name)
        self.manager.start_kernel(cwd=str(folder), env=os.environ | environ)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=300)

    def run(self, code: str, status: str = "ok") -> dict[str, Any]:
        """Return the reply, once it and all of the cell's output have arrived."""
        msg_id = self.client.execute(code, allow_stdin=False)
        self.wait_until_idle(msg_id)
        reply: dict[str, Any] = self.client.get_shell_msg(timeout=300)
        # A slow start leaves replies to the client's repeated kernel_info requests.
        while reply["parent_header"]["msg_id"] != msg_id:
            reply = self.client.get_shell_msg(timeout=300)
        assert reply["content"]["status"] == status, reply["content"]
        return reply

    def wait_until_idle(self, msg_id: str) -> None:
        while True:
            message = self.client.get_iopub_msg(timeout=300)
            is_idle = message["content"].get("execution_state") == "idle"
            if is_idle and message["parent_header"].get("msg_id") == msg_id:
                return

    def time(self, code: str, status: str = "ok") -> float:
        start = time.perf_counter()
        self.run(code, status)
        return time.perf_counter() - start

    def megabytes(self) -> float:
        """The proportional set size of all its processes."""
        host = psutil.Process(self.manager.provisioner.pid)
        return sum(p.memory_full_info().pss for p in [host, *host.children(recursive=True)]) / 1e6

    def close(self) -> None:
        self.client.stop_channels()
        self.manager.shutdown_kernel()


@contextmanager
def started(name: str, folder: Path, **environ: str) -> Iterator[Kernel]:
    kernel = Kernel(name, folder, environ)
    try:
        yield kernel
    finally:
        kernel.close()


def round_trip(kernel: Kernel) -> float:
    return statistics.median(kernel.time("1+1") for _ in range(50))


def launch_seconds(name: str, folder: Path, **environ: str) -> float:
    """From nothing to the result of `1+1`."""
    start = time.perf_counter()
    with started(name, folder, **environ) as kernel:
        kernel.run("1+1")
        return time.perf_counter() - start


@contextmanager
def scratch(profiles: str = "profiles: {}") -> Iterator[tuple[Path, dict[str, str]]]:
    """A notebook's folder, and variables that keep both kernels out of the user's own files."""
    with tempfile.TemporaryDirectory() as root:
        folder, config = Path(root, "notebook"), Path(root, "profiles.yaml")
        folder.mkdir()
        config.write_text(f"version: 1\n{profiles}\n")
        names = ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME", "IPYTHONDIR")
        yield folder, {name: f"{root}/{name}" for name in names} | {"PYSB_CONFIG": str(config)}

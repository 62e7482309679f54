"""What the kernel says of itself, and its answers when no worker can give one."""

import os
import subprocess
import sys

from pysb_kernel import __version__
from pysb_kernel.jupyter.signing import PROTOCOL_VERSION
from pysb_kernel.session.language_info import LANGUAGE_INFO
from pysb_kernel.wire.frames import Message

HASH_SEED = 0xC70F6907  # ipykernel's, by which the worker names a cell's file
#: No such folder is made. Each worker has its own, and gives it this name.
CELL_FOLDER = f"/tmp/ipykernel_{os.getpid()}"


def kernel_info() -> Message:
    python = LANGUAGE_INFO["version"]
    return {
        "status": "ok",
        "protocol_version": PROTOCOL_VERSION,
        # As with ipykernel, clients read this as the version of IPython.
        "implementation": "pysb-ipython",
        "implementation_version": _ipython_version(),
        "language_info": LANGUAGE_INFO,
        "banner": f"Python {python} (sandboxed), pysb-kernel {__version__}\n",
        "help_links": [{"text": "Python Reference", "url": "https://docs.python.org/3/"}],
        "debugger": True,
        "supported_features": ["kernel subshells", "debugger"],
    }


def debug_info() -> Message:
    """Of a debugger that is off. Each tab asks, so the answer must not load one."""
    return {
        "isStarted": False,
        "hashMethod": "Murmur2",
        "hashSeed": HASH_SEED,
        "tmpFilePrefix": f"{CELL_FOLDER}/",
        "tmpFileSuffix": ".py",
        "breakpoints": [],
        "stoppedThreads": [],
        "richRendering": True,
        "exceptionPaths": ["Python Exceptions"],
        "copyToGlobals": True,
    }


def _ipython_version() -> str:
    """In a process of its own: the host would keep importlib.metadata's 2 MB for its whole life."""
    script = "from importlib.metadata import version; print(version('ipython'))"
    asked = subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)
    return asked.stdout.strip() or "unknown"


def empty_reply(kind: str, request: Message) -> Message:
    if kind == "complete_request":
        cursor = request.get("cursor_pos") or 0
        span = {"cursor_start": cursor, "cursor_end": cursor}
        return {"status": "ok", "matches": [], "metadata": {}, **span}
    if kind == "inspect_request":
        return {"status": "ok", "found": False, "data": {}, "metadata": {}}
    if kind == "history_request":
        return {"status": "ok", "history": []}
    return {"status": "unknown"}

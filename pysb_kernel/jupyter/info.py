"""What the kernel says of itself, and its answers when no worker can give one."""

import functools
from importlib.util import find_spec
from pathlib import Path

from pysb_kernel import __version__
from pysb_kernel.jupyter.signing import PROTOCOL_VERSION
from pysb_kernel.session.language_info import LANGUAGE_INFO
from pysb_kernel.wire.frames import Message


@functools.cache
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
        "debugger": False,
        "supported_features": [],
    }


def _ipython_version() -> str:
    """From its folder's name: importlib.metadata would add a tenth to the host's memory."""
    spec = find_spec("IPython")
    beside = Path(str(spec and spec.origin)).parent.parent.glob("ipython-*.dist-info")
    return next((folder.stem.partition("-")[2] for folder in beside), "unknown")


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

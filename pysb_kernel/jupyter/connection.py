"""The connection file: where the kernel listens, and with which keys."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pysb_kernel.wire.frames import Message

_DEFAULTS = {"ip": "127.0.0.1", "transport": "tcp", "signature_scheme": "hmac-sha256"}
PORTS = ("shell_port", "control_port", "stdin_port", "iopub_port", "hb_port")


@contextmanager
def connection_info(path: Path | None) -> Iterator[Message]:
    """Read the launcher's file. If there is none, write one for as long as the kernel runs."""
    if path and path.exists():
        yield _read(path)
        return
    from jupyter_client.connect import write_connection_file
    from jupyter_core.paths import jupyter_runtime_dir

    if path is None:
        path = Path(jupyter_runtime_dir(), f"kernel-{os.getpid()}.json")
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_connection_file(str(path), key=os.urandom(32).hex().encode())
    print(f"To connect a client, use: --existing {path}", flush=True)
    try:
        yield _read(path)
    finally:
        path.unlink(missing_ok=True)


def _read(path: Path) -> Message:
    try:
        info: Message = _DEFAULTS | json.loads(path.read_bytes())
        if missing := [name for name in ("key", *PORTS) if name not in info]:
            raise ValueError(f"it has no {', '.join(missing)}")
    except (OSError, TypeError, ValueError) as error:
        raise SystemExit(f"{path} cannot be used as a connection file: {error}") from None
    return info

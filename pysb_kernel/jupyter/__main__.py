"""The kernel's entry point. The worker is launched first, and boots while the host imports."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # An interrupt that comes this early has no cell to stop.
    signal.signal(signal.SIGINT, lambda *_: None)
    from pysb_kernel.policy.authority import Authority
    from pysb_kernel.session.launch import start_first_worker

    environ = dict(os.environ)
    authority = Authority(Path.cwd(), environ, hidden=_connection_files(sys.argv[1:]))
    first = start_first_worker(authority, environ)

    from pysb_kernel.jupyter.app import KernelApp

    app = KernelApp.instance()
    app.initialize()
    app.serve(authority, environ, first)


def _connection_files(words: list[str]) -> list[Path]:
    """Whichever way it is spelt, an argument that names a file may be the one with the key."""
    paths = (Path(word.partition("=")[2] if word.startswith("-") else word) for word in words)
    return [path.absolute() for path in paths if path.suffix == ".json" or os.path.isfile(path)]


if __name__ == "__main__":
    main()

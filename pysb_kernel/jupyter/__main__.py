"""The kernel's entry point. The worker is launched first, and boots while the host imports."""

import os
import signal
import sys
from contextlib import closing
from pathlib import Path


def main() -> None:
    # An interrupt that comes this early has no cell to stop.
    signal.signal(signal.SIGINT, lambda *_: None)
    from pysb_kernel.profiles.resolver import ProfileResolver
    from pysb_kernel.session.launch import start_first_worker

    environ, file = dict(os.environ), _connection_file(sys.argv[1:])
    resolver = ProfileResolver(Path.cwd(), environ, hidden=[file] if file else [])
    first = start_first_worker(resolver, environ)

    _import_asyncio_without_tls()
    from pysb_kernel.jupyter.connection import connection_info
    from pysb_kernel.jupyter.sockets import Sockets

    # A client that finds a port closed waits 0.1 to 0.2 s before it tries again.
    with connection_info(file) as info, closing(Sockets(info)) as sockets:
        from pysb_kernel.jupyter.app import serve

        serve(sockets, resolver, environ, first)


def _import_asyncio_without_tls() -> None:
    """It would load `ssl`, a megabyte. Only the gateway needs that, and not through asyncio."""
    if "ssl" not in sys.modules:
        sys.modules["ssl"] = None  # type: ignore[assignment]
        __import__("asyncio")
        del sys.modules["ssl"]


def _connection_file(words: list[str]) -> Path | None:
    """Launchers add options that are meant for ipykernel; only this one is ours."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        option, _, value = word.partition("=")
        if option in ("-f", "--f"):
            return Path(value or following).absolute()
    return None


if __name__ == "__main__":
    main()

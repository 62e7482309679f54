"""The host's life, from its sockets to its last process."""

import asyncio
import os
import signal
from collections.abc import Mapping

from pysb_kernel.jupyter.kernel import Kernel
from pysb_kernel.jupyter.sockets import Sockets
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session.control_socket import ControlSocket
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.launch import Launched

_PARENT_CHECK_SECONDS = 1.0


def serve(
    sockets: Sockets, resolver: ProfileResolver, environ: Mapping[str, str], first: Launched | None
) -> None:
    asyncio.run(_run(sockets, resolver, environ, first))


async def _run(
    sockets: Sockets, resolver: ProfileResolver, environ: Mapping[str, str], first: Launched | None
) -> None:
    loop = asyncio.get_running_loop()
    engine = Engine(resolver, environ, first)
    kernel = Kernel(engine, sockets)
    loop.add_signal_handler(signal.SIGINT, kernel.interrupt)
    loop.add_signal_handler(signal.SIGTERM, kernel.stopped.set)
    watching = asyncio.ensure_future(_watch_parent(kernel))
    try:
        with ControlSocket(engine, environ):
            await kernel.serve()
    finally:
        watching.cancel()
        await engine.close()


async def _watch_parent(kernel: Kernel) -> None:
    """A Jupyter server that dies leaves its kernels running, unless they notice."""
    parent = os.getppid()
    if os.environ.get("JPY_PARENT_PID") and parent != 1:
        while os.getppid() == parent:
            await asyncio.sleep(_PARENT_CHECK_SECONDS)
        kernel.stopped.set()

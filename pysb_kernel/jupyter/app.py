"""Configuration, and the host's life from its sockets to its last process."""

import asyncio
import os
import signal
from collections.abc import Mapping

from jupyter_client.connect import ConnectionFileMixin
from jupyter_core.paths import jupyter_runtime_dir
from traitlets import Integer, default
from traitlets.config import Application

from pysb_kernel.jupyter.kernel import Kernel
from pysb_kernel.jupyter.sockets import Sockets
from pysb_kernel.policy.authority import Authority
from pysb_kernel.session.control_socket import ControlSocket
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.launch import Launched

_PARENT_CHECK_SECONDS = 1.0


class KernelApp(Application, ConnectionFileMixin):
    name = "pysb-kernel"
    description = "Python (sandboxed)"
    aliases = {  # noqa: RUF012
        "f": "KernelApp.connection_file",
        "ip": "KernelApp.ip",
        "transport": "KernelApp.transport",
        "log-level": "Application.log_level",
    }

    parent_pid = Integer(help="Shut down when this process has ended; 0 never does.").tag(
        config=True
    )

    @default("parent_pid")
    def _parent_from_environment(self) -> int:
        return int(os.environ.get("JPY_PARENT_PID") or 0)

    def serve(
        self, authority: Authority, environ: Mapping[str, str], first: Launched | None
    ) -> None:
        is_given = os.path.exists(self.connection_file)
        if is_given:
            self.load_connection_file()
        sockets = Sockets(self)
        if not is_given:
            self._announce()
        try:
            asyncio.run(self._run(sockets, authority, environ, first))
        finally:
            sockets.close()
            if not is_given:
                self.cleanup_connection_file()
                self.cleanup_ipc_files()

    def _announce(self) -> None:
        if not self.connection_file:
            os.makedirs(jupyter_runtime_dir(), mode=0o700, exist_ok=True)
            self.connection_file = os.path.join(jupyter_runtime_dir(), f"kernel-{os.getpid()}.json")
        self.write_connection_file()
        print(f"To connect a client, use: --existing {self.connection_file}", flush=True)

    async def _run(
        self,
        sockets: Sockets,
        authority: Authority,
        environ: Mapping[str, str],
        first: Launched | None,
    ) -> None:
        loop = asyncio.get_running_loop()
        engine = Engine(authority, environ, first)
        kernel = Kernel(engine, sockets, self.log)
        loop.add_signal_handler(signal.SIGINT, engine.interrupt)
        loop.add_signal_handler(signal.SIGTERM, kernel.stopped.set)
        watching = asyncio.ensure_future(self._watch_parent(kernel))
        try:
            with ControlSocket(engine, environ):
                await kernel.serve()
        finally:
            watching.cancel()
            await engine.close()

    async def _watch_parent(self, kernel: Kernel) -> None:
        """A Jupyter server that dies leaves its kernels running, unless they notice."""
        parent = os.getppid()
        if self.parent_pid and parent != 1:
            while os.getppid() == parent:
                await asyncio.sleep(_PARENT_CHECK_SECONDS)
            kernel.stopped.set()

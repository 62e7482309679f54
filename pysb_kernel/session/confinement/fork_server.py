"""The host's handle on a fork server: a process that has done only a worker's imports.

    host -> fork server -> reaper -> broker -> worker

Forking it saves most of a launch. It holds no notebook, no secret and no memory of the host's, and
each worker is confined after the fork, exactly as one that starts cold.
"""

import marshal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from pysb_providers.python_paths import with_user_site

_MAIN = "pysb_kernel.reaper.fork_server"


class ForkServer:
    """It ends when the last process that holds this handle does, forked ones included."""

    def __init__(
        self, command: Sequence[str], environ: Mapping[str, str], modules: Sequence[str]
    ) -> None:
        """`command` ends in `-m MODULE`. `environ` and `modules` are loaded unconfined."""
        self._command, self._environ = tuple(command), with_user_site(dict(environ))
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [*command[:-1], _MAIN, command[-1], *modules],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=self._environ,
                start_new_session=True,
            )

    def fork_reaper(
        self, settings: Mapping[str, Any], settings_fd: int, fds: Sequence[int]
    ) -> bool:
        """Return False if the worker has to start cold. The reaper gets `fds` at their numbers."""
        command, environ, *_ = settings["program"]
        # Python and its libraries read variables as they start, and that is over.
        own = {name: environ.get(name) for name in ("HOME", "TMPDIR")}
        if tuple(command) != self._command or environ != self._environ | own:
            return False
        if sys.getfilesystemencoding() != "utf-8":
            return False  # The broker spells paths in UTF-8, and a worker as its locale does.
        try:
            socket.send_fds(self._socket, [marshal.dumps((settings_fd, list(fds)))], fds)
        except OSError:
            return False
        return True

"""The handle on a runner: a process that does one job at a time, and ends with its owner."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from pysb_kernel.batch.bundle import Bundle
from pysb_kernel.batch.job import Job, Outcome

_EXIT_SECONDS = 10
_ATTEMPTS = 2


class Runner:
    """Both ends are trusted, so they speak pickle. No worker holds either."""

    def __init__(self) -> None:
        self._is_closing = False
        self._start()

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, Ctrl-C reaches it only as the end of this socket.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pysb_kernel.batch.runner_main"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def perform(self, job: Job, files: Bundle | None) -> Outcome:
        for _ in range(_ATTEMPTS):
            try:
                with Connection(os.dup(self._socket.fileno())) as connection:
                    connection.send((job, files))
                    outcome: Outcome = connection.recv()
                    return outcome
            except (EOFError, OSError):
                if self._is_closing:
                    break
                self._reap()
                self._start()
        return Outcome.unfinished("error", "The process that ran it died. Try again with --resume.")

    def abandon(self) -> None:
        """End the running job, from any thread."""
        self._is_closing = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.abandon()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._reap()

    def _reap(self) -> None:
        # Until it is waited for, the runner's number still names its group and no other.
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._socket.close()

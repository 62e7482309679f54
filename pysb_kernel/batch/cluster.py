"""The pool on a Dask cluster. Jobs carry all their files, and Dask repeats a lost worker's."""

import os
import pickle
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from pysb_kernel import __version__
from pysb_kernel.batch.bundle import Bundle
from pysb_kernel.batch.errors import BatchError
from pysb_kernel.batch.job import Order, Outcome
from pysb_kernel.batch.pool import Runners

CONNECT_SECONDS = 15
_KEPT_BUNDLES = 4

# In a Dask worker: each batch's runners, which stay warm from one task to the next.
_RUNNERS: dict[str, Runners] = {}


class ClusterPool:
    def __init__(self, address: str, jobs: int | None) -> None:
        try:
            import distributed
        except ImportError:
            cure = f'{sys.executable} -m pip install "pysb-kernel[dask]"'
            raise BatchError(f"--scheduler needs Dask: {cure}") from None
        self._dask: Any = distributed
        try:
            self._client = self._dask.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise BatchError(f"No Dask scheduler answers at {address}: {error}") from None
        self._jobs = jobs
        self._batch = os.urandom(8).hex()
        self._bundles: dict[str, Any] = {}
        if not self._client.nthreads():
            print("The scheduler has no worker yet. Waiting for one.", file=sys.stderr)

    def perform(self, orders: Iterable[Order]) -> Iterator[tuple[str, Outcome]]:
        names: dict[str, str] = {}
        running = self._dask.as_completed(loop=self._client.loop)

        def finish_one() -> tuple[str, Outcome]:
            future = next(running)
            return names.pop(future.key), self._outcome(future)

        try:
            for name, job, files in orders:
                key = f"pysb-{os.urandom(12).hex()}"
                arguments = (__version__, self._batch, pickle.dumps(job), self._shared(files))
                names[key] = name
                running.add(self._client.submit(_perform, *arguments, key=key))
                while len(names) >= self._room():
                    yield finish_one()
            while names:
                yield finish_one()
        except (CancelledError, OSError, self._dask.client.ClosedClientError) as error:
            raise BatchError(
                f"The Dask scheduler was lost ({type(error).__name__}). Go on with --resume."
            ) from None

    def _room(self) -> int:
        """Asked again and again, since workers come and go."""
        return self._jobs or max(2, 2 * sum(self._client.nthreads().values()))

    def _shared(self, files: Bundle | None) -> Any:
        if files is None:
            return None
        if files.digest not in self._bundles:
            if len(self._bundles) >= _KEPT_BUNDLES:
                del self._bundles[next(iter(self._bundles))]
            # Unlike scattered data, a task's result is made again when its worker is lost.
            key = f"pysb_files-{os.urandom(12).hex()}"
            self._bundles[files.digest] = self._client.submit(bytes, pickle.dumps(files), key=key)
        return self._bundles[files.digest]

    def _outcome(self, future: Any) -> Outcome:
        try:
            outcome: Outcome = future.result()
        except self._dask.KilledWorker:
            return Outcome.unfinished("error", "Each Dask worker that took it died.")
        except CancelledError:
            raise
        except Exception as error:
            if future.status != "error":
                raise
            return Outcome.unfinished("error", f"Its Dask worker failed: {error}")
        return outcome

    def close(self) -> None:
        with suppress(Exception):
            if self._client.status == "running":
                self._client.run(_release, self._batch, on_error="ignore")
        self._client.close()


def _perform(version: str, batch: str, job: bytes, files: bytes | None) -> Outcome:
    if version != __version__:
        raise RuntimeError(f"it has pysb-kernel {__version__}. Install {version} there.")
    runners = _RUNNERS.setdefault(batch, Runners())
    return runners.perform(pickle.loads(job), pickle.loads(files) if files else None)


def _release(batch: str) -> None:
    if runners := _RUNNERS.pop(batch, None):
        runners.close()

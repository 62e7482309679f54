"""What a job needs to be the host of a sandbox."""

import functools
import importlib
import os
import sys
from collections.abc import Mapping
from contextlib import suppress

from pysb_kernel.batch.settings import BatchResolver
from pysb_kernel.policy.profile import Profile
from pysb_kernel.profiles.host import worker_environment
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session.confinement.fork_server import ForkServer
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.launch import WORKER_COMMAND, Launched, start_worker

# Host and worker import these when they first need them, which would be once for every job.
_HOST_MODULES = (
    "nh3",
    "pysb_kernel.session.confinement.client",
    "pysb_kernel.session.confinement.local",
    "pysb_kernel.wire.values",
    "pysb_providers.landlock",
    "pysb_providers.linux.probe",
    "yaml",
)
_WORKER_MODULES = (
    "pysb_kernel.worker.server",
    "pysb_kernel.worker.grading",
    "pysb_kernel.worker.objects",
    "pysb_kernel.wire.values",
    "importlib.resources.readers",
    "IPython.core.application",
    "IPython.core.completerlib",
    "IPython.core.logger",
    "IPython.core.oinspect",
    "IPython.extensions.storemagic",
    "pygments.formatters.terminal256",
    "pygments.lexers.python",
    "sqlite3",
    "stack_data",
    "tornado.queues",
)


def preload() -> None:
    _fork_server()
    for name in _HOST_MODULES:
        importlib.import_module(name)


def open_engine(resolver: BatchResolver) -> Engine:
    return Engine(resolver, dict(os.environ), launcher=_launch)


async def close_engine(engine: Engine) -> None:
    await engine.close()
    if isinstance(engine.resolver, BatchResolver) and engine.resolver.is_staged:
        # It is kept under the name of a folder that is about to go. The row has its denials.
        with suppress(OSError):
            engine.log.path.unlink()


@functools.cache
def _fork_server() -> ForkServer:
    """It runs unconfined, so it has no variable that a profile sets."""
    environ = worker_environment(Profile(""), os.environ)
    if not set(environ.get("PYTHONPATH", "").split(":")) <= {"", *sys.path}:
        del environ["PYTHONPATH"]  # Only the host's own path is kept from cells.
    return ForkServer(WORKER_COMMAND, environ, _WORKER_MODULES)


def _launch(
    resolver: ProfileResolver, environ: Mapping[str, str], profile: Profile, *, private: bool
) -> Launched:
    # The caches that a folder keeps would lead from one notebook to the next.
    return start_worker(
        resolver, environ, profile, private=private, keeps_cache=False, fork_server=_fork_server()
    )

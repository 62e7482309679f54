"""The runner's own process. It forks a host for each job, so that no job leaves anything behind."""

import functools
import gc
import os
import pickle
import pkgutil
import signal
import stat
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

from pysb_kernel.batch import hosting
from pysb_kernel.batch.errors import BadInput
from pysb_kernel.batch.job import Outcome, Scratch
from pysb_kernel.policy.errors import ProfileError


def main() -> None:
    owner = Connection(os.dup(0))
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with suppress(EOFError, ConnectionError):
        while True:
            owner.send_bytes(_answer(owner, owner.recv_bytes()))


def _answer(owner: Connection, request: bytes) -> bytes:
    try:
        job, files = pickle.loads(request)
        # Before the fork, so that each module is imported only once.
        hosting.preload()
        function = pkgutil.resolve_name(job.function)
        with _scratch() as scratch:
            return _perform_in_child(owner, functools.partial(function, job, files, scratch))
    except (ImportError, OSError) as error:
        return pickle.dumps(Outcome.unfinished("error", f"It could not be started: {error}"))


@contextmanager
def _scratch() -> Iterator[Scratch]:
    with (
        tempfile.TemporaryDirectory(prefix="pysb-job-", ignore_cleanup_errors=True) as opened,
        tempfile.TemporaryDirectory(dir=_closed_root()) as closed,
    ):
        yield Scratch(Path(opened).resolve(), Path(closed))


def _closed_root() -> Path:
    """One for all of a user's jobs, so that hiding it hides what the others keep there too."""
    root = Path(tempfile.gettempdir()).resolve() / f"pysb-closed-{os.getuid()}"
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise OSError(f"{root} is not a private folder of yours. Set TMPDIR to another folder.")
    return root


def _perform_in_child(owner: Connection, work: Callable[[], Outcome]) -> bytes:
    reader, writer = Pipe(duplex=False)
    if (pid := os.fork()) == 0:
        try:
            gc.freeze()  # A collection would copy every page that the runner shares with it.
            owner.close()
            reader.close()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            writer.send(_perform(work))
        finally:
            os._exit(0)
    writer.close()
    answer = None
    try:
        if reader not in wait([owner, reader]):
            raise EOFError("the owner has gone")
        with suppress(EOFError, OSError):
            answer = reader.recv_bytes()
    finally:
        reader.close()
        os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    message = f"Its host ended with status {status}. Try again with --resume."
    return answer or pickle.dumps(Outcome.unfinished("error", message))


def _perform(work: Callable[[], Outcome]) -> Outcome:
    try:
        return work()
    except BadInput as problem:
        return Outcome.unfinished("invalid", str(problem))
    except (OSError, ProfileError) as error:
        return Outcome.unfinished("error", str(error))
    except Exception:
        return Outcome.unfinished("error", f"Its host failed.\n{traceback.format_exc()}")


if __name__ == "__main__":
    main()

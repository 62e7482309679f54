"""Writing that a crash, a full disk or another kernel cannot leave half done."""

import contextlib
import fcntl
import os
import stat
import time
from collections.abc import Iterator

LOCK_PATIENCE = 30.0
FOLDER_PATIENCE = 2.0


def write_whole(path: str, *pieces: bytes | bytearray | memoryview, private: bool = False) -> None:
    """Replace the file in one step.

    Unless it is to be `private`, it keeps its permissions, and its owner if we may set it.
    """
    # The name of a profile file keeps a worker that may write this folder away from it.
    temporary = os.path.join(os.path.dirname(path), f".{os.urandom(8).hex()}.py-sandboxes")
    descriptor = os.open(
        temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666
    )
    try:
        with open(descriptor, "wb") as file:
            if not private:
                _copy_permissions(path, descriptor)
            file.writelines(pieces)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise


def _copy_permissions(path: str, descriptor: int) -> None:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        old = os.stat(path)
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
        os.fchown(descriptor, old.st_uid, old.st_gid)


@contextlib.contextmanager
def locked(lock_file: str, folder: str) -> Iterator[None]:
    """Hold `lock_file` against this user's other hosts, and `folder` against other users'."""
    os.makedirs(os.path.dirname(lock_file), mode=0o700, exist_ok=True)
    with contextlib.ExitStack() as stack:
        _lock(stack.enter_context(open(lock_file, "ab")).fileno(), LOCK_PATIENCE)
        # NFS locks no folders, and a worker that may list this one could hold it for ever.
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            _lock(descriptor, FOLDER_PATIENCE)
        yield


def _lock(descriptor: int, patience: float) -> None:
    deadline = time.monotonic() + patience
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise TimeoutError(0, "another program holds the lock") from None
            time.sleep(0.005)

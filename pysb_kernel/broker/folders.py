"""A worker's private folders: where they are, which names in /dev/shm are its own, and clean-up."""

import os
import stat
from contextlib import suppress

from pysb_providers.links import real_path

SHARED_MEMORY = "/dev/shm"

_PREFIX = "pysb-worker-"


def cache_root() -> str:
    """The host's own caches. No cell reaches anything there but its folder's lasting cache."""
    chosen = os.environ.get("XDG_CACHE_HOME", "")
    base = chosen if os.path.isabs(chosen) else os.path.expanduser("~/.cache")
    return real_path(os.path.join(base, "pysb-kernel"))


def lasting_cache(notebook_folder: str) -> str | None:
    """Make the folder that is `~/.cache` to shared workers in this one. None if it cannot be."""
    from hashlib import blake2s

    name = blake2s(os.fsencode(real_path(notebook_folder)), digest_size=12).hexdigest()
    path = os.path.join(cache_root(), "homes", name)
    try:
        os.makedirs(path, mode=0o700, exist_ok=True)
        os.chmod(path, 0o700)
    except OSError:
        return None
    return real_path(path)


class PrivateFolders:
    """HOME is new at each start, so that nothing left in it is ever loaded as start-up code."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.home, self.tmp = f"{root}/home", f"{root}/tmp"
        #: What the paths of every worker's folders begin with.
        self.family = os.path.join(os.path.dirname(root), _PREFIX)
        # A link for each name of ours in /dev/shm, holding its inode. It outlives the broker.
        self._claims = f"{root}/shm"

    @classmethod
    def create(cls, cache: str | None) -> "PrivateFolders":
        chosen = os.environ.get("TMPDIR", "")
        parent = chosen if os.path.isabs(chosen) and os.access(chosen, os.W_OK) else "/tmp"
        folders = cls(os.path.join(real_path(parent), _PREFIX + os.urandom(5).hex()))
        os.mkdir(folders.root, 0o700)
        try:
            for path in (folders.home, folders.tmp, folders._claims):
                os.mkdir(path, 0o700)
            if cache:
                os.symlink(cache, f"{folders.home}/.cache")
        except OSError:
            folders.remove()
            raise
        return folders

    def claim_shared(self, name: str) -> None:
        self.release_shared(name)
        os.symlink(_shared_inode(name), f"{self._claims}/{name}")

    def release_shared(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self._claims}/{name}")

    def owns_shared(self, name: str) -> bool:
        try:
            return os.readlink(f"{self._claims}/{name}") == _shared_inode(name)
        except OSError:
            return False

    def remove(self) -> None:
        """Call it only when no process of the worker's is left."""
        with suppress(OSError):
            for name in filter(self.owns_shared, os.listdir(self._claims)):
                remove_tree(f"{SHARED_MEMORY}/{name}")
        with suppress(OSError):
            remove_tree(self.root)


def _shared_inode(name: str) -> str:
    return str(os.lstat(f"{SHARED_MEMORY}/{name}").st_ino)


def remove_tree(root: str) -> None:
    """Remove a tree of any depth and any modes, by moving each inner folder up to the top."""
    if not stat.S_ISDIR(os.lstat(root).st_mode):
        os.unlink(root)
        return
    os.chmod(root, 0o700)
    pending = [root]
    while pending:
        folder = pending.pop()
        for entry in list(os.scandir(folder)):
            if not entry.is_dir(follow_symlinks=False):
                os.unlink(entry.path)
            elif not _remove_if_empty(entry.path):  # A move may need room on a full disk.
                os.chmod(entry.path, 0o700)
                pending.append(f"{root}/{os.urandom(8).hex()}")
                os.rename(entry.path, pending[-1])
        if folder != root:
            os.rmdir(folder)
    os.rmdir(root)


def _remove_if_empty(folder: str) -> bool:
    with suppress(OSError):
        os.rmdir(folder)
        return True
    return False

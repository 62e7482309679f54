"""Package layers: what `%pip install` has added for one project and one Python environment.

    layer.json        the format's version, the project and the environment
    lock              held while the layer is changed
    served/current/   a prefix, with `bin` and `lib`. The project's workers read `served`.
    previous/         the old prefix, between the two renames that replace it
    draft-*/          a copy that an installer is changing

They lie among the trust records, which no rule opens. Nothing here runs or imports their content.
"""

import fcntl
import json
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO

from pysb_kernel.store.atomic import write_whole
from pysb_kernel.store.places import state_folder
from pysb_providers.links import real_path

VERSION = 1
_MAX_RECORD_BYTES = 100_000


class LayerError(OSError):
    """The layer is as it was. The message says why."""


def python_environment() -> str:
    """A layer holds only what this environment lacks, and builds on the rest."""
    return f"{sys.prefix} ({sys.implementation.cache_tag}{getattr(sys, 'abiflags', '')})"


class Layer:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        #: Landlock holds this folder by its inode, so it is never replaced or removed.
        self.served = f"{folder}/served"
        self.current = f"{self.served}/current"
        self._record, self._previous = f"{folder}/layer.json", f"{folder}/previous"

    @classmethod
    def of(cls, project: str | os.PathLike[str], environ: Mapping[str, str]) -> "Layer":
        from _blake2 import blake2s  # hashlib would load OpenSSL before the worker is launched.

        key = os.fsencode(f"{os.fspath(project)}\0{python_environment()}")
        return cls(f"{_root(environ)}/{blake2s(key, digest_size=12).hexdigest()}")

    @classmethod
    def all(cls, environ: Mapping[str, str]) -> Iterator["Layer"]:
        """Those in which something has been installed."""
        with suppress(FileNotFoundError):
            for name in sorted(os.listdir(root := _root(environ))):
                if os.path.exists((layer := cls(f"{root}/{name}"))._record):
                    yield layer

    def serve(self, *, make: bool) -> str | None:
        """Return the folder for a worker to read. With `make`, a later install shows there."""
        try:
            if make:
                self._make()
            elif not os.path.exists(self._record):
                return None
            self.describe()
            if os.path.isdir(self._previous) and (lock := self.try_lock()):
                lock.close()
        except OSError:
            return None
        return self.served

    def describe(self) -> dict[str, str]:
        """The `project` and its `python`, or nothing if no install has been made."""
        try:
            with open(self._record, "rb") as file:
                record = json.loads(file.read(_MAX_RECORD_BYTES))
            if record["version"] == VERSION:
                return {key: str(record[key]) for key in ("project", "python")}
        except FileNotFoundError:
            return {}
        except (ValueError, LookupError, TypeError, RecursionError):
            pass
        raise LayerError(
            f"{self._record} is damaged or from a later release. "
            "Start anew with: pysb-kernel packages clear"
        )

    def packages(self) -> list[str]:
        """Each as `name==version`, going by the names of folders alone."""
        from glob import escape, glob

        found = glob(f"{escape(self.current)}/lib/*/site-packages/*.dist-info")
        names = (os.path.basename(path).removesuffix(".dist-info") for path in found)
        return sorted((name.replace("-", "==", 1) for name in names), key=str.lower)

    def try_lock(self) -> IO[bytes] | None:
        """Return the held lock, or None if it is taken. Finish what a killed holder left."""
        self._make()
        lock = open(f"{self.folder}/lock", "ab")  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.isdir(self._previous):
                is_replaced = os.path.lexists(self.current)
                os.rename(self._previous, self._draft_name() if is_replaced else self.current)
        except BlockingIOError:
            lock.close()
            return None
        except OSError:
            lock.close()
            raise
        return lock

    # The rest needs the lock.

    def drafts(self) -> list[str]:
        names = os.listdir(self.folder)
        return [f"{self.folder}/{name}" for name in names if name.startswith("draft-")]

    def new_draft(self) -> str:
        os.mkdir(draft := self._draft_name(), 0o700)
        return draft

    def replace(self, prefix: str, project: str) -> None:
        """Put a draft's prefix in place of the current one, which becomes a draft."""
        if not stat.S_ISDIR(os.lstat(prefix).st_mode):
            raise LayerError("The installer left no folder of packages.")
        record = {"version": VERSION, "project": project, "python": python_environment()}
        write_whole(self._record, json.dumps(record, indent=1).encode() + b"\n", private=True)
        # NFS cannot exchange two names, and homes are often there.
        if not os.path.lexists(self.current):
            os.rename(prefix, self.current)
            return
        os.rename(self.current, self._previous)
        try:
            os.rename(prefix, self.current)
        except OSError:
            os.rename(self._previous, self.current)
            raise
        os.rename(self._previous, self._draft_name())

    def clear(self) -> None:
        """Make a draft of the current prefix, for the caller to remove."""
        with suppress(FileNotFoundError):
            os.rename(self.current, self._draft_name())
        with suppress(FileNotFoundError):
            os.unlink(self._record)

    def _make(self) -> None:
        if not os.path.isdir(self.served):
            root = os.path.dirname(self.folder)
            for folder in (os.path.dirname(root), root, self.folder, self.served):
                os.makedirs(folder, mode=0o700, exist_ok=True)

    def _draft_name(self) -> str:
        return f"{self.folder}/draft-{os.urandom(6).hex()}"


def _root(environ: Mapping[str, str]) -> str:
    return os.path.join(real_path(state_folder(environ)), "packages")

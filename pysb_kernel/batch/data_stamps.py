"""Tells whether the files that a notebook may read are still those that it was run with."""

import functools
import hashlib
import math
import os
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pysb_kernel.batch import inputs
from pysb_kernel.batch.settings import BatchSettings
from pysb_kernel.policy.exposure import WRITE
from pysb_kernel.policy.protected import lies_in

MAX_FILES = 100_000  # below one exposed path


class DataStamps:
    """Looks at each exposed path once in a batch. `own` holds the batch's inputs and results."""

    def __init__(self, own: frozenset[str]) -> None:
        self._own = own
        self._digest = functools.cache(self._digest_of)

    def of(self, settings: BatchSettings, started: int) -> str:
        """What has changed in a writable place since `started` is left out, as the batch's work.

        An input that is edited there drops out of the stamp, which changes the stamp too.
        """
        roots = {path for profile in settings.profiles for path in profile.files.exposed}
        stamp = ""
        for root in sorted(roots - self._own):
            is_writable = any(one.files.access(root).level == WRITE for one in settings.profiles)
            inner = frozenset(path for path in roots if lies_in(path, {root}))
            stamp += self._digest(root, inner, started if is_writable else math.inf)
        return hashlib.sha256(stamp.encode()).hexdigest()

    def _digest_of(self, root: str, inner: frozenset[str], before: float) -> str:
        top = Path(root)
        with suppress(OSError):
            found = inputs.walk(top, self._own | inner) if top.is_dir() else [top]
            paths = [*islice(found, MAX_FILES)]
            # Unlike the time of modification, this one is not carried over by `cp -p` or `tar`.
            times = [(str(path), path.stat().st_ctime_ns) for path in paths if path.exists()]
            if len(paths) < MAX_FILES:
                kept = [(path, time) for path, time in times if time < before]
                return hashlib.sha256(ascii(kept).encode()).hexdigest()
        return os.urandom(16).hex()  # What cannot be checked is never current.

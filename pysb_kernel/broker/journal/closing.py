"""Notes how a long cell left each file that it has closed. Any later change is someone else's.

This finds what `writers` cannot: a write from another machine, by a map, or to an unwatched file.
"""

import os
import time
from collections.abc import Callable, Iterable
from itertools import islice

from pysb_kernel.broker.journal.holders import Holders, Identity
from pysb_kernel.broker.paths import Place

_LOOK_SECONDS = 0.4
_FILES_PER_LOOK = 500


class ClosedFiles:
    def __init__(self, holders: Holders, locate: Callable[[Identity], Place]) -> None:
        self._holders, self._locate = holders, locate
        self._left_as: dict[Identity, os.stat_result | None] = {}
        #: One look can miss a descriptor that is on its way to a child, so it takes two.
        self._missed_once: set[Identity] = set()
        self._next_look = time.monotonic() + _LOOK_SECONDS

    def look(self, written: Iterable[Identity]) -> None:
        if time.monotonic() < self._next_look:
            return
        unsure = set(islice((key for key in written if key not in self._left_as), _FILES_PER_LOOK))
        missed = unsure - self._holders.any_of(unsure)
        for identity in missed & self._missed_once:
            with self._locate(identity) as place:
                self._left_as[identity] = None if place.fd is None else place.status()
        self._missed_once, self._next_look = missed, time.monotonic() + _LOOK_SECONDS

    def forget(self, identity: Identity | None) -> None:
        """The worker is at it again."""
        if identity:
            self._left_as.pop(identity, None)
            self._missed_once.discard(identity)

    def to_json(self) -> list[tuple[int, int, int, int]]:
        found = filter(None, self._left_as.values())
        return [(each.st_dev, each.st_ino, each.st_size, each.st_mtime_ns) for each in found]

"""Denials for hidden paths, which the worker asks for after code has found them missing.

Such an open is judged and never performed. It always fails alike, so it tells the worker nothing.
"""

import errno
import os
import stat
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.paths import Paths, Place
from pysb_kernel.broker.rules import Refused, error
from pysb_providers.linux.notify import Call

_MAX_REMEMBERED = 64
_DETAIL = "Closed paths are hidden, so it seemed to be missing"


class Hints:
    def __init__(self, paths: Paths, access: Access, cell: Callable[[], int]) -> None:
        self._paths, self._access, self._cell = paths, access, cell
        self._refused: deque[tuple[int, str]] = deque(maxlen=_MAX_REMEMBERED)

    def note_refused(self, target: str) -> None:
        """A path that this cell has a denial for needs no hint, and nor do the folders above."""
        self._refused.append((self._cell(), f"{target}/"))

    def ask(self, call: Call, path: str, flags: int) -> None:
        with suppress(OSError), self._paths.find(call, path, follow=True) as place:
            action, real_path = _action(place, flags), place.path
            if not self._has_denial(real_path) and (
                refusal := self._access.judge(action, real_path)
            ):
                if refusal.rule:
                    word = self._access.rules.refusal
                    refusal = word("file", action, real_path, refusal.rule, _DETAIL)
                # The code has failed already, so there is no call to hold for a person.
                raise Refused(refusal, errno.ENOENT, final=True)
        raise error(errno.ENOENT)

    def _has_denial(self, path: str) -> bool:
        now = self._cell()
        return any(cell == now and at.startswith(f"{path}/") for cell, at in self._refused)


def _action(place: Place, flags: int) -> str:
    """Raises OSError if no rule would have helped."""
    if place.fd is None and flags & os.O_CREAT:
        place.vacant()
        return "create"
    mode = os.fstat(place.existing()).st_mode
    if place.held_mode is not None or not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
        raise error(errno.ENOENT)
    return "write" if flags & os.O_ACCMODE else "list" if stat.S_ISDIR(mode) else "read"

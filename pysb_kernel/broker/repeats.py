"""Refusals that the host has seen enough of: they are counted here, and fail at once.

Nothing here allows a call. The host collects the counts, which ends this, whenever the cell or
its rules change.
"""

import os
import stat
import time
from typing import TYPE_CHECKING, NamedTuple

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.paths import Paths
from pysb_providers.linux.notify import Call
from pysb_providers.linux.numbers import native

if TYPE_CHECKING:
    from pysb_kernel.policy.denial import Refusal

#: How long an open is refused without being judged again, if the worker does nothing else.
_FRESH_SECONDS = 0.05
#: In these, one name may be treated differently from the next.
_UNEVEN = ("/etc/", "/proc/", "/sys/", "/dev/")


class _Known(NamedTuple):
    number: int
    code: int
    folder: str = ""  # the real one, if this holds for all of its files
    creates: bool = False


class Repeats:
    def __init__(self, paths: Paths, access: Access) -> None:
        self._paths, self._access = paths, access
        self._openat = native().numbers["openat"]
        self._numbers: dict[tuple[str, str], int] = {}
        self._counts: dict[int, int] = {}
        #: Opens that were just refused, by their flags and their path or folder as it was spelled.
        self.recent: dict[tuple[int, str], _Known] = {}
        self._put_aside: tuple[Call | None, dict[tuple[int, str], _Known]] = None, {}
        self._fresh_until = 0.0

    def mute(self, number: int, action: str, target: str) -> None:
        """A target that ends in a slash stands for each name in that folder, but for dotfiles."""
        self._numbers[action, target] = number
        self._counts[number] = 0

    def collect(self, number: int) -> int:
        """Return one count, which is all that a virtual machine may answer, and mute nothing."""
        self._numbers, self.recent, self._put_aside = {}, {}, (None, {})
        return self._counts.pop(number, 0)

    def count(self, call: Call, refusal: "Refusal", code: int) -> bool:
        """Return whether the refusal is muted, and so was counted."""
        if not self._numbers or refusal.notice:
            return False
        folder, _, name = refusal.target.rpartition("/")
        is_plain = refusal.rule is not None and not name.startswith(".")
        number = self._numbers.get((refusal.action, refusal.target))
        if is_of_folder := number is None and is_plain:
            number = self._numbers.get((refusal.action, f"{folder}/"))
        if number is None:
            return False
        self._counts[number] += 1
        if self._put_aside[0] is call:  # A refused call has changed nothing.
            self.recent = self._put_aside[1]
        if call.number == self._openat and (path := self._path_of(call)):
            if not self.recent:
                self._fresh_until = time.monotonic() + _FRESH_SECONDS
            spelled, _, last = path.rpartition("/")
            is_even = is_of_folder and last == name and not refusal.target.startswith(_UNEVEN)
            if is_even and os.path.realpath(spelled) == folder:
                known = _Known(number, code, folder, refusal.action == "create")
                self.recent[call.args[2], f"{spelled}/"] = known
            else:
                self.recent[call.args[2], path] = _Known(number, code)
        return True

    def answer(self, call: Call) -> bool:
        """Fail the call if it is an open like one that was just refused."""
        if time.monotonic() > self._fresh_until:
            self.recent = {}
            return False
        if call.number == self._openat:
            flags, path = call.args[2], self._path_of(call)
            is_file = not path.endswith("/")
            if known := is_file and (self.recent.get((flags, path)) or self._sibling(flags, path)):
                self._counts[known.number] += 1
                call.fail(known.code)
                return True
        self._put_aside, self.recent = (call, self.recent), {}
        return False

    def _sibling(self, flags: int, path: str) -> _Known | None:
        spelled, _, name = path.rpartition("/")
        known = self.recent.get((flags, f"{spelled}/"))
        if known is None or name.startswith("."):
            return None
        real = f"{known.folder}/{name}"
        if real in self._access.policy.rules.exposed or real in self._access.areas.floor:
            return None
        try:
            is_regular = stat.S_ISREG(os.lstat(real).st_mode)
        except OSError as failure:
            return known if known.creates and isinstance(failure, FileNotFoundError) else None
        return known if is_regular and not known.creates else None

    def _path_of(self, call: Call) -> str:
        try:
            return self._paths.absolute(call, call.args[0], call.read_text(call.args[1]))
        except (OSError, ValueError, OverflowError):
            return ""

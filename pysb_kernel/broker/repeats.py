"""Refusals that the host has seen enough of: they are counted here, and fail at once.

Nothing here allows a call. The host collects the counts, which ends this, whenever the cell or
its rules change.
"""

import os
import select
import stat
import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, NamedTuple

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.paths import Paths
from pysb_providers.links import real_path
from pysb_providers.linux.libc import AT_FDCWD
from pysb_providers.linux.notify import Call, Listener
from pysb_providers.linux.numbers import native

if TYPE_CHECKING:
    from pysb_kernel.policy.denial import Refusal

#: How long an open is refused without being judged again, if the worker does nothing else.
_FRESH_SECONDS = 0.05
#: How long the broker's other work may wait for a run of such opens.
_RUN_MILLISECONDS = 2
_NAME_MAX = 255
_HERE = AT_FDCWD % 2**32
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
            if is_even and real_path(spelled) == folder:
                known = _Known(number, code, folder, refusal.action == "create")
                self.recent[call.args[2], f"{spelled}/"] = known
            else:
                self.recent[call.args[2], path] = _Known(number, code)
        return True

    def take(self, listener: Listener) -> Call | None:
        """Receive a call. While they are opens like one that was just refused, fail them."""
        call = listener.receive()
        if call and self.recent:
            if time.monotonic() < self._fresh_until:
                return self._fail_run(call, listener)
            self.recent = {}
        return call

    def _fail_run(self, first: Call, listener: Listener) -> Call | None:
        """Return the call that ends the run, if one does.

        The round trip alone costs several failing opens, so this does as little else as it can.
        Whatever goes wrong here, the call is judged as any other.
        """
        recent, counts, tid, now = self.recent, self._counts, first.tid, time.monotonic
        until = now() + _RUN_MILLISECONDS / 1000
        incoming, ready = select.poll(), [(listener.fd, select.POLLIN)]
        incoming.register(*ready[0])
        call: Call | None = first
        with ExitStack() as files, suppress(OSError, ValueError, OverflowError):
            files.callback(os.close, memory := os.open(f"/proc/{tid}/mem", os.O_RDONLY))
            files.callback(os.close, cwd := os.open(f"/proc/{tid}/cwd", os.O_PATH | os.O_NOFOLLOW))
            while call and call.number == self._openat:
                folder_fd, address, flags, _, _, _ = call.args
                text, ended, _ = os.pread(memory, 256, address).partition(b"\0")
                if not ended or call.tid != tid or folder_fd & 0xFFFFFFFF != _HERE:
                    path = self._path_of(call)
                elif text[:1] == b"/":
                    path = text.decode()
                else:
                    path = f"{os.readlink('', dir_fd=cwd)}/{text.decode()}"
                is_file = path[-1:] not in "/"
                known = is_file and (recent.get((flags, path)) or self._sibling(flags, path))
                if not known:
                    break
                counts[known.number] += 1
                call.fail(known.code)
                if now() > until or incoming.poll(_RUN_MILLISECONDS) != ready:
                    return None
                call = listener.receive()
        self._put_aside, self.recent = (call, recent), {}
        return call

    def _sibling(self, flags: int, path: str) -> _Known | None:
        spelled, _, name = path.rpartition("/")
        known = self.recent.get((flags, f"{spelled}/"))
        if known is None or name.startswith("."):
            return None
        real = f"{known.folder}/{name}"
        if real in self._access.policy.rules.exposed or real in self._access.areas.floor:
            return None
        if known.creates:  # This spares the exception that `lstat` would raise.
            is_vacant = not os.access(real, os.F_OK, follow_symlinks=False)
            return known if is_vacant and len(name.encode()) <= _NAME_MAX else None
        if not stat.S_ISREG(os.lstat(real).st_mode):
            return None
        return self.recent.setdefault((flags, path), known)

    def _path_of(self, call: Call) -> str:
        try:
            return self._paths.absolute(call, call.args[0], call.read_text(call.args[1]))
        except (OSError, ValueError, OverflowError):
            return ""

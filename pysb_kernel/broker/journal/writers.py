"""Notices another program's write to a file that the worker has written, however soon it comes.

inotify does not say who wrote. But the broker makes each of the worker's opens for writing, so it
knows how many closes are due. A write after the last, or a close too many, is someone else's.
Events that Linux merges or drops leave that count too high, and so blame nobody.
"""

import fcntl
import os
import struct
import termios
from collections.abc import Callable, Collection, Container
from contextlib import suppress

from pysb_kernel.broker.journal.holders import Identity, open_leased
from pysb_providers.linux.libc import syscall

#: All of a person's programs share one allowance of watches, which may be as low as 8,192.
MAX_WATCHED = 2000

_MODIFY, _CLOSE_WRITE, _CLOSE_NOWRITE, _OPEN, _IGNORED = 0x2, 0x8, 0x10, 0x20, 0x8000
_EVENTS = _MODIFY | _CLOSE_WRITE | _CLOSE_NOWRITE | _OPEN


class _Watch:
    def __init__(self, identity: Identity, number: int) -> None:
        self.identity, self.number = identity, number
        #: The worker's opens for writing that may not have ended, and the closes still due.
        self.opens = self.due = 0
        #: The opens that were not the worker's for writing, and are not known to have only read.
        self.others = 0
        #: The opens that began while no close was due, and have not ended.
        self.visits = 0
        self.is_written = self.is_shared = False

    def shows_a_stranger(self, event: int) -> bool:
        if event == _IGNORED:  # It is gone, and the next file may get its inode number.
            return True
        if event == _MODIFY:
            self.is_written = True
            return not self.due
        self.others = max(self.others + (event == _OPEN) - (event == _CLOSE_NOWRITE), 0)
        if self.due:
            self.due -= event == _CLOSE_WRITE
        elif event == _OPEN:
            self.visits += 1
        elif self.visits:  # SQLite opens a file for writing even to read it.
            self.visits -= 1
        else:
            return event == _CLOSE_WRITE and self.is_written
        return False


class OtherWriters:
    def __init__(self, on_verdict: Callable[[Identity, bool], None]) -> None:
        """`on_verdict` is told when a file gains another program's work, or loses it."""
        self._on_verdict = on_verdict
        self._inotify = -1
        self._files: dict[Identity, _Watch] = {}
        self._numbers: dict[int, _Watch] = {}

    def __contains__(self, identity: object) -> bool:
        return identity in self._files

    def watch(self, identity: Identity, fd: int, *, is_open: bool) -> None:
        """The worker must have no way to write it, other than `fd` if that `is_open`."""
        if len(self._files) >= MAX_WATCHED:
            return
        with suppress(OSError):
            if self._inotify < 0:  # It is never closed, which takes milliseconds.
                self._inotify = syscall("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
            number = syscall("inotify_add_watch", self._inotify, b"/proc/self/fd/%d" % fd, _EVENTS)
            watch = self._files[identity] = self._numbers[number] = _Watch(identity, number)
            watch.opens = watch.due = int(is_open)

    def watch_if_closed(self, identity: Identity, handle: str) -> None:
        """For a file from a private folder, where the worker may have opened it unseen."""
        if len(self._files) < MAX_WATCHED:
            with suppress(OSError), open_leased(handle) as file:
                self.watch(identity, file.fileno(), is_open=False)

    def forget(self, identity: Identity) -> None:
        if watch := self._files.pop(identity, None):
            del self._numbers[watch.number]
            with suppress(OSError):  # It has gone with its file.
                syscall("inotify_rm_watch", self._inotify, watch.number)

    def look(self) -> None:
        for identity in self._read():
            self._on_verdict(identity, True)

    def note_own(self, identity: Identity, *, opens: bool, empties: bool) -> None:
        """The broker has acted on a watched file, straight after a `look`."""
        watch = self._files[identity]
        watch.due += 1
        self.look()
        watch.due = max(watch.due - 1, 0) + opens
        watch.opens += opens
        watch.others = max(watch.others - opens, 0)
        if empties and watch.is_shared:
            watch.is_shared = False
            self._on_verdict(identity, False)

    def note_reopened(self, status: os.stat_result) -> None:
        """The broker has opened a file again, in place of a descriptor that is still open."""
        if watch := self._files.get((status.st_dev, status.st_ino)):
            watch.due += 1
            watch.opens += 1

    def note_undo(self) -> None:
        """The host may have written any of them, and Linux may have merged its opens."""
        self.look()
        for watch in self._files.values():
            watch.others += 1

    def end_step(
        self, held: Container[Identity], open_among: Callable[[Collection[Identity]], set[Identity]]
    ) -> set[Identity]:
        """Return the files that have another program's work."""
        self._read()
        watches = list(self._files.values())
        closed = [w.identity for w in watches if w.is_written and not w.due and w.identity in held]
        shared = open_among(closed) | {watch.identity for watch in watches if watch.is_shared}
        for watch in watches:
            if watch.due and not (watch.others or watch.is_shared):
                watch.opens = watch.due  # Else each earlier open would hide a stranger's close.
            watch.due, watch.visits = watch.opens, 0  # Some of the closes may have been others'.
            watch.is_written = watch.is_shared = False
        return shared

    def keep_only(self, held: Collection[Identity]) -> None:
        for identity in self._files.keys() - held:
            self.forget(identity)

    def _read(self) -> list[Identity]:
        """Take the events that are waiting, and no later ones. Return the files newly shared."""
        found = []
        if self._files:
            (size,) = struct.unpack("i", fcntl.ioctl(self._inotify, termios.FIONREAD, bytes(4)))
            events = os.read(self._inotify, size) if size else b""
            for number, event in struct.iter_unpack("iI8x", events):
                watch = self._numbers.get(number)
                if watch and watch.shows_a_stranger(event) and not watch.is_shared:
                    watch.is_shared = True
                    found.append(watch.identity)
        return found

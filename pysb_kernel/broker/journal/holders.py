"""Finds the files that processes can write with no call to the broker: by a descriptor or a map."""

import fcntl
import os
import re
import signal
import stat
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack, suppress
from typing import BinaryIO

from pysb_kernel.broker import procfs
from pysb_kernel.broker.paths import Place

Identity = tuple[int, int]

_SHARED_MAP = re.compile(rb"s \S+ \S+ (\d+) +(/.*)")


class Holders:
    def __init__(
        self, pids: Callable[[], Iterable[int]], locate: Callable[[Identity], Place]
    ) -> None:
        self._pids, self._locate = pids, locate
        #: For each process at the last look: how far it had run, and what it held.
        self._seen: dict[int, tuple[object, dict[Identity, str]]] = {}
        #: The files that a process has held, and may have written, between the last two looks.
        self.in_use: set[Identity] = set()

    def look(self, candidates: Collection[Identity]) -> dict[Identity, str]:
        """Return those that are still held, each with the path that Linux gives for it."""
        before, self._seen = self._seen, {}
        earlier = dict(before)
        found: dict[Identity, str] = {}
        for pid in {*self._pids(), os.getpid()} if candidates else ():
            progress = _progress(pid)
            if progress and pid in before and before[pid][0] == progress:
                self._seen[pid] = before.pop(pid)
            else:
                self._seen[pid] = progress, self._held_by(pid, candidates)
                found |= self._seen[pid][1]
        self.in_use = {identity for _, held in before.values() for identity in held}
        for pid, (_, held) in self._seen.items():
            if others := held.keys() - found.keys():  # They may have been renamed since.
                found |= self._held_by(pid, others)
        for pid, (_, held) in earlier.items():
            if held.keys() - found.keys() and _is_ending(pid):
                _, still = self._seen.get(pid, (None, {}))
                self._seen[pid], found = (None, held | still), held | found
        return found

    def any_of(self, candidates: Collection[Identity]) -> set[Identity]:
        """Those that are held now. It is no look, so `in_use` stays as it is."""
        pids = {*self._pids(), os.getpid()} if candidates else ()
        return {identity for pid in pids for identity in self._held_by(pid, candidates)}

    def open_among(self, candidates: Collection[Identity]) -> set[Identity]:
        """Those that are held by a descriptor. A map is known less surely, by its inode alone."""
        pids = {*self._pids(), os.getpid()} if candidates else ()
        return {key for pid in pids for key in _opened_by(procfs.live_thread(pid), candidates)}

    def _held_by(self, pid: int, candidates: Collection[Identity]) -> dict[Identity, str]:
        held = _opened_by(tid := procfs.live_thread(pid), candidates)
        if len(held) < len(candidates) and pid != os.getpid():
            # On btrfs and overlayfs, a map names another device than `stat` does.
            maps = _mapped_by(tid, {inode for _, inode in candidates})
            for identity in candidates if maps else ():
                if identity[1] in maps:
                    held.setdefault(identity, os.fsdecode(maps[identity[1]]))
            # /proc counts the descriptors that wait in a socket, but does not name their files.
            for identity in set(candidates).difference(held) if _has_unreceived(tid) else ():
                with self._locate(identity) as place:
                    if place.fd is not None and _may_have_writer(place):
                        held[identity] = place.path
        return held


def open_leased(handle: str) -> BinaryIO:
    """Linux gives the lease only if nobody can write the file, and else this raises OSError."""
    with ExitStack() as unless_leased:
        file = unless_leased.enter_context(open(handle, "rb"))
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # SIGIO would end the broker.
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        unless_leased.pop_all()
        return file


def _may_have_writer(place: Place) -> bool:
    with suppress(OSError), open_leased(place.handle):
        return False
    return True


def _has_unreceived(tid: int) -> bool:
    numbers = procfs.numbered(f"{tid}/fd")
    sockets = (fd for fd in numbers if procfs.link(f"{tid}/fd/{fd}").startswith("socket:"))
    return any(procfs.fields(f"{tid}/fdinfo/{fd}").get("scm_fds", "0") != "0" for fd in sockets)


def _progress(pid: int) -> object:
    """It stays the same for as long as a process is parked. None for one that can run."""
    status = procfs.fields(f"{pid}/status")
    switches = status.get("voluntary_ctxt_switches"), status.get("nonvoluntary_ctxt_switches")
    return switches if status.get("State", "").startswith("T") else None


def _is_ending(pid: int) -> bool:
    """While Linux frees its memory, /proc hides its files. They are closed only after that."""
    status = procfs.stat(pid)
    return status is not None and not status.is_dead and not status.resident


def _opened_by(tid: int, candidates: Collection[Identity]) -> dict[Identity, str]:
    held = {}
    for fd in procfs.numbered(f"{tid}/fd"):
        link = f"/proc/{tid}/fd/{fd}"
        with suppress(OSError):
            if os.lstat(link).st_mode & stat.S_IWUSR:  # The link's mode says how it is open.
                status = os.stat(link)
                if (status.st_dev, status.st_ino) in candidates:
                    held[status.st_dev, status.st_ino] = os.readlink(link)
    return held


def _mapped_by(tid: int, inodes: Collection[int]) -> dict[int, bytes]:
    """A map of a file that was opened only for reading can never write, so it is left out."""
    mapped, text = {}, procfs.read(f"{tid}/maps")
    for match in _SHARED_MAP.finditer(text):
        if (inode := int(match[1])) in inodes and inode not in mapped:
            span = text[text.rfind(b"\n", 0, match.start()) + 1 : match.start()].split()[0]
            name = "-".join(f"{int(address, 16):x}" for address in span.split(b"-"))
            with suppress(OSError):  # In doubt, it can write.
                if not os.lstat(f"/proc/{tid}/map_files/{name}").st_mode & stat.S_IWUSR:
                    continue
            mapped[inode] = match[2]
    return mapped

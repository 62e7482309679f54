"""Keeps what the worker's own `stat` finds in step with the host's files and with its rules."""

import errno
import os
import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress

from pysb_kernel.broker import procfs
from pysb_kernel.broker.home import Home
from pysb_kernel.broker.loop import Loop
from pysb_kernel.broker.paths import Place, process_in
from pysb_kernel.broker.rules import error
from pysb_providers.errors import ProviderError
from pysb_providers.floor import device_paths
from pysb_providers.links import links_on_the_way, real_path, shape_of
from pysb_providers.linux import mounts
from pysb_providers.provider import Provider

#: How many paths that were allowed once, or links that were followed, stay visible.
MAX_PASSING = 64

_LOOK_SECONDS = 0.2
_KEPT_FLAGS = os.O_ACCMODE | os.O_NONBLOCK | os.O_DIRECTORY | os.O_NOATIME | os.O_TRUNC


class VisiblePaths:
    """It decides nothing: the broker judges every access, visible or not."""

    def __init__(
        self, loop: Loop, provider: Provider, worker: int, home: Home, wants_hiding: bool
    ) -> None:
        self.hides, self.home = provider.hides, home
        self.has_own_mounts = not os.path.samefile(f"/proc/{worker}/ns/mnt", "/proc/self/ns/mnt")
        self._loop, self._provider, self._worker = loop, provider, worker
        self._exposed: frozenset[str] = frozenset()
        #: The `devices` rules, for the next `grant`.
        self.devices: Collection[str] = ()
        self._named: Collection[str] = ()
        self._granted: frozenset[str] = frozenset()
        self._passing: deque[str] = deque(maxlen=MAX_PASSING)
        self._wants_hiding, self._whole = wants_hiding, not wants_hiding
        self._root = os.open(f"/proc/{worker}/root", os.O_PATH)
        loop.call_later(_LOOK_SECONDS, self._look_again)

    def grant(self, exposed: Collection[str], named: Collection[str]) -> None:
        """`named`: paths as profile files spell them, of which some lead to the `exposed`."""
        self._exposed = self._granted = granted = frozenset(exposed)
        self._named = named
        self.home.share(granted, named)
        if self.hides:
            aliases = [path for path in set(named) - granted if real_path(path) in granted]
            self._granted |= links_on_the_way(aliases) | device_paths(self.devices)
        # The new rules are in force whatever happens here. `update` reports a failure.
        with suppress(ProviderError, OSError):
            self.update(self._whole)

    def update(self, whole: bool, home: str = "") -> None:
        """Forget what was shown in passing. With `whole`, hide nothing."""
        if home:
            self.home.follow(home)
            self.home.share(self._exposed, self._named)
        self._whole = whole or not self._wants_hiding
        self._passing.clear()
        self._reveal()

    def allow_once(self, path: str) -> None:
        if self.hides and not self._whole and path not in self._passing:
            self._passing.append(path)
            self._follow_host()

    def notice(self, path: str) -> None:
        """The file at this path may be new or gone. Those below a mount follow by themselves."""
        self.home.notice(path)
        is_mounted = self.hides and (path in self._granted or path in self._passing)
        # Following looks at every grant, which is too much for each open.
        if is_mounted and shape_of(path) != shape_of(f".{path}", self._root):
            self._follow_host()

    def may_lack_links(self, path: str, real: str) -> bool:
        return self.hides and not self._whole and os.path.normpath(path) != real

    def show_links_in(self, path: str) -> None:
        """An allowed file was named by this path, so the symlinks in it must be there too."""
        if missing := [link for link in links_on_the_way([path]) if not self._has(link)]:
            self._passing.extend(missing)
            self._follow_host()

    def open(self, place: Place, flags: int) -> int:
        """Open a folder or a process's file as the worker sees it.

        From a folder of the host's, ".." would lead out; and its /proc has other numbers.
        """
        path = f".{_as_numbered_inside(place.path)}"
        try:
            return mounts.open_below(self._root, path, flags & _KEPT_FLAGS, mounts.NO_SYMLINKS)
        except FileNotFoundError:
            self._follow_host()
            return mounts.open_below(self._root, path, flags & _KEPT_FLAGS, mounts.NO_SYMLINKS)

    def _has(self, path: str) -> bool:
        return os.access(f".{path}", os.F_OK, dir_fd=self._root, follow_symlinks=False)

    def _reveal(self) -> None:
        paths = ["/"] if self._whole else []
        self._provider.reveal(self._worker, [*paths, *self._granted, *self._passing])

    def _follow_host(self) -> None:
        with suppress(ProviderError, OSError):  # An allowed call works without it.
            self._reveal()

    def _look_again(self) -> None:
        """Another program may make or replace a file while a cell runs."""
        started = time.thread_time()
        if self.hides:
            self._follow_host()
        if self.home.real:
            self.home.follow(self.home.real)
        cost = time.thread_time() - started
        self._loop.call_later(
            max(_LOOK_SECONDS, 1000 * cost if self.home.real else 100 * cost), self._look_again
        )


def _as_numbered_inside(path: str) -> str:
    if not process_in(path):
        return path
    names = path.split("/")
    for index in (2, 4) if names[3:4] == ["task"] and len(names) > 4 else (2,):
        numbers = procfs.fields(f"{names[index]}/status").get("NSpid", "").split()
        if not numbers:
            raise error(errno.ENOENT)
        names[index] = numbers[-1]
    return "/".join(names)

"""Decides on a real path: first by the floor and the private folders, then by the profile."""

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from pysb_kernel.broker.folders import SHARED_MEMORY, PrivateFolders
from pysb_kernel.broker.paths import process_in
from pysb_kernel.broker.probes import is_harmless_probe
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.rules import Refused, Rules, error
from pysb_kernel.broker.visible_paths import VisiblePaths
from pysb_providers.floor import Floor
from pysb_providers.links import with_parents
from pysb_providers.linux.notify import Call

if TYPE_CHECKING:
    from pysb_kernel.policy.denial import Refusal

#: The broker opens these with its own rights, so `mem`, `pagemap` and their kin are not here.
_OWN_PROCESS_FILES = frozenset(
    """auxv cgroup children cmdline comm cpuset environ fd fdinfo io limits loginuid maps mountinfo
    mounts numa_maps oom_score oom_score_adj sched schedstat smaps smaps_rollup stat statm status
    task""".split()  # noqa: SIM905
)
_MAX_REMEMBERED = 2048
_CGROUP_SIZES = ("cpu.", "cpuset.", "memory.", "pids.", "cgroup.controllers")


class Trees:
    """Real paths, each with all that lies below it."""

    def __init__(self, roots: Iterable[str]) -> None:
        self._prefixes = tuple(f"{root}/" for root in roots)

    def __contains__(self, path: str) -> bool:
        return f"{path}/".startswith(self._prefixes)


class _Memo(dict[str, bool | None]):
    def __init__(self, compute: Callable[[str], bool | None]) -> None:
        self._compute = compute

    def __missing__(self, key: str) -> bool | None:
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        self[key] = value = self._compute(key)
        return value


class Access:
    def __init__(
        self,
        floor: Floor,
        folders: PrivateFolders,
        cache_root: str,
        processes: Processes,
        visible: VisiblePaths,
    ) -> None:
        self.visible = visible
        #: What Landlock lets the worker read and list by itself.
        self.floor = Trees(floor.readable + floor.private[1:])
        self.runnable = Trees(floor.readable + floor.private)
        #: The dotfiles and notebooks that the worker made, and so may go on using.
        self.created: set[str] = set()
        self._private = Trees(floor.private)
        self._served = Trees(floor.served)
        self._listable = frozenset(floor.listable)
        self._closed = (folders.family, f"{cache_root}/")
        self._fixed = {path for own in (*floor.private, cache_root) for path in with_parents(own)}
        self._folders, self._processes = folders, processes
        #: For a folder in which every name without a leading dot may be read: is it in the floor?
        #: For any other, None.
        self.open_folders = _Memo(self._classify)

    @property
    def rules(self) -> Rules:
        return self._rules

    @rules.setter
    def rules(self, rules: Rules) -> None:
        self._rules, self._exposed = rules, frozenset(rules.exposed)
        self.open_folders.clear()

    def require(self, call: Call, action: str, path: str) -> None:
        """Raise unless the call may do this. `action` is one of `policy.files.ACTIONS`."""
        refusal = self.judge(action, path)
        if refusal and (refusal.action, refusal.target) not in call.waived:
            raise Refused(refusal)

    def require_move(self, source: str, destination: str) -> None:
        """Judge what a rename carries along. After EXDEV, programs copy instead."""
        leaves, arrives = self.is_private(source), self._will_be_private(destination)
        if leaves and arrives:
            return
        judge_move = self.rules.files.judge_move
        if refusal := judge_move(source, destination, exempt=leaves, to_private=arrives):
            raise Refused(refusal, final=True)
        # In the private folders any socket can be reached, and any file written.
        if leaves != arrives and _holds_socket_or_second_name(source):
            raise error(errno.EXDEV)

    def is_exposed(self, path: str) -> bool:
        """Whether a rule, and not the floor, lets the cell read this."""
        return self._may_be_exposed(path) and self.rules.files.judge("read", path) is None

    def allows(self, action: str, path: str) -> bool:
        try:
            return self.judge(action, path) is None
        except OSError:
            return False

    def judge(self, action: str, path: str) -> "Refusal | None":
        """Raises OSError for a refusal that is not worth showing."""
        reading = action in ("read", "list")
        if action in ("delete", "rename") and path in self._fixed:
            return self._never(action, path, "the sandbox's own folders depend on it")
        if path == self.visible.home.private and self.visible.home.real:
            raise error(
                errno.EACCES
            )  # It was reached by a descriptor, and holds the person's names.
        if path in self._private:
            return None
        if f"{path}/".startswith(self._closed):
            return self._never(action, path, "it belongs to the host or to another worker")
        if reading and (path in self.floor or (action == "list" and path in self._listable)):
            return None
        if path.startswith(("/proc/", "/sys/", "/dev/")):
            if pid := process_in(path):
                return self._judge_process_file(action, path, pid)
            if (reading and self._is_kernel_fact(path)) or self._is_shared_memory(action, path):
                return None
        if is_harmless_probe(action, path) and not self._may_be_exposed(path):
            raise error(errno.EACCES)
        refusal = self.rules.files.judge(action, path)
        if refusal and is_harmless_probe(action, path):
            raise error(errno.EACCES)
        return refusal

    def require_same_side(self, source: str, destination: str) -> None:
        """A second name in a private folder would keep a file writable under every profile."""
        if self.is_private(source) != self._will_be_private(destination):
            raise error(errno.EXDEV)

    def _will_be_private(self, path: str) -> bool:
        return self._is_shared_memory("create", path) or self.is_private(path)

    def is_private(self, path: str) -> bool:
        name = _shared_name(path)
        return path in self._private or (bool(name) and self._folders.owns_shared(name))

    def note_created(self, path: str) -> None:
        self.visible.notice(path)
        parent, name = os.path.split(path)
        if parent == SHARED_MEMORY:
            self._folders.claim_shared(name)
        elif (
            name.startswith(".") or name.lower().endswith(".ipynb")
        ) and path not in self._private:
            self.created.add(path)

    def note_removed(self, path: str) -> None:
        self.visible.notice(path)
        parent, name = os.path.split(path)
        if parent == SHARED_MEMORY:
            self._folders.release_shared(name)
        self.created.discard(path)

    def note_folder_moved(self, source: str, path: str) -> None:
        """All that a moved folder holds was the worker's to change, and stays so."""
        if not os.path.lexists(source):
            self.created -= {made for made in self.created if made.startswith(f"{source}/")}
        if path not in self._private:
            with suppress(OSError):
                for inner, _ in _walk(path):
                    self.note_created(inner)

    def _classify(self, folder: str) -> bool | None:
        if folder != os.path.normpath(folder) or folder.startswith("//"):
            return None
        if folder in self.floor:
            return True
        inside = f"{folder}/"
        is_special = inside.startswith((*self._closed, "/proc/", "/sys/", "/dev/", "/etc/"))
        if is_special or folder in self._fixed or "/." in folder:
            return None
        is_open = self._may_be_exposed(folder) and self.rules.files.reads_all_in(folder)
        return False if is_open else None

    def _may_be_exposed(self, path: str) -> bool:
        """A quick test that spares loading the policy."""
        return not self._exposed.isdisjoint(["/", *with_parents(path)])

    def _is_kernel_fact(self, path: str) -> bool:
        if path.startswith("/sys/fs/cgroup/"):
            return os.path.basename(path).startswith(_CGROUP_SIZES)
        return path in self._served

    def _is_shared_memory(self, action: str, path: str) -> bool:
        if action == "create" and os.path.dirname(path) == SHARED_MEMORY:
            return not os.path.lexists(path)
        return self.is_private(path)

    def _judge_process_file(self, action: str, path: str, pid: int) -> "Refusal | None":
        names = path.split("/")[3:]
        names = names[2:] if names[:1] == ["task"] and len(names) > 1 else names
        name = names[0] if names else "task"
        if not self._processes.is_running(pid):
            # `ps` and psutil look at every process. To them, the others do not exist.
            if name in ("task", "stat", "statm", "status", "cmdline", "comm"):
                raise error(errno.ENOENT)
            return self._never(action, path, "it belongs to another process")
        if name in _OWN_PROCESS_FILES and (action in ("read", "list") or name == "comm"):
            return None
        raise error(errno.EACCES)

    def _never(self, action: str, path: str, reason: str) -> "Refusal":
        return self.rules.refusal("file", action, path, None, f"No rule can allow it: {reason}")


def _walk(top: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield `top` and all below it. Unlike `os.walk`, it passes no error over, at any depth."""
    pending = [top]
    while pending:
        status = os.lstat(path := pending.pop())
        yield path, status
        if stat.S_ISDIR(status.st_mode):
            pending += [f"{path}/{name}" for name in os.listdir(path)]


def _holds_socket_or_second_name(top: str) -> bool:
    return any(
        stat.S_ISSOCK(status.st_mode) or (status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode))
        for _, status in _walk(top)
    )


def _shared_name(path: str) -> str:
    inside = path.removeprefix(f"{SHARED_MEMORY}/")
    return "" if inside == path else inside.partition("/")[0]

"""What the broker adds to `FileAccess`: /proc, /sys, /dev/shm, and refusals not worth showing."""

import errno
import os
from functools import lru_cache
from typing import TYPE_CHECKING

from pysb_kernel.broker.devices import Devices
from pysb_kernel.broker.file_access import FileAccess
from pysb_kernel.broker.folders import SHARED_MEMORY, PrivateFolders
from pysb_kernel.broker.paths import process_in
from pysb_kernel.broker.probes import is_harmless_probe
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.rules import Refused, Rules, error
from pysb_kernel.broker.visible_paths import VisiblePaths
from pysb_kernel.policy.operations import READING, Area, Areas, File, Operation, Trees
from pysb_providers.floor import Floor
from pysb_providers.links import shape_of, with_parents
from pysb_providers.linux.notify import Call

if TYPE_CHECKING:
    from pysb_kernel.policy.denial import Refusal
    from pysb_kernel.policy.files import FilePolicy

#: The broker opens these with its own rights, so `mem`, `pagemap` and their kin are not here.
_OWN_PROCESS_FILES = frozenset(
    """auxv cgroup children cmdline comm cpuset environ fd fdinfo io limits loginuid maps mountinfo
    mounts numa_maps oom_score oom_score_adj sched schedstat smaps smaps_rollup stat statm status
    task""".split()  # noqa: SIM905
)
_MAX_REMEMBERED = 2048
_CGROUP_SIZES = ("cpu.", "cpuset.", "memory.", "pids.", "cgroup.controllers")
_KERNEL_FOLDERS = ("/proc/", "/sys/", "/dev/")


class Access(FileAccess):
    devices: Devices

    def __init__(
        self,
        floor: Floor,
        folders: PrivateFolders,
        cache_root: str,
        processes: Processes,
        visible: VisiblePaths,
        *,
        in_machine: bool,
    ) -> None:
        # The first is what Landlock lets the worker read and list by itself.
        direct, foreign = floor.readable + floor.private[1:], (folders.family, f"{cache_root}/")
        super().__init__(Areas(direct, floor.listable, floor.private, foreign))
        self.visible = visible
        self.runnable = Trees(floor.readable + floor.private)
        # In a virtual machine a folder is whichever stands at its path, to Landlock too.
        self._roots = {
            root: None if in_machine and os.path.isdir(root) else shape_of(root)
            for root in floor.readable + floor.private
        }
        self._served = Trees(floor.served)
        self._folders, self._processes = folders, processes
        #: `open_folder(folder)`: if each name there without a leading dot may be read, whether
        #: it is in the floor. Else None.
        self.open_folder = lru_cache(_MAX_REMEMBERED)(self._classify)

    @property
    def rules(self) -> Rules:
        return self._rules

    @rules.setter
    def rules(self, rules: Rules) -> None:
        self._rules, self._exposed = rules, frozenset(rules.exposed)
        self.open_folder.cache_clear()
        self.visible.devices = rules.devices

    @property
    def policy(self) -> "FilePolicy":
        return self._rules.files

    def area(self, action: str, path: str, *, is_vacant: bool = False) -> Area:
        """Raises OSError for a refusal that is not worth showing."""
        area, home = self.areas.of(action, path), self.visible.home
        if area == "private" and path == home.private and home.real:
            # It was reached by a descriptor, and holds the person's names.
            raise error(errno.EACCES)
        if area != "profile":
            return area
        if path.startswith(_KERNEL_FOLDERS):
            if pid := process_in(path):
                return self._area_of_process_file(action, path, pid)
            if action in READING and self._is_kernel_fact(path):
                return "floor"
            if (is_vacant and os.path.dirname(path) == SHARED_MEMORY) or self.is_private(path):
                return "private"
        if is_harmless_probe(action, path) and not self._may_be_exposed(path):
            raise error(errno.EACCES)
        return "profile"

    def require(self, call: Call, action: str, path: str) -> None:
        """Raise unless the call may do this. `action` is one of `policy.operations.ACTIONS`."""
        if refusal := self.judge(action, path, call.waived):
            raise Refused(refusal)

    def allows(self, action: str, path: str) -> bool:
        try:
            return self.judge(action, path) is None
        except OSError:
            return False

    def is_exposed(self, path: str) -> bool:
        """Whether a rule, and not the floor, lets the cell read this."""
        reading = Operation("read", files=(File(path),))
        return self._may_be_exposed(path) and super()._decide(reading) is None

    def landlock_knows(self, path: str) -> bool:
        """It holds each tree of the floor by its inode, and refuses another that takes the name."""
        while path and path not in self._roots:
            path = path.rpartition("/")[0]
        return bool(path) and (self._roots[path] is None or self._roots[path] == shape_of(path))

    def is_private(self, path: str) -> bool:
        inside = path.removeprefix(f"{SHARED_MEMORY}/")
        is_shared = inside != path and self._folders.owns_shared(inside.partition("/")[0])
        return is_shared or path in self.areas.private

    def _decide(self, operation: Operation) -> "Refusal | None":
        refusal = super()._decide(operation)
        is_named = refusal and operation.names(refusal.target)
        if refusal and is_named and is_harmless_probe(refusal.action, refusal.target):
            raise error(errno.EACCES)
        home = self.visible.home
        for old, new in operation.moves if home.real and not refusal else ():
            if old.area == "profile" and new.path.startswith(f"{home.private}/"):
                detail = "It would be lost: dotfiles in ~ are private, and end with the worker"
                return self._rules.refusal("file", "rename", old.path, None, detail)
        return refusal

    def _note_created(self, path: str, area: Area) -> None:
        super()._note_created(path, area)
        self.visible.notice(path)
        if os.path.dirname(path) == SHARED_MEMORY:
            self._folders.claim_shared(os.path.basename(path))

    def _note_removed(self, file: File) -> None:
        super()._note_removed(file)
        self.visible.notice(file.path)
        if os.path.dirname(file.path) == SHARED_MEMORY:
            self._folders.release_shared(os.path.basename(file.path))

    def _classify(self, folder: str) -> bool | None:
        if folder != os.path.normpath(folder) or folder.startswith("//"):
            return None
        if folder in self.areas.floor:
            return True
        is_special = f"{folder}/".startswith((*_KERNEL_FOLDERS, "/etc/")) or "/." in folder
        # The area of a deletion also tells of the folders that hold a private one.
        if is_special or self.areas.of("delete", folder) != "profile":
            return None
        if not self._may_be_exposed(folder):
            return None
        from pysb_kernel.policy.files import reads_all_in

        return False if reads_all_in(self.policy, folder) else None

    def _may_be_exposed(self, path: str) -> bool:
        """A quick test that spares loading the policy."""
        return not self._exposed.isdisjoint(["/", *with_parents(path)])

    def _is_kernel_fact(self, path: str) -> bool:
        if path.startswith("/sys/fs/cgroup/"):
            return os.path.basename(path).startswith(_CGROUP_SIZES)
        if "gpu" in self._rules.devices:
            from pysb_kernel.policy.devices import gpu_needs

            return path in self._served or gpu_needs(path)
        return path in self._served

    def _area_of_process_file(self, action: str, path: str, pid: int) -> Area:
        names = path.split("/")[3:]
        names = names[2:] if names[:1] == ["task"] and len(names) > 1 else names
        name = names[0] if names else "task"
        if not self._processes.is_running(pid):
            # `ps` and psutil look at every process. To them, the others do not exist.
            if name in ("task", "stat", "statm", "status", "cmdline", "comm"):
                raise error(errno.ENOENT)
            return "profile"  # No rule opens it, and `Protected` says why.
        if name in _OWN_PROCESS_FILES and (action in READING or name == "comm"):
            return "floor"
        raise error(errno.EACCES)

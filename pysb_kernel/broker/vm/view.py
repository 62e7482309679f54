"""What the guest may see and do of the host's files under the running cell's profile."""

import errno
import os
from collections.abc import Callable
from typing import NamedTuple

from pysb_kernel.broker.vm.fuse import Request, failure
from pysb_kernel.broker.vm.nodes import Node
from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.files import FileJudge
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected, lies_in, parents_of
from pysb_providers.qemu.guest_init import OWN_FOLDERS, SCRATCH

GUEST_HOME = SCRATCH + "/home"

_MOUNT_POINTS = frozenset({SCRATCH, *OWN_FOLDERS})
_READING = ("read", "list")
_FLOOR_SECONDS = 5
_FOLDER_NAME_SECONDS = 60
_FOR_EVER = 2**31


class Floor(NamedTuple):
    """Real paths that every profile may read."""

    trees: frozenset[str]
    #: Folders that may be listed, and no more.
    listed: frozenset[str] = frozenset()
    #: Symlinks through which programs reach the trees.
    links: frozenset[str] = frozenset()


class View:
    """`report` is told of each refusal. The guest's own broker normally gets there first."""

    def __init__(
        self,
        floor: Floor,
        folder: str,
        home: str,
        protected: Protected,
        profile: Profile,
        report: Callable[[Refusal], None],
    ) -> None:
        self._floor, self._home, self._protected, self._report = floor, home, protected, report
        self._floor_ways = parents_of(floor.trees | floor.listed | floor.links) | {"/"}
        self._fixed_ways = self._floor_ways | parents_of([folder]) | _MOUNT_POINTS
        self._created: set[str] = set()
        self._grown = 0
        self.broker_pids: frozenset[int] = frozenset()
        self.set_profile(profile)

    def set_profile(self, profile: Profile) -> None:
        self.profile = profile
        self._judge = FileJudge(profile, self._protected, self._created)
        self._ways = self._fixed_ways | parents_of(profile.files.exposed)
        self._accepted: dict[str, bool] = {}

    def begin_cell(self) -> None:
        self._grown = 0
        if self._accepted:
            self.set_profile(self.profile)

    def accept(self, action: str, path: str) -> None:
        """A person allowed this once. It lasts until the next cell or profile."""
        self._accepted[path] = self._accepted.get(path, False) or action not in _READING
        self._ways |= parents_of([path])

    # What can be seen

    def host_path(self, path: str) -> str:
        if path in _MOUNT_POINTS:
            return "/"  # Any folder will do for the guest to mount its own on.
        if _in_home(path):
            return self._home + path[len(GUEST_HOME) :]
        if lies_in(path, _MOUNT_POINTS):
            raise failure(errno.ENOENT)
        return path

    def is_floor(self, path: str) -> bool:
        return lies_in(path, self._floor.trees) and not self._protected.why_unreadable(path)

    def shows(self, path: str) -> bool:
        if path in self._ways or self._allows("read", path):
            return True
        return self._allows("list", os.path.dirname(path))

    def is_broker(self, request: Request) -> bool:
        """The guest's broker must tell a refused file from a missing one, so it may learn that a
        path exists. This is the guest's word, and opens nothing else."""
        return request.pid in self.broker_pids

    def lifetimes(self, node: Node) -> tuple[int, int]:
        """For how many seconds the guest may rely on a node's name, and on its status."""
        if node.path in _MOUNT_POINTS:
            return _FOR_EVER, _FOR_EVER
        if node.path in self._floor_ways or self.is_floor(node.path):
            return (_FOLDER_NAME_SECONDS, 1) if node.is_folder else (_FLOOR_SECONDS, _FLOOR_SECONDS)
        return (1 if node.is_folder else 0), 0

    # What can be done

    def judge(self, action: str, path: str) -> Refusal | None:
        reading = action in _READING
        if _in_home(path) and (path != GUEST_HOME or action not in ("delete", "rename")):
            return None
        if reading and (self.is_floor(path) or (action == "list" and path in self._floor.listed)):
            return None
        refused = self._judge.judge(action, path)
        if (
            refused
            and refused.rule
            and path in self._accepted
            and (reading or self._accepted[path])
        ):
            return None
        return refused

    def require(self, action: str, path: str) -> None:
        if path in _MOUNT_POINTS:
            raise failure(errno.EACCES)
        self._enforce(self.judge(action, path))

    def require_move(self, source: str, destination: str, *, replacing: bool) -> None:
        if _in_home(source) != _in_home(destination):
            raise failure(errno.EXDEV)
        self.require("rename", source)
        self.require("create", destination)
        if replacing:
            self.require("delete", destination)
        if not _in_home(source):
            self._enforce(self._judge.judge_move(source, destination))

    def require_room(self) -> None:
        limit = self.profile.limits.effective().disk
        if limit is not None and self._grown > limit:
            raise failure(errno.EDQUOT)

    def count_growth(self, size: int) -> None:
        self._grown += size

    # What the sandbox made itself

    def note_created(self, path: str) -> None:
        if _origin_matters(path):
            self._created.add(path)

    def note_removed(self, path: str) -> None:
        self._created.discard(path)

    def note_moved(self, source: str, destination: str, *, replacing: bool) -> None:
        carried = [path for path in self._created if path.startswith(source + "/")]
        self._created.difference_update([source, *carried])
        self._created.update(destination + path[len(source) :] for path in carried)
        if not replacing:
            self.note_created(destination)

    def _allows(self, action: str, path: str) -> bool:
        return self.judge(action, path) is None

    def _enforce(self, refused: Refusal | None) -> None:
        if refused:
            self._report(refused)
            raise failure(errno.EACCES)


def _in_home(path: str) -> bool:
    return path == GUEST_HOME or path.startswith(GUEST_HOME + "/")


def _origin_matters(path: str) -> bool:
    return os.path.basename(path).startswith(".") or path.endswith(".ipynb")

"""What the guest may see and do of the host's files under the running cell's profile."""

import errno
import os
from collections.abc import Callable
from typing import NamedTuple

from pysb_kernel.policy.denial import Refusal, refusal
from pysb_kernel.policy.files import FileJudge
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected, lies_in, parents_of
from pysb_kernel.vm.protocol import BROKER_SIGN, GUEST_CACHE
from pysb_kernel.vm.supervisor.fuse import FuseRequest, failure
from pysb_kernel.vm.supervisor.nodes import Node
from pysb_providers.floor import Floor
from pysb_providers.qemu.guest_init import OWN_FOLDERS, SCRATCH

DISK_OVERSHOOT = 64 * 2**20

_MOUNT_POINTS = frozenset({SCRATCH, *OWN_FOLDERS})
#: Resolvers look for these before they open them. The guest's broker makes up their content.
_LOOKED_AT = ("/etc/hosts", "/etc/nsswitch.conf", "/etc/resolv.conf")
_READING = ("read", "list")
_FLOOR_SECONDS = 5
_FOLDER_NAME_SECONDS = 60
_FOR_EVER = 2**31


class Places(NamedTuple):
    """Real paths on the host."""

    floor: Floor
    #: The notebook's folder, which is there even if it is closed.
    folder: str
    #: What the guest has as its cache.
    cache: str
    #: What the paths of the host's caches and of other workers' folders begin with.
    closed: tuple[str, ...] = ()


class View:
    """`report` is told of each refusal. The guest's own broker normally gets there first."""

    def __init__(
        self,
        places: Places,
        protected: Protected,
        profile: Profile,
        report: Callable[[Refusal], None],
    ) -> None:
        self._places, self._protected, self._report = places, protected, report
        self._trees, self._listable = set(places.floor.readable), set(places.floor.listable)
        self._floor_ways = parents_of(self._trees | self._listable) | {"/"}
        self._fixed_ways = self._floor_ways | parents_of(
            [places.folder, *_LOOKED_AT, *_MOUNT_POINTS]
        )
        self._created: set[str] = set()
        self._grown = 0
        #: For the notebook's worker, and for learning: every file is seen, though it stays closed.
        self.shows_all = False
        #: None while a broker is starting: the next process to give the sign is taken for it.
        self.broker_pid: int | None = None
        self.set_profile(profile)

    def set_profile(self, profile: Profile, protected: Protected | None = None) -> None:
        self.profile, self._protected = profile, protected or self._protected
        self._judge = FileJudge(profile, self._protected, self._created)
        self._disk_limit = profile.limits.effective().disk
        self._ways = self._fixed_ways | parents_of(profile.files.exposed)
        self._accepted: dict[str, bool] = {}

    def allow_listing(self, home: str) -> None:
        """The guest's broker links each name in the person's home."""
        self._listable.add(home)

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
        if _in_cache(path):
            return self._places.cache + path[len(GUEST_CACHE) :]
        if lies_in(path, _MOUNT_POINTS):
            raise failure(errno.ENOENT)
        return path

    def split(self, path: str) -> tuple[str, str]:
        """The folder and name by which to make or remove a path."""
        folder, name = os.path.split(path)
        if folder in _MOUNT_POINTS:  # The host's root stands in for it.
            raise failure(errno.EACCES)
        return folder, name

    def is_floor(self, path: str) -> bool:
        hidden = self._is_closed(path) or self._protected.why_unreadable(path)
        return not hidden and lies_in(path, self._trees)

    def is_fixed(self, node: Node) -> bool:
        """Whether it is part of the floor or leads there, and so is the same under any profile."""
        path = _destination(node.path) if node.is_link else node.path
        return self.is_floor(node.path) or path in self._floor_ways or self.is_floor(path)

    def shows(self, path: str) -> bool:
        return self.shows_all or self._shows_itself(path) or self._shows_itself(_destination(path))

    def note_lookup(self, request: FuseRequest, path: str) -> None:
        if path == BROKER_SIGN and self.broker_pid is None:
            self.broker_pid = request.pid

    def is_broker(self, request: FuseRequest) -> bool:
        """The guest's broker must tell a refused file from a missing one, so it may learn that a
        path exists. This is the guest's word, and opens nothing else."""
        return request.pid == self.broker_pid

    def lifetimes(self, node: Node) -> tuple[int, int]:
        """For how many seconds the guest may rely on a node's name, and on its status."""
        if node.path in _MOUNT_POINTS:
            return _FOR_EVER, _FOR_EVER
        if self.is_fixed(node):
            return (_FOLDER_NAME_SECONDS, 1) if node.is_folder else (_FLOOR_SECONDS, _FLOOR_SECONDS)
        return (1 if node.is_folder else 0), 0

    # What can be done

    def judge(self, action: str, path: str) -> Refusal | None:
        reading = action in _READING
        if _in_cache(path) and (path != GUEST_CACHE or reading or action == "metadata"):
            return None
        if reading and (self.is_floor(path) or (action == "list" and path in self._listable)):
            return None
        if self._is_closed(path) or (action == "rename" and self._holds_closed(path)):
            detail = "No rule can allow it: it belongs to the host or to another worker"
            return refusal(self.profile.name, "file", action, path, None, layer="os", detail=detail)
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
        if _in_cache(source) != _in_cache(destination):
            raise failure(errno.EXDEV)
        self.require("rename", source)
        self.require("create", destination)
        if replacing:
            self.require("delete", destination)
        if not _in_cache(source):
            self._enforce(self._judge.judge_move(source, destination))

    def require_room(self) -> None:
        """The guest's broker reports `max-disk` itself. This holds if it does not."""
        if self._disk_limit is not None and self._grown > self._disk_limit + DISK_OVERSHOOT:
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

    def _shows_itself(self, path: str) -> bool:
        if path in self._ways or self.judge("read", path) is None:
            return True
        return self.judge("list", os.path.dirname(path)) is None

    def _is_closed(self, path: str) -> bool:
        return f"{path}/".startswith(self._places.closed)

    def _holds_closed(self, path: str) -> bool:
        return any(closed.startswith(f"{path}/") for closed in self._places.closed)

    def _enforce(self, refused: Refusal | None) -> None:
        if refused:
            if refused.target not in _LOOKED_AT:  # The broker's own C library has asked.
                self._report(refused)
            raise failure(errno.EACCES)


def _in_cache(path: str) -> bool:
    return path == GUEST_CACHE or path.startswith(GUEST_CACHE + "/")


def _destination(path: str) -> str:
    """Where a symlink leads. That decides only whether it is shown, so a race gains nothing."""
    return os.path.realpath(path) if os.path.islink(path) else path


def _origin_matters(path: str) -> bool:
    return os.path.basename(path).startswith(".") or path.endswith(".ipynb")

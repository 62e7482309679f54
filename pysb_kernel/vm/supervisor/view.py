"""What the guest may see and do of the host's files under the running cell's profile."""

import errno
import os
from collections.abc import Callable, Container
from typing import NamedTuple

from pysb_kernel.broker.file_access import FileAccess
from pysb_kernel.broker.paths import Place
from pysb_kernel.broker.rules import Refused, Rules
from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.files import FilePolicy
from pysb_kernel.policy.operations import ACTIONS, READING, Area, Areas, Operation
from pysb_kernel.policy.protected import lies_in, parents_of
from pysb_kernel.vm.protocol import BROKER_SIGN, GUEST_CACHE, GUEST_PACKAGES
from pysb_kernel.vm.supervisor.fuse import FuseRequest, failure
from pysb_kernel.vm.supervisor.nodes import Node
from pysb_providers.floor import Floor
from pysb_providers.links import real_path
from pysb_providers.qemu.guest_init import OWN_FOLDERS, SCRATCH

DISK_OVERSHOOT = 64 * 2**20

MOUNT_POINTS = frozenset({SCRATCH, *OWN_FOLDERS})
#: Resolvers look for these before they open them. The guest's broker makes up their content.
_LOOKED_AT = ("/etc/hosts", "/etc/nsswitch.conf", "/etc/resolv.conf")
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
    #: What the guest has as its project's package layer.
    packages: str | None = None


class View(FileAccess):
    """`report` is told of each refusal. The guest's own broker normally gets there first."""

    def __init__(self, places: Places, rules: Rules, report: Callable[[Refusal], None]) -> None:
        floor = places.floor
        super().__init__(Areas(floor.readable, floor.listable, [GUEST_CACHE], places.closed))
        self._places, self._report = places, report
        #: The person's home, in which the guest's broker links each name.
        self.home: str | None = None
        self._floor_ways = parents_of(floor.readable + floor.listable) | {"/"}
        self._fixed_ways = self._floor_ways | parents_of(
            [places.folder, *_LOOKED_AT, *MOUNT_POINTS]
        )
        self._grown = 0
        #: For the notebook's worker, and for learning: every file is seen, though it stays closed.
        self.shows_all = False
        #: None while a broker is starting: the next process to give the sign is taken for it.
        self.broker_pid: int | None = None
        self.set_rules(rules)

    def set_rules(self, rules: Rules) -> None:
        self.rules = rules
        self._disk_limit = rules.limits["disk"]
        self._ways = self._fixed_ways | parents_of(rules.exposed)
        self._accepted: set[tuple[str, str]] = set()

    @property
    def policy(self) -> FilePolicy:
        return self.rules.files

    def begin_cell(self) -> None:
        self._grown = 0
        if self._accepted:
            self.set_rules(self.rules)

    def accept(self, action: str, path: str) -> None:
        """A person allowed this once. It lasts until the next cell or profile."""
        self._accepted |= {(each, path) for each in (READING if action in READING else ACTIONS)}
        self._ways |= parents_of([path])

    # What can be seen

    def host_path(self, path: str) -> str:
        if path in MOUNT_POINTS:
            return "/"  # Any folder will do for the guest to mount its own on.
        if path in self.areas.private:
            return self._places.cache + path[len(GUEST_CACHE) :]
        if self._places.packages and lies_in(path, {GUEST_PACKAGES}):
            return self._places.packages + path[len(GUEST_PACKAGES) :]
        if lies_in(path, MOUNT_POINTS):
            raise failure(errno.ENOENT)
        return path

    def is_floor(self, path: str) -> bool:
        return self.area("read", path) == "floor"

    def is_fixed(self, node: Node) -> bool:
        """Whether it is part of the floor or leads there, and so is the same under any profile."""
        if lies_in(node.path, {GUEST_PACKAGES}):
            return False  # An install changes it.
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
        if node.path in MOUNT_POINTS:
            return _FOR_EVER, _FOR_EVER
        if self.is_fixed(node):
            return (_FOLDER_NAME_SECONDS, 1) if node.is_folder else (_FLOOR_SECONDS, _FLOOR_SECONDS)
        return (1 if node.is_folder else 0), 0

    # What can be done

    def area(self, action: str, path: str, *, is_vacant: bool = False) -> Area:
        if lies_in(path, {GUEST_PACKAGES}):
            return "floor" if action in READING else "foreign"
        area = self.areas.of(action, path)
        is_hidden = area == "floor" and self.policy.protected.why_unreadable(path)
        return "profile" if is_hidden else area

    def judge(self, action: str, path: str, waived: Container[object] = ()) -> Refusal | None:
        return super().judge(action, path, self._accepted)

    def permit(self, asked: Operation, *places: Place, waived: Container[object] = ()) -> Operation:
        paths = [place.known_as for place in places]
        if not MOUNT_POINTS.isdisjoint(paths):
            raise failure(errno.EACCES)
        if len({path in self.areas.private for path in paths}) > 1:
            raise failure(errno.EXDEV)
        waived = self._accepted | {("list", self.home)} if asked.verb == "list" else self._accepted
        try:
            return super().permit(asked, *places, waived=waived)
        except Refused as refused:
            if refused.refusal.target not in _LOOKED_AT:  # The broker's own C library has asked.
                self._report(refused.refusal)
            raise failure(errno.EACCES) from None

    def require_room(self) -> None:
        """The guest's broker reports `max-disk` itself. This holds if it does not."""
        if self._disk_limit is not None and self._grown > self._disk_limit + DISK_OVERSHOOT:
            raise failure(errno.EDQUOT)

    def count_growth(self, size: int) -> None:
        self._grown += size

    def _shows_itself(self, path: str) -> bool:
        if path in self._ways or self.judge("read", path) is None:
            return True
        return self.judge("list", os.path.dirname(path)) is None


def _destination(path: str) -> str:
    """Where a symlink leads. That decides only whether it is shown, so a race gains nothing."""
    return real_path(path) if os.path.islink(path) else path

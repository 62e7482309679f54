"""Which of the host's paths a private worker sees, and how that changes while it runs."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from pysb_providers.errors import ProviderError
from pysb_providers.floor import DEVICES, Floor
from pysb_providers.links import Shape, links_on_the_way, real_path, shape_of, with_parents
from pysb_providers.linux import libc, mounts
from pysb_providers.namespaces.skeleton import EMPTY_FOLDER, Skeleton, shapes_of
from pysb_providers.provider import Program

#: Programs look at these before they open them. What an open gives is the broker's decision.
_MEDIATED = """
/dev/tty /dev/ptmx /dev/pts /dev/shm /sys/fs/cgroup /etc/hosts /etc/resolv.conf /etc/nsswitch.conf
"""
_DESCRIPTOR_LINKS = {
    "/dev/fd": "/proc/self/fd",
    **{f"/dev/std{name}": f"/proc/self/fd/{fd}" for fd, name in enumerate(("in", "out", "err"))},
}
_EVERY_CAPABILITY = range(32)


class MountTree:
    def __init__(self, floor: Floor, program: Program) -> None:
        self._floor, self._first_grants = floor, program.granted + program.devices
        self._folder = real_path(program.folder)
        self._folder_links = links_on_the_way([program.folder])
        self._has_folder = False
        self._shown: dict[str, Shape] | None = None
        self._namespace = self._root = -1

    def build(self) -> None:
        """Make it the root of this process's mount namespace, where the host's files still are."""
        umask = os.umask(0o022)
        root = mounts.empty_tree()
        # Lookups start beneath a mount on the root, so they go on finding the host's files.
        mounts.attach(root, libc.AT_FDCWD, "/")
        skeleton = Skeleton(root, mounts.clone_tree)
        for path, shape in sorted(self._fixed.items()):
            skeleton.show(path, shape)
        for path in self._lasting:
            skeleton.make_folder(path)
        _show_all(skeleton, self._wanted(self._first_grants))
        mounts.make_root(root)
        os.umask(umask)

    def show(self, worker: int, paths: Iterable[str]) -> None:
        """In the broker: show these paths as they now are, and no others beside the floor."""
        wanted = self._wanted(paths)
        if self._shown is None:
            # The first worker may die, and its copy carry on.
            self._namespace = os.open(f"/proc/{worker}/ns/mnt", os.O_RDONLY)
            self._root = os.open(f"/proc/{worker}/root", os.O_PATH)
            found = {path: shape_of(f".{path}", self._root) for path in wanted}
            self._shown = {path: shape for path, shape in found.items() if shape}
        if wanted != self._shown:
            self._change_in_child(wanted)
            self._shown = wanted

    @cached_property
    def _fixed(self) -> dict[str, Shape]:
        floor = self._floor
        mediated = [*DEVICES, *_MEDIATED.split()]
        served = [path for path in floor.served if not path.startswith("/proc/")]
        links = [*links_on_the_way([*floor.aliases, *mediated]), *_links_in(floor.listable)]
        paths = ["/proc", *floor.readable, *floor.private, *served, *links, *self._folder_links]
        return {**shapes_of([*paths, *map(real_path, mediated)]), **_DESCRIPTOR_LINKS}

    @cached_property
    def _lasting(self) -> set[str]:
        folders = ("/tmp", *self._floor.listable, *with_parents(self._folder))
        return set(filter(os.path.isdir, folders))

    def _wanted(self, paths: Iterable[str]) -> dict[str, Shape]:
        granted = set(paths)
        if "/" in granted:
            granted = granted - {"/"} | {f"/{name}" for name in os.listdir("/")}
        # The worker is in its folder's own mount, from which ".." climbs through the skeleton.
        for path in with_parents(self._folder):
            if not granted.isdisjoint(with_parents(path)):
                granted.add(path)
        # That mount is in use, so trying to remove it would only slow each change of profile.
        self._has_folder |= self._folder in granted
        shapes = shapes_of(granted | {self._folder} if self._has_folder else granted)
        # Code looks for the folder before it makes a granted file there.
        awaiting = {os.path.dirname(path) for path in granted - shapes.keys()} - {"/"}
        return dict.fromkeys(filter(os.path.isdir, awaiting), EMPTY_FOLDER) | shapes

    def _change_in_child(self, wanted: Mapping[str, Shape]) -> None:
        """There is no way back out of a user namespace."""
        fixed, lasting = self._fixed, self._lasting  # Here, so that they are worked out once.
        if not (child := os.fork()):
            status = 255
            try:
                skeleton = self._enter()
                skeleton.prune(wanted, fixed, lasting)
                _show_all(skeleton, {path: wanted[path] for path in wanted.keys() - fixed})
                status = 0
            except OSError as error:
                status = error.errno or status
            finally:
                os._exit(status)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            raise ProviderError(
                f"The granted paths cannot be mounted for the worker: {os.strerror(abs(status))}. "
                'Expose fewer and larger folders, or use the provider "landlock".'
            )

    def _enter(self) -> Skeleton:
        """Mounts are cloned in a copy of the host's namespace, and attached in the worker's."""
        os.umask(0o022)
        libc.use_only_capabilities(_EVERY_CAPABILITY)
        try:
            mounts.leave(mounts.NEW_MOUNTS)
        except PermissionError:
            mounts.join(mounts.owner_of(self._namespace))
            mounts.leave(mounts.NEW_MOUNTS)
        mounts.stop_propagation()
        outside = os.open("/proc/self/ns/mnt", os.O_RDONLY)
        mounts.join(self._namespace)

        def clone(path: str) -> int:
            mounts.join(outside)
            try:
                return mounts.clone_tree(path)
            finally:
                mounts.join(self._namespace)

        return Skeleton(self._root, clone)


def _show_all(skeleton: Skeleton, wanted: Mapping[str, Shape]) -> None:
    # The innermost first: nothing can be placed below a mount. /proc stays the namespace's own.
    for path in sorted(wanted.keys() - {"/proc"}, reverse=True):
        skeleton.show(path, wanted[path])


def _links_in(folders: Iterable[str]) -> Iterator[str]:
    """A folder of the floor that has a hole is mounted in parts, which leaves out its symlinks."""
    for folder in folders:
        if folder != "/proc" and os.path.isdir(folder) and os.access(folder, os.R_OK):
            yield from (entry.path for entry in os.scandir(folder) if entry.is_symlink())

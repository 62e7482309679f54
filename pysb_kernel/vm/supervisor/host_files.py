"""How the file service reaches the host's files. Nothing here judges a request.

The guest's kernel follows symlinks by itself, so every path here is a real one. It is opened in
one step that refuses symlinks, and all further work is done on that descriptor: its pin.
"""

import errno
import os
import stat
from contextlib import ExitStack, suppress

from pysb_kernel.broker.paths import Place, pin
from pysb_kernel.vm.supervisor import fuse
from pysb_kernel.vm.supervisor.fuse import failure
from pysb_kernel.vm.supervisor.nodes import Node, identity_of
from pysb_kernel.vm.supervisor.view import MOUNT_POINTS, View


def at_path(view: View, path: str) -> Place:
    """Pin what the guest knows by this path, if it is there."""
    real = view.host_path(path)
    try:
        place = Place(real, pin(real, follow=False))
    except OSError as error:
        raise failure(errno.ESTALE) if error.errno == errno.ELOOP else error from None
    place.known_as = path
    return place


def at_name(view: View, path: str) -> Place:
    """The same, for a name that is to be made, moved or removed."""
    if os.path.dirname(path) in MOUNT_POINTS:  # The host's root stands in for that folder.
        raise failure(errno.EACCES)
    return at_path(view, path)


def of_node(view: View, node: Node) -> Place:
    """Pin a node's own file, and no other that has taken its name."""
    for handle in node.handles:
        if os.fstat(handle.descriptor).st_nlink == 0:
            return Place(node.path, os.dup(handle.descriptor))
    with ExitStack() as unless_returned:
        place = unless_returned.enter_context(at_path(view, node.path))
        if identity_of(node.path, place.status()) != node.identity:
            raise failure(errno.ESTALE)
        unless_returned.pop_all()
    return place


def bare(status: os.stat_result) -> os.stat_result:
    """Keep only the kind of file, and which one it is."""
    mode = stat.S_IFMT(status.st_mode) | 0o755
    times = {f"st_{name}time_ns": 0 for name in "amc"}
    return os.stat_result((mode, status.st_ino, 0, 1, 0, 0, 0, 0, 0, 0), times)


def list_folder(descriptor: int) -> list[bytes]:
    inode = os.fstat(descriptor).st_ino
    found = [(".", inode, stat.S_IFDIR), ("..", inode, stat.S_IFDIR)]
    with os.scandir(descriptor) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                found.append((entry.name, entry.inode(), _kind(entry)))
    return [fuse.folder_entry(position, *entry) for position, entry in enumerate(found, 1)]


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0

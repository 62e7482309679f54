"""Turns the calls that make, remove and move names into operations. None is continued."""

import errno
import stat

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.apply import RENAME_EXCHANGE, RENAME_NOREPLACE
from pysb_kernel.broker.opening import Handlers, OnChange, adopt_umask
from pysb_kernel.broker.paths import Paths, Place
from pysb_kernel.broker.rules import error
from pysb_kernel.policy.operations import Operation
from pysb_providers.linux.libc import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW
from pysb_providers.linux.notify import Call, as_int

_AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = 0x200, 0x400


class Entries:
    def __init__(self, paths: Paths, access: Access, on_change: OnChange) -> None:
        self._paths, self._access, self._on_change = paths, access, on_change

    def handlers(self) -> Handlers:
        here = AT_FDCWD
        return {
            "mkdirat": self._make_folder,
            "mkdir": lambda call, *args: self._make_folder(call, here, *args),
            "mknodat": self._make_node,
            "mknod": lambda call, *args: self._make_node(call, here, *args),
            "symlinkat": self._make_symlink,
            "symlink": lambda call, target, path, *_: self._make_symlink(call, target, here, path),
            "unlinkat": self._remove,
            "unlink": lambda call, path, *_: self._remove(call, here, path, 0),
            "rmdir": lambda call, path, *_: self._remove(call, here, path, _AT_REMOVEDIR),
            "linkat": lambda call, *args: self._link(call, *args[:5]),
            "link": lambda call, old, new, *_: self._link(call, here, old, here, new, 0),
            "renameat2": lambda call, *args: self._rename(call, *args[:5]),
            "renameat": lambda call, *args: self._rename(call, *(*args[:4], 0)),
            "rename": lambda call, old, new, *_: self._rename(call, here, old, here, new, 0),
        }

    def _make_folder(self, call: Call, folder: int, address: int, mode: int, *_: int) -> None:
        with self._paths.entry(call, folder, address) as place:
            self._run(call, Operation("mkdir", mode=mode), place)

    def _make_node(self, call: Call, folder: int, address: int, mode: int, *_: int) -> None:
        if stat.S_IFMT(mode & 0xFFFF) not in (0, stat.S_IFREG, stat.S_IFIFO):
            raise error(errno.EPERM)
        with self._paths.entry(call, folder, address) as place:
            self._run(call, Operation("mknod", mode=mode & 0xFFFF), place)

    def _make_symlink(self, call: Call, target: int, folder: int, address: int, *_: int) -> None:
        text = self._access.visible.home.respell(call.read_text(target))
        with self._paths.entry(call, folder, address) as place:
            self._run(call, Operation("symlink", text=text), place)

    def _remove(self, call: Call, folder: int, address: int, flags: int, *_: int) -> None:
        if as_int(flags) & ~_AT_REMOVEDIR:
            raise error(errno.EINVAL)
        with self._paths.entry(call, folder, address) as place:
            self._run(call, Operation("rmdir" if flags & _AT_REMOVEDIR else "unlink"), place)

    def _link(
        self, call: Call, old_folder: int, old: int, new_folder: int, new: int, flags: int
    ) -> None:
        if as_int(flags) & ~(_AT_SYMLINK_FOLLOW | AT_EMPTY_PATH):
            raise error(errno.EINVAL)
        nofollow = 0 if flags & _AT_SYMLINK_FOLLOW else AT_SYMLINK_NOFOLLOW
        with self._paths.at(call, old_folder, old, flags & AT_EMPTY_PATH | nofollow) as source:
            source.existing()  # Linux reports a fault of the first path first.
            with self._paths.entry(call, new_folder, new) as destination:
                self._run(call, Operation("link"), source, destination)

    def _rename(
        self, call: Call, old_folder: int, old: int, new_folder: int, new: int, flags: int
    ) -> None:
        flags = as_int(flags)
        if flags not in (0, RENAME_NOREPLACE, RENAME_EXCHANGE):
            raise error(errno.EINVAL)
        verb = "exchange" if flags == RENAME_EXCHANGE else "rename"
        with self._paths.entry(call, old_folder, old) as source:
            source.parent()  # Linux finds both folders before it looks at either name.
            with self._paths.entry(call, new_folder, new) as destination:
                destination.parent()
                if source.final_dots or destination.final_dots:
                    is_taken = flags == RENAME_NOREPLACE and not source.final_dots
                    raise error(errno.EEXIST if is_taken else errno.EBUSY)
                self._run(call, Operation(verb, flags), source, destination)

    def _run(self, call: Call, asked: Operation, *places: Place) -> None:
        operation = self._access.permit(asked, *places, waived=call.waived)
        if operation.action == "create":
            adopt_umask(call)
        self._access.perform(operation, *places)
        self._on_change(operation, None)
        call.succeed()

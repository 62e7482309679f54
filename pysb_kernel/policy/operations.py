"""A file operation as data. `policy.files.decide` judges it, and `broker.apply` performs it.

The broker loads this module as it starts, so it imports nothing heavy.
"""

import stat
from collections.abc import Container, Iterable
from typing import Literal, NamedTuple

READING = ("read", "list")
#: The rights that a refusal names. `create` is for a new name, `metadata` for a change of status.
ACTIONS = (*READING, "write", "create", "symlink", "delete", "rename", "metadata")
MAX_MOVED_ENTRIES = 200_000

#: The action of each verb that is not itself one.
_ACTION_OF = {
    "truncate": "write",
    **dict.fromkeys(("mkdir", "mknod", "tmpfile"), "create"),
    **dict.fromkeys(("unlink", "rmdir"), "delete"),
    **dict.fromkeys(("link", "exchange"), "rename"),
    **dict.fromkeys(("chmod", "chown", "utime", "setxattr", "removexattr"), "metadata"),
}

#: Who has the say over an action on a path. Under every profile, "floor" and "private" allow
#: it, and "fixed" and "foreign" refuse it.
Area = Literal["floor", "private", "fixed", "foreign", "profile"]


class FolderEntry(NamedTuple):
    """A file below a folder. `name` is its path from there, and begins with a slash."""

    name: str
    kind: int
    links: int = 1


class File(NamedTuple):
    """A real path, and what was found there. `kind` is an `S_IF` constant, or 0 for nothing."""

    path: str
    kind: int = 0
    area: Area = "profile"
    #: Its device and inode.
    identity: tuple[int, int] | None = None
    #: What a folder that is moved takes along, cut off just after MAX_MOVED_ENTRIES.
    contents: tuple[FolderEntry, ...] = ()

    @property
    def is_folder(self) -> bool:
        return self.kind == stat.S_IFDIR


class Operation(NamedTuple):
    """The verbs "read", "list" and "write" open a file that is there, and "create" a new one."""

    verb: str

    # The arguments, for `apply`. Each verb uses few.
    flags: int = 0
    mode: int = 0
    size: int = 0
    #: A user and a group. -1 leaves one as it is.
    owner: tuple[int, int] = (-1, -1)
    #: Seconds and nanoseconds of the access and of the change, as `utimensat` takes them.
    times: tuple[int, ...] | None = None
    #: A symlink's target, or an extended attribute's name.
    text: str = ""
    value: bytes = b""

    # The facts, for `decide`.
    #: The file that it acts on, and then the new name of a link, a rename or an exchange.
    files: tuple[File, ...] = ()
    #: Those of `policy.files.originals_named` that are regular files.
    originals: Container[str] = ()
    #: The dotfiles and notebooks that the sandbox made, and so may go on using.
    created: Container[str] = ()
    #: Each action and path that a person has allowed without a rule.
    waived: Container[object] = ()

    @property
    def action(self) -> str:
        return _ACTION_OF.get(self.verb, self.verb)

    @property
    def moves(self) -> list[tuple[File, File]]:
        """Each file that gets a new name, with that name."""
        if len(self.files) == 1:
            return []
        old, new = self.files
        return [(old, new), (new, old)] if self.verb == "exchange" else [(old, new)]

    def names(self, path: str) -> bool:
        """False for what a folder only takes along."""
        return any(file.path == path for file in self.files)


class Trees:
    """Real paths, each with all that lies below it."""

    def __init__(self, roots: Iterable[str]) -> None:
        self.prefixes = tuple(f"{root}/" for root in roots)

    def __contains__(self, path: str) -> bool:
        return f"{path}/".startswith(self.prefixes)


class Areas:
    """The places that are the same to a worker under every profile."""

    def __init__(
        self,
        floor: Iterable[str],
        listable: Iterable[str],
        private: Iterable[str],
        foreign: tuple[str, ...],
    ) -> None:
        """`foreign`: what the paths of the host's caches and other workers' folders begin with."""
        self.floor, self.listable, self.private = Trees(floor), set(listable), Trees(private)
        self._foreign = foreign

    def of(self, action: str, path: str) -> Area:
        if action in ("delete", "rename") and self.is_fixed(path):
            return "fixed"
        if path in self.private:
            return "private"
        if f"{path}/".startswith(self._foreign):
            return "foreign"
        if action in READING and path in self.floor:
            return "floor"
        return "floor" if action == "list" and path in self.listable else "profile"

    def is_fixed(self, path: str) -> bool:
        """Whether it is a worker's private folder, or holds one."""
        return any(own.startswith(f"{path}/") for own in (*self.private.prefixes, *self._foreign))

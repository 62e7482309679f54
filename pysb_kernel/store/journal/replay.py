"""Reverses a step's actions, or does them again. This is the only code by which undo writes.

It runs with the person's rights, so it acts only on the paths that the cell changed, follows no
symlink, and touches a file only if that is still as the action expects. What it takes away, it
keeps. Each action can be started again after a kill.
"""

import errno
import os
import stat
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fcntl import ioctl
from io import FileIO

from pysb_kernel.store.journal.pins import Entry
from pysb_kernel.store.journal.steps import Action
from pysb_kernel.wire.file_state import PLAIN_MODE, State, free_bytes, has_room, shape
from pysb_providers.linux.libc import AT_EMPTY_PATH, AT_FDCWD, syscall

_NO_REPLACE, _EXCHANGE = 1, 2
_FICLONERANGE, _AT_SYMLINK_FOLLOW = 0x4020940D, 0x400
_PAGE, _LARGEST_BLOCK = 4096, 2**16
_CHANGED = "it was changed from outside since"
_TAKEN = "another file has that name now"
_ONLY_A_COPY = (
    "{} comes back as a copy, since it was moved to a private folder or is on another volume than "
    "the journal. Code that had it open must open it again."
)


class _LeftAlone(Exception):
    """Says why, in words that follow "because"."""


class Replay:
    def __init__(
        self, kept: str, open_files: set[tuple[int, int]], left_as: dict[tuple[int, int], State]
    ) -> None:
        """`kept` is the journal's folder. `open_files` are those that workers hold for writing.

        `left_as` gains each file that a replay had to leave otherwise than its action says.
        """
        self._kept, self._open_files, self._left_as = kept, open_files, left_as
        #: Why each path was left alone.
        self.left_alone: dict[str, str] = {}
        self.warnings: list[str] = []
        #: Where each of the open files now is, if it was moved or brought back.
        self.paths: dict[tuple[int, int], str] = {}
        #: The action that comes next may be half done.
        self.resumes = False

    def play(self, action: Action, *, forwards: bool) -> None:
        if action.work and not os.path.isdir(os.path.dirname(action.work.rstrip("/"))):
            return  # That worker has ended.
        try:
            self._play(action, forwards)
        except (_LeftAlone, OSError) as failure:
            path = action.to if action.to and not forwards else action.path
            self.left_alone.setdefault(path, _reason(failure))
        self.resumes = False

    def _play(self, action: Action, forwards: bool) -> None:
        state, other, kept = action.state, action.other, f"{self._kept}/{action.id}"
        if not state or (action.op in ("rewritten", "changed", "exchanged") and not other):
            if action.op == "made" and not forwards and not os.path.lexists(action.path):
                return
            raise _LeftAlone(_CHANGED)
        if action.op in ("made", "removed"):
            inode, copy = f"{kept}.inode", f"{kept}.new" if action.op == "made" else f"{kept}.old"
            if forwards != (action.op == "made"):
                self._take_away(action.path, state, inode, copy)
            elif os.path.exists(inode):
                self._return_inode(action.path, state, inode, copy)
            else:
                self._make_again(action.path, state, copy)
                if action.was_open:
                    self.warnings.append(_ONLY_A_COPY.format(action.path))
        elif action.op == "moved":
            source, destination = (action.path, action.to)[:: 1 if forwards else -1]
            self._move(source, destination, state, action.shapes)
        else:
            assert other
            now, wanted = (state, other)[:: 1 if forwards else -1]
            if action.op == "exchanged":
                shapes = action.shapes[:: 1 if forwards else -1]
                name = f"{action.id} {'redo' if forwards else 'undo'}"
                self._exchange(name, action.path, action.to, now, wanted, shapes)
            else:
                copies = (f"{kept}.old", f"{kept}.new")[:: 1 if forwards else -1]
                self._rewrite(action.path, now, wanted, copies if action.op == "rewritten" else ())

    def _is(self, entry: Entry, state: State) -> bool:
        if entry.fd is None:
            return False
        status = entry.status()
        found, left_as = State.read(entry.fd, status), self._left_as.get(_identity(status))
        is_as_left = (
            left_as is not None and left_as.kind == state.kind and found.looks_like(left_as)
        )
        return is_as_left or found.looks_like(state)

    # Names

    def _take_away(self, path: str, state: State, inode: str, copy: str) -> None:
        if not os.path.lexists(path):
            return
        with Entry(path) as entry:
            if not self._is(entry, state):
                raise _LeftAlone(_CHANGED)
            if state.kind == stat.S_IFDIR:
                os.rmdir(entry.name, dir_fd=entry.folder)
                return
            if state.kind == stat.S_IFREG:
                with suppress(FileNotFoundError):
                    os.unlink(inode)
                is_open = _identity(entry.status()) in self._open_files
                is_linked = _link(entry, inode)
                if is_open or not is_linked:  # A worker could go on writing to it.
                    try:
                        self._keep_copy(entry, state, copy)
                    except _LeftAlone:
                        if is_linked:  # Else a redo would adopt the file as it is now.
                            os.unlink(inode)
                        raise
                if is_open and not is_linked:
                    self.warnings.append(_ONLY_A_COPY.format(path))
            os.unlink(entry.name, dir_fd=entry.folder)

    def _make_again(self, path: str, state: State, copy: str) -> None:
        with Entry(path) as entry:
            if entry.fd is None:
                if state.kind == stat.S_IFREG:
                    _require_copy(copy, entry, state.size)
                _make(entry, state)
            elif not (self.resumes and _is_half_written(entry, state, copy, None)):
                if not self._is(entry, state):
                    raise _LeftAlone(_TAKEN)
                if not self.resumes or state.kind == stat.S_IFREG:
                    return
            if state.kind == stat.S_IFREG:
                _fill(entry, copy)
            _set_status(entry, None, state)

    def _return_inode(self, path: str, state: State, inode: str, copy: str) -> None:
        """It is the same file, so the descriptors and maps that lead to it are good again."""
        status = os.stat(inode)
        is_written = not state.looks_like(State.of(status))
        with Entry(path) as entry:
            if entry.fd is None:
                os.link(inode, entry.name, dst_dir_fd=entry.folder)
                entry.pin()
            if (identity := _identity(status)) != _identity(entry.status()):
                raise _LeftAlone(_TAKEN)
            if (is_written or os.path.exists(copy)) and self._has_every_name(entry.status()):
                if os.path.exists(copy):
                    _fill(entry, copy)
                    _set_status(entry, None, state)
                self._note_difference(entry, state)
        os.unlink(inode)
        if identity in self._open_files:
            self.paths[identity] = path

    def _has_every_name(self, status: os.stat_result) -> bool:
        """But for the one just given. Then only a descriptor that outlived them has written."""
        if status.st_nlink == 2:
            return True
        with os.scandir(self._kept) as entries:
            return sum(entry.inode() == status.st_ino for entry in entries) == status.st_nlink - 1

    def _move(
        self, source: str, destination: str, state: State, shapes: Sequence[list[str]]
    ) -> None:
        with Entry(source) as old, Entry(destination) as new:
            if old.fd is None and self._is(new, state):
                return
            if not self._is(old, state):
                raise _LeftAlone(_CHANGED if old.fd is not None else "it is no longer there")
            if new.fd is not None:
                raise _LeftAlone(f"another file has the name {destination} now")
            _require_shapes(shapes, old)
            try:
                _rename(old, new, _NO_REPLACE)
            except OSError as failure:
                if failure.errno != errno.EINVAL:  # NFS takes no flags.
                    raise
                _rename(old, new, 0)
            self._follow(old, destination)

    def _exchange(
        self, name: str, path: str, to: str, state: State, other: State, shapes: Sequence[list[str]]
    ) -> None:
        """Two folders look alike, so after a kill only a note tells whether they were swapped."""
        note = f"{self._kept}/exchange"
        with Entry(path) as one, Entry(to) as two:
            if self._is(one, state) and self._is(two, other):
                with suppress(OSError), FileIO(note) as file:
                    if self.resumes and file.read() == f"{name} {one.status().st_ino}".encode():
                        return
                _require_shapes(shapes, one, two)
                with suppress(OSError), _new_file(note) as file:
                    file.write(f"{name} {two.status().st_ino}".encode())
                _rename(one, two, _EXCHANGE)
            elif not (self._is(one, other) and self._is(two, state)):
                raise _LeftAlone(_CHANGED)

    def _follow(self, moved: Entry, destination: str) -> None:
        for identity, path in self.paths.items():
            if path.startswith(f"{moved.path}/"):
                self.paths[identity] = destination + path[len(moved.path) :]
        if (identity := _identity(moved.status())) in self._open_files:
            self.paths[identity] = destination

    # Content and status

    def _rewrite(self, path: str, now: State, wanted: State, copies: tuple[str, ...]) -> None:
        """`copies`: where the present content is to be kept, and where the wanted one is."""
        with Entry(path) as entry:
            if entry.fd is None:
                raise _LeftAlone("it is no longer there")
            if self.resumes and copies and _is_half_written(entry, wanted, copies[1], copies[0]):
                _fill(entry, copies[1])
            elif self._is(entry, now):
                is_chmodded = (entry.status().st_mode ^ now.mode) & PLAIN_MODE
                if now.kind != stat.S_IFREG and is_chmodded and not self.resumes:
                    raise _LeftAlone(_CHANGED)
                if copies:
                    _require_copy(copies[1], entry, wanted.size - now.size)
                    self._keep_copy(entry, now, copies[0])
                    _fill(entry, copies[1])
            elif self._is(entry, wanted):
                return
            elif copies or not (self.resumes and self._is(entry, now._replace(mode=wanted.mode))):
                raise _LeftAlone(_CHANGED)
            _set_status(entry, now, wanted)
            if copies:
                self._note_difference(entry, wanted)

    def _note_difference(self, entry: Entry, state: State) -> None:
        """A worker may have written to it after removing it. And only its owner sets its time."""
        self._left_as.pop(identity := _identity(status := entry.status()), None)
        if not state.looks_like(State.of(status)):
            self._left_as[identity] = State.of(status)

    def _keep_copy(self, entry: Entry, state: State, copy: str) -> None:
        if os.path.exists(copy):
            return
        try:
            with _opened(entry, "rb") as source, _new_file(f"{copy}.part") as target:
                size = entry.status().st_size
                if not (_clone(source, target) or has_room(free_bytes(self._kept), size, 0)):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                _send(source, target)
            os.rename(f"{copy}.part", copy)
        except OSError as failure:
            with suppress(OSError):
                os.unlink(f"{copy}.part")
            self.warnings.append(
                f"What {entry.path} held until now could not be kept ({failure.strerror})."
            )
        with Entry(entry.path) as again:  # A copy can take seconds.
            if self._is(again, state) and os.path.samestat(again.status(), entry.status()):
                return
        with suppress(OSError):
            os.unlink(copy)
        raise _LeftAlone(_CHANGED)


def _identity(status: os.stat_result) -> tuple[int, int]:
    return status.st_dev, status.st_ino


def _reason(failure: Exception) -> str:
    if not isinstance(failure, OSError):
        return str(failure)
    return {
        errno.ELOOP: "a folder on the way there is a symlink now",
        errno.ENOENT: "its folder is no longer there",
        errno.ENOTDIR: "its folder is no longer there",
        errno.ENOTEMPTY: "it holds files that were not removed",
    }.get(failure.errno or 0, f"of an error ({failure.strerror})")


def _require_copy(copy: str, entry: Entry, growth: int) -> None:
    if not os.path.exists(copy):
        raise _LeftAlone("the journal has no copy of it")
    if growth > free_bytes(f"/proc/self/fd/{entry.folder}"):
        raise _LeftAlone("the disk has no room for it")


def _require_shapes(shapes: Sequence[list[str]], *entries: Entry) -> None:
    """Else a move would take along what no cell may put there, or may read once it has left."""
    for wanted, entry in zip(shapes, entries, strict=False):
        if entry.fd is None or not set(wanted).issuperset(shape(entry.fd)):
            raise _LeftAlone("it holds other files now, and moving them could bypass a rule")


def _make(entry: Entry, state: State) -> None:
    if state.kind == stat.S_IFDIR:
        os.mkdir(entry.name, 0o700, dir_fd=entry.folder)
    elif state.kind == stat.S_IFLNK:
        os.symlink(state.target, entry.name, dir_fd=entry.folder)
    elif state.kind in (stat.S_IFREG, stat.S_IFIFO):
        os.mknod(entry.name, state.kind | 0o600, dir_fd=entry.folder)
    else:
        raise _LeftAlone("it was a socket or a device")
    entry.pin()
    # A process that is still running may have put another file there at once.
    status = entry.status()
    is_linked = state.kind != stat.S_IFDIR and status.st_nlink > 1
    if stat.S_IFMT(status.st_mode) != state.kind or is_linked:
        raise _LeftAlone(_TAKEN)


def _link(entry: Entry, path: str) -> bool:
    with suppress(OSError):
        names = AT_FDCWD, entry.handle.encode(), AT_FDCWD, os.fsencode(path)
        return not syscall("linkat", *names, _AT_SYMLINK_FOLLOW)
    return False


def _rename(old: Entry, new: Entry, flags: int) -> None:
    names = old.folder, os.fsencode(old.name), new.folder, os.fsencode(new.name)
    syscall("renameat2", *names, flags)


def _new_file(path: str) -> FileIO:
    return FileIO(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


@contextmanager
def _opened(entry: Entry, how: str) -> Iterator[FileIO]:
    """Open it even if the cell has since taken the owner's permission away."""
    try:
        file = FileIO(entry.handle, how)
    except PermissionError:
        mode = entry.status().st_mode & PLAIN_MODE
        os.chmod(entry.handle, mode | 0o600)
        try:
            file = FileIO(entry.handle, how)
        finally:
            os.chmod(entry.handle, mode)
    with file:
        yield file


def _fill(entry: Entry, copy: str) -> None:
    """In place, and cut to size last, so that descriptors, maps and other names stay good."""
    try:
        with FileIO(copy) as source, _opened(entry, "r+b") as target:
            _clone(source, target)
            _send(source, target)
            target.truncate(os.fstat(source.fileno()).st_size)
    except OSError as failure:
        raise _LeftAlone(
            f"writing it failed ({failure.strerror}), perhaps half way. Its content is in {copy}"
        ) from None


def _clone(source: FileIO, target: FileIO) -> bool:
    """Share the whole blocks, and go past them. Linux puts no part of one inside a longer file."""
    size = os.fstat(source.fileno()).st_size
    with suppress(OSError):
        if whole := size - size % _LARGEST_BLOCK:
            ioctl(target, _FICLONERANGE, struct.pack("qQQQ", source.fileno(), 0, whole, 0))
            source.seek(whole)
            target.seek(whole)
            return True
    return False


def _send(source: FileIO, target: FileIO) -> None:
    while os.sendfile(target.fileno(), source.fileno(), None, 2**26):
        pass


def _is_half_written(entry: Entry, state: State, wanted: str, former: str | None) -> bool:
    """Whether it begins as `wanted` and goes on as `former`, as a `_fill` that was killed leaves
    it. Anything else is somebody's work."""
    if entry.fd is None or not stat.S_ISREG(entry.status().st_mode) or state.kind != stat.S_IFREG:
        return False
    with (
        suppress(OSError),
        _opened(entry, "rb") as file,
        FileIO(wanted) as new,
        FileIO(former or os.devnull) as old,
    ):
        is_new = True
        while page := file.read(_PAGE):
            new_page, old_page = new.read(_PAGE), old.read(_PAGE)
            if is_new and page == new_page and len(page) < _PAGE:
                return True
            is_new = is_new and page == new_page + old_page[len(new_page) :]
            if not is_new and page != old_page:
                return False
        return not old.read(1) or (is_new and not new.read(1))
    return False


def _set_status(entry: Entry, now: State | None, wanted: State) -> None:
    """Set-id bits are never set: no cell could, and a cell may have chosen the content."""
    status = entry.status()
    if (status.st_uid, status.st_gid) != (wanted.user, wanted.group):
        with suppress(PermissionError):
            syscall("fchownat", entry.fd, b"", wanted.user, wanted.group, AT_EMPTY_PATH)
    if wanted.kind == stat.S_IFLNK:
        return
    old, new = (now and now.attributes) or {}, wanted.attributes or {}
    for name in old.keys() | new.keys():
        with suppress(OSError):
            if name not in new:
                os.removexattr(entry.handle, name)
            elif old.get(name) != new[name]:
                os.setxattr(entry.handle, name, bytes.fromhex(new[name]))
    mode = wanted.mode & (PLAIN_MODE | stat.S_ISGID * (wanted.kind == stat.S_IFDIR))
    with suppress(PermissionError):  # Only its owner may, though others may write it.
        if stat.S_IMODE(entry.status().st_mode) != mode:
            os.chmod(entry.handle, mode)
        if wanted.kind == stat.S_IFREG:
            os.utime(entry.handle, ns=(status.st_atime_ns, wanted.modified))

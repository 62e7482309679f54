"""The way of every file operation, in the broker and in the VM's file service.

The caller pins the files. Then: fail as Linux would, gather the facts, decide, apply, record.
"""

import errno
import os
import stat
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from pysb_kernel.broker.apply import RENAME_NOREPLACE, apply
from pysb_kernel.broker.paths import Place, is_folder
from pysb_kernel.broker.rules import Refused, error
from pysb_kernel.policy.operations import (
    MAX_MOVED_ENTRIES,
    READING,
    Area,
    Areas,
    File,
    FolderEntry,
    Operation,
)

if TYPE_CHECKING:
    from pysb_kernel.policy.denial import Refusal
    from pysb_kernel.policy.files import FilePolicy
    from pysb_kernel.policy.likeness import Likeness

Perform = Callable[..., int]

_MAX_REMEMBERED = 4096


class Postponed(Exception):
    """Nothing was done. `then` takes what to call when the operation can be judged again."""

    def __init__(self, then: Callable[[Callable[[], object]], object]) -> None:
        self.then = then


class FileAccess:
    """A subclass gives the running cell's `policy`, and may know more about a path's `area`."""

    def __init__(self, areas: Areas) -> None:
        self.areas = areas
        #: The dotfiles and notebooks that the sandbox made, and so may go on using.
        self.created: set[str] = set()
        self._likeness: Likeness | None = None
        #: The undo journal's hook. It gets the function that performs, and that one's arguments.
        self.around: Perform = lambda perform, *arguments: perform(*arguments)
        #: The journal counts opens for writing, and is told here of one that is no operation.
        self.on_reopened: Callable[[os.stat_result], None] = lambda status: None

    @property
    def policy(self) -> "FilePolicy":
        raise NotImplementedError

    @property
    def likeness(self) -> "Likeness":
        if not self._likeness or self._likeness.policy is not self.policy:
            from pysb_kernel.policy.likeness import Likeness

            self._likeness = Likeness(self.policy)
        return self._likeness

    def area(self, action: str, path: str, *, is_vacant: bool = False) -> Area:
        return self.areas.of(action, path)

    def permit(self, asked: Operation, *places: Place, waived: Container[object] = ()) -> Operation:
        """Return the operation with its facts, for `perform`. Raise Refused or OSError instead."""
        _fail_as_linux_would(asked, *places)
        files = tuple(self._describe(asked, place) for place in places)
        operation = asked._replace(files=files, waived=waived)
        like = None if waived or len(files) > 1 else self._like(asked.action, files[0])
        if like and like in self.likeness.allowed:
            return operation
        if refusal := self._decide(operation):
            raise Refused(refusal)
        if like and len(self.likeness.allowed) < _MAX_REMEMBERED:
            self.likeness.allowed.add(like)
        if len(places) == 1 or all(file.area == "private" for file in files):
            return operation
        # Only now is it worth looking into a folder.
        is_plain = all(file.area == "profile" for file in files)
        operation = _with_contents(operation, places, self.likeness if is_plain else None)
        if any(file.contents for file in operation.files) and (refusal := self._decide(operation)):
            raise Refused(refusal, final=True)
        _require_same_side(operation, places)
        return operation

    def perform(self, permitted: Operation, *places: Place) -> int:
        """Return what `apply` does, or raise Postponed."""
        return self.around(self._perform, permitted, *places)

    def _perform(self, permitted: Operation, *places: Place) -> int:
        result = apply(permitted, *places)
        file, last = permitted.files[0], permitted.files[-1]
        if permitted.action in ("create", "symlink") or permitted.verb == "link":
            self._note_created(last.path, last.area)
        elif permitted.action == "delete":
            self._note_removed(file)
        elif file.identity != last.identity:  # Between two names of one file, nothing moves.
            for source, _ in permitted.moves:
                self._note_removed(source)
            for source, destination in permitted.moves:
                for name in ("", *(entry.name for entry in source.contents)):
                    self._note_created(destination.path + name, destination.area)
        return result

    def judge(self, action: str, path: str, waived: Container[object] = ()) -> "Refusal | None":
        """Decide on a real path alone, for a caller that changes nothing."""
        kind = 0
        if action not in READING:
            with suppress(OSError):
                kind = stat.S_IFMT(os.lstat(path).st_mode)
        file = File(path, kind, self.area(action, path, is_vacant=action == "create" and not kind))
        return self._decide(Operation(action, files=(file,), waived=waived))

    def _describe(self, asked: Operation, place: Place) -> File:
        path = place.known_as
        if place.fd is None:
            return File(path, 0, self.area(asked.action, path, is_vacant=True))
        status = os.fstat(place.fd)
        # What has no path was checked against the mode in which the worker holds it.
        area = self.area(asked.action, path) if place.held_mode is None else "floor"
        return File(path, stat.S_IFMT(status.st_mode), area, (status.st_dev, status.st_ino))

    def _like(self, action: str, file: File) -> tuple[object, ...] | None:
        if file.area != "profile" or file.kind not in (0, stat.S_IFREG):
            return None
        folder, _, name = file.path.rpartition("/")
        ending = self.likeness.ending(name, folder)
        return None if ending is None else (action, file.kind, folder, ending)

    def _decide(self, operation: Operation) -> "Refusal | None":
        # A worker's start-up gets no further than this, so it need not wait for the policy to load.
        if all(file.area in ("floor", "private") for file in operation.files):
            return None
        from pysb_kernel.policy.files import decide, originals_named

        originals = frozenset(filter(os.path.isfile, originals_named(operation)))
        return decide(self.policy, operation._replace(originals=originals, created=self.created))

    def _note_created(self, path: str, area: Area) -> None:
        if area == "private":
            return
        from pysb_kernel.policy.protected import is_notebook

        if os.path.basename(path).startswith(".") or is_notebook(path):
            self.created.add(path)

    def _note_removed(self, file: File) -> None:
        self.created.discard(file.path)
        if file.contents:
            self.created -= {path for path in self.created if path.startswith(f"{file.path}/")}


def _fail_as_linux_would(asked: Operation, place: Place, destination: Place | None = None) -> None:
    """A call that is bound to fail shows no denial."""
    if asked.action in ("create", "symlink"):
        place.vacant(for_folder=asked.verb == "mkdir")
        return
    pinned = place.existing()
    if destination and asked.verb == "link":
        destination.vacant()
    elif destination:
        if asked.flags & RENAME_NOREPLACE and destination.fd is not None:
            raise error(errno.EEXIST)
        _check_move(place, destination)
        if asked.verb == "exchange":
            _check_move(destination, place)
    elif asked.verb in ("unlink", "truncate") and is_folder(pinned):
        raise error(errno.EISDIR)
    elif asked.verb == "rmdir" and not is_folder(pinned):
        raise error(errno.ENOTDIR)
    elif asked.verb == "rmdir" and place.final_dots:
        raise error(errno.EINVAL if place.final_dots == "." else errno.ENOTEMPTY)
    if place.held_mode is not None:
        _check_held(asked, place)


def _check_move(source: Place, destination: Place) -> None:
    if not is_folder(source.existing()) and destination.wants_folder:
        raise error(errno.ENOTDIR)
    destination.parent()


def _check_held(asked: Operation, place: Place) -> None:
    """A pipe or a deleted file gives no more than the descriptor by which it was reached."""
    if asked.verb in (*READING, "write"):
        wanted = asked.flags & os.O_ACCMODE
        only_empties = wanted == os.O_RDONLY and asked.flags & os.O_TRUNC
        if place.held_mode not in (wanted, os.O_RDWR) or only_empties:
            raise error(errno.EACCES)
        return
    # A file that has lost this name may still have another.
    has_name = place.path.startswith("/") and place.status().st_nlink
    if place.held_mode == os.O_RDONLY or has_name:
        raise error(errno.ENOENT if asked.verb == "link" else errno.EACCES)


def _with_contents(
    operation: Operation, places: tuple[Place, ...], likeness: "Likeness | None"
) -> Operation:
    files = list(operation.files)
    for index, (source, destination) in enumerate(operation.moves):
        if source.is_folder and operation.verb != "link":
            contents = _entries_below(places[index], source.path, destination.path, likeness)
            files[index] = source._replace(contents=tuple(contents))
    return operation._replace(files=tuple(files))


def _entries_below(
    folder: Place, old: str, new: str, likeness: "Likeness | None"
) -> Iterator[FolderEntry]:
    """Of files that are alike, only one. Unlike `os.walk`, this passes over no closed folder."""
    pending, count = [""], 0
    while pending:
        inner, endings = pending.pop(), set[str | None]()
        folders = old + inner, new + inner
        with os.scandir(folder.handle + inner) as entries:
            for entry in entries:
                if (count := count + 1) > MAX_MOVED_ENTRIES:
                    yield from [FolderEntry(inner, 0)] * count  # It is refused for their number.
                    return
                if likeness and entry.is_file(follow_symlinks=False):
                    ending = likeness.ending(entry.name, *folders)
                    if ending is not None and ending in endings:
                        continue
                else:
                    ending = None
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                endings.add(ending if stat.S_ISREG(status.st_mode) else None)
                name = f"{inner}/{entry.name}"
                yield FolderEntry(name, stat.S_IFMT(status.st_mode), status.st_nlink)
                if stat.S_ISDIR(status.st_mode):
                    pending.append(name)


def _require_same_side(operation: Operation, places: tuple[Place, ...]) -> None:
    """In the private folders any socket can be reached, and any file written, under every
    profile. So no socket crosses over, and no file with two names. After EXDEV, programs copy."""
    if "private" not in (file.area for file in operation.files) or places[0].held_mode is not None:
        return
    if operation.verb == "link":
        raise error(errno.EXDEV)
    for (source, _), place in zip(operation.moves, places, strict=False):
        itself = FolderEntry("", source.kind, place.status().st_nlink)
        for _, kind, links in (itself, *source.contents):
            if kind == stat.S_IFSOCK or (links > 1 and kind != stat.S_IFDIR):
                raise error(errno.EXDEV)

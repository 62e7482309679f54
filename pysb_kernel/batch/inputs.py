"""Finds a batch's files, gives each a name of its own, and reads them within a limit."""

import errno
import os
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pysb_kernel.batch.errors import BadInput
from pysb_providers.links import real_path

MAX_INPUT_BYTES = 64 * 10**6


@dataclass(frozen=True, slots=True)
class Input:
    path: str  # its folder is real; the file itself may be a link
    name: str  # a relative path that no other input has

    def head(self) -> dict[str, Any]:
        """The first fields of its row."""
        return {"name": self.name, "path": self.path}

    @property
    def result_name(self) -> str:
        """Where it goes in the output folder, once it has been executed."""
        return self.name if self.name.endswith(".ipynb") else f"{self.name}.ipynb"


def find(
    arguments: Iterable[Path], is_input: Callable[[Path], bool], skip: Collection[str]
) -> list[Input]:
    """Each argument is a file, or a folder to search. `skip` holds real paths not to search."""
    depths: dict[str, int] = {}  # how many of a path's last parts make its name
    for argument in arguments:
        if argument.is_dir():
            root = argument.resolve()
            for path in walk(root, skip):
                if is_input(path):
                    depths.setdefault(str(path), len(path.parts) - len(root.parts))
        else:
            depths.setdefault(str(argument.parent.resolve() / argument.name), 1)
    return [Input(path, name) for path, name in distinct_names(depths).items()]


def walk(root: Path, skip: Collection[str]) -> Iterator[Path]:
    """Yield what lies below `root` but for folders and dotfiles, following no link."""
    pending = [root]
    while pending:
        folder = pending.pop()
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            raise OSError(error.errno, f"cannot list {folder}: {error.strerror}") from None
        paths = [folder / name for name in names if name[0] != "." and name != "__pycache__"]
        paths = [path for path in paths if str(path) not in skip]
        folders = {path for path in paths if not path.is_symlink() and path.is_dir()}
        yield from (path for path in paths if path not in folders)
        pending += sorted(folders, reverse=True)


def distinct_names(depths: dict[str, int]) -> dict[str, str]:
    """Lengthen the names that clash, by one folder at a time."""
    parts = {path: Path(path).parts[1:] for path in depths}
    while True:
        names = {path: "/".join(parts[path][-depth:]) for path, depth in depths.items()}
        uses = Counter(names.values())
        clashing = [path for path, name in names.items() if uses[name] > 1]
        if not clashing:
            return names
        for path in clashing:
            depths[path] += 1


def real_paths(inputs: Sequence[Input]) -> frozenset[str]:
    return frozenset(real_path(one.path) for one in inputs)


def read(path: str | Path, *, follow_link: bool, limit: int = MAX_INPUT_BYTES) -> bytes:
    # Without O_NONBLOCK, opening a FIFO would wait for a writer.
    flags = os.O_RDONLY | os.O_NONBLOCK | (0 if follow_link else os.O_NOFOLLOW)
    try:
        descriptor = os.open(path, flags)
        try:
            return _read_regular(descriptor, limit)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno == errno.ELOOP and not follow_link:
            raise BadInput("It is a symbolic link. Hand in the file itself.") from None
        raise BadInput(f"It cannot be read: {error.strerror}.") from None


def _read_regular(descriptor: int, limit: int) -> bytes:
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        raise BadInput("It is not a regular file.")
    if status.st_size > limit:
        raise BadInput(
            f"It has {status.st_size:,} bytes, and the limit is {limit:,}. "
            "Clear its outputs, or move its data to a file."
        )
    with open(descriptor, "rb", closefd=False) as file:
        return file.read(status.st_size)

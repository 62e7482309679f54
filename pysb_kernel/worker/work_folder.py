"""The private folder in which cells start when their profile opens none of its own."""

import os
import stat
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pysb_kernel.wire.frames import MAX_FRAME_BYTES, Message

#: For each relative path, its mode and its content. A folder has none.
Contents = Mapping[str, tuple[int, bytes | None]]

_folder: Path | None = None
_stands_for = ""  # the notebook's folder


def follow(briefing: Message) -> None:
    """Make the folder, with a link to each path that the profile opens beside it."""
    global _folder, _stands_for
    _folder = None
    if (links := briefing.get("work_links")) is None:
        return
    if not _stands_for:
        sys.addaudithook(_try_the_real_file)
    _folder, _stands_for = Path(briefing["folder"]), briefing.get("work_stands_for", "/")
    with suppress(OSError):  # A cell may have put something of its own in any of these places.
        _folder.mkdir(parents=True, exist_ok=True)
    for link, target in links.items():
        _link(link, target)


def _link(link: str, target: str) -> None:
    with suppress(OSError):
        os.makedirs(os.path.dirname(link), exist_ok=True)
        if os.path.islink(link) or not os.path.isdir(link):
            os.symlink(target, link)
            return
        for name in os.listdir(target):  # The folder was opened after cells had used its name.
            _link(os.path.join(link, name), os.path.join(target, name))


def _try_the_real_file(event: str, arguments: tuple[Any, ...]) -> None:
    """Reading a file of the notebook's folder by its relative name is a denial, not a miss."""
    if event != "open" or _folder is None:
        return
    path, mode, flags = arguments
    # With no mode it is `os.open`, whose name may start from some other folder.
    if isinstance(path, int) or mode is None or flags & (os.O_CREAT | os.O_WRONLY | os.O_RDWR):
        return
    if os.path.isabs(name := os.fsdecode(path)) or os.path.lexists(name):
        return
    real = os.path.normpath(os.path.join(_stands_for, os.path.relpath(name, _folder)))
    with suppress(FileNotFoundError, NotADirectoryError):
        os.close(os.open(real, os.O_RDONLY | os.O_NONBLOCK))
        _link(os.path.abspath(name), real)


def contents() -> Contents:
    found: dict[str, tuple[int, bytes | None]] = {}
    room = MAX_FRAME_BYTES
    for parent, folders, files in os.walk(_folder) if _folder else ():
        for path in (Path(parent, name) for name in (*folders, *files)):
            status = path.lstat()
            if is_file := stat.S_ISREG(status.st_mode):
                room -= status.st_size
            if room < 0:
                raise OSError("the working folder holds more than 1 GiB; remove some files")
            if is_file or stat.S_ISDIR(status.st_mode):
                content = path.read_bytes() if is_file else None
                found[os.path.relpath(path, _folder)] = stat.S_IMODE(status.st_mode), content
    return found


def restore(saved: Contents) -> dict[str, str]:
    """Return each file that was not restored, with the reason."""
    skipped = {}
    for name, (mode, content) in saved.items():
        try:
            if _folder is None:
                raise OSError("this profile has no private working folder")
            if content is None:
                (_folder / name).mkdir(mode | stat.S_IRWXU, exist_ok=True)
            else:
                (_folder / name).unlink(missing_ok=True)
                (_folder / name).write_bytes(content)
                (_folder / name).chmod(mode)
        except OSError as error:
            skipped[f"./{name}"] = str(error)
    return skipped

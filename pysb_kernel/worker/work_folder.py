"""The private folder in which cells start when their profile opens none of its own."""

import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pysb_kernel.wire.frames import MAX_FRAME_BYTES, Message

#: For each relative path, its mode and its content. A folder has none.
Contents = Mapping[str, tuple[int, bytes | None]]

_folder: Path | None = None


def follow(briefing: Message) -> None:
    """Make the folder, with a link to each path that the profile opens beside it."""
    global _folder
    _folder = None
    if (links := briefing.get("work_links")) is None:
        return
    _folder = Path(briefing["folder"])
    with suppress(OSError):  # A cell may have put something of its own in any of these places.
        _folder.mkdir(parents=True, exist_ok=True)
    for link, target in links.items():
        with suppress(OSError):
            os.makedirs(os.path.dirname(link), exist_ok=True)
            os.symlink(target, link)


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

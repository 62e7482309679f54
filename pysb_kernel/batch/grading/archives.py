"""The files of a folder or of a zip, as one kind of list. Nothing is unpacked by its own name."""

import functools
import io
import stat
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from pysb_kernel.batch import inputs
from pysb_kernel.batch.errors import BadInput

#: Of one submission, once its zips are unpacked.
MAX_BYTES = 200 * 10**6
MAX_FILES = 10_000
MAX_DEPTH = 32

_CLUTTER = frozenset(
    {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "node_modules", "venv", "site-packages"}
)
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError)


class Member(NamedTuple):
    parts: tuple[str, ...]
    size: int
    read: Callable[[], bytes]  # raises BadInput

    def named(self, *parts: str) -> "Member":
        return self._replace(parts=parts)


def of_file(path: Path, *parts: str) -> Member:
    size = path.lstat().st_size if path.exists() else 0
    return Member(parts, size, functools.partial(inputs.read, path, follow_link=False))


def in_folder(root: Path, skip: Collection[str]) -> list[Member]:
    paths = inputs.walk(root, skip, _CLUTTER)
    return [of_file(path, *path.relative_to(root).parts) for path in paths]


def in_zip(source: Path | bytes) -> list[Member]:
    try:
        archive = zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source)
    except _DAMAGE as error:
        raise BadInput(f"It is not a zip file that can be read: {error}. Zip it again.") from None
    members = []
    for entry in archive.infolist():
        name = _name_of(entry)
        parts = tuple(part for part in name.split("/") if part not in ("", "."))
        if parts and not name.endswith("/") and (_climbs_out(name) or not _is_clutter(parts)):
            members.append(Member(parts, entry.file_size, functools.partial(_read, archive, entry)))
    return members


def contents(members: Iterable[Member], so_far: Collection[bytes] = ()) -> dict[str, bytes]:
    """Read them all, if they fit one submission together with `so_far`."""
    members = list(members)
    size = sum(member.size for member in members) + sum(map(len, so_far))
    if size > MAX_BYTES:
        raise BadInput(f"It has {size:,} bytes unpacked, and the limit is {MAX_BYTES:,}.")
    if (count := len(members) + len(so_far)) > MAX_FILES:
        raise BadInput(f"It has {count:,} files, and the limit is {MAX_FILES:,}.")
    files: dict[str, bytes] = {}
    for member in members:
        name = "/".join(member.parts)
        try:
            if files.setdefault(name, content := member.read()) != content:
                raise BadInput("Two different files have this name. Keep one.")
        except BadInput as problem:
            raise BadInput(f"{name}: {problem}" if len(members) > 1 else str(problem)) from None
    return files


def _name_of(entry: zipfile.ZipInfo) -> str:
    """macOS writes UTF-8 without saying so, with accents apart. PowerShell writes backslashes."""
    name = entry.filename
    if not entry.flag_bits & _UTF8_NAME:
        as_utf8 = name.encode("cp437", "replace").decode(errors="replace")
        name = name if "\ufffd" in as_utf8 or "?" in as_utf8 else as_utf8
    return unicodedata.normalize("NFC", name).replace("\\", "/")


def _is_clutter(parts: tuple[str, ...]) -> bool:
    return any(part.startswith(".") or part.lower() in _CLUTTER for part in parts)


def _climbs_out(name: str) -> bool:
    return name.startswith("/") or name[1:3] == ":/" or ".." in name.split("/")


def _read(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    name = _name_of(entry)
    if _climbs_out(name):
        raise BadInput(f"Its zip names {name}, which lies outside the zip. Zip the folder again.")
    if name.count("/") > MAX_DEPTH or any(len(part.encode()) > 255 for part in name.split("/")):
        raise BadInput(f"A name may have 255 bytes, and lie {MAX_DEPTH} folders deep.")
    if stat.S_ISLNK(entry.external_attr >> 16):
        raise BadInput("It is a symbolic link. Hand in the file itself.")
    if entry.flag_bits & _ENCRYPTED:
        raise BadInput("Its zip has a password. Zip it again without one.")
    # With any other method, zipfile unpacks without a bound.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BadInput("Its zip is compressed in an unusual way. Zip it again with Deflate.")
    if entry.file_size > MAX_BYTES:
        raise BadInput(f"It has {entry.file_size:,} bytes, and the limit is {MAX_BYTES:,}.")
    try:
        with archive.open(entry) as file:
            return file.read(entry.file_size + 1)
    except _DAMAGE as error:
        raise BadInput(f"Its zip is damaged: {error}. Download it again.") from None

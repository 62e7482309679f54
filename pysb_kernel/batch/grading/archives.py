"""The files of a folder or of a zip, as one kind of list. Nothing is unpacked by its own name."""

import functools
import io
import os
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
#: Stands in a folder that holds nothing else, which may be all that a student handed in.
EMPTY = ".empty"

_CLUTTER = frozenset(
    {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "node_modules", "venv", "site-packages"}
)
# What `python -m venv` makes beside its pyvenv.cfg. The student's own files may lie there too.
_OF_VENV = frozenset({"bin", "etc", "include", "lib", "lib64", "scripts", "share"})
_TOO_LONG = f"A name may have 255 bytes, and lie {MAX_DEPTH} folders deep."
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, NotImplementedError)


class Member(NamedTuple):
    parts: tuple[str, ...]
    size: int
    read: Callable[[], bytes]  # raises BadInput

    def named(self, *parts: str) -> "Member":
        return self._replace(parts=parts)


def of_file(path: Path, *parts: str) -> Member:
    size = path.lstat().st_size if os.path.lexists(path) else 0
    return Member(parts, size, functools.partial(inputs.read, path, follow_link=False))


def in_folder(root: Path, skip: Collection[str]) -> list[Member]:
    """Only `root` itself must be readable: anything below it costs one submission."""
    members: list[Member] = []
    folders, pending = set(), [root]
    while pending:
        parts = (folder := pending.pop()).relative_to(root).parts
        try:
            with os.scandir(folder) as entries:
                inside = {one.name: one.is_dir(follow_symlinks=False) for one in entries}
        except OSError as error:
            if not parts:
                raise OSError(error.errno, f"cannot list {folder}: {error.strerror}") from None
            members.append(_refused((*parts, EMPTY), f"It cannot be listed: {error.strerror}."))
            continue
        if not any(path.startswith(f"{folder}/") for path in skip):
            folders.add(parts)
        for name in inside:
            if str(folder / name) in skip or _is_clutter(name, "pyvenv.cfg" in inside):
                continue
            if not inside[name]:
                members.append(of_file(folder / name, *parts, name))
            elif len(parts) > MAX_DEPTH:
                members.append(_refused((*parts, name), _TOO_LONG))
            else:
                pending.append(folder / name)
    return sorted(_with_empty(members, folders), key=lambda member: member.parts)


def _refused(parts: tuple[str, ...], reason: str) -> Member:
    def read() -> bytes:
        raise BadInput(reason)

    return Member(parts, 0, read)


def _with_empty(members: list[Member], folders: set[tuple[str, ...]]) -> list[Member]:
    named = folders | {member.parts for member in members}
    holding = {parts[:depth] for parts in named for depth in range(len(parts))}
    return members + [Member((*one, EMPTY), 0, bytes) for one in sorted(folders - holding) if one]


def in_zip(source: Path | bytes) -> list[Member]:
    try:
        archive = zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source)
    except _DAMAGE as error:
        raise BadInput(f"It is not a zip file that can be read: {error}. Zip it again.") from None
    members, folders = [], set()
    names = {entry: _name_of(entry) for entry in archive.infolist()}
    venvs = {_parts(name)[:-1] for name in names.values() if f"/{name}".endswith("/pyvenv.cfg")}
    for entry, name in names.items():
        parts = _parts(name)
        is_file, is_outside = bool(parts) and not name.endswith("/"), _climbs_out(name)
        kept = 0
        while kept < len(parts) and not _is_clutter(parts[kept], parts[:kept] in venvs):
            kept += 1
        if is_file and (is_outside or kept == len(parts)):
            # Entries may share their compressed bytes, and each would be inflated again.
            size = max(entry.file_size, entry.compress_size)
            members.append(Member(parts, size, functools.partial(_read, archive, entry)))
        elif not is_outside:
            folders.add(parts[:kept])
    return _with_empty(members, folders)


def _parts(name: str) -> tuple[str, ...]:
    """Cut just past the limits, for which `_read` refuses it."""
    return tuple(part[:256] for part in name.split("/") if part not in ("", "."))[: MAX_DEPTH + 2]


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


def _is_clutter(name: str, is_in_venv: bool) -> bool:
    return name[0] == "." or name.lower() in _CLUTTER or (is_in_venv and name.lower() in _OF_VENV)


def _climbs_out(name: str) -> bool:
    return name.startswith("/") or name[1:3] == ":/" or ".." in name.split("/")


def _read(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> bytes:
    name = _name_of(entry)
    if _climbs_out(name):
        raise BadInput(f"Its zip names {name}, which lies outside the zip. Zip the folder again.")
    if name.count("/") > MAX_DEPTH or any(len(part.encode()) > 255 for part in name.split("/")):
        raise BadInput(_TOO_LONG)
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

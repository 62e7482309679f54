"""The guest's first file system: kernel modules, and just enough of this Python to run init."""

import json
import os
import stat
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

from pysb_providers.links import real_path
from pysb_providers.qemu.parts import LinuxKernel

_HERE = Path(__file__).parent
_PYTHON_FLAGS = ("-S", "-P", "-B", "-Xutf8", "-Wignore")
_CONSOLE_DEVICE = (5, 1)


class Command(NamedTuple):
    """What the guest runs, from the host's files, with the agent's port as descriptor 3."""

    argv: Sequence[str]
    environ: Mapping[str, str]
    uid: int
    gid: int
    umask: int = 0o022


class _Entry(NamedTuple):
    path: str
    mode: int
    content: bytes = b""
    device: tuple[int, int] = (0, 0)


def write_initramfs(file: BinaryIO, kernel: LinuxKernel, command: Command) -> None:
    entries = {entry.path: entry for entry in _entries(kernel, command)}
    folders = {str(parent) for path in entries for parent in Path(path).parents[:-1]}
    ordered = [_Entry(folder, stat.S_IFDIR | 0o755) for folder in sorted(folders)]
    for number, entry in enumerate([*ordered, *entries.values(), _Entry("TRAILER!!!", 0)], 1):
        file.write(_cpio_record(number, entry))


def init_arguments() -> str:
    """The end of the kernel's command line: the variables and arguments of process 1."""
    # Python would not start without a hash seed: the guest has no randomness yet.
    variables = "PYTHONHOME=/home PYTHONHASHSEED=0 LD_LIBRARY_PATH=/lib"
    return f"rdinit=/python {variables} -- {' '.join(_PYTHON_FLAGS)} /init"


def _entries(kernel: LinuxKernel, command: Command) -> Iterator[_Entry]:
    modules = {f"/modules/{name}": image for name, image in kernel.modules()}
    settings = {"modules": list(modules), "command": command._asdict()}
    files = {
        **modules,
        **{path: Path(source).read_bytes() for path, source in _python_files().items()},
        "/init": (_HERE / "guest_init.py").read_bytes(),
        "/init.json": json.dumps(settings).encode(),
    }
    yield _Entry("/dev/console", stat.S_IFCHR | 0o600, device=_CONSOLE_DEVICE)
    for path, content in files.items():
        yield _Entry(path, stat.S_IFREG | 0o755, content)


def _python_files() -> dict[str, str]:
    """Map paths in the initramfs to the host's files. The kernel's command line has no room for
    the real paths, so Python gets a fixed home."""
    python = real_path(sys.executable)
    script = [str(_HERE / "loaded_files.py"), str(_HERE / "guest_init.py")]
    environ = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}
    listing = subprocess.run(
        [python, *_PYTHON_FLAGS, *script], env=environ, capture_output=True, check=True
    )
    loaded = json.loads(listing.stdout)
    home = f"/home/{sys.platlibdir}/{Path(os.__file__).parent.name}"
    files = {"/python": python}
    for module in loaded["modules"]:
        root = max((root for root in loaded["path"] if module.startswith(root + "/")), key=len)
        files[home + module.removeprefix(root)] = module
    for library in set(loaded["libraries"]) - set(loaded["modules"]):
        name = os.path.basename(library)
        files[library if name.startswith("ld-") else f"/lib/{name}"] = library
    return files


def _cpio_record(number: int, entry: _Entry) -> bytes:
    name = os.fsencode(entry.path.lstrip("/")) + b"\0"
    fields = (number, entry.mode, 0, 0, 1, 0, len(entry.content), 0, 0, *entry.device, len(name), 0)
    header = b"070701" + b"".join(b"%08x" % field for field in fields)
    return _padded(header + name) + _padded(entry.content)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)

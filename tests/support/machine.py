"""Runs tests in an emulated machine, on a Linux of one's choice and with its own cgroup tree.

The disk holds a copy of this Python, the project and a few programs, each at its own path. The
kernel must have NVMe and ext4 built in, as Debian's cloud kernels do.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.users import REPOSITORY

_PACKAGES = ("pysb-kernel", "pytest", "pytest-timeout", "hypothesis")
_PROGRAMS = "sh bash bwrap cat cp dd echo env head ls mkdir mv rm sleep touch true"
_FILES = ("/etc/passwd", "/etc/group", "/etc/ld.so.cache")
_INIT = Path(__file__).with_name("machine_init.py")


def make_disk(folder: Path, appended: Mapping[str, str] | None = None) -> Path:
    """`appended` has text to add to some of the project's files, in this copy only."""
    root, disk = folder / "root", folder / "disk"
    files = {*_python_files(), *_package_files(), *_project_files(), *map(Path, _FILES)}
    files |= {Path(path) for name in _PROGRAMS.split() if (path := shutil.which(name))}
    files |= {Path("/bin/sh"), *_libraries(files)}
    for path in files:
        _copy(path, root)
    for name, text in (appended or {}).items():
        with open(f"{root}{REPOSITORY}/{name}", "a") as file:
            file.write(text)
    for name in ("dev", "proc", "sys", "tmp"):
        (root / name).mkdir(exist_ok=True)
    (root / "tmp").chmod(0o1777)
    mke2fs = shutil.which("mke2fs", path=f"{os.defpath}:/sbin:/usr/sbin")
    subprocess.run([mke2fs, "-q", "-t", "ext4", "-d", root, disk, "3G"], check=True)
    shutil.rmtree(root)
    return disk


def run_in_machine(
    kernel: Path, disk: Path, *arguments: str, environ: Mapping[str, str] | None = None
) -> tuple[int, str]:
    """Run Python with these arguments as an ordinary user. Return its status and its output."""
    job = json.dumps({"arguments": arguments, "environ": dict(environ or {})})
    (job_disk := disk.with_name("job")).write_bytes(job.encode().ljust(2**16))
    line = "console=ttyS0 quiet panic=-1 mitigations=off root=/dev/nvme0n1 rootwait rw"
    log = disk.with_name("console.log")
    command = ["qemu-system-x86_64", "-nodefaults", "-display", "none", "-serial", f"file:{log}"]
    command += ["-no-reboot", "-m", "2G", "-smp", "2", "-cpu", "qemu64,+rdrand", "-snapshot"]
    command += ["-kernel", kernel, "-append", f"{line} init={sys.executable} -- -P {_INIT}"]
    command += ["-device", "nvme,serial=0"]
    for name, path in (("root", disk), ("job", job_disk)):
        command += ["-drive", f"file={path},format=raw,if=none,id={name}"]
        command += ["-device", f"nvme-ns,drive={name}"]
    subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
    output = log.read_text(errors="replace")
    status = re.search(r"^exit status (-?\d+)", output, re.M)
    assert status, output
    return int(status[1]), output


def _python_files() -> Iterator[Path]:
    yield Path(sys.executable)
    yield from Path(sys.prefix).glob("pyvenv.cfg")
    library = Path(sysconfig.get_path("stdlib"))
    for part in library.iterdir():
        if part.name not in ("test", "site-packages") and not part.name.startswith("config-"):
            yield from (path for path in (part, *part.rglob("*")) if path.is_file())


def _package_files() -> Iterator[Path]:
    wanted, seen = list(_PACKAGES), set()
    while wanted:
        package = metadata.distribution(wanted.pop())
        if package.name not in seen:
            seen.add(package.name)
            needs = map(Requirement, package.requires or ())
            wanted += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]
            for file in package.files:
                path = Path(os.path.normpath(file.locate()))
                compiled = path.parent.glob(f"__pycache__/{path.stem}.*.pyc")
                yield from filter(Path.is_file, (path, *compiled))


def _project_files() -> Iterator[Path]:
    yield REPOSITORY / "pyproject.toml"
    for name in ("pysb_kernel", "providers", "tests"):
        yield from filter(Path.is_file, (REPOSITORY / name).rglob("*"))


def _libraries(files: set[Path]) -> Sequence[Path]:
    programs = [path for path in files if path.suffix == ".so" or path.parent.name == "bin"]
    listing = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    found = re.findall(r"(/\S+) \(0x", listing)
    return [Path(path) for path in found]


def _copy(path: Path, root: Path) -> None:
    """With each symlink on the way to it."""
    for step in (*reversed(path.parents), path):
        inside = Path(f"{root}{step}")
        if step.is_symlink():
            if not inside.is_symlink():
                inside.symlink_to(step.readlink())
            target = os.path.normpath(step.parent / step.readlink())
            _copy(Path(target, path.relative_to(step)), root)
            return
        if step.is_dir():
            inside.mkdir(mode=0o755, exist_ok=True)
        elif not inside.exists():
            shutil.copy2(step, inside)

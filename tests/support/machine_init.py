"""Process 1 of the machine in `machine.py`. It lays out cgroups as systemd does for a session."""

import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import termios
from pathlib import Path

USER = 65534
#: As `DefaultTasksMax` and `TasksMax` would set them, but small enough to reach.
TASKS = {"user.slice": 400, "user.slice/user.service/app.slice/jupyter.scope": 150}


def mount_all() -> None:
    for kind, target in (
        ("devtmpfs", "/dev"),
        ("devpts", "/dev/pts"),
        ("tmpfs", "/dev/shm"),
        ("proc", "/proc"),
        ("sysfs", "/sys"),
        ("cgroup2", "/sys/fs/cgroup"),
    ):
        os.makedirs(target, exist_ok=True)
        options = b"nsdelegate" if kind == "cgroup2" else None
        assert not ctypes.CDLL(None).mount(b"none", target.encode(), kind.encode(), 0, options)
    os.symlink("/proc/self/fd", "/dev/fd")
    with socket.socket() as any_socket:  # Loopback is brought up.
        fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 1))


def enter_session() -> None:
    top = folder = Path("/sys/fs/cgroup")
    for name in ("user.slice", "user.service", "app.slice", "jupyter.scope"):
        (folder / "cgroup.subtree_control").write_text("+cpu +memory +pids")
        (folder := folder / name).mkdir()
    for name, most in TASKS.items():
        (top / name / "pids.max").write_text(str(most))
    (folder / "cgroup.procs").write_text("0")
    service = folder.parents[1]
    delegated = [service / "cgroup.procs", service / "cgroup.subtree_control", folder.parent]
    for path in (service, *delegated, *folder.parent.rglob("*")):
        os.chown(path, USER, USER)


def main() -> None:
    mount_all()
    enter_session()
    job = json.loads(Path("/dev/nvme0n2").read_bytes())
    os.mkdir(home := "/tmp/home")
    os.chown(home, USER, USER)
    print("\nLinux", os.uname().release, flush=True)
    child = subprocess.Popen(
        [sys.executable, *job["arguments"]],
        cwd=Path(__file__).parents[2],
        env={"PATH": "/usr/bin:/bin", "HOME": home, "LANG": "C.UTF-8", **job["environ"]},
        user=USER,
        group=USER,
    )
    while (ended := os.wait())[0] != child.pid:
        pass
    print("\nexit status", os.waitstatus_to_exitcode(ended[1]), flush=True)
    termios.tcdrain(1)
    ctypes.CDLL(None).reboot(0x01234567)  # QEMU exits at a restart.


main()

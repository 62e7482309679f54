"""Process 1 of the guest: mounts the host's file service, relays it, and starts one command.

It runs from the initramfs with its own copy of Python. A relay that was paged in from the file
service would wait for itself. The arguments are in /init.json.
"""

import _thread
import ctypes
import fcntl
import json
import os
import resource
import struct
import sys
import time
from collections.abc import Callable

FILES_PORT, AGENT_PORT, CLOCK_PORT = "files", "agent", "clock"
SCRATCH = "/.pysb"
OWN_FOLDERS = ("/proc", "/sys", "/dev", SCRATCH + "/run")
MAX_TRANSFER = 256 * 1024
SEED_BYTES = 64
CLOCK_MESSAGE = struct.Struct(f"<?q{SEED_BYTES}s")  # the first one, time in ns, seed
AGENT_FD = 3

_ROOT = "/host"
_NOSUID, _NODEV = 2, 4
_RNDADDENTROPY, _RNDRESEEDCRNG = 0x40085203, 0x5207
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_CLOCK_SLACK_NS = 50_000_000
_PAGE = 4096
_OPEN_FILES = 16_384


def _call(name: str, *arguments: object) -> int:
    result: int = getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def _mount(kind: str, target: str, options: str = "", flags: int = _NOSUID) -> None:
    os.makedirs(target, exist_ok=True)
    name = kind.encode()
    _call("mount", name, target.encode(), name, ctypes.c_ulong(flags), options.encode())


def _load_module(path: str) -> None:
    with open(path, "rb") as file:
        image = file.read()
    _call("init_module", image, ctypes.c_ulong(len(image)), b"")
    os.unlink(path)


def _open_port(name: str) -> int:
    """Wait for a port: the driver learns of each one, and then of its name, by message."""
    while True:
        for port in os.listdir("/sys/class/virtio-ports"):
            try:
                with open(f"/sys/class/virtio-ports/{port}/name") as file:
                    if file.read().strip() == name:
                        return os.open(f"/dev/{port}", os.O_RDWR)
            except FileNotFoundError:
                continue
        time.sleep(0.01)


def _read_into(port: int, view: memoryview) -> None:
    while view:
        view = view[os.readv(port, [view]) :]


def _relay_requests(fuse: int, port: int) -> None:
    buffer = memoryview(bytearray(MAX_TRANSFER + _PAGE))
    while True:
        request = buffer[: os.readv(fuse, [buffer])]
        while request:
            request = request[os.write(port, request) :]


def _relay_replies(port: int, fuse: int) -> None:
    """The port is a stream, but the kernel takes each reply in a single write."""
    buffer = memoryview(bytearray(MAX_TRANSFER + 2 * _PAGE))
    held = 0
    while True:
        size = int.from_bytes(buffer[:4], "little") if held >= 4 else _PAGE
        if held < size:
            # The driver gives one page to each vector, so many vectors save many calls.
            held += os.readv(port, [buffer[at : at + _PAGE] for at in range(held, size, _PAGE)])
            continue
        try:  # noqa: SIM105 - contextlib would have to be in the initramfs
            os.write(fuse, buffer[:size])
        except FileNotFoundError:
            pass  # The caller was killed before its answer came.
        held -= size
        buffer[:held] = buffer[size : size + held]


def _take_time_and_seed(port: int) -> None:
    """Guests that were restored from one snapshot would otherwise have the same ones."""
    message = memoryview(bytearray(CLOCK_MESSAGE.size))
    _read_into(port, message)
    starting, now, seed = CLOCK_MESSAGE.unpack(message)
    # A message may have waited, so an earlier time is no sign that this clock is fast.
    if starting or now > time.time_ns() + _CLOCK_SLACK_NS:
        time.clock_settime_ns(time.CLOCK_REALTIME, now)
    with open("/dev/urandom", "wb", buffering=0) as random:
        fcntl.ioctl(random, _RNDADDENTROPY, struct.pack("ii", 8 * SEED_BYTES, SEED_BYTES) + seed)
        fcntl.ioctl(random, _RNDRESEEDCRNG)
    if starting:
        os.write(port, b"\0")


def _follow_host(port: int) -> None:
    while True:
        _take_time_and_seed(port)


def _keep_running(task: Callable[..., None], *descriptors: int) -> None:
    def run() -> None:
        try:
            task(*descriptors)
        except BaseException as error:
            print(f"init: {task.__name__}: {error!r}", file=sys.stderr, flush=True)
        os._exit(1)

    _thread.start_new_thread(run, ())


def _mount_root() -> None:
    fuse, port = os.open("/dev/fuse", os.O_RDWR), _open_port(FILES_PORT)
    options = f"fd={fuse},rootmode=40000,user_id=0,group_id=0,allow_other,max_read={MAX_TRANSFER}"
    _mount("fuse", _ROOT, options, _NOSUID | _NODEV)
    _keep_running(_relay_requests, fuse, port)
    _keep_running(_relay_replies, port, fuse)
    for kind, target, options in (
        ("proc", "/proc", ""),
        ("sysfs", "/sys", ""),
        ("devtmpfs", "/dev", ""),
        ("devpts", "/dev/pts", "ptmxmode=666"),
        ("tmpfs", "/dev/shm", "size=90%"),
        ("tmpfs", SCRATCH + "/run", "size=90%"),
    ):
        _mount(kind, _ROOT + target, options)
    os.symlink("/proc/self/fd", "/dev/fd")
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.symlink(f"/proc/self/fd/{number}", f"/dev/{name}")


def _raise_loopback() -> None:
    control = _call("socket", 2, 2, 0)
    fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    os.close(control)


def _become(argv: list[str], environ: dict[str, str], uid: int, gid: int, umask: int) -> None:
    os.dup2(_open_port(AGENT_PORT), AGENT_FD)
    os.set_inheritable(AGENT_FD, True)
    os.chroot(_ROOT)
    os.chdir("/")
    os.umask(umask)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, _OPEN_FILES))
    os.setgid(gid)
    os.setuid(uid)
    os.execve(argv[0], argv, environ)


def main() -> None:
    with open("/init.json") as file:
        settings = json.load(file)
    for kind, target in (("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys")):
        _mount(kind, target)
    for module in settings["modules"]:
        _load_module(module)
    clock = _open_port(CLOCK_PORT)
    os.write(clock, b"\0")  # What the host sent before the port was open would be dropped.
    _take_time_and_seed(clock)
    _keep_running(_follow_host, clock)
    _mount_root()
    _raise_loopback()
    command = os.fork()
    if command == 0:
        _become(**settings["command"])
    while os.wait()[0] != command:
        pass
    os._exit(0)  # The kernel panics, and QEMU exits.


if __name__ == "__main__":
    main()

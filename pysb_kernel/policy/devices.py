"""Which devices a profile opens, and what each kind of device may be asked.

The broker continues an allowed `ioctl`, and another thread may swap its descriptor meanwhile. So
every request here must be harmless on the files, sockets and ptys that any worker has.
"""

import re
from collections.abc import Iterable, Set

from pysb_kernel.policy.protected import lies_in

GPU = "gpu"

#: nvidia-cap1 and nvidia-cap2 would configure and monitor all of MIG.
_GPU_NODES = r"/dev/(nvidia(ctl|-uvm|\d+|-caps/nvidia-cap(?![12]$)\d+)|kfd|dri/renderD\d+)"
#: Only a GPU's libraries read these, and they do so before they open a node.
_DRIVER_FILES = (
    r"/proc/driver/nvidia(/(params|version|gpus(/[^/]+(/(information|numa_status))?)?"
    r"|capabilities(/.*)?))?|/proc/driver/nvidia-caps(/.*)?"
    r"|/sys/module/(nvidia\w*|amdgpu)/(initstate|version|refcnt)"
    r"|/sys/devices/virtual/kfd/kfd/topology(/.*)?"
)
#: Other programs probe these too, so asking for one is no sign that a GPU is wanted.
_MACHINE_FILES = (
    r"/proc/(devices|modules)|/sys/devices/system/memory/(block_size_bytes|auto_online_blocks)"
    r"|/sys/(bus/pci/devices|class/drm)|/sys/devices/[\w.:/-]*pci[0-9a-f:]+(/[0-9a-f:.]+|/pci[0-9a-f:]+)*"
    r"/(vendor|device|class|revision|subsystem_vendor|subsystem_device|uevent|numa_node"
    r"|local_cpus|local_cpulist|(max|current)_link_(speed|width)|drm)"
)


def _requests(kind: str, *numbers: int | range) -> frozenset[int]:
    """An ioctl's low 16 bits: its kind and number, without the size that varies by version."""
    flat = (n for each in numbers for n in (each if isinstance(each, range) else [each]))
    return frozenset(ord(kind) << 8 | number for number in flat)


#: What gVisor's nvproxy passes for compute work. The names are in NVIDIA's nv-ioctl-numbers.h,
#: nv_escape.h and uvm_ioctl.h. NV_ESC_IOCTL_XFER_CMD is left out: it wraps any other request.
_NVIDIA = _requests("F", 200, 201, 206, 207, 210, 212, 214, 215, 218) | _requests(
    "F", 0x27, 0x29, 0x2A, 0x2B, 0x34, 0x35, 0x4A, 0x4E, 0x4F, 0x5E
)
_UVM = _requests("\0", 1, 2, range(23, 32), 33, 34, range(37, 40), range(42, 48), 51, 53) | (
    _requests("\0", 65, 66, 68, 70, range(72, 76))
)
#: linux/kfd_ioctl.h, without its debugger (0x0D to 0x10, 0x26) and checkpointing (0x22).
_KFD = _requests("K", range(0x01, 0x0D), range(0x11, 0x22), range(0x23, 0x26))
#: Of drm.h the version, client, capabilities, buffers and sync objects; then amdgpu_drm.h.
_RENDER = _requests("d", 0x00, 0x05, 0x09, 0x0C, 0x2D, 0x2E, range(0xBF, 0xC6)) | (
    _requests("d", range(0xCA, 0xCE), range(0x40, 0x4A), range(0x50, 0x55))
)
#: Exclusive use, modem lines, break, line settings and counters. Never TIOCSTI or TIOCSETD.
_SERIAL = _requests("T", 0x0C, 0x0D, 0x40, range(0x15, 0x19), 0x1E, 0x25, 0x27, 0x28, 0x5C, 0x5D)

_REQUESTS = (
    (r"/dev/nvidia(ctl|\d+)", _NVIDIA),
    (r"/dev/nvidia-uvm", _UVM),
    (r"/dev/kfd", _KFD),
    (r"/dev/dri/renderD\d+", _RENDER),
    (r"/dev/(tty[A-Za-z]+|pts/|rfcomm)\d+", _SERIAL),
    (r"/dev/video\d+", _requests("V", range(105))),
)


def is_gpu_node(path: str) -> bool:
    return re.fullmatch(_GPU_NODES, path) is not None


def is_driver_file(path: str) -> bool:
    return re.fullmatch(_DRIVER_FILES, path) is not None


def gpu_needs(path: str) -> bool:
    """Whether `devices: [gpu]` lets a cell read this real path in /proc or /sys."""
    return is_driver_file(path) or re.fullmatch(_MACHINE_FILES, path) is not None


def requests_for(path: str) -> frozenset[int]:
    """What this device takes beside the requests that any descriptor does."""
    return next((known for nodes, known in _REQUESTS if re.fullmatch(nodes, path)), frozenset())


def covers(devices: Set[str], wanted: str) -> bool:
    """`wanted` is a real path, or `gpu`."""
    if wanted == GPU:
        return GPU in devices
    return lies_in(wanted, devices) or (GPU in devices and is_gpu_node(wanted))


def rule_for(path: str) -> str:
    return f"devices={GPU if is_gpu_node(path) or is_driver_file(path) else path}"


def breach(inner: Iterable[str], outer: Set[str]) -> str | None:
    extra = min((one for one in inner if not covers(outer, one)), default=None)
    return extra and ("use the GPU" if extra == GPU else f"use the device {extra}")


def meet(ours: Set[str], theirs: Set[str]) -> frozenset[str]:
    return frozenset(one for one in ours | theirs if covers(ours, one) and covers(theirs, one))

"""The devices that a `devices` rule opens, and the `ioctl` requests to them."""

import errno
import os
import stat
from contextlib import suppress

from pysb_kernel.broker.loop import Loop
from pysb_kernel.broker.paths import Place
from pysb_kernel.broker.restarts import restart
from pysb_kernel.broker.rules import Refused, Rules, error
from pysb_providers.floor import SELF_OPENED, self_opened
from pysb_providers.linux.notify import Call, as_int
from pysb_providers.linux.numbers import native

_DRIVER_FOLDERS = ("/proc/driver/", "/sys/module/", "/sys/devices/virtual/kfd/")
_FIRST_ASKED_FOR = ("/proc/driver/nvidia/params", "/dev/nvidiactl", "/dev/kfd")


class Devices:
    def __init__(self, loop: Loop, first_rules: Rules, *, has_any: bool) -> None:
        """`has_any` is false in a virtual machine."""
        self._loop, self._has_any = loop, has_any
        self._in_floor = self_opened(first_rules.devices)
        self._opened: set[str] = set()

    def offer_gpu(self, call: Call, rules: Rules, path: str) -> None:
        """CUDA and ROCm read their driver's files first, and give up quietly if they cannot."""
        if not self._has_any and path in _FIRST_ASKED_FOR:
            detail = "A virtual machine has none. Choose another provider, and add devices: [gpu]"
            raise _refused(rules, "the GPU", detail, errno.ENOENT)
        if path.startswith(_DRIVER_FOLDERS) and os.path.exists(path):
            from pysb_kernel.policy.devices import is_driver_file

            if is_driver_file(path) and not rules.files.rules.access(path).level:
                _require(call, rules, path)

    def permit(self, call: Call, rules: Rules, place: Place, flags: int) -> bool:
        """Raise, or return whether the broker is to open it. Else the call has been answered."""
        path = place.path
        is_disk = stat.S_ISBLK(place.status().st_mode)
        if is_disk or not path.startswith("/dev/") or not self._has_any:
            reason = "a disk would open every file on it" if is_disk else "it is not in your /dev"
            raise _refused(rules, path, f"No rule can allow it: {reason}")
        _require(call, rules, path)
        self._opened.add(path)
        if path not in SELF_OPENED:
            return True
        if path not in self._in_floor:
            detail = "A worker must start with it: save devices: [gpu] in the default profile"
            raise _refused(rules, path, f"{detail}, and restart the kernel")
        # Landlock lets no other path be changed, but before Linux 6.2 it overlooks O_TRUNC.
        if flags & os.O_TRUNC:
            raise error(errno.EINVAL)
        if flags & os.O_NOFOLLOW:  # Without it, the path could become a pipe's link in /proc.
            call.proceed()
        else:
            index = 2 if call.number == native().numbers["openat"] else 1
            if not restart(self._loop, call, lambda _: {index: flags | os.O_NOFOLLOW}):
                raise _refused(rules, path, "Opening it needs ptrace, which this machine forbids")
        return False

    def control(self, call: Call, rules: Rules, fd: int, request: int) -> None:
        """Answer an `ioctl` that the filter does not know."""
        path = ""
        with suppress(OSError):
            path = os.readlink(f"/proc/{call.tid}/fd/{as_int(fd)}")
        if path not in self._opened:
            raise error(errno.ENOTTY)
        _require(call, rules, path)
        from pysb_kernel.policy.devices import requests_for

        if request & 0xFFFF not in requests_for(path):
            detail = "No rule can allow it: that request is not passed on to such a device"
            what = f"the ioctl {request % 2**32:#x} on {path}"
            raise _refused(rules, what, detail, errno.ENOTTY)
        call.proceed()


def _require(call: Call, rules: Rules, path: str) -> None:
    from pysb_kernel.policy.devices import covers, rule_for

    rule = rule_for(path)
    wanted = rule.removeprefix("devices=")
    target = path if wanted == path else "the GPU"  # All of a GPU's files are one question.
    is_covered = covers(rules.devices, path) or covers(rules.devices, wanted)
    if not (is_covered or ("use", target) in call.waived):
        raise Refused(rules.refusal("device", "use", target, rule))


def _refused(rules: Rules, target: str, detail: str, code: int = errno.EACCES) -> Refused:
    return Refused(rules.refusal("device", "use", target, None, detail), code)

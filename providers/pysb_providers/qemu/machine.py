"""One QEMU process: no network card, no disk, and three serial ports to the host."""

import fcntl
import json
import os
import socket
import subprocess
import termios
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from pysb_providers.errors import ProviderError
from pysb_providers.qemu import guest_init
from pysb_providers.qemu.hardware import Hardware
from pysb_providers.qemu.initramfs import init_arguments
from pysb_providers.qemu.jail import jailed

_PORTS = (guest_init.FILES_PORT, guest_init.AGENT_PORT, guest_init.CLOCK_PORT)
# numpy's wheels need SSE 4.2. Newer models only add instructions that are slow to emulate.
_EMULATED_CPU = "Nehalem"
_KERNEL_WORDS = (
    "console=ttyS0",
    "quiet",
    "panic=-1",
    "hostname=localhost",
    "sysctl.kernel.yama.ptrace_scope=1",
)
# The emulated timer keeps true time, whereas the cycle counter is calibrated badly on a busy
# host. An emulated processor does not speculate, so there is nothing to mitigate.
_EMULATED_KERNEL_WORDS = ("clocksource=hpet", "tsc=unstable", "no_timer_check", "mitigations=off")
_TRANSLATION_CACHE_MIB = 256
_MONITOR_SECONDS = 120
_LOG_TAIL_BYTES = 2000

_Options = list[tuple[str, str]]


class Machine:
    """Boots with an initramfs, or resumes a saved state. It dies with the thread that made it."""

    def __init__(self, hardware: Hardware, image: BinaryIO, *, resume: bool) -> None:
        pairs = {name: socket.socketpair() for name in (*_PORTS, *([] if resume else ["monitor"]))}
        self._ends = {name: pair[0] for name, pair in pairs.items()}
        self.files, self.agent, self.clock = (self._ends[name] for name in _PORTS)
        self._monitor = None if resume else _Monitor(self._ends["monitor"])
        self._log, log = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        given = {name: pair[1].detach() for name, pair in pairs.items()}
        if resume:
            given["state"] = os.dup(image.fileno())
        start = _resuming(given) if resume else _booting(hardware, image.name, given)
        readable = [] if resume else [hardware.kernel.image, Path(image.name)]
        try:
            self._process = subprocess.Popen(
                _command_line(hardware, given, start),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=list(given.values()),
                cwd="/",
                env={},
                preexec_fn=jailed(hardware.qemu, readable, kvm=hardware.kvm),
            )
        except subprocess.SubprocessError:
            raise ProviderError(
                "Provider qemu cannot confine QEMU, and never runs it unconfined. In a container, "
                "its seccomp profile must allow the calls seccomp, capset and landlock_*."
            ) from None
        finally:
            for descriptor in (log, *given.values()):
                os.close(descriptor)

    def send_time_and_seed(self, *, first: bool) -> None:
        """The guest acknowledges the first with a byte on `clock`. At boot it asks with one."""
        seed = os.urandom(guest_init.SEED_BYTES)
        message = guest_init.CLOCK_MESSAGE.pack(first, time.time_ns(), seed)
        self.clock.send(message, socket.MSG_DONTWAIT)

    def has_quiet_ports(self) -> bool:
        """Whether each side has read all that the other wrote."""
        queues = (termios.FIONREAD, termios.TIOCOUTQ)
        ends = (self.files, self.agent, self.clock)
        return not any(any(fcntl.ioctl(end, queue, bytes(4))) for end in ends for queue in queues)

    def pause(self) -> None:
        self._command("stop")

    def resume(self) -> None:
        self._command("cont")

    def save(self, file: BinaryIO) -> None:
        """Write the paused machine's memory and devices."""
        self._command("getfd", [file.fileno()], fdname="state")
        self._command("migrate-set-parameters", (), **{"max-bandwidth": 2**40})
        self._command("migrate", uri="fd:state")
        while (progress := self._command("query-migrate"))["status"] != "completed":
            if progress["status"] == "failed":
                cause = progress.get("error-desc", "no cause given")
                raise ProviderError(f"Provider qemu could not write {file.name}: {cause}")
            time.sleep(0.02)

    def last_words(self) -> str:
        """The end of what QEMU and the guest's console have said, as plain text."""
        try:
            text = os.read(self._log, 2**16)[-_LOG_TAIL_BYTES:].decode("ascii", "replace")
        except BlockingIOError:
            return ""
        return "".join(char for char in text if char.isprintable() or char == "\n").strip()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        os.close(self._log)
        for end in self._ends.values():
            end.close()

    def _command(self, name: str, descriptors: Sequence[int] = (), **arguments: object) -> Any:
        assert self._monitor is not None, "a restored machine has no monitor"
        return self._monitor.command(name, descriptors, arguments)


class _Monitor:
    """QEMU's control protocol. Only a machine that has run no cell has one."""

    def __init__(self, end: socket.socket) -> None:
        end.settimeout(_MONITOR_SECONDS)
        self._end = end
        self._lines = end.makefile("rb")
        self._greeted = False

    def command(self, name: str, descriptors: Sequence[int], arguments: dict[str, object]) -> Any:
        if not self._greeted:
            self._greeted = True
            self.command("qmp_capabilities", (), {})
        request = json.dumps({"execute": name, "arguments": arguments}).encode()
        socket.send_fds(self._end, [request], descriptors)
        for line in self._lines:
            answer = json.loads(line)
            if "error" in answer:
                raise ProviderError(f"QEMU refused {name}: {answer['error']['desc']}")
            if "return" in answer:
                return answer["return"]
        raise ProviderError(f"QEMU ended during {name}.")


def _command_line(hardware: Hardware, descriptors: dict[str, int], start: _Options) -> list[str]:
    options = [
        ("-machine", "q35,sata=off,smbus=off,usb=off,vmport=off,smm=off,dump-guest-core=off"),
        ("-accel", "kvm" if hardware.kvm else f"tcg,tb-size={_TRANSLATION_CACHE_MIB}"),
        ("-cpu", "host,-vmx,-svm" if hardware.kvm else _EMULATED_CPU),
        ("-m", f"{hardware.memory_mib}M"),
        ("-smp", str(hardware.cpus)),
        ("-display", "none"),
        ("-nic", "none"),
        ("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
        ("-global", "migration.store-global-state=off"),  # so a restored machine runs at once
        ("-device", "virtio-serial-pci,max_ports=4"),
    ]
    for port in _PORTS:
        options.append(("-chardev", f"socket,id={port},fd={descriptors[port]}"))
        options.append(("-device", f"virtserialport,chardev={port},name={port}"))
    flags = ["-nodefaults", "-no-user-config", "-no-reboot"]
    return [str(hardware.qemu), *flags, *(word for option in options + start for word in option)]


def _booting(hardware: Hardware, initramfs: str, descriptors: dict[str, int]) -> _Options:
    words = [*_KERNEL_WORDS, *(() if hardware.kvm else _EMULATED_KERNEL_WORDS), init_arguments()]
    return [
        ("-kernel", str(hardware.kernel.image)),
        ("-initrd", initramfs),
        ("-append", " ".join(words)),
        ("-serial", "stdio"),
        ("-chardev", f"socket,id=monitor,fd={descriptors['monitor']}"),
        ("-mon", "chardev=monitor,mode=control"),
    ]


def _resuming(descriptors: dict[str, int]) -> _Options:
    return [
        ("-option-rom", "linuxboot_dma.bin"),  # -kernel added it, so the state expects it
        ("-serial", "null"),
        ("-incoming", f"fd:{descriptors['state']}"),
    ]

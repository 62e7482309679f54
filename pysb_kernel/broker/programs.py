"""The calls that act on another process.

A pid comes in a register, where it cannot change after the check, so these calls are continued.
"""

import errno
import os
import struct
from collections.abc import Callable

from pysb_kernel.broker import procfs
from pysb_kernel.broker.access import Access
from pysb_kernel.broker.opening import Handlers
from pysb_kernel.broker.paths import Paths
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.rules import error
from pysb_kernel.broker.tree import send_signal
from pysb_providers.linux.notify import Call, as_int
from pysb_providers.syscall_rules import TIOCSCTTY

_SA_RESTART = 0x10000000
_LAST_SIGNAL = 64
_ONE_TARGET = """
tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo prlimit64
sched_setaffinity sched_setparam sched_setscheduler sched_setattr
"""


class Programs:
    def __init__(self, paths: Paths, access: Access, processes: Processes) -> None:
        self._access, self._processes = access, processes

    def handlers(self) -> Handlers:
        return {
            "kill": self._kill,
            "pidfd_send_signal": self._signal_by_descriptor,
            "setpgid": self._change_group,
            "fcntl": self._set_owner,
            "ioctl": self._control,
            "rt_sigaction": _restart_after_sigchld,
            "setpriority": self._if_one_process(os.PRIO_PROCESS),
            "ioprio_set": self._if_one_process(1),
            **dict.fromkeys(_ONE_TARGET.split(), self._act_on),
        }

    def _act_on(self, call: Call, pid: int, *_: int) -> None:
        if pid := as_int(pid):
            self._require_running(self._processes.outer_id(pid))
        call.proceed()

    def _if_one_process(self, process_kind: int) -> Callable[..., None]:
        def handle(call: Call, kind: int, pid: int, *_: int) -> None:
            if as_int(kind) != process_kind:
                raise error(errno.EPERM)
            self._act_on(call, pid)

        return handle

    def _kill(self, call: Call, pid: int, signum: int, *_: int) -> None:
        pid, signum = as_int(pid), as_int(signum)
        if pid > 0:
            self._act_on(call, pid)
            return
        if pid == -1 or not 0 <= signum <= _LAST_SIGNAL:
            raise error(errno.EPERM if pid == -1 else errno.EINVAL)
        running, parked = self._members(self._group(call, -pid))
        if not running:
            raise error(errno.ESRCH)
        if not parked:
            call.proceed()
            return
        for member in running:
            send_signal(member, signum)
        call.succeed()

    def _signal_by_descriptor(self, call: Call, fd: int, signum: int, *_: int) -> None:
        pid = procfs.fields(f"{call.tid}/fdinfo/{as_int(fd)}").get("Pid")
        if pid is None:
            raise error(errno.EBADF)
        self._require_running(int(pid))
        os.kill(int(pid), as_int(signum))
        call.succeed()

    def _change_group(self, call: Call, pid: int, group: int, *_: int) -> None:
        """Linux hangs up a stopped group when its last member with a parent outside it ends.

        So no process joins a group that has a parked member, or leaves a child behind in one.
        """
        if self._processes.parked:
            pid, group = as_int(pid), as_int(group)
            mover = self._processes.outer_id(pid) if pid else int(call.status("Tgid"))
            self._require_running(mover)
            joins = group and self._members(self._group(call, group))[1]
            has_child = any(stat.parent == mover for stat in self._processes.everyone().values())
            if joins or (has_child and self._members(os.getpgid(mover))[1]):
                raise error(errno.EPERM)
        call.proceed()

    def _set_owner(self, call: Call, _fd: int, _command: int, owner: int, *_: int) -> None:
        """The owner gets SIGIO at any later time, when it may be parked: so only oneself."""
        owner = as_int(owner)
        if owner and self._processes.outer_id(owner) != int(call.status("Tgid")):
            raise error(errno.EPERM)
        call.proceed()

    def _control(self, call: Call, fd: int, request: int, *_: int) -> None:
        if as_int(request) == TIOCSCTTY:
            self._take_terminal(call)
        else:
            self._access.devices.control(call, self._access.rules, fd, request)

    def _take_terminal(self, call: Call) -> None:
        """A controlling terminal signals the members of its session, parked ones too."""
        if self._processes.parked:
            session = os.getsid(call.tid)
            for pid, stat in self._processes.everyone().items():
                if stat.session == session and self._processes.is_parked(pid, stat):
                    raise error(errno.EPERM)
        call.proceed()

    def _require_running(self, pid: int) -> None:
        if pid <= 0 or not self._processes.is_running(pid):
            raise error(errno.EPERM if os.path.exists(f"/proc/{pid}") else errno.ESRCH)

    def _group(self, call: Call, inner: int) -> int:
        return self._processes.outer_id(inner, "NSpgid") if inner else os.getpgid(call.tid)

    def _members(self, group: int) -> tuple[list[int], list[int]]:
        """The running and the parked. A group lies in one session, so it holds no stranger."""
        members = {pid: s for pid, s in self._processes.everyone().items() if s.group == group}
        parked = [pid for pid, stat in members.items() if self._processes.is_parked(pid, stat)]
        return [pid for pid in members if pid not in parked], parked


def _restart_after_sigchld(call: Call, _signum: int, action: int, *_: int) -> None:
    """Add SA_RESTART to a SIGCHLD handler, in libc's own copy of its description.

    A signal interrupts a call that the broker has not yet taken. Shells do not expect that of
    fork, and a child that ends during the next fork of a pipeline is the usual case.
    """
    if action:
        handler, flags = struct.unpack("QQ", call.read(action, 16))
        if handler > 1 and not flags & _SA_RESTART:
            call.write(action + 8, struct.pack("Q", flags | _SA_RESTART))
    call.proceed()

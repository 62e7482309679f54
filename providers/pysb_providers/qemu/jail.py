"""Confines QEMU itself, so that a guest which breaks into it has gained next to nothing."""

import errno
import os
import resource
import signal
from collections.abc import Callable, Iterable
from pathlib import Path

from pysb_providers.linux import landlock, libc, seccomp
from pysb_providers.linux.seccomp import ALLOW, Rule, When, fail

_SYSTEM = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/nix/store")
_BELOW_PREFIX = ("lib", "lib64", "share/qemu", "share/seabios", "share/seavgabios")
#: No call here makes a socket or a process, changes a file's name or mode, or names a process.
#: QEMU's own filter takes `execve` away once it runs.
_ALLOWED = """
read write readv writev pread64 preadv lseek close dup dup2 dup3 pipe2 fdatasync fsync getdents64
stat lstat fstat newfstatat statx fstatfs statfs access faccessat faccessat2 readlink readlinkat
getcwd poll ppoll pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2 signalfd4
timerfd_create timerfd_settime sendmsg recvmsg sendto recvfrom shutdown getsockname getpeername
getsockopt brk mmap munmap mremap mprotect madvise membarrier get_mempolicy memfd_create
futex set_robust_list set_tid_address rseq arch_prctl seccomp execve exit exit_group
rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait sigaltstack restart_syscall
time gettimeofday clock_gettime clock_getres nanosleep clock_nanosleep sched_yield
sched_getaffinity getpid gettid getuid geteuid getgid getegid getrandom getrusage uname sysinfo
"""
_REFUSE = fail(errno.EPERM)
_CLONE_THREAD = 0x10000
_KVM_IOCTLS, _FIONBIO = 0xAE00, 0x5421
_FLAG_COMMANDS = (0, 1, 2, 3, 4, 1030)  # duplicate a descriptor; get and set its flags


def jailed(qemu: Path, files: Iterable[Path], *, kvm: bool) -> Callable[[], None]:
    """Return what a new child does before it becomes QEMU. It may also read `files`."""
    parent = os.getpid()
    own = [qemu, *(qemu.parent.parent / part for part in _BELOW_PREFIX), *files]

    def enter() -> None:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
        libc.drop_capabilities()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # It would shut the machine down.
        libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        landlock.restrict([*_SYSTEM, *map(str, own)], ["/dev/kvm"] if kvm else [])
        seccomp.install(_rules(os.getpid()), listen=False)

    return enter


def _rules(pid: int) -> dict[str, Rule]:
    return {
        **dict.fromkeys(_ALLOWED.split(), (ALLOW,)),
        # Landlock did not cover truncation before Linux 6.2.
        "openat": (When(2, 0, ALLOW, mask=os.O_TRUNC), _REFUSE),
        "clone": (When(0, _CLONE_THREAD, ALLOW, mask=_CLONE_THREAD), _REFUSE),
        "tgkill": (When(0, pid, ALLOW), _REFUSE),
        "prlimit64": (When(0, 0, ALLOW), _REFUSE),
        "prctl": (When(0, libc.PR_SET_PDEATHSIG, _REFUSE), ALLOW),
        "fcntl": (*(When(1, command, ALLOW) for command in _FLAG_COMMANDS), _REFUSE),
        "ioctl": (
            When(1, _KVM_IOCTLS, ALLOW, mask=0xFF00),
            When(1, _FIONBIO, ALLOW),
            fail(errno.ENOTTY),
        ),
    }

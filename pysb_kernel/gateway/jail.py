"""Confines the gateway, so that a peer which breaks into it gains only the open connections."""

import errno
import os
import resource
import socket
import sys

from pysb_providers.linux import landlock, libc, seccomp
from pysb_providers.linux.seccomp import ALLOW, Rule, When, fail

#: No call here makes or connects a socket, starts a program, changes a file, or names a process.
_ALLOWED = """
read write readv writev pread64 lseek close dup2 dup3 pipe2 splice memfd_create getdents64
stat lstat fstat newfstatat statx getcwd poll ppoll epoll_ctl epoll_wait epoll_pwait epoll_pwait2
recvfrom recvmsg shutdown getsockname getpeername getsockopt
brk mmap munmap mremap mprotect madvise futex set_robust_list rseq exit exit_group
rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall
time gettimeofday clock_gettime clock_getres clock_nanosleep pselect6 sched_yield
sched_getaffinity getpid gettid getuid geteuid getgid getegid getrandom uname
"""
_REFUSE = fail(errno.EPERM)
_CLONE_THREAD = 0x10000
_IOCTLS = (0x5421, 0x894B)  # FIONBIO, SIOCOUTQNSD
_FCNTLS = (1, 2, 3, 1030, 1031)  # descriptor flags, F_GETFL, duplicate, the size of a pipe
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_ALLOWED.split(), (ALLOW,)),
    # Landlock did not cover truncation before Linux 6.2.
    **{
        name: (When(flags, 0, ALLOW, mask=os.O_TRUNC), _REFUSE)
        for name, flags in (("open", 1), ("openat", 2))
    },
    # With Fast Open, a send would connect a socket that was cut to any address.
    **{
        name: (When(flags, 0, ALLOW, mask=socket.MSG_FASTOPEN), _REFUSE)
        for name, flags in (("sendto", 3), ("sendmsg", 2))
    },
    # The options of IP include source routes.
    "setsockopt": (When(1, socket.SOL_SOCKET, ALLOW), When(1, socket.IPPROTO_TCP, ALLOW), _REFUSE),
    "clone": (When(0, _CLONE_THREAD, ALLOW, mask=_CLONE_THREAD), _REFUSE),
    "fcntl": (*(When(1, command, ALLOW) for command in _FCNTLS), _REFUSE),
    "ioctl": (*(When(1, request, ALLOW) for request in _IOCTLS), fail(errno.ENOTTY)),
}


def confine() -> None:
    """Call this before any thread starts. Only the packages that are loaded stay readable."""
    # Not `sys.path`: a folder on it may hold more than Python.
    packages = [module for name, module in sys.modules.items() if "." not in name]
    folders = [path for package in packages for path in getattr(package, "__path__", ())]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    libc.drop_capabilities()
    landlock.restrict([os.path.dirname(os.__file__), *folders])
    seccomp.install(_RULES, listen=False)

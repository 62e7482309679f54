"""The worker's seccomp filter, as a table. A syscall that is not named here fails with ENOSYS.

docs/syscalls.md gives the reason for each class. The constants are the same on both machines.
"""

import errno
import os

from pysb_providers.linux.libc import AT_FDCWD, AT_SYMLINK_NOFOLLOW
from pysb_providers.linux.seccomp import ALLOW, NEW_LISTENER, NOTIFY, Rule, Unless, When, fail

#: The broker puts its stand-ins for UDP sockets at these descriptors.
STAND_IN_DESCRIPTORS = range(896, 1024)
#: The broker puts databases that may only be read at these, and sees their locks.
DATABASE_DESCRIPTORS = range(864, 896)
#: An open with exactly these flags is left to Landlock. O_NOFOLLOW keeps it from the links in
#: /proc, which lead to pipes that Landlock does not judge.
DIRECT_READ = os.O_RDONLY | os.O_CLOEXEC | os.O_NOFOLLOW | os.O_NOCTTY | os.O_DSYNC
TIOCSCTTY = 0x540E

#: These act only on the caller, on descriptors that it holds, or read metadata.
_ALLOWED = """
read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close close_range
dup dup2 dup3 pipe pipe2 sendfile splice tee vmsplice copy_file_range ftruncate flock fsync
fdatasync sync syncfs sync_file_range fadvise64 readahead getdents getdents64 memfd_create umask
stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2
getcwd chdir fchdir fgetxattr flistxattr
poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait
epoll_pwait2 eventfd eventfd2 signalfd signalfd4 timerfd_create timerfd_settime timerfd_gettime
inotify_init inotify_init1 inotify_rm_watch shutdown recvmmsg
brk mmap munmap mremap mprotect msync mincore madvise mlock mlock2 munlock mlockall munlockall
mbind get_mempolicy set_mempolicy set_mempolicy_home_node membarrier mseal map_shadow_stack
pkey_alloc pkey_free pkey_mprotect
futex futex_waitv futex_wake futex_wait futex_requeue set_robust_list set_tid_address rseq
arch_prctl personality restart_syscall exit exit_group wait4 waitid pidfd_open setsid
rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait rt_sigsuspend sigaltstack pause
alarm getitimer setitimer timer_create timer_settime timer_gettime timer_getoverrun timer_delete
time gettimeofday clock_gettime clock_getres nanosleep clock_nanosleep times
getpid getppid gettid getpgrp getpgid getsid getuid geteuid getresuid getgid getegid getresgid
getgroups setuid setgid setreuid setregid setresuid setresgid setfsuid setfsgid setgroups
capget capset getrlimit setrlimit getrusage getpriority ioprio_get getcpu getrandom uname sysinfo
sched_yield sched_getaffinity sched_getparam sched_getscheduler sched_getattr
sched_get_priority_max sched_get_priority_min sched_rr_get_interval
landlock_create_ruleset landlock_add_rule landlock_restrict_self
"""
#: The broker judges these.
_BROKERED = """
creat mkdir mkdirat mknod mknodat rmdir unlink unlinkat rename renameat renameat2 link linkat
symlink symlinkat truncate fallocate chmod fchmod fchmodat chown lchown fchown fchownat
utime utimes futimesat utimensat setxattr lsetxattr fsetxattr removexattr lremovexattr
fremovexattr getxattr lgetxattr listxattr llistxattr inotify_add_watch readlink
execve execveat fork vfork kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo pidfd_send_signal
setpgid setpriority ioprio_set socket socketpair connect bind listen accept accept4 getpeername
"""
_FORBIDDEN = """
ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp
setns mount umount2 pivot_root chroot
"""

_REFUSE = fail(errno.EPERM)
_CLONE_THREAD = 0x10000
_CLONE_NEW_NAMESPACES = 0x7E020000
_CLONE_NEW_TIME = 0x80
_MSG_FASTOPEN = 0x20000000
_SOL_IP, _SOL_IPV6, _SO_BINDTODEVICE, _SO_BINDTOIFINDEX = 0, 41, 25, 62
_SO_LINGER = 13
_SO_REUSEPORT = 15
_SIGCHLD = 17
_PR_SET_DUMPABLE, _PR_SET_MM, _PR_SCHED_CORE = 4, 35, 62
_F_SETLK, _F_SETOWN, _F_SETSIG, _F_SETOWN_EX, _F_SETLEASE = 6, 8, 10, 15, 1024
_FCNTLS = (
    *range(8),  # duplication, flags and locks
    *(9, 11, 16, 1025, 1027, 1028),  # questions
    *(36, 37, 38),  # locks of an open file
    *(1026, *range(1030, 1037)),  # a folder's events, duplication, pipe sizes, seals, hints
)
_IOCTLS = (
    *range(0x5401, 0x540C),  # terminal attributes, draining and flushing
    *(0x802C542A, 0x402C542B, 0x402C542C, 0x402C542D),  # the same, with free baud rates
    *(0x540F, 0x5410, 0x5422, 0x5429),  # the controlling terminal and its process group
    *(0x5413, 0x5414, 0x5420),  # window size, packet mode
    *(0x80045430, 0x40045431, 0x5441),  # a pty's number, lock and peer
    *(0x5411, 0x541B, 0x5421, 0x5450, 0x5451, 0x5452, 0x8905),  # queue sizes, descriptor flags
    0x80086601,  # FS_IOC_GETFLAGS
)


def _if_set(argument: int, bits: int, action: int) -> When:
    return When(argument, bits, action, mask=bits)


def _if_clear(argument: int, bits: int, action: int) -> When:
    return When(argument, 0, action, mask=bits)


def _rules_by_argument() -> dict[str, Rule]:
    stand_in = When(0, STAND_IN_DESCRIPTORS.start, NOTIFY, mask=2**32 - len(STAND_IN_DESCRIPTORS))
    own_process = (When(0, 0, ALLOW), NOTIFY)
    return {
        # An O_PATH descriptor reads nothing, and the broker could not inject one.
        "openat": (When(2, DIRECT_READ, ALLOW), _if_set(2, os.O_PATH, ALLOW), NOTIFY),
        "open": (_if_set(1, os.O_PATH, ALLOW), NOTIFY),
        # For /proc/self/exe, which no program reads by way of a folder's descriptor.
        "readlinkat": (When(0, AT_FDCWD % 2**32, NOTIFY), ALLOW),
        "fcntl": (
            When(1, _F_SETOWN, NOTIFY),
            *(When(1, command, _REFUSE) for command in (_F_SETSIG, _F_SETOWN_EX, _F_SETLEASE)),
            *(When(1, command, ALLOW) for command in _FCNTLS if command != _F_SETLK),
            Unless(1, _F_SETLK, fail(errno.EINVAL)),
            When(0, DATABASE_DESCRIPTORS.start, NOTIFY, mask=2**32 - len(DATABASE_DESCRIPTORS)),
            ALLOW,
        ),
        "ioctl": (
            *(When(1, request, ALLOW) for request in _IOCTLS),
            NOTIFY,
        ),
        # No socket of the worker's is a datagram socket, so only Fast Open uses an address here.
        "sendto": (stand_in, _if_set(3, _MSG_FASTOPEN, NOTIFY), ALLOW),
        "sendmsg": (stand_in, _if_set(2, _MSG_FASTOPEN, NOTIFY), ALLOW),
        "sendmmsg": (stand_in, _if_set(3, _MSG_FASTOPEN, NOTIFY), ALLOW),
        **dict.fromkeys(("recvfrom", "recvmsg", "getsockopt", "getsockname"), (stand_in, ALLOW)),
        # Some options of IP, and a choice of interface, would send packets past loopback.
        "setsockopt": (
            stand_in,
            *(When(1, level, NOTIFY) for level in (_SOL_IP, _SOL_IPV6)),
            *(When(2, option, NOTIFY) for option in (_SO_BINDTODEVICE, _SO_BINDTOIFINDEX)),
            When(2, _SO_REUSEPORT, NOTIFY),  # Another program's listener may then share the port.
            When(2, _SO_LINGER, NOTIFY),  # It could stall a close in the broker or the host.
            ALLOW,
        ),
        "clone": (
            When(0, _CLONE_THREAD, ALLOW, mask=_CLONE_THREAD | _CLONE_NEW_NAMESPACES),
            _if_clear(0, _CLONE_NEW_NAMESPACES, NOTIFY),
            _REFUSE,
        ),
        "unshare": (_if_clear(0, _CLONE_NEW_NAMESPACES | _CLONE_NEW_TIME, ALLOW), _REFUSE),
        "seccomp": (_if_set(1, NEW_LISTENER, _REFUSE), ALLOW),
        "prctl": (
            # The broker could neither read the calls of an undumpable process nor measure it.
            When(0, _PR_SET_DUMPABLE, fail(0)),
            # One makes a command line of any length for the broker to read; one takes a pid.
            *(When(0, option, _REFUSE) for option in (_PR_SET_MM, _PR_SCHED_CORE)),
            ALLOW,
        ),
        "rt_sigaction": (When(0, _SIGCHLD, NOTIFY), ALLOW),
        "prlimit64": own_process,
        "sched_setaffinity": own_process,
        "sched_setparam": own_process,
        "sched_setscheduler": own_process,
        "sched_setattr": own_process,
        **dict.fromkeys(
            ("get_robust_list", "move_pages", "migrate_pages"), (When(0, 0, ALLOW), _REFUSE)
        ),
    }


def _rules_for_home() -> dict[str, Rule]:
    """The broker answers for the links in $HOME. No descriptor of a folder leads to them."""
    by_path = When(0, AT_FDCWD % 2**32, NOTIFY)
    return {
        "lstat": (NOTIFY,),
        "newfstatat": (_if_clear(3, AT_SYMLINK_NOFOLLOW, ALLOW), by_path, ALLOW),
        "statx": (_if_clear(2, AT_SYMLINK_NOFOLLOW, ALLOW), by_path, ALLOW),
    }


def worker_rules(*, has_home: bool = False) -> dict[str, Rule]:
    return {
        **_rules_by_argument(),
        **dict.fromkeys(_BROKERED.split(), (NOTIFY,)),
        **dict.fromkeys(_ALLOWED.split(), (ALLOW,)),
        **dict.fromkeys(_FORBIDDEN.split(), (_REFUSE,)),
        **(_rules_for_home() if has_home else {}),
    }

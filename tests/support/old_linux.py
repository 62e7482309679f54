"""Makes this kernel answer as Linux 5.15 does, to this process and all that it starts.

`python -m tests.support.old_linux PYTEST_ARGUMENTS` runs tests so. Landlock then handles only the
rights of its first version, and a signal ends a call's wait for the broker.
"""

import errno
import sys

from pysb_providers.linux import libc, seccomp
from pysb_providers.linux.numbers import native
from pysb_providers.linux.seccomp import ALLOW, When, fail

_LAST_SYSCALL = 448
_WAIT_KILLABLE_RECV, _MFD_NOEXEC_SEAL, _MFD_EXEC = 32, 8, 16
_NOTIF_SET_FLAGS, _PIDFD_GET_INFO = 0x40082104, 0xC040FF0B


def pretend(**others: list[int]) -> None:
    def invalid(argument: int, bit: int) -> When:
        return When(argument, bit, fail(errno.EINVAL), mask=bit)

    rules = {name: [ALLOW] for name, number in native().numbers.items() if number <= _LAST_SYSCALL}
    rules["seccomp"] = [invalid(1, _WAIT_KILLABLE_RECV), ALLOW]
    rules["memfd_create"] = [invalid(1, _MFD_NOEXEC_SEAL), invalid(1, _MFD_EXEC), ALLOW]
    rules["ioctl"] = [
        When(1, _NOTIF_SET_FLAGS, fail(errno.EINVAL)),
        When(1, _PIDFD_GET_INFO, fail(errno.ENOTTY)),
        ALLOW,
    ]
    # A filter cannot return 1. Version 0 is taken for the first, too.
    rules["landlock_create_ruleset"] = [When(2, 1, fail(0)), ALLOW]
    libc.prctl(libc.PR_SET_NO_NEW_PRIVS, 1)
    seccomp.install(rules | others, listen=False)


if __name__ == "__main__":
    import pytest

    pretend()
    sys.exit(pytest.main(sys.argv[1:]))

"""Takes each of the worker's calls to its handler, and holds a refused one for the host."""

import errno
import fcntl
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pysb_kernel.broker.access import Access
from pysb_kernel.broker.attributes import AttributeCalls
from pysb_kernel.broker.databases import Databases, looks_like_sqlite
from pysb_kernel.broker.entries import Entries
from pysb_kernel.broker.file_access import Postponed
from pysb_kernel.broker.inet import Inet
from pysb_kernel.broker.inet.probes import is_client_probe
from pysb_kernel.broker.opening import Handlers, OnChange, OpenCalls
from pysb_kernel.broker.paths import Paths
from pysb_kernel.broker.processes import Processes
from pysb_kernel.broker.programs import Programs
from pysb_kernel.broker.revocation import Revocation
from pysb_kernel.broker.rules import Refused, Rules, error
from pysb_kernel.broker.sockets import SocketCalls
from pysb_kernel.broker.waiting import Waiting
from pysb_providers.linux.notify import Call, as_int
from pysb_providers.linux.numbers import native

if TYPE_CHECKING:
    from pysb_kernel.policy.denial import Refusal


class Mediator:
    def __init__(
        self,
        paths: Paths,
        access: Access,
        processes: Processes,
        waiting: Waiting,
        inet: Inet,
        tmp: str,
        made_up: Mapping[str, bytes],
        on_change: OnChange,
        others: Handlers,
    ) -> None:
        """`others` handle the calls that reach no file, process or address, such as `fork`."""
        self._access, self._waiting, self._inet = access, waiting, inet
        self._revocation = Revocation(access, processes)
        handlers = {
            **others,
            **OpenCalls(paths, access, processes, waiting, on_change, made_up).handlers(),
            **Entries(paths, access, on_change).handlers(),
            **AttributeCalls(paths, access).handlers(),
            **Programs(paths, access, processes).handlers(),
            **SocketCalls(paths, access, waiting, inet, tmp).handlers(),
        }
        self._databases = Databases(paths, access, self._revocation, waiting, on_change)
        self._set_owner, handlers["fcntl"] = handlers["fcntl"], self._fcntl
        #: Counts a refusal that the host need not see again. It gets the call's errno too.
        self.is_repeat: Callable[[Call, Refusal, int], bool] = lambda *_: False
        numbers = native().numbers
        self._openat = numbers["openat"]
        self._handlers = {numbers[name]: handlers[name] for name in handlers.keys() & numbers}

    def set_rules(self, rules: dict[str, Any], revoke: bool) -> None:
        access = self._access
        access.rules = Rules(rules)
        self._inet.profile_changed()
        self._revocation.profile_changed(revoke=revoke)
        access.visible.grant(access.rules.exposed, access.rules.named)

    def handle(self, call: Call) -> None:
        try:
            if self._revocation.due:
                self._revocation.apply(call)
            try:
                self._handlers[call.number](call, *call.args)
            except Refused as refused:
                is_open = call.number == self._openat and refused.refusal.action == "write"
                if not (is_open and looks_like_sqlite(call.args[2])):
                    raise
                self._databases.open_for_reading(call, refused)
        except OSError as error:
            call.fail(error.errno or errno.EIO)
        except Refused as refused:
            self._hold(call, refused)
        except Postponed as later:
            later.then(lambda: self.handle(call))
        except (ValueError, OverflowError):
            call.fail(errno.EINVAL)
        except Exception:
            # A fault of ours refuses this call. It need not cost the notebook its variables.
            sys.excepthook(*sys.exc_info())
            call.fail(errno.EIO)

    def _fcntl(self, call: Call, fd: int, command: int, *others: int) -> None:
        if as_int(command) == fcntl.F_SETLK:
            self._databases.lock(call, fd, command, *others)
        elif as_int(command) == fcntl.F_SETOWN:
            self._set_owner(call, fd, command, *others)
        else:
            raise error(errno.EINVAL)

    def _hold(self, call: Call, refused: Refused) -> None:
        refusal, code, may_be_allowed = refused.refusal, refused.code, refused.may_be_allowed
        if is_client_probe(call, refusal.target) or self.is_repeat(call, refusal, code):
            call.fail(code)
            return

        def resume(allowed: bool | None) -> None:
            if allowed and may_be_allowed:
                # Judged anew, since the path may name another file by now.
                call.waived += ((refusal.action, refusal.target),)
                if refusal.kind == "file":
                    self._access.visible.allow_once(refusal.target)
                self.handle(call)
            elif refusal.notice:
                self.handle(call)
            else:
                call.fail(errno.EINTR if allowed is None else code)

        try:
            self._waiting.show(refusal, may_be_allowed, resume, call)
        except OSError:  # It could not be held.
            call.fail(code)

"""The main shell and the subshells. Each serves its own requests in order."""

import collections
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pysb_kernel.jupyter.sockets import Request
from pysb_kernel.session.engine import Engine

if TYPE_CHECKING:
    from pysb_kernel.session.subshells import Subshell

#: JupyterLab can be set to make one for each comm. One costs a thread only once it needs it.
MAX_SUBSHELLS = 10_000
_AWAITS = re.compile(r"\bawait\b|\basync\s+(?:for|with)\b")


class UnknownSubshellError(LookupError):
    def __init__(self, name: object) -> None:
        super().__init__(f"Unknown subshell_id {name!r}")


class Shell:
    def __init__(self, engine: Engine, name: str | None = None) -> None:
        self.name = name
        self.queue: collections.deque[Request] = collections.deque()
        self.aborted: set[int] = set()  # the identities of requests in the queue
        self.running: Request | None = None
        self.is_deleted = False
        self._engine = engine

    @property
    def engine(self) -> "Engine | Subshell":
        """What serves its requests."""
        if self.name is None:
            return self._engine
        return self._subshell(self.name)

    def release(self) -> None:
        """A deleted subshell first serves what it had been sent."""
        if self.name and self.is_deleted and self.running is None:
            self._subshell(self.name).close()

    def _subshell(self, name: str) -> "Subshell":
        from pysb_kernel.session.subshells import Subshell

        return Subshell(self._engine, name)


class Shells:
    def __init__(self, engine: Engine) -> None:
        self.main = Shell(engine)
        self._engine = engine
        # As on ipykernel, a cell that awaits a widget hears from it, even with no subshell.
        self._awaited = Shell(engine, "comms")
        self._subshells: dict[str, Shell] = {}

    def __iter__(self) -> Iterator[Shell]:
        return iter((self.main, self._awaited, *self._subshells.values()))

    @property
    def names(self) -> list[str]:
        return list(self._subshells)

    def of(self, request: Request) -> Shell:
        comm_id = request.content.get("comm_id") if request.kind.startswith("comm_") else None
        if (name := request.header.get("subshell_id")) is not None:
            shell = self._find(name)
        elif comm_id and (self._awaited.running or _may_await(self.main.running)):
            shell = self._awaited
        else:
            return self.main
        # JupyterLab opens a comm on the main shell while it waits for that comm's subshell.
        earlier = (self.main.running, *self.main.queue) if comm_id else ()
        must_follow = any(other and other.content.get("comm_id") == comm_id for other in earlier)
        return self.main if must_follow else shell

    def create(self) -> str:
        if len(self._subshells) >= MAX_SUBSHELLS:
            raise RuntimeError(f"There are {MAX_SUBSHELLS:,} subshells already. Delete some.")
        name = os.urandom(16).hex()
        self._subshells[name] = Shell(self._engine, name)
        return name

    def delete(self, name: object) -> None:
        shell = self._find(name)
        del self._subshells[str(name)]
        shell.is_deleted = True
        shell.release()

    def _find(self, name: object) -> Shell:
        if not isinstance(name, str) or name not in self._subshells:
            raise UnknownSubshellError(name)
        return self._subshells[name]


def _may_await(request: Request | None) -> bool:
    """Only for a client that offers stdin. nbclient does not, and needs its comms in order."""
    content = request.content if request else {}
    return bool(content.get("allow_stdin") and _AWAITS.search(str(content.get("code"))))

"""What all of a session's workers and cells share."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any

from pysb_kernel.policy.profile import Profile
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session.approvals import Approvals
from pysb_kernel.session.tools import Tools
from pysb_kernel.store.log import DecisionLog
from pysb_kernel.wire.frames import Message


@dataclass(frozen=True)
class Services:
    environ: Mapping[str, str]
    resolver: ProfileResolver
    approvals: Approvals
    log: DecisionLog
    tools: Tools
    notify: Callable[[Message], None]
    comm_is_taken: Callable[[str], bool]
    _warned: set[str] = field(default_factory=set)

    def base_profile(self, pin: str | None) -> Callable[[], Profile]:
        """Gives the profile of a cell that selects none."""
        return self.resolver.default if pin is None else lambda: self.resolver.choose(pin)

    def new_warnings(self) -> list[str]:
        """What the profile file warns of, and what keeps the log from being written, each once.

        One that went away and has come back is new again.
        """
        warnings = [str(warning) for warning in self.resolver.warnings]
        if failure := self.log.failure:
            warnings.append(
                f"The decision log {self.log.path} cannot be written: {failure.strerror}. "
                "The rules are still enforced, but records are lost until that is mended."
            )
        new = [warning for warning in warnings if warning not in self._warned]
        self._warned.clear()
        self._warned.update(warnings)
        return new


@dataclass
class Tasks:
    """Background tasks with one owner, who ends them."""

    running: set[asyncio.Task[Any]] = field(default_factory=set)

    def start(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.ensure_future(work)
        self.running.add(task)
        task.add_done_callback(self.running.discard)
        return task

    def cancel(self) -> None:
        for task in self.running:
            task.cancel()

    async def finish(self) -> None:
        await asyncio.gather(*self.running, return_exceptions=True)

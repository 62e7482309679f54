"""A cell that has used up its time, memory or disk is paused while a person decides."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from pysb_kernel.policy.denial import Refusal, refusal
from pysb_kernel.session.confinement.interface import Confinement
from pysb_kernel.session.limits import raised_limit
from pysb_kernel.session.scope import ProfileScope
from pysb_providers.errors import ProviderError

_TIME = "eval-timeout"
#: Too many threads are a breach of max-processes that no higher limit mends.
_PAUSABLE = (_TIME, "max-memory", "max-disk")


class Overruns:
    def __init__(self, confinement: Confinement) -> None:
        self._confinement = confinement
        self._asking: asyncio.Task[None] | None = None
        self._question: asyncio.Future[bool] | None = None
        self._is_about_time = self._is_moot = False

    def ask(
        self,
        scope: ProfileScope,
        key: str,
        detail: str,
        stop: Callable[[], None],
        more_time: Callable[[float], None] | None = None,
    ) -> None:
        """Call `stop`, at once if nobody is to be asked, unless a person raises the limit."""
        profile = scope.profile
        rule = raised_limit(replace(profile, limits=profile.limits.effective()), key)
        is_open = key in _PAUSABLE and key not in scope.purpose.own_limits
        if self._asking or not (rule and is_open and scope.may_ask and scope.run.is_attended):
            stop()
            return
        refused = refusal(profile.name, "budget", "exceed", key, rule, layer="os", detail=detail)
        self._is_about_time, self._is_moot = key == _TIME, False
        self._asking = asyncio.ensure_future(self._ask(scope, refused, stop, more_time))

    async def finish(self, *, is_lost: bool) -> None:
        """The request is over. More time is no use now, but more memory is, to a living worker."""
        if asking := self._asking:
            self._is_moot = self._is_about_time or is_lost
            if self._question and self._is_moot:
                self._question.cancel()
            await asyncio.wait([asking])

    async def _ask(
        self,
        scope: ProfileScope,
        refused: Refusal,
        stop: Callable[[], None],
        more_time: Callable[[float], None] | None,
    ) -> None:
        had, allowed = _time_of(scope), False
        try:
            with suppress(ProviderError):
                await self._confinement.ask("pause")
                if not self._is_moot:
                    self._question = asyncio.ensure_future(scope.judge([refused], held=True))
                    await asyncio.wait([self._question])
                    allowed = not self._question.cancelled() and self._question.result()
                # A cell that is out of time may still raise. One that is out of room is killed.
                if allowed or self._is_about_time:
                    await self._confinement.ask("resume")
        finally:
            self._asking = self._question = None
            if not self._is_about_time:
                if not allowed:
                    stop()
            elif not self._is_moot:
                gained = _time_of(scope) - had
                more_time(gained) if allowed and gained > 0 and more_time else stop()


def _time_of(scope: ProfileScope) -> float:
    return scope.profile.language.effective().timeout or 0

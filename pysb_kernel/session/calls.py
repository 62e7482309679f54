"""The call of a function that comes pickled with its request, as `@sandbox` sends it."""

from dataclasses import replace
from functools import lru_cache

from pysb_kernel.language.rules import LanguageRules
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.budgets import limits_of
from pysb_kernel.session.cell_run import CellRun
from pysb_kernel.session.pool import WorkerKey
from pysb_kernel.wire.frames import Message


class NeedsSource(Exception):
    """The profile has rules that a pickled function would slip past. Nothing was run."""


@lru_cache(8)
def needs_source(rules: LanguageRules) -> bool:
    # The host keeps the time by itself.
    return replace(rules, timeout=None).governs_source or rules.imports is not None


class CallRun(CellRun):
    """Where it can, leaves out what only a cell needs, and keeps the worker awake for the next."""

    async def _run(self) -> None:
        services, reply = self._services, self._reply
        services.resolver.refresh()
        profile = services.resolver.default()
        if needs_source(profile.language):
            raise NeedsSource
        if self._cell.fork or not _is_sealed(profile) or services.approvals.has_single_grants:
            await super()._run()
            return
        scope = self._scope(services.resolver.default)
        scope.count = self._count
        self._warn(scope)
        reply.profile, reply.usage["limits"] = profile.name, limits_of(profile)
        worker = await self._turn.pool.get(WorkerKey.of(profile), scope, scope.resolve)
        reply.provider = worker.confinement.provider
        worker.wants_copy = False  # Making one ahead could cross with putting it to rest.
        async with self._turn.visit(worker, scope, lingers=True):
            await self._execute(worker, scope, is_fork=False)

    def _request(self) -> Message:
        request = super()._request()
        del request["message"]  # Only a Jupyter client needs to know whose output is whose.
        return request


def _is_sealed(profile: Profile) -> bool:
    """Whether nothing outside the worker could tell if it ran on for a moment after a reply."""
    reaches_out = profile.files.exposed or profile.net or profile.secrets
    return profile.state == "private" and not (reaches_out or profile.checkpoint)

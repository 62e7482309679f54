"""Decides where the worker may connect: `routes` allows or refuses each connect and each send.

A name is resolved only after a rule has allowed it.
"""

import asyncio
import errno
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

from pysb_kernel.policy import network_hosts as hosts
from pysb_kernel.policy.denial import Refusal
from pysb_kernel.policy.network import NetRule
from pysb_kernel.policy.network_containment import breach
from pysb_kernel.policy.network_decisions import (
    Destination,
    Objection,
    judge,
    judge_resolved,
    may_resolve,
)
from pysb_kernel.policy.network_routes import Route, may_answer_itself, policy_for, secrets_for
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.network.jupyter_ports import is_jupyter
from pysb_kernel.session.network.resolver import in_thread, resolve

OnRefusal = Callable[[Refusal, bool], Awaitable[bool]]

MAX_LOOKUPS = 128

# A client looks a name up and then connects; one answer serves both.
_ANSWER_SECONDS = 5.0
_MAX_ANSWERS = 1024
_JUPYTER = "Jupyter or a kernel listens there, which no wildcard reaches."


class Admission:
    def __init__(self, host_environ: Mapping[str, str], on_refusal: OnRefusal) -> None:
        self.profile: Profile | None = None
        self._environ = host_environ
        self._on_refusal = on_refusal
        self._answers: dict[str, tuple[float, list[hosts.Address]]] = {}
        self._threads = asyncio.Semaphore(MAX_LOOKUPS)

    @property
    def rules(self) -> tuple[NetRule, ...]:
        return self.profile.net if self.profile else ()

    def word(self, objection: Objection) -> Refusal:
        return objection.refusal(self.profile.name if self.profile else "")

    async def show(self, refused: Refusal) -> bool:
        """Return whether a person, or learning, allows it after all."""
        held = refused.rule is not None
        return await self._on_refusal(refused, held) and held

    async def insist(self, objection: Objection | None) -> tuple[NetRule, ...]:
        """Raise EACCES unless it is allowed; return the rule that was allowed for this once."""
        if objection is None:
            return ()
        if not await self.show(self.word(objection)) or objection.rule is None:
            raise PermissionError(errno.EACCES, "refused")
        # A ceiling may allow it by a wildcard alone, so only the profile can open Jupyter's ports.
        return (replace(objection.rule, from_wildcard=True),)

    async def show_request(self, objection: Objection, route: Route) -> bool:
        """As `show`, for what is said on a connection. At Jupyter, an exact rule must result."""
        if not await self.show(self.word(objection)):
            return False
        rule, exact = objection.rule, [each for each in self.rules if each.allow and each.exact]
        if rule and rule.exact and breach([rule], exact) and await self._is_jupyter(route):
            return await self.show(self.word(objection._replace(rule=None, detail=_JUPYTER)))
        return True

    async def exists(self, name: str) -> bool:
        """Whether a name resolves. A refused one is said to, so that its connect is shown."""
        return not may_resolve(self.rules, name) or bool(await self._resolve(name))

    async def routes(self, destination: Destination, *, proxied: bool = False) -> list[Route]:
        """Return the allowed ways to a destination, best first, or raise OSError."""
        once = await self.insist(judge(self.rules, destination))
        if hosts.is_folder(destination.host):
            return [Route(destination, None, once)]
        addresses = await self._addresses(destination)
        if not addresses:
            if not proxied:
                raise OSError(errno.EHOSTUNREACH, "the name does not resolve")
            return [Route(destination, None, once)]
        if destination.address is None:
            objections = [judge_resolved(self.rules, destination, a) for a in addresses]
            if all(objections):
                once += await self.insist(objections[0])
        routes = [Route(destination, address, once) for address in addresses]
        routes = [await self.mark_jupyter(route) for route in routes]
        if any(route.jupyter for route in routes) and not any(map(self.gives, routes)):
            await self.insist(Objection(destination.action, str(destination), None, _JUPYTER))
        if allowed := list(filter(self.gives, routes)):
            return allowed
        profile, best = self.profile, routes[0]
        if profile and secrets_for(profile, best) and (rule := may_answer_itself(profile, best)):
            detail = f"A secret is sent there, where {rule} lets a cell listen. Narrow that rule."
            await self.insist(Objection(destination.action, str(destination), None, detail))
        raise PermissionError(errno.EACCES, "the profile has changed")

    def gives(self, route: Route) -> bool:
        return self.profile is not None and policy_for(self.profile, route) is not None

    async def mark_jupyter(self, route: Route) -> Route:
        """Find out whether Jupyter listens there, unless the profile gives the same either way."""
        to, marked = route.destination, route._replace(jupyter=True)
        if route.address is None or route.jupyter is not None or to.protocol != "tcp":
            return route
        if not self.profile or policy_for(self.profile, marked) == policy_for(self.profile, route):
            return route
        return route._replace(jupyter=await self._is_jupyter(route))

    async def _is_jupyter(self, route: Route) -> bool:
        address, port = route.address, route.destination.port
        if address is None or route.jupyter is not None:
            return bool(route.jupyter)
        return await in_thread(lambda: is_jupyter(address, port, self._environ), self._threads)

    async def _addresses(self, destination: Destination) -> list[hosts.Address]:
        if destination.address is not None:
            return [destination.address]
        answered, addresses = self._answers.get(destination.host, (None, []))
        if answered is not None and time.monotonic() - answered < _ANSWER_SECONDS:
            return addresses
        return await self._resolve(destination.host)

    async def _resolve(self, name: str) -> list[hosts.Address]:
        addresses = await resolve(name, self._threads)
        if len(self._answers) >= _MAX_ANSWERS:
            self._answers.clear()
        self._answers[name] = (time.monotonic(), addresses)
        return addresses

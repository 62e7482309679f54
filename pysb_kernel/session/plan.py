"""Decides how a cell is to run, from its pin, its first line and what a person has accepted.

A notebook's cell, `call`, `@sandbox` and a grader's test are all planned here, and run by
`cell_run`.
"""

import asyncio
import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from pysb_kernel.policy.errors import RuleRefused, SelectionRefused
from pysb_kernel.policy.language.rules import LanguageRules
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.approvals import CellKey
from pysb_kernel.session.limits import limits_of
from pysb_kernel.session.pool import WorkerKey
from pysb_kernel.session.requests import Cell, CellError
from pysb_kernel.session.scope import ProfileScope, Purpose, Resolve
from pysb_kernel.session.selector import Selector, leading_blank_lines, parse
from pysb_kernel.session.services import Services
from pysb_kernel.session.turn import Copy, Turn

_SHORTEST_SECONDS = 0.001


@dataclass(frozen=True)
class Plan:
    worker: WorkerKey
    profile: Resolve
    resting_profile: Resolve  # without what was accepted for this run alone
    copy: Copy
    limits: Mapping[str, float]
    time_limit: float | None  # the cell's own, if that is shorter than the profile's
    purpose: Purpose
    selector: Selector
    # Of the variables that in= and out= name, those that have to be encoded to get there.
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class NeedsSource(Exception):
    """The profile has rules that a pickled function would slip past. Nothing was run."""


@lru_cache(8)
def needs_source(rules: LanguageRules) -> bool:
    # The host keeps the time by itself.
    return replace(rules, timeout=None).governs_source or rules.imports is not None


def key_of(cell: Cell) -> CellKey:
    text = cell.call.name if cell.call else cell.source
    return CellKey(cell.cell_id, hashlib.blake2b(text.encode("utf-8", "surrogatepass")).digest())


async def make_plan(turn: Turn, base: ProfileScope, cell: Cell, count: int) -> Plan:
    """`base` has the profile of a cell that selects none. This may wait for a person."""
    services, selector, key = base.services, parse(cell.source), key_of(cell)
    pin = base.profile.name if _has_own_pin(cell) or services.resolver.pinned else None
    selected = base.resolve
    once = services.approvals.take_once(key, base.profile.name)
    if selector.name is not None:
        selected = await _select(turn, base, cell, selector.name, once)
        once += services.approvals.take_once(key, selector.name)
    rules = [rule for rule in once if not rule.startswith("profile=")]
    running = _widened(services, selected, rules) if rules else selected
    own_limits = frozenset(selector.tighter_than(running()) if selector.limits else ())
    running = _limited(running, selector) if own_limits else running
    profile = running()
    if pin is not None and (selector.inputs or selector.outputs):
        _check_crossing(base.profile, profile)

    worker = WorkerKey.of(profile, pin)
    # The variables that in= and out= name live where a cell with no first line would run.
    crosses = worker != WorkerKey.of(base.profile)
    returns = (crosses or profile.state == "fork") and not cell.fork
    copy = Copy.FORK if profile.state == "fork" or cell.fork else Copy.in_place(profile)
    limits, time_limit = limits_of(profile), None
    if cell.timeout is not None and cell.timeout < limits.get("eval-timeout", math.inf):
        time_limit = limits["eval-timeout"] = max(cell.timeout, _SHORTEST_SECONDS)
        copy = Copy.CHECKPOINT if copy is Copy.NONE else copy
    # Suspending and waking take longer than the rest of a `@sandbox` call, which is made in loops.
    stays_awake = cell.carries_function and copy is Copy.NONE and not _reaches_out(profile)
    line_offset = 0 if selector.skipped_lines else leading_blank_lines(selector.body)
    if cell.silent or not cell.store_history:
        count -= 1  # Its result bears the last number, as its reply does.
    return Plan(
        worker=worker,
        profile=running,
        resting_profile=selected,
        copy=copy,
        limits=limits,
        time_limit=time_limit,
        purpose=Purpose(key, count, line_offset, pin, stays_awake, own_limits=own_limits),
        selector=selector,
        inputs=selector.inputs if crosses else (),
        outputs=selector.outputs if returns else (),
    )


def _reaches_out(profile: Profile) -> bool:
    """Whether anything outside the worker could tell if it ran on for a moment after a reply."""
    return bool(profile.files.exposed or profile.net or profile.secrets)


def _has_own_pin(cell: Cell) -> bool:
    return cell.pinned or cell.profile is not None


async def _select(
    turn: Turn, base: ProfileScope, cell: Cell, name: str, once: list[str]
) -> Resolve:
    resolver, own = base.services.resolver, base.resolve
    accepted = f"profile={name}" in once
    if name != base.profile.name:
        # What was accepted for the base profile does not carry over to another.
        once.clear()

    def selected() -> Profile:
        pin = own() if _has_own_pin(cell) else None
        return resolver.select(name, pin=pin, accepted=accepted)

    try:
        selected()
    except SelectionRefused as refused:
        turn.waiting = base
        judging = asyncio.ensure_future(base.judge([refused.refusal], held=True))
        await asyncio.wait([judging])
        turn.check_interrupt()
        if not judging.result():
            raise CellError("PermissionError", refused.refusal.message) from None
        accepted = True
    return selected


def _check_crossing(pin: Profile, selected: Profile) -> None:
    # A fork of the pinned code's own namespace is the one crossing that reaches nothing new.
    if pin.state != "shared" or selected.state == "private":
        raise CellError(
            "PermissionError",
            f'This code is pinned to the profile "{pin.name}", so in= and out= cannot reach '
            "another worker's variables. Remove them from the %%sandbox line.",
        )


def _limited(resolve: Resolve, selector: Selector) -> Resolve:
    return lambda: selector.limit(resolve())


def _widened(services: Services, selected: Resolve, rules: list[str]) -> Resolve:
    def running() -> Profile:
        try:
            return services.resolver.widen(selected(), rules)
        except RuleRefused:
            # The file has changed since, and no longer admits them.
            return selected()

    return running

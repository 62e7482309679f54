"""Works out which profile a cell runs under, from the pin, its first line and what was accepted."""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from pysb_kernel.policy.errors import RuleRefused, SelectionRefused
from pysb_kernel.policy.profile import Profile
from pysb_kernel.session.approvals import CellKey
from pysb_kernel.session.pool import WorkerKey
from pysb_kernel.session.requests import Cell, CellError
from pysb_kernel.session.scope import ProfileScope
from pysb_kernel.session.selector import Selector
from pysb_kernel.session.services import Services
from pysb_kernel.session.turn import Turn

Resolve = Callable[[], Profile]


@dataclass(frozen=True)
class Choice:
    selected: Resolve  # without what was accepted for this run alone
    running: Resolve
    home: WorkerKey
    pin: str | None


def key_of(cell: Cell) -> CellKey:
    text = cell.call.name if cell.call else cell.source
    return CellKey(cell.cell_id, hashlib.blake2b(text.encode("utf-8", "surrogatepass")).digest())


def base_of(services: Services, pin: str | None) -> Resolve:
    """The profile of a cell that selects none."""
    resolver = services.resolver
    return resolver.default if pin is None else lambda: resolver.choose(pin)


async def choose(turn: Turn, base: ProfileScope, cell: Cell, selector: Selector) -> Choice:
    services = base.services
    is_pinned = _has_own_pin(cell) or services.resolver.pinned
    key = key_of(cell)
    selected = base_of(services, cell.profile)
    once = services.approvals.take_once(key, base.profile.name)
    if selector.name is not None:
        selected = await _select(turn, base, cell, selector.name, once)
        once += services.approvals.take_once(key, selector.name)
    profile = selected()
    if is_pinned and (selector.inputs or selector.outputs):
        _check_crossing(base.profile, profile)
    rules = [rule for rule in once if not rule.startswith("profile=")]
    running = _widened(services, selected, rules) if rules else selected
    pin = base.profile.name if is_pinned else None
    return Choice(selected, running, WorkerKey.of(profile, pin), pin)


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


def _widened(services: Services, selected: Resolve, rules: list[str]) -> Resolve:
    def running() -> Profile:
        try:
            return services.resolver.widen(selected(), rules)
        except RuleRefused:
            # The file has changed since, and no longer admits them.
            return selected()

    return running

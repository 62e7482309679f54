"""What a client may ask on the `pysb` comm. Each operation checks its fields, then acts."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from pysb_kernel.jupyter import control_undo, control_views, denial_views
from pysb_kernel.policy.errors import ProfileError, RuleRefused
from pysb_kernel.session.approvals import ApprovalError
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.learning import MAX_LEARNED
from pysb_kernel.wire.frames import Message
from pysb_kernel.wire.messages import as_meant, as_unicode

MAX_IDS = 500
MAX_LOG_ENTRIES = 1000

T = TypeVar("T")
_TYPE_NAMES = {
    str: "text",
    bool: "true or false",
    int: "a whole number",
    list: "a list",
    dict: "an object",
}


async def perform(engine: Engine, request: Message) -> Message:
    """Return the answer to a request, or raise ApprovalError."""
    operation = _OPERATIONS.get(_field(request, "op", str))
    if operation is None:
        raise ApprovalError("This kernel knows no such operation.")
    return await operation(engine, request)


def _field(request: Message, name: str, kind: type[T], default: T | None = None) -> T:
    value = request.get(name, default)
    if type(value) is not kind:
        raise ApprovalError(f'"{name}" must be {_TYPE_NAMES[kind]}.')
    return value


def _rules(value: object, name: str) -> list[str]:
    if type(value) is not list or len(value) > MAX_LEARNED or {*map(type, value)} - {str}:
        raise ApprovalError(f'"{name}" must hold lists of at most {MAX_LEARNED:,} rules, as text.')
    return value


def _rules_by_profile(request: Message, name: str) -> dict[str, list[str]]:
    found = {key: _rules(value, name) for key, value in _field(request, name, dict, {}).items()}
    return {profile: rules for profile, rules in found.items() if rules}


async def _accept(engine: Engine, request: Message) -> Message:
    folder, choice = _field(request, "folder", bool, False), request.get("choice")
    await engine.approvals.accept(request.get("id"), request.get("scope"), folder, choice)
    return {"op": "accepted", "id": request["id"]}


async def _refuse(engine: Engine, request: Message) -> Message:
    if not engine.approvals.is_held(request.get("id")):
        raise ApprovalError("That call is not waiting for an answer.")
    engine.approvals.refuse(request["id"])
    return {"op": "refused", "id": request["id"]}


async def _revoke(engine: Engine, request: Message) -> Message:
    profile, rule = _field(request, "profile", str), _field(request, "rule", str)
    await engine.approvals.revoke(profile, as_meant(rule, engine.resolver.grants.get(profile, ())))
    return {"op": "revoked"}


async def _trust(engine: Engine, request: Message) -> Message:
    # With no digest the engine would trust whatever the file holds by now.
    await engine.approvals.trust(_field(request, "digest", str))
    return {"op": "trusted"}


async def _untrust(engine: Engine, request: Message) -> Message:
    with _reported():
        engine.resolver.untrust()
    engine.log.write("untrusted", file=engine.resolver.file)
    await engine.approvals.apply_changes()
    return {"op": "untrusted"}


async def _remove_rule(engine: Engine, request: Message) -> Message:
    profile, rule = _field(request, "profile", str), _field(request, "rule", str)
    with _reported():
        shown = engine.resolver.describe()["profiles"].get(profile, {}).get("rules", ())
        rule = as_meant(rule, (one["rule"] for one in shown))
        engine.resolver.remove(profile, rule)
    engine.log.write("removed", profile=profile, rule=rule, file=engine.resolver.file)
    await engine.approvals.apply_changes()
    return {"op": "rule_removed"}


@contextmanager
def _reported() -> Iterator[None]:
    try:
        yield
    except (ProfileError, RuleRefused) as error:
        raise ApprovalError(str(error)) from None


async def _learn(engine: Engine, request: Message) -> Message:
    approvals, on = engine.approvals, _field(request, "on", bool)
    proposed = _rules_by_profile(request, "proposed")
    if on and not approvals.learning:
        approvals.start_learning()
    elif not on and approvals.learning:
        approvals.stop_learning()
    if proposed:
        with _reported():
            approvals.learner.add(proposed)
    return {"op": "learning", "on": on}


async def _preview(engine: Engine, request: Message) -> Message:
    profile, rules = _field(request, "profile", str), _rules(request.get("rules"), "rules")
    return {"op": "preview", "diff": control_views.diff(engine.resolver, profile, rules)}


async def _accept_proposals(engine: Engine, request: Message) -> Message:
    approvals = engine.approvals
    if not (proposals := approvals.proposals()):
        raise ApprovalError("No rules are proposed.")
    if request.get("rules") != as_unicode(proposals):
        raise ApprovalError("The proposed rules have changed. Look at them again.")
    chosen = _rules_by_profile(request, "chosen") if "chosen" in request else proposals
    used = approvals.learner.used()
    for name, rules in chosen.items():
        known = {*proposals.get(name, ()), *used.get(name, ())}
        chosen[name] = [rule if rule in known else as_meant(rule, known) for rule in rules]
        if not {*chosen[name]} <= known:
            raise ApprovalError('"chosen" may hold only proposed rules, or their narrower ones.')
    await approvals.accept_proposals(request.get("scope"), chosen)
    if approvals.learning:
        approvals.stop_learning()
    return {"op": "proposals_accepted"}


async def _discard_proposals(engine: Engine, request: Message) -> Message:
    engine.approvals.discard_proposals()
    return {"op": "proposals_discarded"}


async def _describe(engine: Engine, request: Message) -> Message:
    return {"op": "description", **control_views.describe(engine)}


async def _denials(engine: Engine, request: Message) -> Message:
    ids = _field(request, "ids", list)
    if len(ids) > MAX_IDS:
        raise ApprovalError(f"Ask about at most {MAX_IDS} ids at a time.")
    views, approvals = denial_views.denials(engine, ids), engine.approvals
    for view in views:
        if state := approvals.displays.state(approvals.record(view["id"])):
            view["display"] = state
    return {"op": "denials", "denials": views}


async def _log(engine: Engine, request: Message) -> Message:
    text, limit = _field(request, "filter", str, ""), _field(request, "limit", int, 200)
    if not 1 <= limit <= MAX_LOG_ENTRIES:
        raise ApprovalError(f'"limit" must be from 1 to {MAX_LOG_ENTRIES}.')
    try:
        # A full log is megabytes, and a running cell's output must not wait for it.
        entries = await asyncio.to_thread(engine.log.read, text, limit)
    except OSError as error:
        raise ApprovalError(f"The log cannot be read: {error}") from None
    return {"op": "log", "entries": entries[::-1]}


_OPERATIONS: dict[str, Callable[[Engine, Message], Awaitable[Message]]] = {
    "accept": _accept,
    "refuse": _refuse,
    "revoke": _revoke,
    "remove_rule": _remove_rule,
    "trust": _trust,
    "untrust": _untrust,
    "learn": _learn,
    "preview": _preview,
    "accept_proposals": _accept_proposals,
    "discard_proposals": _discard_proposals,
    "describe": _describe,
    "denials": _denials,
    "log": _log,
    **control_undo.OPERATIONS,
}

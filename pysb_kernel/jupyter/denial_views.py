"""What the host tells a front end of a denial. Nothing here grants."""

from collections.abc import Iterable
from contextlib import suppress

from pysb_kernel.policy.errors import ProfileError, RuleRefused, SelectionRefused, UnknownProfile
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.risk import rate
from pysb_kernel.profiles.learning import folder_rule
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session.approvals import ApprovalError, DenialRecord
from pysb_kernel.session.engine import Engine
from pysb_kernel.wire.frames import Message

_CANNOT_ACCEPT = (ProfileError, RuleRefused, UnknownProfile)


def denials(engine: Engine, ids: Iterable[object]) -> list[Message]:
    """Describe the denials that this kernel made, and pass over any other id."""
    known = []
    for denial_id in ids:
        with suppress(ApprovalError):
            known.append(engine.approvals.record(denial_id))
    return [_denial(engine, record) for record in known]


def _denial(engine: Engine, record: DenialRecord) -> Message:
    resolver, accepted = engine.resolver, None
    if record.accepted:
        accepted = {"scope": record.scope, "rule": record.accepted_rule}
        if record.accepted.label:  # It was one of the choices.
            accepted |= record.accepted.to_json()
    view = record.denial.to_json() | {
        "status": record.status,
        "accepted": accepted,
        "choices": [],
        "card": record.card or record.denial.id,
        "others": record.others,
        "reason": record.reason,
        "refused": record.refused,
        "finished": record.run.finished,
        "continued": record.let_through,
        "folder": None,
        "obstacle": None,
    }
    granted = resolver.grants.get(record.profile.name, ())
    if record.scope == "session" and record.accepted_rule not in granted:
        return view | {"status": "revoked"}
    if record.scope or record.denial.rule is None:
        return view
    try:
        found = {} if record.is_for_one_call else _prospects(resolver, record, record.denial.rule)
        is_over = record.is_for_one_call and record.verdict is None
        if "status" not in found and not is_over:
            view["choices"] = [choice.to_json() for choice in engine.approvals.choices(record)]
        return view | found
    except _CANNOT_ACCEPT as error:
        return view | {"obstacle": str(error)}


def _prospects(resolver: ProfileResolver, record: DenialRecord, rule: str) -> Message:
    """What accepting would come to, so that a card offers only what will work."""
    was_missing = resolver.widen(record.profile, [rule]) is not record.profile
    if record.status == "open":
        now = _as_it_stands(resolver, record.profile.name)
        if record.let_through or (was_missing and resolver.widen(now, [rule]) is now):
            return {"status": "allowed"}
    with suppress(RuleRefused):
        if wider := folder_rule(rule):
            resolver.widen(record.profile, [wider])
            risks = (
                rate("file", record.denial.action, wider.partition("=")[2], wider),
                record.denial.risk,
            )
            # A folder holds more than the one file that was asked for, so it is never low.
            return {"folder": {"rule": wider, "risk": "high" if "high" in risks else "medium"}}
    return {}


def _as_it_stands(resolver: ProfileResolver, name: str) -> Profile:
    try:
        return resolver.select(name)
    except SelectionRefused:
        return resolver.choose(name)

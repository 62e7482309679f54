"""What the host tells a front end of its sandbox and its denials. Nothing here grants."""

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


def describe(engine: Engine) -> Message:
    resolver, approvals = engine.resolver, engine.approvals
    description: Message = {
        "provider": engine.provider,
        "problem": None,
        "file": None,
        "untrusted": None,
        "default": None,
        "pinned": resolver.pinned,
        "profiles": [],
        "grants": [
            {"profile": profile, "rule": rule}
            for profile, rules in resolver.grants.items()
            for rule in rules
        ],
        "held": [record.denial.id for record in approvals.pending() if record.status == "held"],
        "may_learn": False,
        "learning": approvals.learning,
        "proposals": [],
    }
    try:
        return description | _from_the_files(engine)
    except ProfileError as error:
        return description | {"problem": str(error)}


def _from_the_files(engine: Engine) -> Message:
    resolver = engine.resolver
    resolver.refresh()
    found = resolver.describe()
    untrusted = {field: found[field] for field in ("digest", "would_grant", "review")}
    return {
        "file": found["file"],
        "untrusted": None if found["trusted"] else untrusted,
        "default": found["default"],
        "profiles": [{"name": name, **profile} for name, profile in found["profiles"].items()],
        "may_learn": resolver.may_learn,
        "proposals": [
            {"profile": name, "rules": rules, "diff": _diff(resolver, name, rules)}
            for name, rules in engine.approvals.proposals().items()
        ],
    }


def _diff(resolver: ProfileResolver, profile: str, rules: list[str]) -> str | None:
    """None if the rules cannot be saved; trying to save them says why."""
    try:
        return resolver.preview(profile, rules)
    except (RuleRefused, OSError):
        return None


def denials(engine: Engine, ids: Iterable[object]) -> list[Message]:
    """Describe the denials that this kernel made, and pass over any other id."""
    known = []
    for denial_id in ids:
        with suppress(ApprovalError):
            known.append(engine.approvals.record(denial_id))
    return [_denial(engine.resolver, record) for record in known]


def _denial(resolver: ProfileResolver, record: DenialRecord) -> Message:
    accepted = {"scope": record.scope, "rule": record.accepted_rule} if record.scope else None
    view = record.denial.to_json() | {
        "status": record.status,
        "accepted": accepted,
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
        return view | _prospects(resolver, record, record.denial.rule)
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

"""What the host tells a front end of its sandbox and its denials. Nothing here grants."""

from pysb_kernel.policy.errors import ProfileError, RuleRefused
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session.engine import Engine
from pysb_kernel.wire.frames import Message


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

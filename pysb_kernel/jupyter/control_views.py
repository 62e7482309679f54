"""What the host tells a front end of its sandbox and its denials. Nothing here grants."""

from pysb_kernel.policy.errors import ProfileError, RuleRefused
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_kernel.session.approvals import DenialRecord
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.launch import provider_for
from pysb_kernel.wire.frames import Message


def describe(engine: Engine) -> Message:
    resolver, approvals = engine.resolver, engine.approvals
    held = approvals.held()
    description: Message = {
        "provider": engine.provider,
        "problem": None,
        "needs_restart": None,
        "file": resolver.file,
        "untrusted": None,
        "has_trust": False,
        "default": None,
        "pinned": resolver.pinned,
        "profiles": [],
        "grants": [
            {"profile": profile, "rule": rule}
            for profile, rules in resolver.grants.items()
            for rule in rules
        ],
        "held": [record.denial.id for record in held],
        "waiting_cell": _waiting_cell(engine, held),
        "may_learn": False,
        "learning": approvals.learning,
        "proposals": [],
    }
    try:
        return description | _from_the_files(engine)
    except ProfileError as error:
        return description | {"problem": str(error)}


def _waiting_cell(engine: Engine, held: list[DenialRecord]) -> Message | None:
    """A page that was loaded during the wait did not send that cell, and must be told which."""
    cell_id = next((record.cell.cell_id for record in held if record.cell), None)
    return {"id": cell_id, "execution_count": engine.execution_count + 1} if cell_id else None


def _from_the_files(engine: Engine) -> Message:
    resolver = engine.resolver
    resolver.refresh()
    found = resolver.describe()
    untrusted = {field: found[field] for field in ("digest", "would_grant", "review", "changes")}
    return {
        "needs_restart": _why_restart(engine),
        "file": found["file"],
        "untrusted": None if found["trusted"] else untrusted,
        "has_trust": found["has_trust"],
        "default": found["default"],
        "profiles": [{"name": name, **profile} for name, profile in found["profiles"].items()],
        "may_learn": resolver.may_learn,
        "proposals": [
            {
                "profile": name,
                "rules": (rules := [one["rule"] for one in review]),
                "review": review,
                "diff": diff(resolver, name, rules),
            }
            for name, review in engine.approvals.learner.review().items()
        ],
    }


def _why_restart(engine: Engine) -> str | None:
    wanted = provider_for(engine.resolver, engine.resolver.default())
    if engine.provider is None or wanted in ("auto", engine.provider):
        return None
    return (
        f"The profile file now asks for the provider {wanted}, but the worker runs under "
        f"{engine.provider}. No cell can run until you restart the kernel, or put the old one back."
    )


def diff(resolver: ProfileResolver, profile: str, rules: list[str]) -> str | None:
    """None if the rules cannot be saved; trying to save them says why."""
    try:
        return resolver.preview(profile, rules)
    except (ProfileError, RuleRefused, OSError):
        return None

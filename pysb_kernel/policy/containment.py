"""Whether one profile lies within another, and the widest profile that lies within two."""

from dataclasses import asdict
from functools import lru_cache

from pysb_kernel.policy import network_containment as network
from pysb_kernel.policy.profile import OUTPUTS, STATES, Limits, Profile


def within(inner: Profile, outer: Profile) -> bool:
    """Every key is as narrow. Unsure means no."""
    return breach(inner, outer) is None


@lru_cache(maxsize=32)
def breach(inner: Profile, outer: Profile) -> str | None:
    """Name something that `inner` lets a cell do and `outer` does not, as a verb phrase."""
    language = inner.language.breach(outer.language)
    return (
        inner.files.breach(outer.files)
        or network.breach(inner.net, outer.net)
        or network.secrets_breach(inner.secrets, outer.secrets)
        or inner.env.breach(outer.env)
        or (language and f"use {language}")
        or _higher_limit(inner.limits, outer.limits)
        or _wider_setting(inner, outer)
    )


def meet(profile: Profile, bound: Profile) -> Profile:
    """Cut `profile` to what `bound` allows too. It keeps its name and its `on-denial`."""
    state = min(profile.state, bound.state, key=STATES.index)
    return Profile(
        name=profile.name,
        files=profile.files.meet(bound.files),
        env=profile.env.meet(bound.env),
        net=network.meet(profile.net, bound.net),
        secrets=network.secrets_meet(profile.secrets, bound.secrets),
        language=profile.language.meet(bound.language),
        state=state,
        provider=bound.provider or profile.provider,
        on_denial=profile.on_denial,
        outputs=min(profile.outputs, bound.outputs, key=OUTPUTS.index),
        checkpoint=any(one.checkpoint and one.state == state for one in (profile, bound)),
        limits=_lower_limits(profile.limits, bound.limits),
    )


def _exceeds(value: int | None, limit: int | None) -> bool:
    return limit is not None and (value is None or value > limit)


def _higher_limit(inner: Limits, outer: Limits) -> str | None:
    ours = asdict(inner.effective())
    for name, limit in asdict(outer.effective()).items():
        if _exceeds(ours[name], limit):
            return f"go past max-{name}={limit:_}"
    return None


def _lower_limits(own: Limits, bound: Limits) -> Limits:
    ours, theirs = asdict(own.effective()), asdict(bound.effective())
    lowered = {name: getattr(bound, name) for name in ours if _exceeds(ours[name], theirs[name])}
    return Limits(**asdict(own) | lowered)


def _wider_setting(inner: Profile, outer: Profile) -> str | None:
    if STATES.index(inner.state) > STATES.index(outer.state):
        return f"run with state={inner.state}"
    if OUTPUTS.index(inner.outputs) > OUTPUTS.index(outer.outputs):
        return f"show what only outputs={inner.outputs} shows"
    if outer.provider not in (None, inner.provider):
        return f"run outside the provider {outer.provider}"
    return None

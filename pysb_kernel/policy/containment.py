"""Whether one profile lies within another, and the widest profile that lies within two."""

from dataclasses import replace
from functools import lru_cache

from pysb_kernel.policy import devices
from pysb_kernel.policy import network_containment as network
from pysb_kernel.policy.profile import KEYS, Key, Profile

_ORDERED = [key for key in KEYS.values() if key.beyond]


def within(inner: Profile, outer: Profile) -> bool:
    """Every key is as narrow. Unsure means no."""
    return breach(inner, outer) is None


@lru_cache(maxsize=32)
def breach(inner: Profile, outer: Profile) -> str | None:
    """Name something that `inner` lets a cell do and `outer` does not, as a verb phrase."""
    language = inner.language.breach(outer.language)
    return (
        inner.files.breach(outer.files)
        or inner.programs.breach(outer.programs)
        or devices.breach(inner.devices, outer.devices)
        or network.breach(inner.net, outer.net)
        or network.secrets_breach(inner.secrets, outer.secrets)
        or inner.env.breach(outer.env)
        or (language and f"use {language}")
        or next(filter(None, (_wider_value(key, inner, outer) for key in _ORDERED)), None)
        or _other_provider(inner, outer)
    )


def meet(profile: Profile, bound: Profile) -> Profile:
    """Cut `profile` to what `bound` allows too. It keeps its name and its `on-denial`."""
    met = profile
    for key in _ORDERED:
        if _wider_value(key, profile, bound):
            met = key.set_in(met, key.value_in(bound))
    return replace(
        met,
        files=profile.files.meet(bound.files),
        programs=profile.programs.meet(bound.programs),
        devices=devices.meet(profile.devices, bound.devices),
        env=profile.env.meet(bound.env),
        net=network.meet(profile.net, bound.net),
        secrets=network.secrets_meet(profile.secrets, bound.secrets),
        language=profile.language.meet(bound.language),
        provider=bound.provider or profile.provider,
        checkpoint=any(one.checkpoint and one.state == met.state for one in (profile, bound)),
    )


def _wider_value(key: Key, inner: Profile, outer: Profile) -> str | None:
    ours, theirs = (key.value_in(one, effective=True) for one in (inner, outer))
    if key.rank(ours) > key.rank(theirs):
        return str(key.beyond).format(inner=ours, outer=theirs)
    return None


def _other_provider(inner: Profile, outer: Profile) -> str | None:
    if outer.provider not in (None, inner.provider):
        return f"run outside the provider {outer.provider}"
    return None

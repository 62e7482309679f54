"""The variables that a profile keeps from a worker, and the rules that would pass them on."""

from collections.abc import Mapping

from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.variables import MINIMAL, RESERVED, is_jupyters_secret


def withheld_variables(profile: Profile, host_environ: Mapping[str, str]) -> list[str]:
    """The names that a cell would find on ipykernel, and does not under `profile`."""
    given = {*(MINIMAL - profile.env.removed), *RESERVED, *dict(profile.env.values)}
    given.update(secret.name for secret in profile.secrets)
    return [name for name, value in host_environ.items() if value and name not in given]


def why_never_passed(profile: Profile, name: str) -> str | None:
    """The reason why no accepted rule gives a cell this variable."""
    if is_jupyters_secret(name):
        return "it may hold Jupyter's login"
    if any(name in (secret.name, secret.from_env) for secret in profile.secrets):
        return "it holds the real value of a secret"
    if name in profile.env.removed:
        return "the profile removes it with unenv"
    return None if name.isidentifier() and name not in RESERVED else "no rule can name it"


def passing_on(name: str) -> str:
    """The rule that gives a cell this variable. It never holds the value."""
    return f"env={name}=${{{name}}}"

"""The variables that a worker sees."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pysb_kernel.language.names import matches

if TYPE_CHECKING:
    from pysb_kernel.policy.profile import Profile

#: Passed on from the host unless `unenv` removes them. None of them holds a secret.
MINIMAL = frozenset(
    {"PATH", "TZ", "LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES"}
    | {"LC_MONETARY", "LC_NUMERIC", "LC_TIME", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"}
    | {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PYTHONHASHSEED"}
    | {"PYTHONUTF8", "PYTHONPATH", "NO_COLOR", "USER", "LOGNAME"}
)
#: The confinement sets these, so no rule does.
RESERVED = frozenset({"HOME", "TMPDIR"})
#: These lead to the Jupyter server, so no pattern or accepted rule passes them on.
_JUPYTER_SECRETS = ("JPY_*", "JUPYTER*TOKEN*", "JUPYTER*PASSWORD*", "JUPYTER*SECRET*")


@dataclass(frozen=True)
class EnvRules:
    """The outcome of `env` and `unenv`: patterns are matched and values expanded already."""

    values: frozenset[tuple[str, str]] = frozenset()
    removed: frozenset[str] = frozenset()

    def breach(self, other: "EnvRules") -> str | None:
        if extra := self.values - other.values:
            return f"see the variable {min(extra)[0]}"
        if kept := other.removed - self.removed:
            return f"see the variable {min(kept)}"
        return None

    def meet(self, other: "EnvRules") -> "EnvRules":
        return EnvRules(self.values & other.values, self.removed | other.removed)

    def to_json(self) -> dict[str, Any]:
        return {"values": dict(sorted(self.values)), "removed": sorted(self.removed)}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "EnvRules":
        return cls(frozenset(data["values"].items()), frozenset(data["removed"]))


def worker_environment(profile: "Profile", host_environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables under `profile`, without HOME and TMPDIR."""
    names = sorted(MINIMAL - profile.env.removed)
    minimal = {name: host_environ[name] for name in names if name in host_environ}
    if "PYTHONPATH" in minimal:
        # Whether the notebook's own folder is searched is for the profile to say.
        entries = [entry for entry in minimal["PYTHONPATH"].split(":") if entry not in ("", ".")]
        minimal["PYTHONPATH"] = ":".join(map(os.path.abspath, entries))
    return minimal | dict(sorted(profile.env.values))


def withheld_variables(profile: "Profile", host_environ: Mapping[str, str]) -> list[str]:
    """The names that a cell would find on ipykernel, and does not under `profile`."""
    given = {*worker_environment(profile, host_environ), *(s.name for s in profile.secrets)}
    return [name for name, value in host_environ.items() if value and name not in given | RESERVED]


def is_jupyters_secret(name: str) -> bool:
    return any(matches(secret, name) for secret in _JUPYTER_SECRETS)


def why_never_passed(profile: "Profile", name: str) -> str | None:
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

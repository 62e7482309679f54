"""The variables that a worker sees."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pysb_kernel.policy.profile import Profile

#: Passed on from the host unless `unenv` removes them. None of them holds a secret.
MINIMAL = frozenset(
    {"PATH", "TZ", "LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES"}
    | {"LC_MONETARY", "LC_NUMERIC", "LC_TIME", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"}
    | {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PYTHONHASHSEED"}
    | {"PYTHONUTF8", "NO_COLOR"}
)
#: The confinement sets these, so no rule does.
RESERVED = frozenset({"HOME", "TMPDIR"})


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
    return minimal | dict(sorted(profile.env.values))

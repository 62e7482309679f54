"""Which variables a profile gives: the rules as data, and how two sets of them compare."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pysb_kernel.policy.names import matches

#: Passed on from the host unless `unenv` removes them. None of them holds a secret.
MINIMAL = frozenset(
    {"PATH", "TZ", "LANG", "LANGUAGE", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MESSAGES"}
    | {"LC_MONETARY", "LC_NUMERIC", "LC_TIME", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"}
    | {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "PYTHONHASHSEED"}
    | {"PYTHONUTF8", "PYTHONPATH", "NO_COLOR", "USER", "LOGNAME"}
    | {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}
    | {"JAVA_HOME", "JPY_SESSION_NAME"}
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


def is_jupyters_secret(name: str) -> bool:
    return any(matches(secret, name) for secret in _JUPYTER_SECRETS)

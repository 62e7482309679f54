"""The running cell's rules, as `policy.compiled` gives them to a broker."""

import errno
import json
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pysb_kernel.policy.denial import Refusal
    from pysb_kernel.policy.files import FilePolicy
    from pysb_kernel.policy.network import NetRules
    from pysb_kernel.policy.programs import ProgramRules


class Refused(Exception):
    """Raised by a handler: show this refusal, and hold the call until the host has answered."""

    def __init__(self, refusal: "Refusal", code: int = errno.EACCES, *, final: bool = False):
        self.refusal, self.code = refusal, code
        self.may_be_allowed = refusal.rule is not None and not final


def error(code: int) -> OSError:
    """What a handler raises to fail its call without a denial."""
    return OSError(code, "")


class Rules:
    """The policy package is imported on first use, which a worker's start-up does not reach."""

    def __init__(self, compiled: dict[str, Any]) -> None:
        self.name: str = compiled["name"]
        self.may_exec: bool = compiled["may_exec"]
        self.names_programs: bool = compiled["names_programs"]
        self.bans_programs = bool(compiled["programs"]["deny"])
        self.devices = frozenset(compiled["devices"])
        self.limits: dict[str, Any] = compiled["limits"]
        self.exposed, self.named = _paths(compiled["file_policy"])
        self._compiled = compiled

    @cached_property
    def files(self) -> "FilePolicy":
        return _file_policy(self._compiled["file_policy"])

    @cached_property
    def programs(self) -> "ProgramRules":
        from pysb_kernel.policy.programs import ProgramRules

        return ProgramRules.from_json(self._compiled["programs"])

    @cached_property
    def net(self) -> "NetRules":
        from pysb_kernel.policy.network import NetRule, NetRules

        return NetRules(map(NetRule.from_json, json.loads(self._compiled["net_rules"])))

    def refusal(
        self, kind: str, action: str, target: str, rule: str | None = None, detail: str = ""
    ) -> "Refusal":
        from pysb_kernel.policy.denial import refusal

        return refusal(self.name, kind, action, target, rule, layer="os", detail=detail)


@lru_cache(maxsize=4)
def _paths(text: str) -> tuple[frozenset[str], list[str]]:
    rules = json.loads(text)["rules"]
    return frozenset(rules["read_only"] + rules["writable"]), rules["named"]


@lru_cache(maxsize=4)
def _file_policy(text: str) -> "FilePolicy":
    from pysb_kernel.policy.files import FilePolicy

    return FilePolicy.from_json(json.loads(text))

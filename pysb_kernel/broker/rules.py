"""The running cell's profile, as the broker holds it."""

import errno
from functools import cached_property
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pysb_kernel.policy.denial import Refusal
    from pysb_kernel.policy.files import FilePolicy
    from pysb_kernel.policy.profile import Profile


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

    def __init__(self, described: dict[str, Any], protected: dict[str, Any]) -> None:
        self.name: str = described["name"]
        self.may_exec: bool = described["may_exec"]
        self.limits: dict[str, Any] = described["limits"]
        self.exposed: list[str] = described["exposed"]
        self.named: list[str] = described["named"]
        self.protected = protected
        self._whole = described["whole"]

    @cached_property
    def profile(self) -> "Profile":
        from pysb_kernel.policy.profile import Profile

        return Profile.from_json(self._whole)

    @cached_property
    def files(self) -> "FilePolicy":
        from pysb_kernel.policy.files import FilePolicy
        from pysb_kernel.policy.protected import Protected

        return FilePolicy(self.name, self.profile.files, Protected.from_json(self.protected))

    def refusal(
        self, kind: str, action: str, target: str, rule: str | None = None, detail: str = ""
    ) -> "Refusal":
        from pysb_kernel.policy.denial import refusal

        return refusal(self.name, kind, action, target, rule, layer="os", detail=detail)

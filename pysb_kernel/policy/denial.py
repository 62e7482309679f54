"""Refusals and denials, and the one place that words them."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from pysb_kernel.policy.risk import rate
from pysb_kernel.policy.wording import printable, quoted

if TYPE_CHECKING:
    from pysb_kernel.policy.profile import Profile

MAX_WORKER_TEXT = 1000

_PHRASES = {
    ("file", "metadata"): "change the mode, owner or times of {}",
    ("net", "connect"): "connect to {}",
    ("net", "listen"): "listen on {}",
    ("net", "send"): "send to {}",
    ("net", "request"): "send the request {}",
    ("env", None): "see the variable {}",
    ("exec", None): "run {}",
    ("device", "use"): "use {}",
    ("import", None): "import {}",
    ("api", None): "call {}",
    ("budget", None): "go past {}",
    ("output", None): "show {}",
    ("profile", None): "switch to the profile {}",
}
#: The keys that a worker's report of each kind may ask for.
_WORKER_KEYS = {
    "import": {"python-import", "eval-import"},
    "api": {"python-api"},
    "language": {"eval-syntax", "eval-call", "eval-attribute", "eval-import", "eval-magic"}
    | {"eval-namespace"},
    "budget": {"eval-max-iterations", "eval-max-call-depth", "eval-max-alloc"}
    | {"eval-max-depth", "eval-max-nodes"},
}


@dataclass(frozen=True)
class Refusal:
    """A decision, before the session gives it an id."""

    kind: str
    action: str
    target: str
    rule: str | None
    message: str
    risk: str
    layer: str
    line: int | None = None
    notice: bool = False

    def as_notice(self) -> "Refusal":
        """For a file of settings that a tool has done without."""
        message = (
            f"Your settings in {printable(self.target)} are not used, because they are closed. "
            f"To use them, add expose-ro: {printable(self.target)}. A tool that reads them only "
            "as it starts needs the rule saved, and a restart"
        )
        return replace(self, message=message, notice=True)


@dataclass(frozen=True)
class Denial:
    """A refusal as clients see it. `count` says how often it was repeated in the cell."""

    id: str
    kind: str
    action: str
    target: str
    profile: str
    layer: str
    rule: str | None
    line: int | None
    message: str
    risk: str
    count: int = 1
    #: Nothing has failed or is held: something that the code could do without was kept from it.
    notice: bool = False

    @classmethod
    def of(cls, refused: Refusal, *, id: str, profile: str, home: str) -> "Denial":
        """Only the host knows the person's `home`, which is a high risk wherever it lies."""
        if (refused.kind, refused.target) == ("file", home):
            refused = replace(refused, risk="high")
        return cls(id=id, profile=profile, **asdict(refused))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def refusal(
    profile_name: str,
    kind: str,
    action: str,
    target: str,
    rule: str | None,
    *,
    layer: str,
    line: int | None = None,
    detail: str = "",
) -> Refusal:
    """Word a refusal and rate it. `detail` adds the reason, or the way round."""
    phrase = _PHRASES.get((kind, action)) or _PHRASES.get((kind, None))
    shown = printable(target)
    attempt = phrase.format(shown) if phrase else f"{printable(action)} {shown}"
    sentences = [f"Profile {quoted(profile_name)} does not let this cell {attempt}"]
    if detail:
        sentences.append(printable(detail[0].upper() + detail[1:], 800).rstrip("."))
    if rule is not None and kind != "profile":
        key, _, value = rule.partition("=")
        verb = "set" if kind in ("budget", "output") or key == "eval-namespace" else "add"
        if key == "env":
            value = f'{{{target}: "${{{target}}}"}}'
        sentences.append(f"To allow it, {verb} {key}: {printable(value)}")
    risk = rate(kind, action, target, rule)
    return Refusal(kind, action, target, rule, ". ".join(sentences), risk, layer, line)


def from_worker(profile: "Profile", data: object) -> Refusal:
    """Check a violation that a worker reports. It may ask only for the very thing that it names."""
    if not isinstance(data, Mapping):
        raise ValueError("a violation must be a mapping")
    kind, action, target = (_text(data, name) for name in ("kind", "action", "target"))
    detail = _text(data, "detail") if data.get("detail") is not None else ""
    rule = _text(data, "rule") if data.get("rule") is not None else None
    line = data.get("line")
    if kind not in _WORKER_KEYS:
        raise ValueError(f"a worker cannot report a denial of the kind {quoted(kind)}")
    if not re.fullmatch(r"[a-z -]{1,40}", action):
        raise ValueError(f"{quoted(action)} is not an action")
    if line is not None and not (type(line) is int and 0 <= line < 2**31):
        raise ValueError("the line of a violation must be a small whole number")
    if rule is not None and not _fits(kind, target, rule):
        raise ValueError(f"the rule {quoted(rule)} does not fit {quoted(target)}")
    return refusal(
        profile.name, kind, action, target, rule, layer="language", line=line, detail=detail
    )


def _text(data: Mapping[Any, Any], name: str) -> str:
    value = data.get(name)
    if not isinstance(value, str) or len(value) > MAX_WORKER_TEXT:
        raise ValueError(f"{name} must be a text of at most {MAX_WORKER_TEXT} characters")
    return value


def _fits(kind: str, target: str, rule: str) -> bool:
    key, _, value = rule.partition("=")
    if key not in _WORKER_KEYS[kind]:
        return False
    if kind == "budget":
        return key == target and re.fullmatch(r"[0-9_]{1,30}([KMG]i?B|B)?", value) is not None
    if key == "eval-namespace":
        return value == "adaptive"
    name = value.removeprefix("ALLOW:") if key == "python-api" else value
    fits = name == target or (key == "python-import" and target.startswith(f"{name}."))
    return fits and all(part.isidentifier() for part in name.removeprefix("%").split("."))

"""Checks what the guest says. A claim that no honest agent would make raises FrameError."""

import os
import re
from collections.abc import Mapping
from itertools import product
from typing import Any

from pysb_kernel.policy.denial import Refusal, refusal
from pysb_kernel.policy.operations import ACTIONS, READING
from pysb_kernel.policy.wording import printable
from pysb_kernel.vm.supervisor.view import View
from pysb_kernel.wire.frames import FrameError
from pysb_providers.links import real_path

LIMIT_KEYS = ("max-memory", "max-processes", "max-disk")

_MAX_TEXT = 2**15
_KINDS = ("file", "net", "exec", "device", "budget")
_ON_THE_NAME = ("delete", "rename", "metadata")
_EXEC_RULE = "python-api=ALLOW:process-exec"


def number(message: Mapping[str, Any], key: str, least: int = 0) -> int:
    value = message.get(key)
    if type(value) is not int or not least <= value < 2**63:
        raise FrameError(f"its {key} is not a fitting whole number")
    return value


def seconds(message: Mapping[str, Any], key: str) -> float:
    value = message.get(key)
    if type(value) is not float or not 0 <= value < 2**32:
        raise FrameError(f"its {key} is not a time")
    return value


def text(message: Mapping[str, Any], key: str, pattern: str = r"(?s).*") -> str:
    value = message.get(key)
    if not isinstance(value, str) or len(value) > _MAX_TEXT or not re.fullmatch(pattern, value):
        raise FrameError(f"its {key} is not a fitting text")
    return value


def sentence(message: Mapping[str, Any], key: str) -> str:
    return printable(text(message, key), 1200)


def reworded(view: View, claimed: object) -> Refusal:
    """The host's own account of a refusal. The rule is kept only if it allows just the target,
    so that a person who accepts it grants what they were shown."""
    if not isinstance(claimed, dict):
        raise FrameError("its refusal is not an object")
    kind, action = text(claimed, "kind", "|".join(_KINDS)), text(claimed, "action", "[a-z -]{1,40}")
    target, name = text(claimed, "target"), view.rules.name
    rule = None if claimed.get("rule") is None else text(claimed, "rule")
    if kind == "file" and rule and (own := _own_verdict(view, action, target)):
        is_notice = claimed.get("notice") is True and action in READING and own.rule
        return own.as_notice() if is_notice else own
    opening = refusal(name, kind, action, target, None, layer="os").message + ". "
    detail = text(claimed, "message").partition(opening)[2]
    detail = re.split(r"(?:^|\. )To allow it, ", detail)[0]
    fitting = rule if rule and _fits(kind, action, target, rule) else None
    return refusal(name, kind, action, target, fitting, layer="os", detail=detail)


def _own_verdict(view: View, action: str, path: str) -> Refusal | None:
    try:
        # These three act on a symlink itself, so only its folder has to be real.
        folder, name = os.path.split(path) if action in _ON_THE_NAME else (path, "")
        real = os.path.normpath(os.path.join(real_path(folder), name))
        is_real = path.startswith("/") and real == path
        return view.judge(action, path) if is_real and action in ACTIONS else None
    except ValueError:  # It holds a NUL, or text that no file's name decodes to.
        return None


def _fits(kind: str, action: str, target: str, rule: str) -> bool:
    if kind == "budget":
        return target in LIMIT_KEYS and re.fullmatch(f"{target}=[0-9]{{1,20}}", rule) is not None
    if kind == "net":
        return rule in _net_rules(action, target)
    is_real = target.startswith("/") and "\0" not in target and target == real_path(target)
    is_program = is_real and rule == f"exec={target}" and os.path.isfile(target)
    return kind == "exec" and (rule == _EXEC_RULE or is_program)


def _net_rules(action: str, target: str) -> list[str]:
    from pysb_kernel.policy.network_decisions import Destination
    from pysb_kernel.policy.network_hosts import parse_host

    written, _, port = target.rpartition(":")
    host = parse_host(written.strip("[]"))
    if host is None or not re.fullmatch("[0-9]{1,5}", port) or int(port) >= 2**16:
        return []
    ways = product(("tcp", "udp"), ("OUT", "IN"))
    places = [Destination(host, int(port), protocol, direction) for protocol, direction in ways]
    return [f"net={at.rule()}" for at in places if (at.action, str(at)) == (action, target)]

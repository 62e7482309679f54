"""How much a rule of a profile gives away, and why, on the scale of a denial's card."""

import os
import re
from typing import NamedTuple

from pysb_kernel.policy import network_hosts
from pysb_kernel.policy.network import parse_net_rule
from pysb_kernel.policy.risk import is_broad_path, is_private_host, is_sensitive_path, rate
from pysb_kernel.profiles.expansion import Context
from pysb_kernel.profiles.keys import KEYS
from pysb_kernel.profiles.values import PROVIDERS

#: The order in which a person is shown them.
RISKS = ("high", "medium", "low")

#: No value of these opens anything outside the sandbox.
_HARMLESS = {"ignore", "unenv", "learn", "state", "on-denial", "checkpoint"}
_OUTPUTS = {
    "high": "Output could run script that acts with your Jupyter login, outside the sandbox.",
    "medium": "Output could run script in your browser, and send out what the cell can read.",
}


class Rating(NamedTuple):
    risk: str
    reason: str = ""


LOW = Rating("low")
UNKNOWN = Rating("high", "What this opens cannot be told from the file.")


def variables_in(text: str) -> set[str]:
    """Name the person's variables that `text` reads. Any file may know HOME and PWD."""
    return set(re.findall(r"\$\{([^}:]*)", text)) - {"HOME", "PWD"}


def rate_rule(key: str, value: str | None, context: Context) -> Rating:
    """`value` is as a profile shows it; None where a variable decides it."""
    part = KEYS[key].part if key in KEYS else None
    if key in _HARMLESS or part == "limits":
        return LOW
    if part == "language":
        return _rate_name(key, value or "*")
    if value is None:
        return UNKNOWN
    match key:
        case "expose-ro" | "expose-rw":
            return _rate_path(value, context, writing=key == "expose-rw")
        case "net":
            return _rate_net(value)
        case "env":
            return rate_variables({value})
        case "secrets":
            return Rating("high", "Code could use one of your secrets in requests to its hosts.")
        case "outputs":
            risk = rate("output", "render", value, f"outputs={value}")
            return Rating(risk, _OUTPUTS.get(risk, ""))
        case "provider" if value not in PROVIDERS:
            return Rating("high", "Another package's provider would confine the worker.")
        case "provider" if value != "auto":
            return Rating("medium", "The file chooses what confines the worker.")
        case "provider" | "default" | "extends":
            return LOW
    return UNKNOWN


def rate_variables(names: set[str]) -> Rating:
    """Rate an `env` rule by the person's variables that it passes on."""
    if not names:
        return LOW
    if not all(re.fullmatch(r"\w+", name) for name in names):
        return Rating("high", "Code could read each variable that matches, tokens included.")
    risk = min((rate("env", "read", name, f"env={name}") for name in names), key=RISKS.index)
    return Rating(risk, f"Code could read your {', '.join(sorted(names))}.")


def rate_dotfiles(folders: list[str], context: Context) -> Rating:
    """Rate a profile that leaves the dotfiles of these folders open."""
    own = all(_in_own_folder(folder, context) is not None for folder in folders)
    return Rating(
        "medium" if own else "high",
        "The profile extends neither notebook nor workspace, so code could read dotfiles "
        "such as .env and .ssh in each folder that it exposes.",
    )


def _in_own_folder(path: str, context: Context) -> str | None:
    """The path from the notebook's folder on, which is open by default wherever it lies."""
    if _holds_home(context.folder, context) or not f"{path}/".startswith(f"{context.folder}/"):
        return None
    return path.removeprefix(context.folder)


def _holds_home(path: str, context: Context) -> bool:
    return f"{context.real(context.variables['HOME'])}/".startswith(f"{path.rstrip('/')}/")


def _rate_path(path: str, context: Context, *, writing: bool) -> Rating:
    is_file = os.path.isfile(path)
    verb = "read, change or delete" if writing else "read"
    could = f"Code could {verb} {'this file' if is_file else 'any file in this folder'}."
    own = _in_own_folder(path, context)
    if own is not None and not is_sensitive_path(own.lstrip("/")):
        return Rating("medium" if writing else "low", could)
    if is_broad_path(path) or _holds_home(path, context):
        return Rating("high", f"{could} It holds a whole home, or what the system shares.")
    risk = rate("file", "write" if writing else "read", path, f"expose-ro={path}")
    if risk == "high":
        return Rating(risk, f"{could} Such a path can hold credentials, settings or system files.")
    # As on a card, a whole folder is never low.
    return Rating(risk if is_file else "medium", could)


def _rate_net(text: str) -> Rating:
    rule = parse_net_rule(text)
    if not rule.allow:
        return LOW
    if "IN" in rule.directions:
        return Rating("high", "Code could listen for connections.")
    if rule.host.endswith("/0") or re.fullmatch(r"\*(\.[^.]+)?", rule.host):
        return Rating("high", "Code could send anything it can read to a host of its choice.")
    if is_private_host(network_hosts.join(rule.host, 0)):
        return Rating("high", "Code could reach into this machine or its network.")
    if "/" in rule.host:
        return Rating("high", "Code could send anything it can read to a range of addresses.")
    return Rating("medium", "Code could send this host anything it can read, and fetch from it.")


def _rate_name(key: str, name: str) -> Rating:
    """Never high: a profile without such keys has all of Python, so they only narrow."""
    if KEYS[key].shape == "one" or name.startswith("DENY:") or name == "[]":
        return LOW
    if rate("api" if key == "python-api" else "language", "use", name, f"{key}={name}") == "low":
        return LOW
    return Rating("medium", "It leads past the rules on Python, inside the same sandbox.")

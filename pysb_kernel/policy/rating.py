"""How much a rule of a profile gives away, and why, on the scale of a denial's card."""

import re
from collections.abc import Callable
from typing import NamedTuple

from pysb_kernel.policy import network_hosts
from pysb_kernel.policy.context import Context
from pysb_kernel.policy.devices import GPU
from pysb_kernel.policy.network import NetRule, parse_net_rule
from pysb_kernel.policy.risk import is_broad_path, is_private_host, is_sensitive_path, rate
from pysb_kernel.policy.values import PROVIDERS

#: The order in which a person is shown them.
RISKS = ("high", "medium", "low")

_OUTPUTS = {
    "high": "Output could run script that acts with your Jupyter login, outside the sandbox.",
    "medium": "Output could run script in your browser, and send out what the cell can read.",
}


class Rating(NamedTuple):
    risk: str
    reason: str = ""


#: Rates a key's value, as a profile shows it.
Rater = Callable[[str, Context], Rating]

LOW = Rating("low")
UNKNOWN = Rating("high", "What this opens cannot be told from the file.")


def variables_in(text: str) -> set[str]:
    """Name the person's variables that `text` reads. Any file may know HOME and PWD."""
    return set(re.findall(r"\$\{([^}:]*)", text)) - {"HOME", "PWD"}


def rate_profile_name(name: str, context: Context) -> Rating:
    """The rules of that profile are rated by themselves."""
    return LOW


def rate_secret(name: str, context: Context) -> Rating:
    return Rating("high", "Code could use one of your secrets in requests to its hosts.")


def rate_outputs(level: str, context: Context) -> Rating:
    risk = rate("output", "render", level, f"outputs={level}")
    return Rating(risk, _OUTPUTS.get(risk, ""))


def rate_provider(name: str, context: Context) -> Rating:
    if name not in PROVIDERS:
        return Rating("high", "Another package's provider would confine the worker.")
    return LOW if name == "auto" else Rating("medium", "The file chooses what confines the worker.")


def rate_variable(name: str, context: Context) -> Rating:
    return rate_variables({name})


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


def rate_path(path: str, context: Context, *, writing: bool = False) -> Rating:
    is_file = context.is_file(path)
    verb = "read, change or delete" if writing else "read"
    could = f"Code could {verb} {'this file' if is_file else 'any file in this folder'}."
    own = _in_own_folder(path, context)
    if own is not None and not is_sensitive_path(own.lstrip("/")):
        return Rating("medium" if writing else "low", could)
    if is_broad_path(path, context.variables["HOME"]) or _holds_home(path, context):
        return Rating("high", f"{could} It holds a whole home, or what the system shares.")
    risk = rate("file", "write" if writing else "read", path, f"expose-ro={path}")
    if risk == "high":
        return Rating(risk, f"{could} Such a path can hold credentials, settings or system files.")
    # As on a card, a whole folder is never low.
    return Rating(risk if is_file else "medium", could)


def rate_program(text: str, context: Context) -> Rating:
    """A program is as confined as the cell, so the risk is that of reading it."""
    if text.startswith("DENY:"):
        return LOW
    reading = rate_path(text, context)
    if reading.risk == "high" and re.search(r"/\.?bin(/[^/]+)?$", text):  # as on a card
        return Rating("medium", "Code could read and run these programs, inside the sandbox.")
    reason = reading.reason.replace("could read", "could read and run", 1)
    return Rating(reading.risk, f"{reason} Programs stay in the sandbox.")


def rate_device(name: str, context: Context) -> Rating:
    if name == GPU:
        return Rating("medium", "Code could use the GPU, and reach its driver in the kernel.")
    return Rating("high", "Code could read from and write to this device, and reach its driver.")


def rate_net(text: str, context: Context) -> Rating:
    """Code can start any program, so `programs` lowers no risk."""
    rule = parse_net_rule(text)
    risk, reason = _rate_reach(rule)
    if rule.programs:
        reason += f" It would have to do that through {' or '.join(rule.programs)}."
    return Rating(risk, reason)


def _rate_reach(rule: NetRule) -> Rating:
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


def rate_name(key: str, name: str, context: Context) -> Rating:
    """Never high: a profile without such keys has all of Python, so they only narrow."""
    if name.startswith("DENY:") or name == "[]":
        return LOW
    if rate("api" if key == "python-api" else "language", "use", name, f"{key}={name}") == "low":
        return LOW
    return Rating("medium", "It leads past the rules on Python, inside the same sandbox.")

"""What a person is offered for a denial, the likeliest answer first."""

import os
from collections.abc import Callable

from pysb_kernel.policy.choice import REFUSE, Choice, Surroundings, is_about_a_path, key_of
from pysb_kernel.policy.denial import Denial
from pysb_kernel.policy.network_hosts import closed_range, networks_of
from pysb_kernel.policy.risk import place_in
from pysb_kernel.policy.wording import printable
from pysb_kernel.session import file_choices, model_caches

#: Each gives wider or better choices than the denial's own rule, or none if it is not its kind.
_OFFERS: tuple[Callable[[Denial, Surroundings], list[Choice]], ...] = (
    model_caches.offers,
    file_choices.offers,
)
_NET_LABELS = {
    "connect": "Connect to {}",
    "listen": "Listen on {}",
    "send": "Send to {}",
    "request": "Send the request {}",
    "call": "Call {}",
    "write to": "Write to {}",
    "use": "Use {}",
}
_LABELS = {
    "env": "Pass on the variable {}",
    "exec": "Run {}",
    "device": "Use {}",
    "import": "Import {}",
    "api": "Call {}",
    "output": "Show it",
    "profile": "Switch to the profile {}",
}


def choices_for(denial: Denial, where: Surroundings) -> list[Choice]:
    """The denial must have a rule. That rule is always among the choices."""
    own = Choice(_label(denial), (str(denial.rule),), denial.risk)
    if denial.kind == "budget":  # The likeliest cause is a loop that never ends.
        return [Choice("Stop the cell", (), "low"), own]
    if denial.notice:
        return [own]
    offered = [choice for offers in _OFFERS for choice in offers(denial, where)]
    if key_of(denial) == "exec":
        offered += file_choices.program_offers(denial, where, own)
    if not offered and (_leads_to_a_secret(denial) or file_choices.is_guarded(denial, where)):
        return [REFUSE, own]
    # Where an offer has the denial's own rule, that one's place and label count.
    by_rules: dict[tuple[str, ...], Choice] = {}
    for choice in (*offered, own):
        by_rules.setdefault(choice.rules, choice)
    return list(by_rules.values())


def _leads_to_a_secret(denial: Denial) -> bool:
    """A cloud's metadata service gives out the machine's credentials."""
    if denial.kind != "net":
        return denial.kind == "env" and denial.risk == "high"
    # The rule may name the address that the target resolved to.
    named = (denial.target, place_in(str(denial.rule).partition("=")[2]))
    networks = [net for text in named for net in networks_of(text.rpartition(":")[0].strip("[]"))]
    ranges = filter(None, (closed_range(network.network_address) for network in networks))
    return any(kind in ("metadata", "link-local") for kind, _ in ranges)


def _label(denial: Denial) -> str:
    key, _, value = str(denial.rule).partition("=")
    if denial.kind == "budget":
        return f"Raise {key} to {printable(value)}"
    if denial.kind == "packages":
        return denial.action.capitalize()
    if is_about_a_path(denial):
        return file_choices.own_label(value, writing=key == "expose-rw")
    labels = _NET_LABELS if denial.kind == "net" else _LABELS
    template = labels.get(denial.action if denial.kind == "net" else denial.kind, "Allow {}")
    target = os.path.basename(denial.target) if denial.kind == "exec" else denial.target
    return template.format(printable(target, 120))

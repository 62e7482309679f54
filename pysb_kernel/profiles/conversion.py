"""From a `.py-sandboxes` file to the `sandbox.yaml` that allows the same."""

import re
from collections.abc import Sequence
from typing import Any

from pysb_kernel.policy.profile import KEYS, Key
from pysb_kernel.profiles.catalogue import Catalogue
from pysb_kernel.profiles.document import Entry
from pysb_kernel.profiles.yaml_writer import Bare, block

# Before `${`, a `$` is literal in `.py-sandboxes` but an escape in YAML.
_UNCONVERTIBLE = "$${"


def to_yaml(catalogue: Catalogue) -> str:
    """Includes are written out. Variables stay variables, but for those in lists of names."""
    document = catalogue.document
    root: dict[str, Any] = {"version": Bare(1)}
    root |= {name: _scalar(entry) for name, entry in document.settings.items()}
    root["profiles"] = {name: _profile(catalogue.entries(name)) for name in document.profiles}
    return "\n".join([*block(root), ""])


def _scalar(entry: Entry) -> str:
    text = str(entry.written)
    return Bare(text) if re.fullmatch(r"[0-9][0-9_.]*[A-Za-z]*|true|false", text) else text


def _profile(entries: Sequence[Entry]) -> dict[str, Any]:
    for entry in entries:
        if KEYS[entry.key].part != "language" and _UNCONVERTIBLE in str(entry.written):
            raise ValueError(f"{entry.origin}: sandbox.yaml reads $${{ as an escape. Rewrite it.")
    converted = {}
    for key in KEYS.values():
        if own := [entry for entry in entries if entry.key == key.name]:
            converted[key.name] = _value(key, own)
    return converted


def _value(key: Key, entries: Sequence[Entry]) -> Any:
    if key.shape == "one":
        return _scalar(entries[-1])
    if key.shape == "mapping":
        # A rule that gives nothing does not override an earlier one of the same name.
        by_effect = sorted(
            entries, key=lambda entry: any(v is not None for v in entry.value.values.values())
        )
        winners = dict(entry.written for entry in by_effect)
        return {entry.written[0]: winners[entry.written[0]] for entry in entries}
    present = [entry for entry in entries if entry.value is not None]
    if key.name.startswith("python-") and all(entry.value.denied for entry in present):
        return []  # In YAML, a list of only DENY: entries would allow all the rest.
    return list(dict.fromkeys(entry.written for entry in present))

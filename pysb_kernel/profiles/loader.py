"""From a path to a checked `Document`, in whichever format the file is."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

from pysb_kernel.policy.context import Context
from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.policy.network import NetRules
from pysb_kernel.policy.network_containment import breach, meet
from pysb_kernel.policy.variables import RESERVED
from pysb_kernel.profiles.catalogue import Catalogue
from pysb_kernel.profiles.document import Document, Entry, Problems
from pysb_kernel.profiles.source import Source, read_source
from pysb_providers.links import real_path


def load(path: str, context: Context) -> Catalogue:
    """Raise ProfileError with all that is wrong."""
    source = read_source(real_path(path))
    if source is None:
        raise ProfileError.at(path, None, "There is no such profile file. Check its name.")
    return parse(source, context)


def parse(source: Source, context: Context) -> Catalogue:
    problems = Problems()
    document = _read(source, context, problems)
    catalogue = Catalogue(document, context)
    catalogue.check(problems)
    problems.raise_any()
    for entry in document.entries("env"):
        if entry.value.name in RESERVED:
            note = f"{entry.origin}: {entry.value.name} always names a private folder."
            document.warnings += [note] if note not in document.warnings else []
    document.warnings += dict.fromkeys(_secrets_at_other_ports(catalogue))
    document.warnings += dict.fromkeys(_protocols_in_vain(catalogue))
    document.warnings += dict.fromkeys(_programs_in_vain(catalogue))
    return catalogue


def _narrowed_rules(catalogue: Catalogue, option: str) -> Iterator[tuple[Entry, NetRules]]:
    """Each `net` entry with this option, and what its profile allows without the option."""
    if not any(getattr(entry.value, option) for entry in catalogue.document.entries("net")):
        return
    for name in catalogue.document.profiles:
        entries = [e for e in catalogue.entries(name) if e.key == "net" and e.value is not None]
        plain = NetRules(e.value for e in entries if e.value.allow and not getattr(e.value, option))
        yield from ((entry, plain) for entry in entries if getattr(entry.value, option))


def _programs_in_vain(catalogue: Catalogue) -> Iterator[str]:
    for entry, plain in _narrowed_rules(catalogue, "programs"):
        if breach([entry.value], plain) is None:
            yield (
                f"{entry.origin}: Another rule opens {entry.value.short_form()} to every "
                "program. Remove it, or narrow it."
            )


def _protocols_in_vain(catalogue: Catalogue) -> Iterator[str]:
    """Rules add up, so one without a protocol may allow what one with it was to refuse."""
    for entry, plain in _narrowed_rules(catalogue, "application"):
        for other in plain.allowed.near_rule(entry.value):
            if meet([entry.value], [other]):
                yield (
                    f"{entry.origin}: The rule {other} has no protocol, so what it allows "
                    f"reaches {entry.value.short_form()} unjudged. Remove it, or narrow it."
                )


def _secrets_at_other_ports(catalogue: Catalogue) -> Iterator[str]:
    """A host with no port means 443, so the server at another would get the placeholder."""
    for name in catalogue.document.profiles if any(catalogue.document.entries("secrets")) else ():
        entries = [entry for entry in catalogue.entries(name) if entry.value is not None]
        opened = defaultdict(list)
        for rule in (entry.value for entry in entries if entry.key == "net" and entry.value.allow):
            opened[rule.host].append(rule)
        for entry in (entry for entry in entries if entry.key == "secrets"):
            for host in (rule.host for rule in entry.value.hosts if rule.host in opened):
                listed = [rule for rule in entry.value.hosts if rule.host == host]
                if not meet(NetRules(opened[host]), NetRules(listed)):
                    instead = opened[host][0].short_form()
                    yield (
                        f"{entry.origin}: The secret {entry.value.name} is for {listed[0]}, but "
                        f"net opens {instead}, which would get its placeholder. Add that port."
                    )


def _read(source: Source, context: Context, problems: Problems) -> Document:
    if _is_yaml(source):
        from pysb_kernel.profiles.yaml_format import YamlReader

        return YamlReader(source, context, problems).read()
    from pysb_kernel.profiles.line_format import LineReader

    return LineReader(source, context, problems).read()


def _is_yaml(source: Source) -> bool:
    name = os.path.basename(source.path).lower()
    if name.endswith((".yaml", ".yml", ".json")):
        return True
    if "py-sandboxes" in name:
        return False
    return (
        re.search(r"^(version|profiles|default|provider) *:", source.text, re.MULTILINE) is not None
    )

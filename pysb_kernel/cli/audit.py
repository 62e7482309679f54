"""`pysb-kernel audit`: which data could leave the sandbox, and by which ways."""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from pysb_kernel.policy.audit import Finding, audit
from pysb_kernel.policy.errors import SelectionRefused
from pysb_kernel.policy.wording import printable, quoted
from pysb_kernel.profiles.resolver import ProfileResolver


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="as if trusted; default: that in force",
    )


def run(arguments: argparse.Namespace) -> int:
    resolver = ProfileResolver(Path.cwd(), os.environ, config=arguments.file)
    default = resolver.default()
    profiles, on_request = {default.name: default}, []
    for name in resolver.names():
        try:
            profiles.setdefault(name, resolver.select(name))
        except SelectionRefused:
            on_request.append(name)
    for warning in resolver.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    findings = audit(list(profiles.values()))
    leaky = ", ".join(quoted(one.profile.name) for one in findings if one.exits)
    subject = printable(resolver.file) if resolver.file else "the built-in profiles"
    print(f"Under {subject}, ", end="")
    print(f"data could leave through {leaky}." if leaky else "no profile has a way out.")
    for finding in sorted(findings, key=lambda one: not one.exits):
        print("", *(printable(line, 5000) for line in _lines(finding, default.name)), sep="\n")
    if on_request:
        names = ", ".join(map(quoted, on_request))
        print(f"\nLeft out, since a cell cannot select them by itself: {names}.")
    if resolver.may_learn:
        print("A rule that a person accepts later may add to this.")
    return 0


def _lines(finding: Finding, default: str) -> Iterator[str]:
    profile = finding.profile
    title = f"Profile {quoted(profile.name)}" + " (the default)" * (profile.name == default)
    yield title + (" can send data to:" if finding.exits else " has no way out of its own.")
    yield from (f"    {way}" for way in finding.exits)
    for origin, route, sources in finding.flows:
        if route:
            yield f"  It could send what {quoted(origin)} reads, {route}:"
        else:
            yield "  It could send what it reads:" if finding.exits else "  It reads:"
        yield from (f"    {source}" for source in sources)
    if profile.files.writable:
        yield "  It can leave data in:"
        yield from (f"    {path}" for path in sorted(profile.files.writable))
    if finding.secrets:
        yield "  Its cells never hold these secrets:"
        yield from (f"    {secret}" for secret in finding.secrets)

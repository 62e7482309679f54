"""`pysb-kernel explain`: why a profile allows or refuses an access, or all of its rules."""

import argparse
import os
import sys
from pathlib import Path

from pysb_kernel.policy.errors import UnknownProfile
from pysb_kernel.policy.network_callers import name_of
from pysb_kernel.policy.wording import printable, quoted
from pysb_kernel.profiles.explanation import ACTIONS, Explainer
from pysb_kernel.profiles.resolver import ProfileResolver
from pysb_providers.floor import plan_floor


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", metavar="ACTION", help=", ".join(ACTIONS))
    parser.add_argument("target", nargs="?", metavar="TARGET", help="a path, host:port or name")
    parser.add_argument("--profile", metavar="NAME", help="default: the default profile")
    parser.add_argument("--program", metavar="NAME", default="python", help="the one that connects")
    parser.add_argument("--config", metavar="FILE", type=Path, help="as PYSB_CONFIG")


def run(arguments: argparse.Namespace) -> int:
    """Return 1 if the access is refused."""
    if arguments.action and not arguments.target:
        print("Name an action and its target, as in: explain read data.csv", file=sys.stderr)
        return 2
    resolver = ProfileResolver(Path.cwd(), os.environ, config=arguments.config)
    try:
        name = arguments.profile
        profile = resolver.choose(name) if name else resolver.default()
        floor = plan_floor(hidden=resolver.protected.unreadable)
        everyones = {*floor.readable, *floor.served}
        explainer = Explainer(profile, resolver.protected, everyones, name_of(arguments.program))
        verdict = (
            explainer.explain(arguments.action, arguments.target) if arguments.action else None
        )
    except (UnknownProfile, ValueError) as error:
        print(error, file=sys.stderr)
        return 2
    for warning in resolver.warnings:
        print(f"warning: {warning}", file=sys.stderr)
    rules = {found["rule"]: found for found in resolver.origins(profile)}
    if verdict:
        print(f"{'allowed' if verdict.allowed else 'refused'}: {verdict.message}")
    else:
        print(f"Profile {quoted(profile.name)}, provider {profile.provider or resolver.provider}")
        if profile.files.dotfiles_closed:
            print("  dotfiles are closed")
    for rule in verdict.rules if verdict else rules:
        found = rules.get(rule, {"origin": "implied", "risk": "low"})
        print(f"  {printable(rule, 5000)}  ({found['origin']})")
        if found["risk"] != "low":
            print(f"    {found['risk'].capitalize()} risk. {printable(found['reason'])}")
    return 1 if verdict and not verdict.allowed else 0

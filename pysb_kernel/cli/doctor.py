"""`pysb-kernel doctor`: probe each provider on this machine, and say how to mend what fails."""

import argparse
import json
import platform
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from pysb_kernel.cli.examination import PROBES, Finding, examine
from pysb_kernel.policy.wording import printable
from pysb_providers.registry import provider_names

FORMAT_VERSION = 1

_ANSWERS = {True: "yes", False: "no", None: "-"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument(
        "--provider",
        action="append",
        metavar="NAME",
        help="probe only this one, and fail unless it works; may be repeated",
    )


def run(arguments: argparse.Namespace) -> int:
    """Fail if a provider starts but does not confine, or if one that is needed cannot start."""
    named = arguments.provider or []
    automatic = examine("auto", _say, probes=())
    names = dict.fromkeys(named or provider_names())
    findings = {name: examine(name, _say) for name in names}
    is_well = bool(named or automatic.ran) and all(
        finding.is_sound for name, finding in findings.items() if finding.ran or name in named
    )
    if arguments.json:
        print(json.dumps(_as_json(automatic, findings, is_well), indent=2))
    else:
        print(*_as_lines(automatic, findings), sep="\n")
    return 0 if is_well else 1


def _say(progress: str) -> None:
    if progress.strip():
        print(printable(progress.strip()), file=sys.stderr, flush=True)


def _as_json(automatic: Finding, findings: Mapping[str, Finding], is_well: bool) -> dict[str, Any]:
    return {
        "version": FORMAT_VERSION,
        "ok": is_well,
        "system": _system(),
        "auto": automatic.ran,
        "probes": {p.key: {"claim": p.claim, "required": p.is_required} for p in PROBES},
        "providers": {
            name: {
                "available": finding.ran is not None,
                "ok": finding.is_sound,
                "holds": finding.holds,
                "problems": _problems(finding),
            }
            for name, finding in findings.items()
        },
    }


def _as_lines(automatic: Finding, findings: Mapping[str, Finding]) -> Iterator[str]:
    rows = [["", *map(printable, findings)]]
    rows.append(["A worker starts", *(_ANSWERS[bool(each.ran)] for each in findings.values())])
    for probe in sorted(PROBES, key=lambda probe: not probe.is_required):
        answers = (_ANSWERS[each.holds.get(probe.key)] for each in findings.values())
        rows.append([probe.claim, *answers])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield f"{_system()}\n"
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    yield f'\n"auto" gives {automatic.ran or "no provider: cells cannot run here"}.'
    for name, finding in findings.items():
        for problem in _problems(finding):
            yield printable(f"{name}: {problem}")


def _problems(finding: Finding) -> list[str]:
    failed = [p.claim for p in PROBES if p.is_required and finding.holds.get(p.key) is False]
    return finding.problems + [
        f'"{claim}" failed its probe. Unless a ceiling forbids what the probe is granted, do not '
        "rely on this provider here."
        for claim in failed
    ]


def _system() -> str:
    system = f"{platform.system()} {platform.release()} on {platform.machine()}"
    return f"{system}, Python {platform.python_version()}"

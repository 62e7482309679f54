"""One error that shows every violation in a source, with its place and the rule to add."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pysb_kernel.language.enforcer import describe
from pysb_kernel.language.violation import Violation
from pysb_kernel.policy.language import vocabulary

MAX_REPEATS = 100
"""Past this many findings, only those that ask for a new rule are shown."""
MAX_FINDINGS = 500
_WIDTH = 100


@dataclass(frozen=True)
class Finding:
    violation: Violation
    line: int = 1
    start: int = 0  # In UTF-8 bytes, as `ast` counts.
    end: int | None = None  # None: to the end of the line.

    @classmethod
    def at(cls, node: Any, violation: Violation) -> "Finding":
        if node is None:
            return cls(violation)
        on_one_line = node.end_lineno == node.lineno
        if getattr(node, "attr", None) == violation.target and node.end_col_offset is not None:
            start = max(node.end_col_offset - len(node.attr.encode()), 0)
            return cls(violation, node.end_lineno, start, node.end_col_offset)
        end = node.end_col_offset if on_one_line else None
        return cls(violation, node.lineno, node.col_offset, end)


def select(findings: Iterable[Finding]) -> tuple[list[Finding], int]:
    """Return the findings to show, one per line and violation, and how many are left out."""
    distinct: dict[tuple[int, Violation], Finding] = {}
    for finding in sorted(findings, key=lambda finding: (finding.line, finding.start)):
        distinct.setdefault((finding.line, finding.violation), finding)
    shown: list[Finding] = []
    seen: set[Violation] = set()
    for finding in distinct.values():
        if len(shown) < (MAX_REPEATS if finding.violation in seen else MAX_FINDINGS):
            shown.append(finding)
        seen.add(finding.violation)
    return shown, len(distinct) - len(shown)


def error_for(findings: list[Finding], omitted: int, source: str, filename: str) -> SyntaxError:
    lines = re.split(r"\r\n|\r|\n", source)
    total = len(findings) + omitted
    parts = [f"{total} violation{'' if total == 1 else 's'} of this cell's profile"]
    parts += [_entry(finding, lines) for finding in findings]
    if omitted:
        parts.append(f"and {omitted} more")
    error = SyntaxError("\n\n".join(parts))
    error.filename, error.lineno = filename, findings[0].line
    return error


def _entry(finding: Finding, lines: list[str]) -> str:
    violation = finding.violation
    line = lines[finding.line - 1] if 0 < finding.line <= len(lines) else ""
    encoded = line.encode(errors="replace")
    start = len(encoded[: finding.start].decode(errors="ignore"))
    end = len(encoded[: finding.end].decode(errors="ignore"))
    text = f"line {finding.line}, column {start + 1}: {describe(violation)}"
    if violation.rule and violation.rule.startswith("eval-syntax="):
        text += _group_hint(violation.target)
    if not line.strip():
        return text
    first = max(start - _WIDTH // 2, 0) if end > _WIDTH else 0
    first += len(line[first:start]) - len(line[first:start].lstrip())
    excerpt = line[first : first + _WIDTH].replace("\t", " ")
    carets = "^" * max(min(end, first + _WIDTH) - start, 1)
    return f"{text}\n    {excerpt}\n    {' ' * (start - first)}{carets}"


def _group_hint(node: str) -> str:
    group = next(name for name, nodes in vocabulary.SYNTAX_GROUPS.items() if node in nodes)
    return "" if group == "all" else f" (or its group, {group})"

"""Shows that the tests can fail: switches off each protection in turn, and expects a red test.

It edits the checkout and puts each file back, so run it in a spare clone, after `scripts/test`
and with that environment's Python. Each chosen test touches only what it has made itself.
"""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

# protection | file | function | the statement that takes its place | test file | which tests
TABLE = """
file rules | broker/access.py | require | return | session/test_profiles.py | ctypes
never-writable list | policy/protected.py | why_unwritable | return | policy/test_files.py |
host's imports | session/import_guard.py | distrust | return | api/test_planted_modules.py | hook
hidden files | policy/protected.py | why_unreadable | return | jupyter/test_life.py | connection_file
Landlock | linux/landlock.py | restrict | return | broker/test_files.py | direct_read
capabilities | linux/libc.py | drop_capabilities | return | broker/test_side_doors.py | privilege
parked processes | broker/processes.py | is_parked | return False | session/test_limits.py | cannot_kill
revocation | broker/revocation.py | apply | return | broker/test_files.py | narrowing
memory and disk | broker/limits.py | _breached | return | session/test_limits.py | runaway and child
output limit | session/quota.py | _cut | return | session/test_limits.py | is_cut_with
deadline | session/deadline.py | set | return | session/test_limits.py | runaway and sleep
clean environment | policy/environment.py | worker_environment | return dict(host_environ) | session/test_profiles.py | environment
trust | store/trust.py | _hash | return "same" | policy/test_trust.py |
containment | policy/containment.py | breach | return | policy/test_containment.py |
pinned in= and out= | session/choice.py | _check_crossing | return | session/test_states.py | pinned
frame limits | wire/frames.py | _check_sizes | return | wire/test_frames.py |
worker's denials | policy/denial.py | _fits | return True | session/test_hostile_frames.py | language
comm ownership | session/output_stream.py | _may_use_comm | return True | session/test_hostile_frames.py | comm
snapshot seal | session/snapshots.py | _sign | return bytes(32) | session/test_snapshots.py | foreign
output filter | output/filter.py | message | return Filtered(content, buffers, (), ()) | output/test_html.py |
net rules | policy/network_decisions.py | judge | return | policy/test_network.py |
private addresses | policy/network_decisions.py | judge_resolved | return | policy/test_network.py |
HTTP rules | policy/network_decisions.py | judge_request | return | gateway/test_secrets.py | each_request
SNI and Host | gateway/inspector.py | check_name | return | gateway/test_stages.py |
masking | gateway/masking.py | whole | return data | gateway/test_stages.py |
sub-language | language/sources.py | _decide | return | language/test_checker.py |
budgets | language/meter.py | _exceed | return | language/test_meter.py | alloc
"""  # noqa: E501


def switched_off(source: str, function: str, statement: str) -> str:
    """Put the statement first in the first function of that name."""
    nodes = [n for n in ast.walk(ast.parse(source)) if getattr(n, "name", None) == function]
    first = min(nodes, key=lambda node: node.lineno).body[0]
    lines = source.splitlines(keepends=True)
    lines.insert(first.lineno - 1, f"{' ' * first.col_offset}{statement}\n")
    return "".join(lines)


def goes_red(file: str, function: str, statement: str, tests: str, which: str) -> bool:
    package = "providers/pysb_providers" if file.startswith("linux/") else "pysb_kernel"
    path = ROOT / package / file
    source = path.read_text()
    path.write_text(switched_off(source, function, statement))
    try:
        command = [sys.executable, "-m", "pytest", "-qx", "--timeout=30", f"tests/{tests}"]
        return (
            subprocess.run([*command, "-k", which], cwd=ROOT, capture_output=True).returncode == 1
        )
    finally:
        path.write_text(source)


def main(chosen: list[str]) -> int:
    unnoticed = 0
    for line in TABLE.strip().splitlines():
        name, *details = (part.strip() for part in line.split("|"))
        if not chosen or name in chosen:
            is_red = goes_red(*details)
            print(f"{name:<24}{'a test fails' if is_red else 'NO TEST FAILS'}", flush=True)
            unnoticed += not is_red
    return 1 if unnoticed else 0


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))

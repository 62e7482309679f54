"""Shows that the tests can fail: switches off each protection in turn, and expects a red test.

The same tests must first pass with the protection on, or their failure would show nothing.

It edits the checkout and puts each file back, so run it in a spare clone, after `scripts/test`
and with that environment's Python. Each chosen test touches only what it has made itself.
"""

import ast
import builtins
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]

# protection | file | function | the statement that takes its place | test file | which tests
TABLE = """
file rules | policy/files.py | decide | return | session/test_profiles.py | ctypes
never-writable list | policy/protected.py | why_unwritable | return | policy/test_files.py |
host's imports | session/import_guard.py | distrust | return | api/test_planted_modules.py | hook
hidden files | policy/protected.py | why_unreadable | return | jupyter/test_life.py | connection_file
Landlock | linux/landlock.py | restrict | return | broker/test_files.py | direct_read
capabilities | linux/libc.py | drop_capabilities | return | broker/test_side_doors.py | privilege
program rules | broker/execution.py | _permit | return | broker/test_side_doors.py | exposed_folder
device rules | broker/devices.py | _require | return | broker/test_gpu.py | landlock
parked processes | broker/processes.py | is_parked | return False | session/test_limits.py | cannot_kill
revocation | broker/revocation.py | apply | return | broker/test_files.py | narrowing
memory and disk | broker/limits.py | _breached | return | session/test_limits.py | runaway and child
output limit | session/limits.py | _cut | return | session/test_limits.py | is_cut_with
deadline | session/limits.py | set | return | session/test_limits.py | runaway and sleep
clean environment | profiles/host.py | worker_environment | return dict(host_environ) | session/test_profiles.py | environment
trust | store/trust.py | _hash | return "same" | store/test_trust.py |
containment | policy/containment.py | breach | return | policy/test_containment.py |
pinned in= and out= | session/plan.py | _check_crossing | return | session/test_states.py | pinned
frame limits | wire/frames.py | _check_sizes | return | wire/test_frames.py |
worker's denials | policy/denial.py | _fits | return True | session/test_hostile_frames.py | language
comm ownership | session/output_stream.py | _may_use_comm | return True | session/test_hostile_frames.py | comm
snapshot seal | store/snapshots.py | _sign | return bytes(32) | session/test_snapshots.py | foreign
output filter | output/filter.py | message | return Filtered(content, buffers, (), ()) | output/test_html.py |
debugger's replies | jupyter/debug_shapes.py | shaped | return value | jupyter/test_debugger.py | hostile_reply or client_act
debugger's expressions | worker/debug_expressions.py | install | return | jupyter/test_debugger.py | refused_attribute
net rules | policy/network_decisions.py | judge | return | policy/test_network.py |
private addresses | policy/network_decisions.py | judge_resolved | return | policy/test_network.py |
HTTP rules | policy/network_decisions.py | judge_request | return | gateway/test_secrets.py | each_request
SNI and Host | gateway/inspector.py | check_name | return | gateway/test_stages.py |
masking | gateway/masking.py | whole | return data | gateway/test_stages.py |
sub-language | language/sources.py | _decide | return | language/test_checker.py |
budgets | language/meter.py | _exceed | return | language/test_meter.py | alloc
"""  # noqa: E501


PASSED, FAILED = 0, 1  # pytest has other statuses for an error of its own, and for no tests.


class Switch(NamedTuple):
    protection: str
    file: str
    function: str
    statement: str
    tests: str
    which: str

    @property
    def path(self) -> Path:
        package = "providers/pysb_providers" if self.file.startswith("linux/") else "pysb_kernel"
        return ROOT / package / self.file


SWITCHES = [Switch(*map(str.strip, line.split("|"))) for line in TABLE.strip().splitlines()]


def switched_off(source: str, function: str, statement: str) -> str:
    """Put the statement first in the function, which may be named as `Class.method`."""
    module = node = ast.parse(source)
    for name in function.split("."):
        kinds = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
        found = [one for one in ast.walk(node) if isinstance(one, kinds) and one.name == name]
        if len(found) != 1:
            raise LookupError(f"the file defines {name} {len(found)} times")
        (node,) = found
    # A NameError would turn the tests red too, with the protection still on.
    if unknown := _names_in(ast.parse(statement)) - _names_in(module) - vars(builtins).keys():
        raise LookupError(f"the file does not use the name {min(unknown)}")
    first, lines = node.body[0], source.splitlines(keepends=True)
    lines.insert(first.lineno - 1, f"{' ' * first.col_offset}{statement}\n")
    return "".join(lines)


def _names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def status_of_tests(switch: Switch) -> int:
    command = [sys.executable, "-m", "pytest", "-qx", "--timeout=30", f"tests/{switch.tests}"]
    return subprocess.run([*command, "-k", switch.which], cwd=ROOT, capture_output=True).returncode


def problem_with(switch: Switch) -> str | None:
    try:
        source = switch.path.read_text()
        patched = switched_off(source, switch.function, switch.statement)
    except (OSError, LookupError) as error:
        return f"THE PATCH DOES NOT APPLY: {error}"
    if status_of_tests(switch) != PASSED:
        return "THE TESTS DO NOT PASS WITH IT ON"
    try:
        switch.path.write_text(patched)
        return None if status_of_tests(switch) == FAILED else "NO TEST FAILS"
    finally:
        switch.path.write_text(source)


def main(chosen: list[str]) -> int:
    switches = {switch.protection: switch for switch in SWITCHES}
    if unknown := set(chosen) - switches.keys():
        print(f"{min(unknown)} is not one of: {', '.join(switches)}", file=sys.stderr)
        return 2
    problems = []
    for name in chosen or switches:
        problems.append(problem_with(switches[name]))
        print(f"{name:<24}{problems[-1] or 'tests pass with it, and fail without'}", flush=True)
    return 1 if any(problems) else 0


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))

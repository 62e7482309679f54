"""Run the benchmarks, or the named ones, and print each ratio against its target."""

import importlib
import re
import subprocess
import sys
import time
from pathlib import Path


def topics() -> list[str]:
    modules = sorted(Path(__file__).parent.glob("*.py"))
    return [path.stem for path in modules if re.search(r"^def measure\(", path.read_text(), re.M)]


def main(chosen: list[str]) -> int:
    if unknown := set(chosen) - set(topics()):
        print(f"No benchmark {', '.join(unknown)}. There are: {', '.join(topics())}")
        return 2
    if len(chosen) == 1:
        return run(chosen[0])
    # Each has a process of its own, so that a crash or a peer's patches do not reach the next.
    command = [sys.executable, "-m", "benchmarks"]
    failed = [topic for topic in chosen or topics() if subprocess.call([*command, topic])]
    if failed:
        print(f"\nA target was missed, or the benchmark failed, in: {', '.join(failed)}")
    return 1 if failed else 0


def run(topic: str) -> int:
    print(f"\n{topic}", flush=True)
    missed, start = 0, time.monotonic()
    for ratio in importlib.import_module(f"benchmarks.{topic}").measure():
        target = "" if ratio.target is None else f"target {ratio.target:.3g}"
        print(
            f"  {ratio.name:<56} {ratio.ours:9.4g} / {ratio.peer:9.4g} {ratio.unit:<3}"
            f" = {ratio.value:6.2f}  {target} {'' if ratio.met else 'MISSED'}",
            flush=True,
        )
        missed += not ratio.met
    print(f"  ({time.monotonic() - start:.0f} s)", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))

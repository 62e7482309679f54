"""Run the benchmarks, or the named ones, and print each ratio against its target."""

import importlib
import re
import sys
from pathlib import Path


def topics() -> list[str]:
    modules = sorted(Path(__file__).parent.glob("*.py"))
    return [path.stem for path in modules if re.search(r"^def measure\(", path.read_text(), re.M)]


def main(chosen: list[str]) -> int:
    if unknown := set(chosen) - set(topics()):
        print(f"No benchmark {', '.join(unknown)}. There are: {', '.join(topics())}")
        return 2
    missed = 0
    for topic in chosen or topics():
        print(f"\n{topic}")
        for ratio in importlib.import_module(f"benchmarks.{topic}").measure():
            target = "" if ratio.target is None else f"target {ratio.target:.3g}"
            print(
                f"  {ratio.name:<56} {ratio.ours:9.4g} / {ratio.peer:9.4g} {ratio.unit:<3}"
                f" = {ratio.value:6.2f}  {target} {'' if ratio.met else 'MISSED'}",
                flush=True,
            )
            missed += not ratio.met
    return 1 if missed else 0


if __name__ == "__main__":
    raise SystemExit(main(sys.argv[1:]))

"""Coverage-guided fuzzing, one target after another. It needs the `fuzz` extra.

A corpus, and any input that breaks a property or a cap, is kept in build/fuzz/TARGET.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from random import Random

import atheris

from tests.fuzz.mutation import mutated

ROOT = Path(__file__).parents[2]
CAPS = ["-max_len=8192", "-timeout=10", "-rss_limit_mb=1024"]


def fuzz(name: str, seconds: int) -> None:
    """Does not return: libFuzzer ends the process."""
    with atheris.instrument_imports(include=["pysb_kernel"]):
        import pysb_kernel.profiles.yaml_format
        import pysb_kernel.wire.values_pandas  # noqa: F401
        from pysb_kernel.gateway import interface
        from pysb_kernel.policy.network_protocols import EXTRAS
        from tests.fuzz.targets import TARGETS

        interface.load(EXTRAS)  # Loaded at first use, they would give no coverage.
    check, seeds = TARGETS[name]
    corpus = ROOT / "build/fuzz" / name / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        random = Random(seed)
        if random.random() < 0.4:
            return atheris.Mutate(data, most)
        return mutated(data, random.choice([data, random.choice(seeds)]), random)[:most]

    options = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus.parent}/", *CAPS]
    atheris.Setup([name, *options, str(corpus)], check, custom_mutator=mutate)
    atheris.Fuzz()


def main() -> int:
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", help="default: all")
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--here", action="store_true", help="in this process, with its whole log")
    arguments = parser.parse_args()
    if arguments.here:
        fuzz(arguments.targets[0], arguments.seconds)
    from tests.fuzz.targets import TARGETS

    if unknown := set(arguments.targets) - TARGETS.keys():
        parser.error(f"{min(unknown)} is not one of: {', '.join(TARGETS)}")
    failures = 0
    for name in arguments.targets or TARGETS:
        command = [sys.executable, "-m", "tests.fuzz", "--here", f"--seconds={arguments.seconds}"]
        run = subprocess.run(
            [*command, name], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        log = run.stdout.decode(errors="replace").splitlines()
        print(f"{name:<16}" + "\n".join(log[-40 if run.returncode else -1 :]), flush=True)
        failures += bool(run.returncode)
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())

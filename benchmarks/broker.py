"""What mediation costs: the same Python program, confined and not."""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import Ratio, interleave
from pysb_kernel.broker.confinement import Launch, start
from pysb_kernel.policy.exposure import FileRules
from pysb_kernel.policy.profile import Profile
from pysb_kernel.policy.protected import Protected

FILES = 5000
#: For each: what is done first, what is timed, and the target.
_CASES = {
    "broker: import pandas and pyplot": (
        "from pysb_kernel.worker import direct_imports\nif 'pysb-worker-' in os.environ['HOME']: "
        "direct_imports.install()",
        "import pandas, matplotlib.pyplot",
        1.2,
    ),
    "broker: read 5,000 small files": (
        "open('data/0').close()",
        f"for n in range({FILES}):\n    with open(f'data/{{n}}') as file: file.read()",
        3.0,
    ),
}
_TIMED = "import os, time\n{}\nstart = time.perf_counter()\n{}\nprint(time.perf_counter() - start)"


def measure() -> Iterator[Ratio]:
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ):
        folder = Path(name).resolve()
        (folder / "data").mkdir()
        for number in range(FILES):
            (folder / f"data/{number}").write_text("x" * 100)
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        for label, (first, timed, target) in _CASES.items():
            argv = [sys.executable, "-P", "-c", _TIMED.format(first, timed)]
            ours, peer = interleave(
                lambda argv=argv: asyncio.run(_confined(argv, folder)),
                lambda argv=argv: float(subprocess.check_output(argv, cwd=folder)),
                rounds=7,
            )
            yield Ratio(label, ours, peer, target)


async def _confined(argv: list[str], folder: Path) -> float:
    async def refuse(*_: object) -> bool:
        return False

    profile = Profile("reader", files=FileRules(frozenset([str(folder)]), dotfiles_closed=True))
    protected = Protected.discover(folder, os.environ)
    environ = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    confinement = start(Launch("landlock", folder, argv, environ, profile, protected))
    ended = asyncio.Event()
    with confinement.channel, open(confinement.stdout) as output, open(confinement.stderr):
        try:
            await confinement.attach(refuse, print, lambda *_: ended.set())
            await ended.wait()
        finally:
            await confinement.close()
        return float(output.read())

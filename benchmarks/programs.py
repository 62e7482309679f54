"""Starting a project's programs, and what the broker's part in `readlink` costs."""

import shutil
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Ratio, interleave
from benchmarks.kernels import OURS, PEER, scratch, started

PROFILES = "default: runs\nprofiles: {runs: {extends: notebook, exec: [.]}}"
START = "for _ in range(50): subprocess.run({!r}, check=True)"
WORK = {
    "starting a system program": START.format("/bin/true"),
    "starting a project's program": START.format("./true"),
    "starting a project's script": START.format("./true.sh"),
    "reading a symlink": "for _ in range(5000): os.readlink('link')",
}


def measure() -> Iterator[Ratio]:
    with scratch(PROFILES) as (folder, environ):
        shutil.copy("/bin/true", folder)
        (folder / "true.sh").write_text("#!/bin/sh\n")
        (folder / "true.sh").chmod(0o755)
        (folder / "link").symlink_to("true")
        with started(OURS, folder, **environ) as ours, started(PEER, folder, **environ) as peer:
            for kernel in (ours, peer):
                kernel.run("import os, subprocess")
            for name, code in WORK.items():
                times = interleave(partial(ours.time, code), partial(peer.time, code), rounds=5)
                yield Ratio(name, *times, None)

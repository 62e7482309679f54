"""Files that travel with a job, since the machine that runs it may share no folder with ours."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pysb_kernel.batch import inputs
from pysb_kernel.batch.errors import BadInput

MAX_BUNDLE_BYTES = 200 * 10**6
MAX_BUNDLE_FILES = 10_000


@dataclass(frozen=True)
class Bundle:
    files: Mapping[str, bytes] = field(default_factory=dict)  # by relative path

    @classmethod
    def pack(cls, sources: Mapping[str, Path]) -> "Bundle":
        if len(sources) > MAX_BUNDLE_FILES:
            raise BadInput(f"they are {len(sources):,}, and the limit is {MAX_BUNDLE_FILES:,}")
        size = sum(path.stat().st_size for path in sources.values() if path.exists())
        if size > MAX_BUNDLE_BYTES:
            raise BadInput(f"they have {size:,} bytes, and the limit is {MAX_BUNDLE_BYTES:,}")
        return cls({name: _read(path) for name, path in sources.items()})

    @cached_property
    def digest(self) -> str:
        digests = [(name, hashlib.sha256(data).digest()) for name, data in self.files.items()]
        return hashlib.sha256(ascii(sorted(digests)).encode()).hexdigest()

    def part(self, folder: str) -> "Bundle":
        prefix = f"{folder}/"
        names = (name for name in self.files if name.startswith(prefix))
        return Bundle({name.removeprefix(prefix): self.files[name] for name in names})

    def unpack(self, folder: Path) -> None:
        for name, data in self.files.items():
            os.makedirs((folder / name).parent, exist_ok=True)
            (folder / name).write_bytes(data)


def _read(path: Path) -> bytes:
    try:
        return inputs.read(path, follow_link=True, limit=MAX_BUNDLE_BYTES)
    except BadInput as problem:
        raise BadInput(f"{path}: {str(problem).rstrip('.')}") from None

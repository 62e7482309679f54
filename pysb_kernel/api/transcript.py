"""What a session has run, kept so that it can be saved as a notebook."""

import collections
import json
from pathlib import Path

from pysb_kernel.api.results import Result
from pysb_kernel.store.atomic import write_whole
from pysb_kernel.wire.frames import Message

#: Of source and outputs together. Past it, the oldest cells give way.
MAX_BYTES = 100 * 10**6
_CELL_BYTES = 500

_KERNELSPEC = {"name": "pysb", "display_name": "Python (sandboxed)", "language": "python"}
_TOO_LARGE = {"output_type": "stream", "name": "stderr", "text": "[The output was not kept.]"}


class Transcript:
    def __init__(self) -> None:
        self._cells: collections.deque[tuple[Message, int]] = collections.deque()
        self._size = 0
        self._dropped = 0

    def add_run(self, source: str, result: Result) -> None:
        outputs, size = result.outputs, int(result.usage.get("output") or 0)
        size += _repeated_bytes(outputs)
        if size > MAX_BYTES // 2:
            outputs, size = [_TOO_LARGE], 0
        cell = {"cell_type": "code", "source": source, "outputs": outputs}
        metadata = {"pysb": {"profile": result.profile}}
        self._add(cell | {"execution_count": result.execution_count, "metadata": metadata}, size)

    def add_note(self, text: str) -> None:
        # A raw cell, since Markdown would let a file's name load an image.
        self._add({"cell_type": "raw", "source": text, "metadata": {}}, 0)

    def _add(self, cell: Message, size: int) -> None:
        size += len(cell["source"]) + _CELL_BYTES
        self._cells.append((cell, size))
        self._size += size
        while self._size > MAX_BYTES and len(self._cells) > 1:
            self._size -= self._cells.popleft()[1]
            self._dropped += 1

    def cells(self) -> list[Message]:
        note = f"{self._dropped:,} earlier cells were not kept."
        first = [{"cell_type": "raw", "source": note, "metadata": {}}] if self._dropped else []
        return [*first, *(cell for cell, _ in self._cells)]


def _repeated_bytes(outputs: list[Message]) -> int:
    """Displays with one id share their content, which was sent once but is saved for each."""
    shown = {id(one["data"]): one for one in outputs if "data" in one}
    uses = collections.Counter(id(one["data"]) for one in outputs if "data" in one)
    return sum((n - 1) * len(json.dumps(shown[key])) for key, n in uses.items() if n > 1)


def write_notebook(path: Path, cells: list[Message]) -> None:
    notebook = {
        "nbformat": 4,
        "nbformat_minor": 5,
        "metadata": {"kernelspec": _KERNELSPEC, "language_info": {"name": "python"}},
        "cells": [cell | {"id": f"cell-{number}"} for number, cell in enumerate(cells, 1)],
    }
    # Indenting would multiply the size of a deeply nested output.
    # A cell may have left a link there, so the name itself is replaced.
    write_whole(str(path), json.dumps(notebook).encode() + b"\n")

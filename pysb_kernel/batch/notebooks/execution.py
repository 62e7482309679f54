"""Runs one notebook's cells in one sandbox."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pysb_kernel.api.outputs import Area
from pysb_kernel.batch import inputs
from pysb_kernel.batch.bundle import Bundle
from pysb_kernel.batch.errors import BadInput
from pysb_kernel.batch.hosting import close_engine, open_engine
from pysb_kernel.batch.job import WRITTEN_SUFFIX, NotebookJob, Outcome, Scratch
from pysb_kernel.batch.notebook_file import has_tag, parse
from pysb_kernel.batch.notebooks.outputs import Collector
from pysb_kernel.batch.rows import Tally, excerpt
from pysb_kernel.batch.settings import BatchResolver
from pysb_kernel.session.engine import Engine
from pysb_kernel.session.failures import error_content
from pysb_kernel.session.language_info import LANGUAGE_INFO
from pysb_kernel.session.requests import Cell, CellError, CellReply, Requester
from pysb_kernel.wire.frames import Buffer, Message

MAX_OUTPUT_BYTES = 256 * 10**6


def run_notebook(job: NotebookJob, files: Bundle | None, scratch: Scratch) -> Outcome:
    execution = Execution(job)
    if files is not None:
        files.unpack(scratch.open)
    resolver = scratch.resolver(job.settings, is_staged=files is not None)
    outcome = asyncio.run(execution.perform(resolver))
    return outcome if files is None else _with_written(outcome, scratch.open, files)


class Execution:
    def __init__(self, job: NotebookJob) -> None:
        self._job = job
        self._notebook = parse(job.content)
        self._collector = Collector()
        self._areas: dict[int, Area] = {}
        self._tally = Tally()
        self._provider: str | None = None
        self._status = "ok"
        self._message: str | None = None

    async def perform(self, resolver: BatchResolver) -> Outcome:
        engine = open_engine(resolver)
        try:
            async with asyncio.timeout(self._job.timeout):
                await self._run_cells(engine)
        except TimeoutError:
            message = f"The notebook did not finish in {self._job.timeout:g} s. Raise --timeout."
            self._stop(CellError("TimeoutError", message))
        finally:
            await close_engine(engine)
        row = {
            "status": self._status,
            "message": self._message,
            "profile": resolver.default().name,
            "provider": self._provider,
            "cells_run": len(self._areas),
            "notes": self._notebook.notes,
        }
        return Outcome(row | self._tally.to_json(), self._document())

    async def _run_cells(self, engine: Engine) -> None:
        for number, cell in self._notebook.code_cells():
            reply = await engine.execute(Cell(cell["source"]), self._requester(number))
            cell["execution_count"] = reply.content["execution_count"]
            self._provider = self._provider or reply.provider
            self._tally.add(reply.denials, reply.usage, cell=number)
            if not self._may_go_on(number, cell, reply):
                return

    def _may_go_on(self, number: int, cell: Any, reply: CellReply) -> bool:
        content = reply.content
        if content["status"] != "ok":
            # With no provider, no code ran: so this is the host's word, not the notebook's.
            if reply.provider is None and content["ename"] in ("ProviderError", "WorkerDied"):
                self._status, self._message = "error", excerpt(content["evalue"])
                return False
            if not has_tag(cell, "raises-exception"):
                self._fail(number, content["ename"], content["evalue"])
                if not self._job.allow_errors:
                    return False
        if self._tally.usage["output"] > MAX_OUTPUT_BYTES:
            message = f"The notebook's output passed {MAX_OUTPUT_BYTES:,} bytes. Print less."
            self._stop(CellError("BudgetExceeded", message))
            return False
        return True

    def _requester(self, number: int) -> Requester:
        area = self._areas[number] = Area(self._collector.displays)
        request_id = os.urandom(16).hex()

        def publish(kind: str, content: Message, _: Message, buffers: Sequence[Buffer]) -> None:
            self._collector.publish(area, request_id, kind, content, buffers)

        header = {"msg_id": request_id, "msg_type": "execute_request"}
        return Requester(publish, header, outlives_reply=True)

    def _stop(self, error: CellError) -> None:
        number = max(self._areas)
        self._areas[number].publish("error", error_content(error))
        self._fail(number, error.ename, str(error))

    def _fail(self, number: int, ename: str, evalue: str) -> None:
        self._tally.add_error(ename, evalue, cell=number)
        if self._status == "ok":
            self._status, self._message = "failed", excerpt(f"Cell {number}: {ename}: {evalue}")

    def _document(self) -> bytes:
        document = self._notebook.document
        for number, area in self._areas.items():
            document["cells"][number - 1]["outputs"] = area.to_json()
        metadata = document["metadata"]
        self._collector.save_widgets(metadata)
        metadata["language_info"] = LANGUAGE_INFO
        return self._notebook.to_bytes()


def _with_written(outcome: Outcome, folder: Path, given: Bundle) -> Outcome:
    """Save what would go with the copy. The worker has ended, so no link can appear meanwhile."""
    try:
        paths = (p for p in inputs.walk(folder, ()) if not p.is_symlink() and p.is_file())
        named = {str(path.relative_to(folder)): path for path in paths}
        written = Bundle.pack({n: p for n, p in named.items() if _differs(p, given.files.get(n))})
    except (BadInput, OSError) as problem:
        message = f"The files that it wrote cannot come back: {problem}. Run it with no cluster."
        return outcome._replace(row=outcome.row | {"status": "failed", "message": excerpt(message)})
    if written.files:
        outcome.row["notes"].append(f"What it wrote is beside its result, in *{WRITTEN_SUFFIX}.")
    return outcome._replace(written=written)


def _differs(path: Path, given: bytes | None) -> bool:
    return given is None or path.stat().st_size != len(given) or path.read_bytes() != given

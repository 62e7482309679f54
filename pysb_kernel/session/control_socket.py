"""A Unix socket by which the command reaches a live session: one JSON line each way.

It lies in the user's state folder, where no worker can look or connect.
"""

import asyncio
import dataclasses
import json
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pysb_kernel.session.requests import UndoError
from pysb_kernel.session.services import Tasks
from pysb_kernel.store.journal.folder import JournalError
from pysb_kernel.store.places import state_folder
from pysb_kernel.wire.frames import Message

if TYPE_CHECKING:
    from pysb_kernel.session.engine import Engine

_MAX_REQUEST_BYTES = 2**16


def _live_folder(environ: Mapping[str, str]) -> Path:
    # A home folder may be shared between machines; a socket is of use only on its own.
    return Path(state_folder(environ), "live", socket.gethostname())


@contextmanager
def _short_name(path: Path) -> Iterator[str]:
    """A socket's address has room for only 107 bytes."""
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


class ControlSocket:
    def __init__(self, engine: "Engine", environ: Mapping[str, str]) -> None:
        self._engine = engine
        self._path = _live_folder(environ) / f"{os.getpid()}-{os.urandom(3).hex()}"
        self._tasks = Tasks()
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        # Without a writable state folder the session still runs; only the command cannot join.
        with suppress(OSError, AttributeError):
            for folder in reversed(self._path.parents[:3]):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            listener = self._resources.enter_context(socket.socket(socket.AF_UNIX))
            with _short_name(self._path) as name:
                listener.bind(name)
            listener.listen()
            listener.setblocking(False)
            self._resources.callback(self._path.unlink, missing_ok=True)
            loop = asyncio.get_running_loop()
            loop.add_reader(listener, self._accept, listener)
            self._resources.callback(loop.remove_reader, listener)
        return self

    def __exit__(self, *exception: object) -> None:
        self._tasks.cancel()
        self._resources.close()

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            self._tasks.start(self._serve(listener.accept()[0]))

    async def _serve(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=connection, limit=_MAX_REQUEST_BYTES)
        try:
            try:
                answer = await self._perform(json.loads(await reader.readline()))
            except (LookupError, TypeError, ValueError, UndoError, JournalError) as error:
                answer = {"error": str(error)}
            writer.write(json.dumps(answer).encode() + b"\n")
            with suppress(OSError):
                await writer.drain()
        finally:
            writer.close()

    async def _perform(self, request: Message) -> Message:
        from pysb_kernel.session import snapshots

        engine, approvals = self._engine, self._engine.approvals
        match request["op"]:
            case "describe":
                engine.resolver.follow_folder()
                pending = [
                    record.denial.to_json()
                    | {"status": record.status}
                    | {"choices": [choice.to_json() for choice in approvals.choices(record)]}
                    for record in approvals.pending()
                ]
                folder, journal = str(engine.resolver.folder), engine.journal.path
                return {"folder": folder, "pending": pending, "journal": journal}
            case "undo" | "redo" as op:
                return (await (engine.undo() if op == "undo" else engine.redo())).to_json()
            case "undo_files":
                return (await engine.move_files(forwards=bool(request["forwards"]))).to_json()
            case "accept":
                await approvals.accept(
                    request["id"], request["scope"], request["folder"], request.get("choice")
                )
                accepted = approvals.record(request["id"]).accepted
                return {"rule": accepted and ", ".join(accepted.rules)}
            case "refuse":
                approvals.refuse(request["id"])
                return {}
            case "snapshot":
                saved = await snapshots.save(engine, Path(request["path"]), request["profile"])
                return dataclasses.asdict(saved)
            case "restore":
                options = {name: request[name] for name in ("foreign", "data_only")}
                restored = await snapshots.restore(
                    engine, Path(request["path"]), request["profile"], **options
                )
                return dataclasses.asdict(restored)
        raise ValueError("This session knows no such operation.")


@dataclasses.dataclass(frozen=True)
class LiveSession:
    """The command's side of the socket."""

    path: Path
    folder: str
    pending: list[Message]
    #: The folder of its undo journal, if it has one.
    journal: str | None = None

    @property
    def name(self) -> str:
        return self.path.name

    def request(self, op: str, **fields: Any) -> Message:
        return _exchange(self.path, {"op": op, **fields}, timeout=None)


def live_sessions(environ: Mapping[str, str]) -> list[LiveSession]:
    sessions = []
    for path in sorted(_live_folder(environ).glob("*")):
        try:
            sessions.append(LiveSession(path, **_exchange(path, {"op": "describe"}, timeout=5)))
        except ConnectionRefusedError:
            path.unlink(missing_ok=True)  # Its host was killed.
        except (OSError, ValueError):
            continue
    return sessions


def _exchange(path: Path, request: Message, timeout: float | None) -> Message:
    with socket.socket(socket.AF_UNIX) as connection, _short_name(path) as name:
        connection.settimeout(timeout)
        connection.connect(name)
        connection.sendall(json.dumps(request).encode() + b"\n")
        with connection.makefile("rb") as answer:
            message: Message = json.loads(answer.readline())
    return message

"""Tells a person's requests from a program's, by what their clients send.

| Client | Sign |
|---|---|
| The extension | It opens the comm with `"person": true` |
| JupyterLab and Notebook without it | A cell's metadata has `cellId` and `deletedCells` |
| VS Code | A cell's `cellId` is a `vscode-notebook-cell:` address |
| A console | It loads its history as it starts, and asks whether a line is complete to run it |

A bare jupyter_client offers stdin too, so that alone shows nothing.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pysb_kernel.jupyter.sockets import Request

MAX_SESSIONS = 256
_CONSOLE_HISTORY = 100  # jupyter_console and qtconsole load 1,000 lines, JupyterLab's console 500.


@dataclass
class _Session:
    is_console: bool = False
    has_run: bool = False
    checked: object = None  # the code of the is_complete_request that it sent last


class People:
    """Knows those who can be asked at a prompt. `ControlComm` knows those with the comm."""

    def __init__(self) -> None:
        self._sessions: dict[str, _Session] = {}

    def is_at_a_prompt(self, request: Request) -> bool:
        """Call it for each request on the shell channel, as it comes."""
        session, content = self._session_of(request), request.content
        checked, session.checked = session.checked, None
        if request.kind == "is_complete_request":
            session.checked = content.get("code")
        elif request.kind == "history_request" and not session.has_run:
            lines = content.get("n") if content.get("hist_access_type") == "tail" else None
            session.is_console |= type(lines) is int and lines >= _CONSOLE_HISTORY
        if request.kind != "execute_request":
            return False
        session.has_run = True
        if content.get("silent") or not content.get("allow_stdin"):
            return False
        is_typed = isinstance(checked, str) and checked.strip() == str(content.get("code")).strip()
        return session.is_console or is_typed or _is_from_a_notebook(request)

    def _session_of(self, request: Request) -> _Session:
        name = str(request.header.get("session"))
        first = not self._sessions
        session = self._sessions.pop(name, None) or _Session(first and _was_started_by_a_console())
        self._sessions[name] = session
        if len(self._sessions) > MAX_SESSIONS:
            del self._sessions[next(iter(self._sessions))]
        return session


def _is_from_a_notebook(request: Request) -> bool:
    metadata = request.message["metadata"]
    cell_id = metadata.get("cellId")
    return isinstance(cell_id, str) and (
        cell_id.startswith("vscode-notebook-cell:") or "deletedCells" in metadata
    )


def _was_started_by_a_console() -> bool:
    """With `--simple-prompt`, jupyter_console sends only what a bare client does."""
    with suppress(OSError):
        words = Path(f"/proc/{os.getppid()}/cmdline").read_bytes().split(b"\0")[:3]
        return any(os.path.basename(w) in (b"jupyter-console", b"jupyter_console") for w in words)
    return False

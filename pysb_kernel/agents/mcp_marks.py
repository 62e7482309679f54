"""The MCP server's tools for going back: marks, undo and a reset."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from pysb_kernel.api.async_session import AsyncSession
from pysb_kernel.session.requests import UndoError
from pysb_kernel.session.steps import Restored
from pysb_kernel.store.journal.changes import Change
from pysb_kernel.wire.messages import as_unicode

MAX_LISTED = 50


def add_tools(server: MCPServer[Any], session: AsyncSession) -> None:
    @server.tool()
    async def mark() -> dict[str, int]:
        """Keep the variables and files as they are now, to try something and come back."""
        with _as_tool_error():
            return {"mark": (await session.mark()).id}

    @server.tool()
    async def rewind(mark: int) -> dict[str, Any]:
        """Put the variables and files back as they were at a mark. Every mark stays valid."""
        with _as_tool_error():
            return _told(await session.rewind(session.engine.find_mark(mark)))

    @server.tool()
    async def undo() -> dict[str, Any]:
        """Take back the last run's variables and files, if the profile has `undo`."""
        with _as_tool_error():
            return _told(await session.undo())

    @server.tool()
    async def reset() -> dict[str, str]:
        """Start afresh: stop what runs, and lose every variable, mark and private file."""
        await session.reset()
        return {"message": "The sandbox is as new."}


def listed(changes: Sequence[Change]) -> dict[str, Any]:
    files = [change.to_json() for change in changes[:MAX_LISTED]]
    return {"count": len(changes), "files": as_unicode(files)}


def _told(restored: Restored) -> dict[str, Any]:
    return {"changes": listed(restored.changes), "lost": as_unicode(restored.lost[:MAX_LISTED])}


@contextmanager
def _as_tool_error() -> Iterator[None]:
    try:
        yield
    except UndoError as error:
        raise ToolError(as_unicode(str(error))) from None

"""The MCP server's tools for files in and out."""

import base64
import mimetypes
import os
import urllib.parse
from typing import Any, Literal

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import (
    BlobResourceContents,
    ContentBlock,
    EmbeddedResource,
    ImageContent,
    TextContent,
    ToolAnnotations,
)

from pysb_kernel.api import text
from pysb_kernel.api.async_session import AsyncSession, entries_of
from pysb_kernel.api.results import SandboxError, failure_text
from pysb_kernel.policy.exposure import WRITE
from pysb_kernel.policy.work_folder import WorkFolder
from pysb_kernel.wire.messages import as_unicode

MAX_BYTES = 20 * 10**6
MAX_IMAGE_BYTES = 3_750_000  # 5 MB as base64
MAX_LISTED = 500

_READS = ToolAnnotations(read_only_hint=True)


class _Files:
    """Where the working folder cannot be written, a relative name falls back on the private tmp."""

    def __init__(self, session: AsyncSession) -> None:
        self._session = session

    def needs_tmp(self, path: str) -> bool:
        resolver = self._session.engine.resolver
        profile, folder = resolver.default(), str(resolver.folder)
        if path.startswith(("/", "~", "..")) or WorkFolder.of(profile, folder):
            return False
        return profile.files.access(os.path.normpath(f"{folder}/{path}"), ()).level < WRITE

    async def call(self, function: str, path: str, *more: object, in_tmp: bool = False) -> object:
        try:
            return await self._session.file_call(function, path, *more, profile=None, in_tmp=in_tmp)
        except SandboxError as error:
            raise ToolError(failure_text(error.result) or str(error)) from None

    async def read(self, path: str) -> bytes:
        try:
            content = await self.call("get", path, MAX_BYTES, in_tmp=self.needs_tmp(path))
        except ToolError:
            if not self.needs_tmp(path):
                raise
            content = await self.call("get", path, MAX_BYTES)
        if not isinstance(content, bytes) or len(content) > MAX_BYTES:
            raise ToolError("The code has changed how its worker reads files. Call reset.")
        return content


def add_tools(server: MCPServer[Any], session: AsyncSession) -> None:
    files = _Files(session)

    @server.tool()
    async def put_file(
        path: str, content: str, encoding: Literal["text", "base64"] = "text"
    ) -> dict[str, Any]:
        """Put a file into the sandbox. The reply has the path by which code opens it."""
        try:
            is_text = encoding == "text"
            data = (
                content.encode()
                if is_text
                else base64.b64decode("".join(content.split()), None, True)
            )
        except ValueError as error:
            raise ToolError(f"The content is not valid {encoding}: {error}") from None
        placed = await files.call("put", path, data, in_tmp=files.needs_tmp(path))
        return {"path": text.plain(placed if isinstance(placed, str) else path), "size": len(data)}

    @server.tool(annotations=_READS, structured_output=False)
    async def get_file(path: str) -> ContentBlock:
        """Take a file out of the sandbox, up to 20 MB: an image, short text, or else a resource."""
        return _block(path, await files.read(path))

    @server.tool(annotations=_READS)
    async def list_files(path: str = ".") -> dict[str, Any]:
        """List a folder in the sandbox."""
        entries = entries_of(await files.call("listing", path))
        listed = [
            {"name": text.plain(name[:255]), "kind": text.plain(kind[:10]), "size": size}
            for name, kind, size in entries[:MAX_LISTED]
        ]
        return {"entries": listed, "count": len(entries)}


def _block(path: str, content: bytes) -> ContentBlock:
    mime = text.image_type(content)
    encoded = base64.b64encode(content).decode()
    if mime and len(content) <= MAX_IMAGE_BYTES:
        return ImageContent(type="image", data=encoded, mime_type=mime)
    decoded = content[: text.MAX_CHARACTERS].decode(errors="replace")
    if decoded.encode() == content and "\0" not in decoded:
        return TextContent(type="text", text=decoded)
    resource = BlobResourceContents(
        uri=f"sandbox:///{urllib.parse.quote(as_unicode(path).lstrip('/'))}",
        mime_type=mime or mimetypes.guess_type(path)[0] or "application/octet-stream",
        blob=encoded,
    )
    return EmbeddedResource(type="resource", resource=resource)

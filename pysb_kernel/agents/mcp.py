"""The MCP server. An agent runs code and proposes rules; only a person accepts one."""

import dataclasses
from typing import Annotated, Any, Literal

from mcp.server.mcpserver import Context, Elicit, ElicitationResult, MCPServer, Resolve
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, ContentBlock, ImageContent, TextContent, ToolAnnotations
from pydantic import BaseModel, Field

from pysb_kernel import __version__
from pysb_kernel.agents import report
from pysb_kernel.api.async_session import AsyncSession
from pysb_kernel.api.results import Result
from pysb_kernel.policy.errors import ProfileError
from pysb_kernel.policy.wording import printable
from pysb_kernel.profiles.description import rules_of
from pysb_kernel.session.approvals import ApprovalError, DenialRecord
from pysb_kernel.wire.messages import as_unicode

MAX_IMAGES = 8
MAX_IMAGE_CHARACTERS = 5_000_000


class Decision(BaseModel):
    allow: Literal["no", "session", "saved"] = Field(
        "no", description="session: until the server ends. saved: written to the profile file."
    )


def make_server(session: AsyncSession) -> MCPServer[Any]:
    server: MCPServer[Any] = MCPServer(
        "pysb-kernel", instructions=report.HOW_IT_WORKS, version=__version__, log_level="WARNING"
    )

    @server.tool(description=report.HOW_IT_WORKS)
    async def run_code(code: str) -> CallToolResult:
        result = await session.run_pinned(code)
        text = TextContent(type="text", text=report.as_text(result))
        return CallToolResult(
            content=[text, *_images(result)],
            structured_content=as_unicode(_structured(result)),
            is_error=not result.ok,
        )

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    async def list_allowed() -> dict[str, Any]:
        """List the rules of the profile that the code runs under. All else is refused."""
        resolver = session.engine.resolver
        try:
            resolver.refresh()
        except ProfileError as error:
            raise ToolError(str(error)) from None
        profile = resolver.default()
        return {
            "profile": profile.name,
            "folder": as_unicode(str(resolver.folder)),
            "rules": as_unicode(list(rules_of(profile))),
        }

    _add_proposing(server, session)
    return server


def _add_proposing(server: MCPServer[Any], session: AsyncSession) -> None:
    def record_for(rule: str) -> DenialRecord:
        try:
            return session.engine.approvals.propose(rule)
        except ApprovalError as error:
            raise ToolError(str(error)) from None

    async def ask_person(rule: str, reason: str, ctx: Context[Any, Any]) -> Elicit[Decision] | None:
        denial, client = record_for(rule).denial, ctx.client_capabilities
        if client is None or client.elicitation is None:
            return None
        question = (
            f'The agent asks to add this rule to the profile "{denial.profile}":\n'
            f"{printable(rule)}\nRisk: {denial.risk}.\n"
            f"Its reason, in its own words: {printable(reason, 500)}"
        )
        return Elicit(question, Decision)

    @server.tool()
    async def propose_rule(
        rule: str, reason: str, answer: Annotated[ElicitationResult[Decision], Resolve(ask_person)]
    ) -> dict[str, str]:
        """Ask a person to add a rule, such as a denial's `expose-ro=/data/a.csv`. Say why."""
        denial = record_for(rule).denial
        if answer.action == "accept" and answer.data is None:
            command = f"pysb-kernel accept {denial.id}"
            return {"status": "pending", "message": f"Ask a person to run: {command}"}
        if answer.action != "accept" or answer.data.allow == "no":
            return {"status": "refused", "message": "The person said no. Find another way."}
        try:
            await session.accept(denial.id, answer.data.allow)
        except ApprovalError as error:
            raise ToolError(str(error)) from None
        return {"status": "accepted", "message": "The rule is in force. Run the code again."}


def _images(result: Result) -> list[ContentBlock]:
    images = [
        ImageContent(type="image", data="".join(data.split()), mime_type=mime)
        for bundle in report.bundles(result)
        for mime in ("image/png", "image/jpeg")
        if isinstance(data := bundle.get(mime), str) and data.isascii()
    ]
    sent = [one for one in images if len(one.data) <= MAX_IMAGE_CHARACTERS][-MAX_IMAGES:]
    if len(sent) == len(images):
        return [*sent]
    note = f"[{len(images) - len(sent)} images left out: the last {MAX_IMAGES} of up to 5 MB go]"
    return [*sent, TextContent(type="text", text=note)]


def _structured(result: Result) -> dict[str, Any]:
    error = result.error
    return {
        "ok": result.ok,
        "value": report.value_text(result),
        "stdout": report.shortened(result.stdout),
        "stderr": report.shortened(result.stderr),
        "error": error and {"ename": error.ename, "evalue": report.shortened(error.evalue)},
        "denials": [dataclasses.asdict(denial) for denial in result.denials],
        "usage": result.usage,
    }
